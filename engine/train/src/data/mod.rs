//! Data sets, and which of their examples each node sees when.

mod batch_sizes;
mod clients;
mod cohort;
mod dirichlet;
mod mixture;
mod population;
mod rests;

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::Device;

pub use self::batch_sizes::BatchSizes;
pub use self::clients::count_clients;
pub(crate) use self::clients::{examples_by_client, shards_of_clients};
pub use self::cohort::Cohort;
pub use self::mixture::DataSource;
use self::mixture::Mixture;
pub(crate) use self::mixture::shards_of_sources;
pub(crate) use self::population::{Population, Seat};
use self::rests::Continued;
use manynode_base::{Error, Key, Result, require};
use manynode_kernels::Permutation;

/// Numbered examples that can be gathered into batches.
#[auto_impl::auto_impl(Arc)]
pub trait Dataset: Send + Sync {
    /// What the model takes.
    type Batch;

    /// The number of examples.
    fn examples(&self) -> usize;

    /// These examples, in this order, on `device`.
    fn batch(&self, examples: &[usize], device: &Device) -> Self::Batch;

    /// How many terms a loss over these examples is the mean of. Override it when examples differ,
    /// as padded sequences do, so that means over several batches weigh every term alike.
    fn terms(&self, examples: &[usize]) -> usize {
        examples.len()
    }

    /// The class of an example, if there are classes. [`Partition::Dirichlet`] needs it.
    fn class(&self, _example: usize) -> Option<usize> {
        None
    }

    /// The client that an example belongs to, if there are clients. Any numbers will do, and each that
    /// occurs is one node; see [`Partition::Clients`].
    fn client(&self, _example: usize) -> Option<usize> {
        None
    }

    /// If it is a mixture, its sources, in the order of their examples, which they cover.
    fn sources(&self) -> &[DataSource] {
        &[]
    }

    /// Whether the examples already lie on the device. If not, a GPU's batches are made one step
    /// ahead, on another thread.
    fn is_on_device(&self) -> bool {
        false
    }

    /// A checksum of the examples, such as their CRC-32. With one, a `RunFolder` or `Sweep` refuses to
    /// go on with a run whose data has changed.
    fn checksum(&self) -> Option<u32> {
        None
    }
}

/// How a data set is dealt out to the nodes. Shards are disjoint and cover it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Partition {
    /// Shards drawn at random, which are equal or in proportion to the nodes' batches.
    #[default]
    Iid,
    /// Runs of examples of those sizes, in the data set's order.
    Contiguous,
    /// Each class is dealt out in shares drawn from a Dirichlet distribution with this alpha. The
    /// smaller it is, the more the shards differ in their classes and sizes.
    Dirichlet(f64),
    /// Each [client](Dataset::client) is a node, in the order of their numbers. A trainer chooses this,
    /// and that many nodes, for data that has clients.
    Clients,
}

/// The examples that one node trains on.
#[derive(Clone, Debug)]
pub(crate) enum Shard {
    /// A run of examples, or of the places in an order of all of them.
    Run {
        start: usize,
        len: usize,
        order: Option<Permutation>,
    },
    Listed(Vec<u32>),
    Mixed(Mixture),
    Continued(Box<Continued>),
}

