use std::slice;

use manynode_kernels::{self as kernels, Reduction};

use super::exchange::Route;
use crate::cluster::{Clock, Collective};
use crate::{Cluster, Collectives, Error, Exchange, Result, Rows, Scope, Sgd};

/// The collectives of a cluster whose nodes are all rows on one device.
#[derive(Debug)]
pub(crate) struct Simulated {
    pub(crate) cluster: Cluster,
    pub(crate) clock: Clock,
    pub(crate) is_live: Vec<bool>,
}

/// One group's part in a reduction.
struct Round {
    /// Those whose rows count.
    members: Vec<usize>,
    /// Those that only get the result: late ones, or those that a server did not ask.
    others: Vec<usize>,
    /// When a deadline or quorum closed it.
    closed_at: f64,
}

impl Simulated {
    pub(crate) fn new(cluster: Cluster, nodes: usize) -> Self {
        Self { cluster, clock: Clock::new(nodes), is_live: vec![true; nodes] }
    }

    /// The mean of the live nodes' rows, free of charge, for evaluating and saving.
    pub(crate) fn observe_mean(&self, rows: &Rows) -> Result<Rows> {
        Ok(kernels::reduce(rows, &Reduction::mean(&[self.live()]))?)
    }

    /// Charges a collective, and returns when it ends.
    pub(crate) fn charge(
        &mut self,
        collective: Collective,
        members: &[usize],
        values: usize,
        exchange: &Exchange,
    ) -> f64 {
        // A lone node has nobody to talk to, not even a server.
        let cost = match self.is_live.len() {
            1 => Default::default(),
            _ => self.cluster.cost(collective, members, exchange.payload(values)),
        };
        self.clock.charge(members, cost, exchange.background.as_deref())
    }

    fn live(&self) -> Vec<usize> {
        (0..self.is_live.len()).filter(|&node| self.is_live[node]).collect()
    }

    /// The exchange's groups without the nodes that are down, and without groups that leaves empty.
    fn groups(&self, rows: &Rows, exchange: &Exchange) -> Result<Vec<Vec<usize>>> {
        let (nodes, got) = (self.is_live.len(), rows.rows());
        if got != nodes {
            return Err(Error::Contract(format!("a collective needs {nodes} rows, got {got}")));
        }
        let Some(mut groups) = exchange.groups.clone() else { return Ok(vec![self.live()]) };
        Reduction::sum(&groups).check("collective", nodes)?;
        groups.iter_mut().for_each(|group| group.retain(|&node| self.is_live[node]));
        groups.retain(|group| !group.is_empty());
        Ok(groups)
    }

    /// The members of an `operation` that takes one group and no mask.
    fn members(&self, operation: &str, rows: &Rows, exchange: &Exchange) -> Result<Vec<usize>> {
        match <[_; 1]>::try_from(self.groups(rows, exchange)?) {
            Ok([members]) if exchange.mask.is_none() => Ok(members),
            _ => Err(Error::Contract(format!(
                "{operation} takes one group with a live node, and no mask"
            ))),
        }
    }

    /// Decides who is in time for a reduction of one group.
    fn round(&self, members: Vec<usize>, exchange: &Exchange) -> Round {
        let is_through_server = exchange.route == Route::Server;
        let may_close = (exchange.groups.is_none() || is_through_server)
            && exchange.mask.is_none()
            && exchange.background.is_none();
        let closed_at = if may_close {
            self.cluster.closing_time(members.iter().map(|&node| self.clock.ready(node)))
        } else {
            f64::INFINITY
        };
        let (members, mut others): (Vec<_>, _) =
            members.into_iter().partition(|&node| self.clock.ready(node) <= closed_at);
        if is_through_server {
            let mut is_other = self.is_live.clone();
            members.iter().for_each(|&node| is_other[node] = false);
            others = (0..is_other.len()).filter(|&node| is_other[node]).collect();
        }
        Round { members, others, closed_at }
    }

    fn charge_round(
        &mut self,
        Round { members, others, closed_at }: &Round,
        values: usize,
        exchange: &Exchange,
    ) {
        let mut is_anyone_late = false;
        for &node in others {
            is_anyone_late |= self.clock.ready(node) > *closed_at;
            self.clock.cut_off(node, *closed_at);
        }
        if is_anyone_late {
            members.iter().for_each(|&node| self.clock.wait_until(node, *closed_at));
        }
        let collective = match exchange.route {
            Route::AllReduce => Collective::AllReduce,
            Route::AllGather => Collective::AllGather,
            Route::Server => Collective::Server { reply: Exchange::everyone().payload(values) },
        };
        let end = self.charge(collective, members, values, exchange);
        if exchange.route == Route::Server {
            // A node's pull is charged in the round in which it takes part.
            others.iter().for_each(|&node| self.clock.wait_until(node, end));
        } else if !others.is_empty() {
            self.charge(
                Collective::Broadcast,
                &[&members[..1], others].concat(),
                values,
                &Exchange::everyone(),
            );
        }
    }

