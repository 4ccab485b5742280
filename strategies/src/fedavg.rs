use std::sync::Arc;

use manynode_base::settings::{Description, Field, Section, Settings, check};
use manynode_base::{Error, Key, Result, require, settings};
use manynode_train::{
    Aggregation, Cohort, Collectives, Communication, Compression, Exchange, Fleet, StateKind,
};

use crate::parts::{
    Clients, Compressor, Participation, read_sync_every, refuse_deadline, shuffled,
    weighted_by_shard,
};

/// Each node's weights at the start of the round.
const ORIGIN: &str = "fedavg.origin";
/// The purpose of the key from which groups are drawn.
const ISLANDS: &str = "islands";

settings! {
    /// Federated averaging (McMahan et al., arXiv 1602.05629), also known as local SGD. Nodes train
    /// alone for `H` steps, and then:
    ///
    /// ```text
    /// θₖ ← mean θⱼ, over all nodes j, over those that took part, or over those of k's island
    /// ```
    ///
    /// Each node counts by the size of its shard, unless the shards are an even split that leaves a remainder.
    pub struct FedAvg {
        /// Sets H, the steps in a round.
        pub sync_every: u64 = 20, check check::at_least_one, read read_sync_every;
        /// Lets only this share of the nodes, drawn anew each round, work and report to a server.
        pub participation: Participation = Participation::ALL, takes f64;
        /// Draws this many clients for each round. Only they hold weights, and each starts with a fresh
        /// optimizer.
        pub clients_per_round: Option<usize> = None, takes usize;
        /// Lets each client go through its examples this many times in a round, in place of H steps. One
        /// step of the run is then a round, and each client starts it with a fresh optimizer.
        pub local_epochs: Option<u64> = None, takes u64;
        /// Makes it FedProx: `μ·(θₖ − θ)` is added to each gradient, before clipping, where θ is the
        /// node's weights at the start of the round.
        pub proximal: f64 = 0.0, check check::non_negative;
        /// Compresses each node's change over the round; within islands, its weights.
        pub compression: Compression = Compression::default(),
            read Clients::route(participation, clients_per_round).reader();
        /// Averages within groups only. In a file, `island_size` asks for [`Islands`].
        pub grouping: Groups = Groups(None), takes impl Grouping + 'static;
        /// Sets what takes the place of the mean.
        pub aggregation: Aggregation = Aggregation::Mean;
    }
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

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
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
        Self::default().sync_every(sync_every)
    }

    fn clients(&self) -> Clients {
        let Self { sync_every, participation, clients_per_round, local_epochs, .. } = *self;
        Clients { sync_every, participation, clients_per_round, local_epochs }
    }

    /// Whether nodes send their changes. The mean of their weights is the same only if nothing is altered
    /// on the way.
    fn sends_changes(&self, has_faulty_nodes: bool) -> bool {
        let is_altered = !self.compression.is_none() || !self.aggregation.is_mean();
        (is_altered || has_faulty_nodes) && self.grouping.0.is_none()
    }

    /// Whether one island has all live nodes, and none of them keeps a part of its own weights.
    fn is_one_exact_mean(&self, groups: &[Vec<usize>], fleet: &Fleet) -> bool {
        let live = fleet.live_nodes();
        let has_all = |group: &Vec<usize>| {
            group.iter().filter(|node| live.binary_search(node).is_ok()).count() == live.len()
        };
        self.compression.is_none() && groups.iter().any(has_all)
    }

    fn start_round(&self, fleet: &mut Fleet) -> Result<()> {
        if self.proximal > 0.0 || self.sends_changes(fleet.has_faulty_nodes()) {
            // The old origins go first, so that memory is not planned for both.
            drop(fleet.state.take(ORIGIN));
            fleet.state.create(ORIGIN, StateKind::PerNode, fleet.params.clone());
        }
        self.participation.sample(fleet)
    }
}

