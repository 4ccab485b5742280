use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::time::Instant;

use manynode_base::{Error, Result};
use manynode_cluster::{Clock, Ledger};
use manynode_cluster::{Cluster, Collective, Event, Messages, NodeTime, Timeline, Timing};
use manynode_kernels::{OuterSgd, Reduction, Rows};
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::ranks::{AcrossRanks, upload};
use super::robust;
use super::rounds::Round;
use super::transport::{OneDevice, Transport};
use crate::world::background::Job;
use crate::{Collectives, Exchange, Faulty, Outline, Scope, State, World, world};

/// The collectives of a cluster: a transport moves the values, and the timing charges for it.
#[derive(Debug)]
pub struct Network {
    /// Decides who takes part, and charges for it.
    pub timing: Timing,
    /// The processes that its nodes are spread over.
    pub world: World,
    /// In a plan, notes the calls of the step at hand.
    pub outline: Option<Outline>,
    /// While it is set, faulty nodes corrupt what they contribute.
    pub faulty: Option<Faulty>,
    /// How many times each node counts in a mean, unless all count alike.
    pub node_weights: Option<Arc<[f64]>>,
    transport: Box<dyn Transport>,
    local: Range<usize>,
    measured: Measured,
    /// The reductions that are on their way between MPI ranks, by name.
    under_way: BTreeMap<String, (Job, Exchange)>,
}

/// What the charged collectives of a run across MPI ranks really took on this rank, since the process
/// started it or took it up again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measured {
    /// With the time that it waited for other ranks.
    pub seconds: f64,
    /// Those that it handed to MPI.
    pub bytes: u64,
}

impl Network {
    /// For `nodes` nodes, of which this process holds its share.
    pub fn new(cluster: &Cluster, nodes: usize, seed: u64, world: World) -> Result<Self> {
        manynode_base::require(
            (1..=Rows::MAX_ROWS).contains(&nodes),
            "nodes",
            format!("from 1 to {}", Rows::MAX_ROWS),
            nodes,
        )?;
        let cluster = &cluster.for_step_of(None)?;
        cluster.check(nodes)?;
        let local = world.local_nodes(nodes)?;
        let transport: Box<dyn Transport> = if world.is_alone() {
            Box::new(OneDevice)
        } else {
            let blocks = Blocks::for_nodes(nodes);
            Box::new(AcrossRanks { world, nodes, local: local.clone(), blocks })
        };
        Ok(Self {
            timing: Timing::new(cluster, nodes, seed),
            world,
            outline: None,
            faulty: None,
            node_weights: None,
            transport,
            local,
            measured: Measured::default(),
            under_way: BTreeMap::new(),
        })
    }

    /// The nodes that this process holds.
    pub fn local_nodes(&self) -> Range<usize> {
        self.local.clone()
    }

    /// Refuses failures, a deadline and a quorum, and keeps no record for timing the run again.
    pub fn require_steady(&mut self, what: &str) -> Result<()> {
        self.timing.ledger.give_up("only training runs are recorded");
        self.timing.cluster.require_steady(what)
    }

    /// Charges a node for `steps` steps.
    pub fn compute(&mut self, node: usize, steps: u64) {
        self.timing.compute(node, steps);
    }

    /// Charges a node for work that is no step.
    pub fn work(&mut self, node: usize, seconds: f64) {
        self.timing.clock.compute(node, seconds);
    }

    /// Charges one message between a node and something outside the fleet.
    pub fn message(&mut self, node: usize, bytes: u64) {
        self.timing.message(node, Messages::push(bytes));
    }

    /// The values of all processes in a row. It is charged as an all-gather of `payload` bytes from
    /// each node, after `before` has been shown them.
    pub fn gather_values(
        &mut self,
        values: &[f64],
        payload: usize,
        before: impl FnOnce(&mut Self, &[f64]),
    ) -> Result<Vec<f64>> {
        let world = self.world;
        let gathered = self.moving(|_| world.gather(values))?.concat();
        before(self, &gathered);
        let live = self.timing.live();
        let exchange = Exchange::everyone().payload_bytes(payload);
        self.charge_collective(Collective::AllGather, &live, 0, &exchange).map(|()| gathered)
    }