    /// Runs `reduce` for the one group of `exchange`, and charges it. `reduce` also returns how many
    /// values travelled.
    fn reduce_one_group<T>(
        &mut self,
        members: Vec<usize>,
        exchange: &Exchange,
        reduce: impl FnOnce(&Reduction) -> kernels::Result<(T, usize)>,
    ) -> Result<T> {
        let round = self.round(members, exchange);
        let mut reduction = exchange.reduction(slice::from_ref(&round.members));
        if !round.others.is_empty() {
            reduction = reduction.to(&[round.members.as_slice(), &round.others].concat());
        }
        let (result, values) = reduce(&reduction)?;
        self.charge_round(&round, values, exchange);
        Ok(result)
    }
}

impl Collectives for Simulated {
    fn all_reduce(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        let mut groups = self.groups(rows, exchange)?;
        let mut reduce = |reduction: &Reduction| match &exchange.mask {
            Some(mask) => kernels::masked_reduce(rows, reduction, mask).map(|values| ((), values)),
            None => kernels::all_reduce(rows, reduction).map(|()| ((), rows.width())),
        };
        if groups.len() <= 1 {
            return groups
                .pop()
                .map_or(Ok(()), |members| self.reduce_one_group(members, exchange, reduce));
        }
        let ((), values) = reduce(&exchange.reduction(&groups))?;
        for members in groups {
            self.charge_round(
                &Round { members, others: Vec::new(), closed_at: f64::INFINITY },
                values,
                exchange,
            );
        }
        Ok(())
    }

    fn reduced(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let members = self.members("`reduced`", rows, exchange)?;
        self.reduce_one_group(members, exchange, |reduction| {
            Ok((kernels::reduce(rows, reduction)?, rows.width()))
        })
    }

    fn outer_step(
        &mut self,
        rows: &mut Rows,
        shared: &mut Rows,
        sgd: &Sgd,
        mut state: Scope,
        exchange: &Exchange,
    ) -> Result<()> {
        let members = self.members("an outer step", rows, exchange)?;
        let [velocity] = state.buffers(["velocity"], shared)?;
        self.reduce_one_group(members, exchange, |reduction| {
            kernels::outer_step(rows, shared, velocity, reduction, sgd.as_outer())
                .map(|()| ((), rows.width()))
        })
    }

    fn reduce_scatter(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        let members = self.members("a reduce-scatter", rows, exchange)?;
        kernels::all_reduce(rows, &exchange.reduction(slice::from_ref(&members)))?;
        self.charge(Collective::ReduceScatter, &members, rows.width(), exchange);
        Ok(())
    }

    fn all_gather(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let members = self.members("an all-gather", rows, exchange)?;
        let mut gathered = rows.clone();
        if members.len() < rows.rows() {
            gathered = rows.zeros_like(rows.rows())?;
            gathered.copy_into(&members, rows)?;
        }
        self.charge(Collective::AllGather, &members, rows.width(), exchange);
        Ok(gathered)
    }

    fn broadcast(&mut self, rows: &mut Rows, root: usize, exchange: &Exchange) -> Result<()> {
        let members = self.members("a broadcast", rows, exchange)?;
        if !members.contains(&root) {
            return Err(Error::Contract(format!("the root of a broadcast, {root}, is no member")));
        }
        kernels::all_reduce(rows, &Reduction::copy(root, &members))?;
        self.charge(Collective::Broadcast, &members, rows.width(), exchange);
        Ok(())
    }

    fn send(&mut self, rows: &mut Rows, from: usize, to: usize, exchange: &Exchange) -> Result<()> {
        let pair = if from == to { vec![from] } else { vec![from, to] };
        if self.groups(rows, &Exchange::among(pair.clone()))?.concat() == pair {
            kernels::all_reduce(rows, &Reduction::copy(from, &[to]))?;
            self.charge(Collective::PointToPoint, &pair, rows.width(), exchange);
        }
        Ok(())
    }

    fn gossip(&mut self, rows: &mut Rows, hears: &[Vec<usize>], exchange: &Exchange) -> Result<()> {
        let nodes = self.members("gossip", rows, exchange).map(|_| rows.rows())?;
        if hears.len() != nodes || hears.iter().flatten().any(|&node| node >= nodes) {
            return Err(Error::Contract(format!(
                "gossip needs a list of nodes below {nodes} for each node"
            )));
        }
        let is_heard = |node: usize, sender: usize| {
            sender != node && self.is_live[node] && self.is_live[sender]
        };
        let heard = |(node, senders): (usize, &Vec<usize>)| {
            senders.iter().copied().filter(|&it| is_heard(node, it)).collect()
        };
        let hears: Vec<Vec<_>> = hears.iter().enumerate().map(heard).collect();
        let groups: Vec<_> = (0..)
            .zip(&hears)
            .map(|(node, senders)| [&[node], senders.as_slice()].concat())
            .collect();
        *rows = kernels::reduce(rows, &exchange.reduction(&groups).to(&[]))?;
        self.clock.gossip(
            &self.cluster,
            &hears,
            exchange.payload(rows.width()),
            exchange.background.as_deref(),
        );
        Ok(())
    }

    fn wait(&mut self, name: &str) -> Result<()> {
        self.clock.wait(name, |node| self.is_live[node])
    }
}
