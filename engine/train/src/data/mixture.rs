//! Data from several sources, of which each node takes its own shares.

use std::ops::Range;

use manynode_base::{Error, Key, Result, require};
use manynode_kernels::Permutation;

use super::rests::{Reader, Reading};
use super::{BatchSizes, Shard};

/// Shares are whole multiples of one over this, so that the counts of examples are exact.
const WHOLE: f64 = (1_u64 << 32) as f64;

/// A run of a data set's examples that is mixed with others, and has a validation loss of its own.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DataSource {
    /// Its validation loss is logged as `val_loss_NAME`.
    pub name: String,
    /// Its examples.
    pub examples: Range<usize>,
    /// One for all nodes, or one for each. A node's batches have its sources in proportion to these.
    pub weights: Vec<f64>,
}

impl DataSource {
    /// A source with these fields.
    pub fn new(name: impl Into<String>, examples: Range<usize>, weights: Vec<f64>) -> Self {
        Self { name: name.into(), examples, weights }
    }
}

/// What one node has of each source that it reads.
#[derive(Clone, Debug)]
pub(crate) struct Mixture {
    parts: Vec<Part>,
    /// Shifts the order of the sources, so that not all nodes take a rare one in the same step.
    phase: u64,
}

#[derive(Clone, Debug)]
struct Part {
    /// The first example of the source, from which the shard counts.
    first_example: usize,
    shard: Shard,
    weight: u64,
}

impl Mixture {
    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.shard.len()).sum()
    }

    /// Appends the examples at these places of its stream. Each source goes through its own epochs, so none
    /// repeats an example before it has given all the others.
    pub(super) fn draw(&self, places: Range<u64>, shuffle: Option<Key>, examples: &mut Vec<usize>) {
        for place in places {
            let (part, earlier) = self.part_at(place);
            let shuffle = shuffle.map(|key| key.at(part.first_example as u64));
            let mut drawn = Vec::new();
            part.shard.draw(earlier..earlier + 1, shuffle, &mut drawn);
            examples.push(part.first_example + drawn[0]);
        }
    }

    /// How far each source has been read after so many places of its stream.
    pub(super) fn readings(&self, mut places: u64, shuffle: Option<Key>) -> Vec<Reading<'_>> {
        let mut total = self.total_weight();
        let mut readings = Vec::new();
        for part @ Part { first_example: source, shard, weight } in &self.parts {
            let taken = self.taken_by(part, places, total);
            let shuffle = shuffle.map(|key| key.at(*source as u64));
            readings.push(Reading { source: *source, shard, shuffle, taken });
            places -= taken;
            total -= weight;
        }
        readings
    }

    /// Its parts, on a node with batches of this size.
    pub(super) fn readers(&mut self, batch: u128) -> Vec<Reader<'_>> {
        let readers = self.parts.iter_mut().map(|Part { first_example, shard, weight }| Reader {
            source: *first_example,
            shard,
            demand: u128::from(*weight) * batch,
        });
        readers.collect()
    }

    fn total_weight(&self) -> u64 {
        self.parts.iter().map(|part| part.weight).sum()
    }

    /// How many of the first `places` a part takes, if it and the parts after it have this `total` weight.
    fn taken_by(&self, part: &Part, places: u64, total: u64) -> u64 {
        let credit = u128::from(places) * u128::from(part.weight) + u128::from(self.phase % total);
        (credit / u128::from(total)) as u64
    }

    /// The part that has this place of the stream, and how many places it has had before. Each takes its
    /// share, evenly spread, of the places that the parts before it have left.
    fn part_at(&self, mut place: u64) -> (&Part, u64) {
        let mut total = self.total_weight();
        for part in &self.parts {
            let earlier = self.taken_by(part, place, total);
            if self.taken_by(part, place + 1, total) > earlier {
                return (part, earlier);
            }
            place -= earlier;
            total -= part.weight;
        }
        unreachable!("the last part takes every place that is left")
    }
}

