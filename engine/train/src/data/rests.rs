//! Hands what the nodes have not yet read to other nodes, so that a change of their number neither repeats nor
//! skips an example.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use manynode_base::Key;
use manynode_kernels::Permutation;

use super::{Sampler, Shard};

/// A shard whose first epoch follows what earlier nodes have left.
#[derive(Clone, Debug)]
pub(crate) struct Continued {
    /// Each with the place of this stream at which it ends.
    rests: Vec<(Rest, u64)>,
    pub(super) shard: Shard,
}

/// Some places of an earlier node's stream.
#[derive(Clone, Debug)]
struct Rest {
    shard: Arc<Shard>,
    shuffle: Option<Key>,
    places: Range<u64>,
}

/// How far a node has read what it has of one source.
pub(super) struct Reading<'a> {
    /// The first example of the source.
    pub(super) source: usize,
    pub(super) shard: &'a Shard,
    pub(super) shuffle: Option<Key>,
    pub(super) taken: u64,
}

/// What a node has of one source, and in proportion to what it reads that.
pub(super) struct Reader<'a> {
    pub(super) source: usize,
    pub(super) shard: &'a mut Shard,
    pub(super) demand: u128,
}

impl Continued {
    fn carried(&self) -> u64 {
        self.rests.last().map_or(0, |&(_, end)| end)
    }

    /// As [`Shard::draw`].
    pub(super) fn draw(&self, stream: Range<u64>, shuffle: Option<Key>, examples: &mut Vec<usize>) {
        let carried = self.carried();
        // The rests may be of nodes with unlike data, and so are mixed.
        let len = u32::try_from(carried).ok();
        let order = shuffle.zip(len).map(|(key, len)| Permutation::new(key.with("rests"), len));
        for place in stream.start..stream.end.min(carried) {
            let place = order.map_or(place, |order| order.get(place as u32).into());
            let (rest, end) = &self.rests[self.rests.partition_point(|&(_, end)| end <= place)];
            let own = rest.places.end - (end - place);
            rest.shard.draw(own..own + 1, rest.shuffle, examples);
        }
        if stream.end > carried {
            let later = stream.start.saturating_sub(carried)..stream.end - carried;
            self.shard.draw(later, shuffle, examples);
        }
    }
}

impl Reading<'_> {
    fn carried(&self) -> u64 {
        if let Shard::Continued(continued) = self.shard { continued.carried() } else { 0 }
    }

    fn epochs_begun(&self) -> u64 {
        self.taken.saturating_sub(self.carried()).div_ceil(self.shard.len() as u64)
    }

    /// What it lacks of so many epochs. A shard that is far behind, as a large one may be, catches up by
    /// only one.
    fn rest(&self, epochs: u64) -> Rest {
        let epochs = epochs.min(self.epochs_begun() + 1);
        let places = self.taken..self.carried() + epochs * self.shard.len() as u64;
        Rest { shard: Arc::new(self.shard.clone()), shuffle: self.shuffle, places }
    }
}

impl Sampler {
    /// Lets its nodes start with what those of `earlier` have left of their epochs, after each had taken so
    /// many batches.
    pub(crate) fn continue_from(&mut self, earlier: &Self, batches_taken: &[u64]) {
        let mut readings = BTreeMap::<_, Vec<_>>::new();
        for (node, (shard, batches)) in earlier.shards.iter().zip(batches_taken).enumerate() {
            let shuffle = earlier.shuffle_of(node);
            let taken = batches * earlier.population.batches.of(node) as u64;
            let of_node = match shard {
                Shard::Mixed(mixture) => mixture.readings(taken, shuffle),
                shard => vec![Reading { source: 0, shard, shuffle, taken }],
            };
            of_node.into_iter().for_each(|it| readings.entry(it.source).or_default().push(it));
        }
        let mut readers = BTreeMap::<_, Vec<_>>::new();
        for (node, shard) in self.shards.iter_mut().enumerate() {
            let batch = self.population.batches.of(node) as u128;
            let of_node = match shard {
                Shard::Mixed(mixture) => mixture.readers(batch),
                shard => vec![Reader { source: 0, shard, demand: batch }],
            };
            of_node.into_iter().for_each(|it| readers.entry(it.source).or_default().push(it));
        }
        for (source, readers) in readers {
            let readings = readings.remove(&source).unwrap_or_default();
            let epochs = readings.iter().map(Reading::epochs_begun).max().unwrap_or(0);
            deal(readings.iter().map(|it| it.rest(epochs)).collect(), readers);
        }
    }
}

/// Gives each reader a run of the rests, which all get through in the same number of steps.
fn deal(mut rests: Vec<Rest>, readers: Vec<Reader>) {
    rests.retain(|rest| !rest.places.is_empty());
    rests.reverse();
    let mut left: u64 = rests.iter().map(|rest| rest.places.end - rest.places.start).sum();
    let mut demand_left: u128 = readers.iter().map(|reader| reader.demand).sum();
    for Reader { shard, demand, .. } in readers {
        let share = (u128::from(left) * demand / demand_left) as u64;
        left -= share;
        demand_left -= demand;
        let mut own = Vec::new();
        let mut end = 0;
        while let Some(rest) = rests.last_mut().filter(|_| end < share) {
            let start = rest.places.start;
            let cut = rest.places.end.min(start + share - end);
            end += cut - start;
            own.push((Rest { places: start..cut, ..rest.clone() }, end));
            rest.places.start = cut;
            rests.pop_if(|rest| rest.places.is_empty());
        }
        if share > 0 {
            *shard = Shard::Continued(Box::new(Continued { rests: own, shard: shard.clone() }));
        }
    }
}