impl Communication for FedAvg {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        self.clients().check(&self.compression)?;
        if let Some(grouping) = &self.grouping.0 {
            grouping.check(fleet.nodes())?;
            let share = self.participation.share();
            require(share == 1.0, "strategy.participation", "1 when there are islands", share)?;
            if self.clients_per_round.is_some() {
                let problem = "cannot be set when there are islands";
                return Err(Error::setting("strategy.clients_per_round", problem));
            }
            refuse_deadline(fleet, "FedAvg with islands")?;
            let is_mean = self.aggregation.is_mean();
            require(
                is_mean,
                "strategy.aggregation",
                "the mean when there are islands",
                "a robust one",
            )?;
        }
        self.start_round(fleet)
    }

    fn before_local_step(&self, fleet: &mut Fleet) -> Result<()> {
        if self.proximal > 0.0 {
            fleet.gradients.combine(1.0, self.proximal as f32, &fleet.params)?;
            fleet.gradients.combine(1.0, -self.proximal as f32, fleet.state.get(ORIGIN)?)?;
        }
        Ok(())
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.clients().period())
    }

    fn round_cohort(&self) -> Option<Cohort> {
        self.clients().cohort()
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let round = fleet.step_number() / self.clients().period() - 1;
        let grouping = self.grouping.0.as_ref();
        let groups = grouping.map(|it| it.groups(fleet.nodes(), round, fleet.key(ISLANDS)));
        if groups.as_ref().is_none_or(|groups| self.is_one_exact_mean(groups, fleet)) {
            fleet.note_equal_weights();
        }
        let members = groups.map_or_else(|| self.clients().exchange(fleet), Exchange::within);
        let exchange = weighted_by_shard(members.clone(), fleet).aggregated(self.aggregation);
        let senders = fleet.working_nodes();
        if self.sends_changes(fleet.has_faulty_nodes()) {
            fleet.params.combine(1.0, -1.0, fleet.state.get(ORIGIN)?)?;
            let exchange =
                Compressor::new(&self.compression, &senders, fleet.state.scope("fedavg"))
                    .compress(&mut fleet.params, exchange)?;
            network.all_reduce(&mut fleet.params, &exchange)?;
            fleet.params.combine(1.0, 1.0, fleet.state.get(ORIGIN)?)?;
        } else {
            let compressor =
                Compressor::new(&self.compression, &senders, fleet.state.scope("fedavg"));
            compressor.mix(&mut fleet.params, exchange, |rows, exchange| {
                network.all_reduce(rows, exchange)
            })?;
        }
        fleet.average_buffers(network, &members)?;
        self.start_round(fleet)
    }

    fn description(&self) -> Description {
        self.describe_settings("fedavg")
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
        let order = shuffled(&Vec::from_iter(0..nodes), key.at(round));
        let mut islands: Vec<_> = order.chunks(self.size.max(1)).map(<[usize]>::to_vec).collect();
        islands.iter_mut().for_each(|island| island.sort_unstable());
        islands
    }

    fn describe(&self) -> Description {
        Description::new("islands").with("size", &self.size)
    }

    fn check(&self, nodes: usize) -> Result<()> {
        let allowed = format!("from 1 to the number of nodes, {nodes}");
        require((1..=nodes).contains(&self.size), "strategy.island_size", allowed, self.size)
    }
}

/// A [`Grouping`] as a setting. Without one, all nodes average together.
#[derive(Clone)]
struct Groups(Option<Arc<dyn Grouping>>);

impl<G: Grouping + 'static> From<G> for Groups {
    fn from(grouping: G) -> Self {
        Self(Some(Arc::new(grouping)))
    }
}

impl Field for Groups {
    fn read(self, section: &mut Section, _: &'static str) -> Self {
        section.optional("island_size").map_or(self, |size| Islands::of(size).into())
    }

    fn describe(&self) -> Description {
        self.0.as_ref().map_or_else(|| Description::new("none"), |grouping| grouping.describe())
    }
}