/// Deals each source out to the nodes that read it, in proportion to what they take of it in a step: at
/// random if `is_shuffled`, and else in runs.
pub(crate) fn shards_of_sources(
    sources: &[DataSource],
    nodes: usize,
    batches: &BatchSizes,
    is_shuffled: bool,
    key: Key,
) -> Result<Vec<Shard>> {
    let shares = shares_of(sources, nodes)?;
    let phase = |node: usize| key.with("phase").at(node as u64).bits();
    let mut mixtures =
        Vec::from_iter((0..nodes).map(|node| Mixture { parts: Vec::new(), phase: phase(node) }));
    for (index, DataSource { name, examples, .. }) in sources.iter().enumerate() {
        let weight_at = |node: usize| (shares[node][index] * WHOLE).ceil() as u64;
        let readers = Vec::from_iter((0..nodes).filter(|&node| weight_at(node) > 0));
        let Some(spare) = examples.len().checked_sub(readers.len()) else {
            let problem = format!(
                "has {} training examples in `{name}`, too few for the {} nodes that read it",
                examples.len(),
                readers.len()
            );
            return Err(Error::setting("data.sources", problem));
        };
        Shard::whole(examples.end)?;
        let order =
            is_shuffled.then(|| Permutation::new(key.at(index as u64), examples.len() as u32));
        let demand = |node: usize| u128::from(weight_at(node)) * batches.of(node) as u128;
        let total: u128 = readers.iter().map(|&node| demand(node)).sum();
        let mut dealt = 0;
        let mut start = 0;
        for (number, &node) in (1..).zip(&readers) {
            dealt += demand(node);
            // Each gets one example, and its share of the others.
            let end = number + (spare as u128 * dealt / total) as usize;
            let shard = Shard::Run { start, len: end - start, order };
            mixtures[node].parts.push(Part {
                first_example: examples.start,
                shard,
                weight: weight_at(node),
            });
            start = end;
        }
    }
    Ok(mixtures.into_iter().map(Shard::Mixed).collect())
}

/// For each node, the share that each source has in its batches. A single node stands for a whole cluster,
/// as in a baseline or an evaluation, and has the mean of that cluster's shares.
fn shares_of(sources: &[DataSource], nodes: usize) -> Result<Vec<Vec<f64>>> {
    let listed = sources.iter().map(|source| source.weights.len()).max().unwrap_or(1);
    let described = if nodes == 1 { listed } else { nodes };
    for DataSource { name, weights, .. } in sources {
        let allowed =
            format!("given one weight for `{name}`, or one for each of {described} nodes");
        require(
            [1, described].contains(&weights.len()) && !weights.is_empty(),
            "data.sources",
            allowed,
            weights.len(),
        )?;
        let is_usable = weights.iter().all(|weight| (0.0..=f32::MAX.into()).contains(weight));
        let allowed = format!("given finite weights of 0 or more for `{name}`");
        require(is_usable, "data.sources", allowed, format!("{weights:?}"))?;
    }
    let of_node = |node: usize| {
        let weights = sources.iter().map(|source| source.weights[node % source.weights.len()]);
        let total: f64 = weights.clone().sum();
        if total == 0.0 {
            return Err(Error::setting(
                "data.sources",
                format!("gives node {node} no weight above 0"),
            ));
        }
        Ok(Vec::from_iter(weights.map(|weight| weight / total)))
    };
    let shares: Vec<_> = (0..described).map(of_node).collect::<Result<_>>()?;
    if nodes > 1 {
        return Ok(shares);
    }
    let mean =
        |index: usize| shares.iter().map(|of_node| of_node[index]).sum::<f64>() / described as f64;
    Ok(vec![(0..sources.len()).map(mean).collect()])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn stream(shard: &Shard, places: Range<u64>) -> Vec<usize> {
        let mut examples = Vec::new();
        shard.draw(places, Some(Key::new(2)), &mut examples);
        examples
    }

    #[test]
    fn every_stretch_has_the_weights_and_a_source_repeats_only_once_it_is_used_up() {
        let sources = [
            DataSource::new("a", 0..7, vec![5.0]),
            DataSource::new("b", 7..1007, vec![2.0]),
            DataSource::new("c", 1007..1037, vec![1.0]),
        ];
        let shard = &shards_of_sources(&sources, 1, &1.into(), true, Key::new(1)).unwrap()[0];
        for start in [0, 13, 1 << 40] {
            let examples = stream(shard, start..start + 800);
            for (source, expected) in sources.iter().zip([500, 200, 100]) {
                let count = examples.iter().filter(|it| source.examples.contains(it)).count();
                assert!(count.abs_diff(expected) <= 1, "{count} of {}", source.name);
            }
        }
        let mut of_c = stream(shard, 0..800);
        of_c.retain(|it| sources[2].examples.contains(it));
        assert!(of_c.chunks_exact(30).all(|epoch| BTreeSet::from_iter(epoch).len() == 30));
        assert_ne!(of_c[..30], of_c[30..60]);
    }

    #[test]
    fn nodes_share_a_source_by_their_weights_and_no_example_twice() {
        let sources = [
            DataSource::new("a", 0..32, vec![1.0, 1.0, 0.0]),
            DataSource::new("b", 32..64, vec![0.0, 1.0, 3.0]),
        ];
        let shards = shards_of_sources(&sources, 3, &1.into(), true, Key::new(1)).unwrap();
        let seen = Vec::from_iter(shards.iter().map(|it| BTreeSet::from_iter(stream(it, 0..200))));
        let counts =
            Vec::from_iter(seen.iter().map(|it| [it.range(..32).count(), it.range(32..).count()]));
        assert_eq!(counts, [[21, 0], [11, 11], [0, 21]]);
        assert_eq!(BTreeSet::from_iter(seen.iter().flatten()).len(), 64);
    }
}
