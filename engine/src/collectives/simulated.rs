use std::slice;

use manynode_kernels::{self as kernels, Reduction};

use crate::cluster::{Clock, Collective};
use crate::{Cluster, Collectives, Error, Exchange, Result, Rows, Scope, Sgd};

/// The collectives of a cluster whose nodes are all rows on one device.
#[derive(Debug)]
pub(crate) struct Simulated {
    nodes: usize,
    cluster: Cluster,
    pub(crate) clock: Clock,
}

impl Simulated {
    pub(crate) fn new(cluster: Cluster, nodes: usize) -> Self {
        Self { nodes, cluster, clock: Clock::new(nodes) }
    }

    /// Lets every node spend the time of one step.
    pub(crate) fn compute(&mut self) {
        self.clock.compute(&self.cluster);
    }

    /// The mean of all rows, free of charge, for evaluating and saving.
    pub(crate) fn observe_mean(&self, rows: &Rows) -> Result<Rows> {
        Ok(kernels::reduce(rows, &Reduction::mean(&[(0..self.nodes).collect()]))?)
    }

    fn charge(
        &mut self,
        collective: Collective,
        members: &[usize],
        values: usize,
        exchange: &Exchange,
    ) {
        let (payload, background) = (exchange.payload(values), exchange.background.as_deref());
        self.clock.charge(&self.cluster, collective, members, payload, background);
    }

    fn check(&self, rows: &Rows) -> Result<()> {
        let (expected, got) = (self.nodes, rows.rows());
        match got == expected {
            true => Ok(()),
            false => Err(Error::Contract(format!("a collective needs {expected} rows, got {got}"))),
        }
    }

    /// The members of a collective that has one group, and their reduction.
    fn single(
        &self,
        operation: &str,
        rows: &Rows,
        exchange: &Exchange,
    ) -> Result<(Vec<usize>, Reduction)> {
        self.check(rows)?;
        let members = exchange.members(operation, self.nodes)?;
        let reduction = exchange.reduction(slice::from_ref(&members));
        Ok((members, reduction))
    }
}

impl Collectives for Simulated {
    fn all_reduce(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        self.check(rows)?;
        let groups = exchange.groups(self.nodes);
        let reduction = exchange.reduction(&groups);
        let values = match &exchange.mask {
            Some(mask) => kernels::masked_reduce(rows, &reduction, mask)?,
            None => kernels::all_reduce(rows, &reduction).map(|()| rows.width())?,
        };
        for members in &groups {
            self.charge(Collective::AllReduce, members, values, exchange);
        }
        Ok(())
    }

    fn reduced(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let (members, reduction) = self.single("`reduced`", rows, exchange)?;
        let result = kernels::reduce(rows, &reduction)?;
        self.charge(Collective::AllReduce, &members, rows.width(), exchange);
        Ok(result)
    }

    fn outer_step(
        &mut self,
        rows: &mut Rows,
        shared: &mut Rows,
        sgd: &Sgd,
        mut state: Scope,
        exchange: &Exchange,
    ) -> Result<()> {
        let (members, reduction) = self.single("an outer step", rows, exchange)?;
        let [velocity] = state.buffers(["velocity"], shared)?;
        kernels::outer_step(rows, shared, velocity, &reduction, sgd.as_outer())?;
        self.charge(Collective::AllReduce, &members, rows.width(), exchange);
        Ok(())
    }

    fn reduce_scatter(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        let (members, reduction) = self.single("a reduce-scatter", rows, exchange)?;
        kernels::all_reduce(rows, &reduction)?;
        self.charge(Collective::ReduceScatter, &members, rows.width(), exchange);
        Ok(())
    }

    fn all_gather(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let (members, reduction) = self.single("an all-gather", rows, exchange)?;
        reduction.check("all-gather", self.nodes)?;
        let mut gathered = rows.clone();
        let absent: Vec<_> = (0..self.nodes).filter(|node| !members.contains(node)).collect();
        if !absent.is_empty() {
            gathered.copy_into(&absent, &rows.zeros_like(1)?)?;
        }
        self.charge(Collective::AllGather, &members, rows.width(), exchange);
        Ok(gathered)
    }

    fn broadcast(&mut self, rows: &mut Rows, root: usize, exchange: &Exchange) -> Result<()> {
        let (members, _) = self.single("a broadcast", rows, exchange)?;
        if !members.contains(&root) {
            return Err(Error::Contract(format!("the root of a broadcast, {root}, is no member")));
        }
        kernels::all_reduce(rows, &Reduction::copy(root, &members))?;
        self.charge(Collective::Broadcast, &members, rows.width(), exchange);
        Ok(())
    }

    fn send(&mut self, rows: &mut Rows, from: usize, to: usize, exchange: &Exchange) -> Result<()> {
        self.single("a send", rows, exchange)?;
        kernels::all_reduce(rows, &Reduction::copy(from, &[to]))?;
        let members = if from == to { vec![from] } else { vec![from, to] };
        self.charge(Collective::PointToPoint, &members, rows.width(), exchange);
        Ok(())
    }

    fn wait(&mut self, name: &str) -> Result<()> {
        self.clock.wait(name)
    }
}
