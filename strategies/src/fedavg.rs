use manynode_engine::{
    Collectives, Communication, Exchange, Fleet, Key, Permutation, Result, require,
};

/// Federated averaging (McMahan et al., arXiv 1602.05629), also known as local SGD. Nodes train
/// alone for `H` steps, and then:
///
/// ```text
/// θₖ ← mean θⱼ, over all nodes j or over those of k's island
/// ```
///
/// Each node counts by the size of its shard, unless the shards differ by one example at most.
pub struct FedAvg {
    sync_every: u64,
    grouping: Option<Box<dyn Grouping>>,
}

/// Decides which nodes average with each other.
pub trait Grouping: Send + Sync {
    /// Disjoint groups of `0..nodes` for `round`, which counts from 0. Any randomness must come
    /// from `key`, which is the same in every round.
    fn groups(&self, nodes: usize, round: u64, key: Key) -> Vec<Vec<usize>>;

    /// Refuses settings that cannot work.
    fn check(&self, _nodes: usize) -> Result<()> {
        Ok(())
    }
}

/// Islands of a fixed size, drawn anew each round. The last is smaller if the size does not divide
/// the number of nodes.
#[derive(Clone, Copy, Debug)]
pub struct Islands {
    size: usize,
}

impl FedAvg {
    /// Rounds of `sync_every` steps, in which all nodes average together.
    pub fn new(sync_every: u64) -> Self {
        Self { sync_every, grouping: None }
    }

    /// Averages within groups only.
    #[must_use]
    pub fn grouping(self, grouping: impl Grouping + 'static) -> Self {
        Self { grouping: Some(Box::new(grouping)), ..self }
    }
}

impl Communication for FedAvg {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        crate::check_sync_every(self.sync_every)?;
        self.grouping.as_ref().map_or(Ok(()), |grouping| grouping.check(fleet.nodes()))
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let round = fleet.step() / self.sync_every - 1;
        let exchange = match &self.grouping {
            Some(grouping) => {
                Exchange::within(grouping.groups(fleet.nodes(), round, fleet.key("islands")))
            }
            None => Exchange::everyone(),
        };
        let exchange = crate::weighted_by_shard(exchange, fleet);
        network.all_reduce(&mut fleet.params, &exchange)?;
        fleet.average_buffers(network, &exchange)
    }
}

impl Islands {
    /// Islands of `size` nodes.
    pub fn of(size: usize) -> Self {
        Self { size }
    }
}

impl Grouping for Islands {
    fn groups(&self, nodes: usize, round: u64, key: Key) -> Vec<Vec<usize>> {
        let order = Permutation::new(key.at(round), nodes as u32);
        let shuffled: Vec<_> = (0..nodes as u32).map(|place| order.get(place) as usize).collect();
        let mut islands: Vec<_> =
            shuffled.chunks(self.size.max(1)).map(<[usize]>::to_vec).collect();
        islands.iter_mut().for_each(|island| island.sort_unstable());
        islands
    }

    fn check(&self, nodes: usize) -> Result<()> {
        let allowed = format!("from 1 to the number of nodes, {nodes}");
        require((1..=nodes).contains(&self.size), "strategy.island_size", allowed, self.size)
    }
}