    /// The bytes of all nodes so far.
    pub fn bytes_sent(&self) -> u64 {
        self.timing.clock.bytes_sent()
    }

    /// The time of the live node that is furthest along.
    pub fn seconds(&self) -> f64 {
        self.timing.latest()
    }

    /// What each node has spent its time on, up to `end`, in sum and in order.
    pub fn times(&self, end: f64) -> (Vec<NodeTime>, Timeline) {
        (self.timing.node_times(end), self.timing.timeline(end))
    }

    /// `None` in a process that has all nodes.
    pub fn measured(&self) -> Option<Measured> {
        (!self.world.is_alone()).then_some(self.measured)
    }

    /// Goes back to the `clock` and `ledger` of a checkpoint.
    pub fn restore(&mut self, clock: Clock, mut ledger: Ledger) {
        // Where the timing decides who takes part, the losses depend on the rules that the run began with.
        self.timing.set_cluster(ledger.cluster().clone());
        self.under_way.clear();
        self.timing.clock = clock;
        ledger.model_values = self.timing.ledger.model_values;
        self.timing.ledger = ledger;
    }

    /// What the state's buffer with this name stands for: itself, unless it holds the place of a
    /// reduction that is under way. Then this waits for the result.
    pub fn settled(&self, name: &str, buffer: &Rows) -> Result<Rows> {
        let Some((job, exchange)) = self.under_way.get(name) else { return Ok(buffer.clone()) };
        let mut result = upload(&job.wait()?.values, 1, buffer)?;
        exchange.round_result(&mut result, &[0])?;
        Ok(result)
    }

    /// The mean of some nodes' rows, free of charge, for evaluating and saving.
    pub fn observe(&self, rows: &Rows, nodes: Vec<usize>) -> Result<Rows> {
        // A lone node's values must come back as they are.
        let weights = self.node_weights.as_deref().filter(|_| nodes.len() > 1);
        self.transport.reduce(rows, &Exchange::everyone().reduction(&[nodes], weights), None)
    }

    /// Copies one node's row to another, for a caller that charges for it.
    pub fn copy(&mut self, rows: &mut Rows, from: usize, to: usize) -> Result<()> {
        self.moving(|transport| transport.all_reduce(rows, &Reduction::copy(from, &[to]), None))
    }

    fn moving<T>(&mut self, work: impl FnOnce(&dyn Transport) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let bytes = world::bytes_sent();
        let result = work(&*self.transport);
        self.measured.seconds += start.elapsed().as_secs_f64();
        self.measured.bytes += world::bytes_sent() - bytes;
        result
    }

    /// Every collective starts with this.
    fn begin(&mut self, operation: &str, rows: &Rows, exchange: &Exchange) -> Result<()> {
        if let Some(outline) = &mut self.outline {
            outline.note(operation, rows.width(), exchange);
        }
        match (self.local.len(), rows.rows()) {
            (needed, got) if needed != got => {
                Err(Error::Contract(format!("a collective needs {needed} rows, got {got}")))
            }
            _ => Ok(()),
        }
    }

    /// The members of an `operation` that takes one group and no mask.
    fn members(&mut self, operation: &str, rows: &Rows, exchange: &Exchange) -> Result<Vec<usize>> {
        self.begin(operation, rows, exchange)?;
        match <[_; 1]>::try_from(self.groups(exchange)?) {
            Ok([members]) if exchange.mask.is_none() => Ok(members),
            _ => Err(Error::Contract(format!(
                "{operation} takes one group with a live node, and no mask"
            ))),
        }
    }