impl Shard {
    pub(crate) fn whole(len: usize) -> Result<Self> {
        require((1..=u32::MAX as usize).contains(&len), "data", "1 to 2^32 - 1 examples", len)?;
        Ok(Self::Run { start: 0, len, order: None })
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run { len, .. } => *len,
            Self::Listed(examples) => examples.len(),
            Self::Mixed(mixture) => mixture.len(),
            Self::Continued(continued) => continued.shard.len(),
        }
    }

    /// Appends the examples at these places of its stream, which reads it over and over: in order, or with
    /// a `shuffle` in a new order each time.
    fn draw(&self, stream: Range<u64>, shuffle: Option<Key>, examples: &mut Vec<usize>) {
        let len = self.len() as u64;
        let places = || {
            let mut all = Vec::with_capacity((stream.end - stream.start) as usize);
            for epoch in stream.start / len..stream.end.div_ceil(len) {
                let first = all.len();
                all.extend(
                    stream.start.saturating_sub(epoch * len) as u32
                        ..len.min(stream.end - epoch * len) as u32,
                );
                if let Some(key) = shuffle {
                    Permutation::new(key.at(epoch), len as u32).apply(&mut all[first..]);
                }
            }
            all
        };
        match self {
            Self::Run { start, order, .. } => {
                let mut places = places();
                places.iter_mut().for_each(|place| *place += *start as u32);
                order.iter().for_each(|order| order.apply(&mut places));
                examples.extend(places.into_iter().map(|example| example as usize));
            }
            Self::Listed(listed) => {
                examples.extend(places().into_iter().map(|place| listed[place as usize] as usize));
            }
            Self::Mixed(mixture) => mixture.draw(stream, shuffle, examples),
            Self::Continued(continued) => continued.draw(stream, shuffle, examples),
        }
    }
}

impl Partition {
    pub(crate) fn shards(
        self,
        examples: usize,
        class_of: impl Fn(usize) -> Option<usize>,
        nodes: usize,
        batches: &BatchSizes,
        key: Key,
    ) -> Result<Vec<Shard>> {
        Shard::whole(examples)?;
        let allowed = format!("at most the number of training examples, {examples}");
        require(nodes <= examples, "nodes", allowed, nodes)?;
        if let Self::Dirichlet(alpha) = self {
            require((1e-9..=1e9).contains(&alpha), "data.alpha", "from 1e-9 to 1e9", alpha)?;
            let mut by_class = BTreeMap::<_, Vec<_>>::new();
            for example in 0..examples {
                let unclassed = || {
                    Error::setting(
                        "data.partition",
                        "can be \"dirichlet\" only for data with classes",
                    )
                };
                by_class
                    .entry(class_of(example).ok_or_else(unclassed)?)
                    .or_default()
                    .push(example as u32);
            }
            let shards = dirichlet::deal(by_class.into_values().collect(), nodes, alpha, key);
            return Ok(shards.into_iter().map(Shard::Listed).collect());
        }
        let order = (self == Self::Iid).then(|| Permutation::new(key, examples as u32));
        let shard = |run: Range<usize>| Shard::Run { start: run.start, len: run.len(), order };
        Ok(runs_by_batch(examples, nodes, batches).into_iter().map(shard).collect())
    }
}

/// Cuts so many examples into runs that the nodes read in the same number of steps. None is empty.
fn runs_by_batch(examples: usize, nodes: usize, batches: &BatchSizes) -> Vec<Range<usize>> {
    let Some(sizes) = batches.unequal() else {
        let start = |node: usize| node * (examples / nodes) + node.min(examples % nodes);
        return (0..nodes).map(|node| start(node)..start(node + 1)).collect();
    };
    let total = batches.total(nodes) as u128;
    let mut dealt = 0;
    let mut end = 0;
    let run = |(node, &size): (usize, &usize)| {
        let start = end;
        dealt += size as u128;
        let by_share = (examples as u128 * dealt / total) as usize;
        end = by_share.clamp(start + 1, examples - (nodes - 1 - node));
        start..end
    };
    sizes.iter().enumerate().map(run).collect()
}

/// Gives each node an endless stream of examples: its shard, over and over, in a new order each
/// time. A batch is a function of the node and the step, so there is no position to keep.
#[derive(Debug)]
pub(crate) struct Sampler {
    pub(crate) shards: Vec<Shard>,
    /// `None` reads each shard in order.
    pub(crate) shuffle: Option<Key>,
    pub(crate) population: Population,
    /// Under a [`Cohort`], who is at work on each node in this round.
    pub(crate) seats: Option<Vec<Seat>>,
    /// Whether the shards are nodes' parts of one data set, which other nodes could read on.
    pub(crate) can_be_dealt_anew: bool,
    /// If they were dealt out anew, the steps that each node had taken by then.
    pub(crate) steps_before: Vec<u64>,
}

