use std::sync::Arc;

use burn::tensor::Device;
use manynode_train::{Cluster, setters};

use crate::Search;
use crate::problem::Problem;

/// The defaults that an [`Evolution`] and the command `evolve` share.
pub mod defaults {
    /// The nodes that share the scoring.
    pub const NODES: usize = 4;
    /// The members in a generation.
    pub const POPULATION: usize = 64;
    /// The seed of the noise and of the episodes.
    pub const SEED: u64 = 0;
    /// The generations between two scores of the centre.
    pub const EVAL_EVERY: u64 = 10;
    /// The fresh episodes in which the result is scored.
    pub const FINAL_EPISODES: usize = 100;
}

/// Describes an evolution: a problem, a search, and the nodes that share the scoring.
///
/// Unless told otherwise it takes 100 generations of 64 members on 4 nodes, on the CPU.
pub struct Evolution {
    pub(crate) problem: Box<dyn Problem>,
    pub(crate) search: Arc<dyn Search>,
    pub(crate) nodes: usize,
    pub(crate) population: usize,
    pub(crate) generations: u64,
    pub(crate) seed: u64,
    pub(crate) cluster: Cluster,
    pub(crate) device: Device,
    pub(crate) memory: Option<u64>,
    pub(crate) eval_every: u64,
    pub(crate) reference: Option<Vec<f64>>,
}

impl Evolution {
    /// `problem` is a [`Function`](crate::Function) or [`Episodes`](crate::Episodes).
    pub fn new(problem: impl Problem + 'static, search: impl Search + 'static) -> Self {
        Self::with_search(problem, Arc::new(search))
    }

    /// The same, for a search whose type is chosen as the program runs.
    pub fn with_search(problem: impl Problem + 'static, search: Arc<dyn Search>) -> Self {
        Self {
            problem: Box::new(problem),
            search,
            nodes: defaults::NODES,
            population: defaults::POPULATION,
            generations: 100,
            seed: defaults::SEED,
            cluster: Cluster::default(),
            device: Device::flex(),
            memory: None,
            eval_every: defaults::EVAL_EVERY,
            reference: None,
        }
    }

    setters! {
        /// Sets the number of nodes, which changes the bytes and the time but no result.
        nodes: usize,
        /// Sets the members in a generation.
        population: usize,
        /// Sets the number of generations.
        generations: u64,
        /// Sets the seed of the noise and of the episodes.
        seed: u64,
        /// Sets the machines and network. A step is one of an environment, or one call of a function.
        cluster: Cluster,
        /// Sets the device that holds the population.
        device: Device,
        /// Sets the bytes that the run may use; by default, what the machine has free.
        memory: u64,
        /// Scores the centre every this many generations (by default 10); with 0, only at the end.
        eval_every: u64,
        /// Sets the objectives' values up to which hypervolume counts. By default they lie a tenth of the
        /// first generation's range beyond its worst.
        reference: Vec<f64>,
    }
}