    fn reduce_now(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let round = self.single_round("`reduced`", rows, exchange)?;
        let mut result = self.moving(|transport| {
            let reduction = round.reduction(exchange);
            if exchange.aggregation.is_mean() {
                transport.reduce(rows, &reduction, exchange.packing())
            } else {
                robust::reduce(transport, rows, &reduction, exchange.aggregation)
            }
        })?;
        exchange.round_result(&mut result, &[0])?;
        self.charge_round(&round, rows.width(), exchange).map(|()| result)
    }

    fn single_round(&mut self, operation: &str, rows: &Rows, exchange: &Exchange) -> Result<Round> {
        self.members(operation, rows, exchange).and_then(|_| self.round(exchange))
    }
}

impl Collectives for Network {
    fn all_reduce(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        self.corrupt(rows, None, exchange)?;
        self.begin("an all-reduce", rows, exchange)?;
        let round = self.round(exchange)?;
        if round.groups() == 0 {
            return Ok(());
        }
        let reduction = round.reduction(exchange);
        if exchange.mask.is_some() {
            exchange.require_linear("an all-reduce with a mask")?;
        }
        let local = self.local_nodes();
        let planned = self.outline.as_ref().zip(exchange.mask.as_ref());
        let mask_size = planned.and_then(|(outline, mask)| outline.mask_size(mask, rows));
        let values = self.moving(|transport| match &exchange.mask {
            Some(mask) => match mask_size {
                Some(size) => Ok(size),
                None => transport.masked_reduce(rows, &reduction, mask),
            },
            None if !exchange.aggregation.is_mean() => {
                robust::all_reduce(transport, rows, local, &reduction, exchange.aggregation)?;
                Ok(rows.width())
            }
            None => {
                transport.all_reduce(rows, &reduction, exchange.packing()).map(|()| rows.width())
            }
        })?;
        let targets = reduction.groups().iter().flat_map(|group| &group.targets);
        let local = targets.filter(|node| self.local.contains(node));
        exchange.round_result(rows, &Vec::from_iter(local.map(|node| node - self.local.start)))?;
        self.charge_round(&round, values, exchange)
    }

    fn reduced(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let rows = self.sent(rows, exchange)?;
        self.reduce_now(&rows, exchange)
    }

    fn start_reduced(
        &mut self,
        name: &str,
        rows: &Rows,
        exchange: &Exchange,
        state: &mut State,
    ) -> Result<()> {
        let rows = &*self.sent(rows, exchange)?;
        let exchange = exchange.clone().in_background(name);
        let round = self.single_round("`start_reduced`", rows, &exchange)?;
        let job = self.moving(|transport| {
            // A robust mean is taken on the device, which only the main thread uses.
            if !exchange.aggregation.is_mean() {
                return Ok(None);
            }
            transport.start_reduce(rows, &round.reduction(&exchange), exchange.packing())
        })?;
        let Some(job) = job else {
            state.put(name, self.reduce_now(rows, &exchange)?);
            return Ok(());
        };
        state.put(name, rows.zeros_like(1)?);
        self.charge_round(&round, rows.width(), &exchange)?;
        self.under_way.insert(name.into(), (job, exchange));
        Ok(())
    }

    fn finish_reduced(&mut self, name: &str, state: &mut State) -> Result<Rows> {
        self.wait(name)?;
        let start = Instant::now();
        let result = self.settled(name, &state.take(name)?)?;
        if let Some((job, _)) = self.under_way.remove(name) {
            self.measured.seconds += start.elapsed().as_secs_f64();
            self.measured.bytes += job.wait()?.bytes;
        }
        Ok(result)
    }

    fn outer_step(
        &mut self,
        rows: &mut Rows,
        shared: &mut Rows,
        sgd: OuterSgd,
        mut state: Scope,
        exchange: &Exchange,
    ) -> Result<()> {
        self.corrupt(rows, Some(shared), exchange)?;
        exchange.require_linear("an outer step")?;
        let round = self.single_round("an outer step", rows, exchange)?;
        let [velocity] = state.buffers(["velocity"], shared)?;
        self.moving(|transport| {
            transport.outer_step([rows, shared, velocity], &round.reduction(exchange), sgd)
        })?;
        self.charge_round(&round, rows.width(), exchange)
    }