impl Sampler {
    pub(crate) fn new(shards: Vec<Shard>, shuffle: Option<Key>, population: Population) -> Self {
        Self {
            shards,
            shuffle,
            seats: population.seats(1),
            can_be_dealt_anew: !population.are_clients,
            steps_before: Vec::new(),
            population,
        }
    }

    /// The shard that a node reads.
    pub(crate) fn client_at(&self, node: usize) -> usize {
        self.seats.as_ref().map_or(node, |seats| seats[node].client)
    }

    /// The size of the shard that each node reads.
    pub(crate) fn shard_sizes(&self) -> Vec<usize> {
        (0..self.population.nodes()).map(|node| self.shards[self.client_at(node)].len()).collect()
    }

    /// The number that a node's latest batch has in the stream of its shard, counted from 1, if it
    /// has taken `steps` in all and `round_steps` in this round.
    pub(crate) fn step_at(&self, node: usize, steps: u64, round_steps: u64) -> u64 {
        match &self.seats {
            Some(seats) => seats[node].earlier_steps + round_steps,
            None => steps,
        }
    }

    /// The places in its stream of a node's batch with this number.
    pub(crate) fn batch_at(&self, node: usize, step: u64) -> Range<u64> {
        // A node that returns takes over another's steps, which may be fewer than it had.
        let step = self.steps_before.get(node).map_or(step, |before| step.abs_diff(before + 1) + 1);
        self.population.batch(self.client_at(node), step)
    }

    /// Appends `count` examples of a node's stream, from its `first`, to `examples`.
    pub(crate) fn draw(&self, node: usize, first: u64, count: usize, examples: &mut Vec<usize>) {
        let client = self.client_at(node);
        self.shards[client].draw(first..first + count as u64, self.shuffle_of(client), examples);
    }

    fn shuffle_of(&self, client: usize) -> Option<Key> {
        self.shuffle.map(|key| key.at(client as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(shards: Vec<Shard>, shuffle: Option<Key>) -> Sampler {
        let population = Population::new(shards.iter().map(Shard::len).collect(), 1.into(), 0);
        Sampler::new(shards, shuffle, population)
    }

    fn stream(sampler: &Sampler, node: usize, first: u64, count: usize) -> Vec<usize> {
        let mut examples = Vec::new();
        sampler.draw(node, first, count, &mut examples);
        examples
    }

    fn sorted(mut values: Vec<usize>) -> Vec<usize> {
        values.sort_unstable();
        values
    }

    #[test]
    fn shards_are_disjoint_cover_the_data_and_are_reshuffled_each_epoch() {
        let shards = Partition::Iid.shards(103, |_| None, 4, &1.into(), Key::new(1)).unwrap();
        let sampler = sampler(shards, Some(Key::new(2)));
        let mut seen = Vec::new();
        for (node, len) in [26, 26, 26, 25].into_iter().enumerate() {
            let [first, second] = [0, len as u64].map(|start| stream(&sampler, node, start, len));
            assert_ne!(first, second);
            assert_eq!(sorted(first.clone()), sorted(second));
            seen.extend(first);
        }
        assert_ne!(sorted(seen[..26].to_vec()), Vec::from_iter(0..26));
        assert_eq!(sorted(seen), Vec::from_iter(0..103));
    }

    #[test]
    fn shards_follow_the_batches_and_none_is_empty() {
        let runs =
            |examples, batches: [usize; 3]| runs_by_batch(examples, 3, &batches.to_vec().into());
        assert_eq!(runs(120, [6, 1, 5]), [0..60, 60..70, 70..120]);
        assert_eq!(runs(4, [1, 100, 1]), [0..1, 1..3, 3..4]);
        assert_eq!(runs(4, [100, 1, 1]), [0..2, 2..3, 3..4]);
    }

    #[test]
    fn an_unshuffled_contiguous_shard_is_read_in_order_and_wraps_around() {
        let shards = Partition::Contiguous.shards(7, |_| None, 2, &1.into(), Key::new(1)).unwrap();
        let sampler = sampler(shards, None);
        assert_eq!(stream(&sampler, 1, 2, 8), [6, 4, 5, 6, 4, 5, 6, 4]);
    }
}