    fn reduce_scatter(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        self.corrupt(rows, None, exchange)?;
        exchange.require_linear("a reduce-scatter")?;
        let members = self.members("a reduce-scatter", rows, exchange)?;
        let reduction = exchange.reduction(slice::from_ref(&members), self.node_weights.as_deref());
        let equal_run = |(place, &node)| (node, world::share(rows.width(), members.len(), place));
        let equal_runs = || members.iter().enumerate().map(equal_run).collect();
        let shares = exchange.shares.clone().unwrap_or_else(equal_runs);
        self.moving(|transport| {
            transport.reduce_scatter(rows, &reduction, &shares, exchange.packing())
        })?;
        self.charge_collective(Collective::ReduceScatter, &members, rows.width(), exchange)
    }

    fn all_gather(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let rows = &*self.sent(rows, exchange)?;
        let members = self.members("an all-gather", rows, exchange)?;
        let mut gathered = self.moving(|transport| transport.all_gather(rows))?;
        if members.len() < gathered.rows() {
            let all = std::mem::replace(&mut gathered, rows.zeros_like(self.timing.is_live.len())?);
            gathered.copy_into(&members, &all)?;
        }
        self.charge_collective(Collective::AllGather, &members, rows.width(), exchange)
            .map(|()| gathered)
    }

    fn broadcast(&mut self, rows: &mut Rows, root: usize, exchange: &Exchange) -> Result<()> {
        let members = self.members("a broadcast", rows, exchange)?;
        if !members.contains(&root) {
            return Err(Error::Contract(format!("the root of a broadcast, {root}, is no member")));
        }
        self.moving(|transport| {
            transport.all_reduce(rows, &Reduction::copy(root, &members), exchange.packing())
        })?;
        self.charge_collective(Collective::Broadcast, &members, rows.width(), exchange)
    }

    fn send(&mut self, rows: &mut Rows, from: usize, to: usize, exchange: &Exchange) -> Result<()> {
        self.begin("a message", rows, exchange)?;
        let pair = if from == to { vec![from] } else { vec![from, to] };
        if self.groups(&Exchange::among(pair.clone()))?.concat() != pair {
            return Ok(());
        }
        self.moving(|transport| {
            transport.all_reduce(rows, &Reduction::copy(from, &[to]), exchange.packing())
        })?;
        self.charge_collective(Collective::PointToPoint, &pair, rows.width(), exchange)
    }

    fn gossip(&mut self, rows: &mut Rows, hears: &[Vec<usize>], exchange: &Exchange) -> Result<()> {
        self.corrupt(rows, None, exchange)?;
        exchange.require_linear("gossip")?;
        let nodes = self.members("gossip", rows, exchange).map(|_| self.timing.is_live.len())?;
        if hears.len() != nodes || hears.iter().flatten().any(|&node| node >= nodes) {
            return Err(Error::Contract(format!(
                "gossip needs a list of nodes below {nodes} for each node"
            )));
        }
        if let Some(outline) = &mut self.outline {
            outline.note_messages(hears);
        }
        let hears = self.audible(hears);
        let groups: Vec<_> = (0..)
            .zip(&hears)
            .map(|(node, senders)| [&[node], senders.as_slice()].concat())
            .collect();
        let reduction = exchange.reduction(&groups, self.node_weights.as_deref()).to(&[]);
        *rows = self
            .moving(|transport| transport.reduce_for_each(rows, &reduction, exchange.packing()))?;
        self.charge_gossip(hears, rows.width(), exchange)
    }

    fn wait(&mut self, name: &str) -> Result<()> {
        self.timing.charge(Event::Wait(name.into()))
    }
}
