//! Who trains when, and on how many examples. It all follows from the sizes of the shards and the seed, so a
//! checkpoint holds none of it, and a plan needs no data.

use std::ops::Range;

use manynode_base::Key;
use manynode_kernels::Permutation;

use super::BatchSizes;
use super::cohort::{Cohort, Work};

/// The owners of a run's shards. Without a [`Cohort`], each is a node.
#[derive(Clone, Debug)]
pub(crate) struct Population {
    /// The examples of each.
    pub(crate) sizes: Vec<usize>,
    pub(crate) batches: BatchSizes,
    /// Whether they are clients, whose batches never hold more than their examples.
    pub(crate) are_clients: bool,
    pub(crate) cohort: Option<Cohort>,
    key: Key,
}

/// A client's part in one round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub(crate) client: usize,
    pub(crate) steps: u64,
    /// Those that it would have taken if it had been in every round before, so that no two of its rounds
    /// have the same batches.
    pub(crate) earlier_steps: u64,
}

impl Population {
    pub(crate) fn new(sizes: Vec<usize>, batches: BatchSizes, seed: u64) -> Self {
        let key = Key::new(seed).with("cohort");
        Self { sizes, batches, are_clients: false, cohort: None, key }
    }

    /// Makes them clients, which take turns as `cohort` says.
    pub(crate) fn of_clients(self, cohort: Option<Cohort>) -> Self {
        Self { are_clients: true, cohort, ..self }
    }

    /// The nodes that hold weights.
    pub(crate) fn nodes(&self) -> usize {
        self.cohort.map_or(self.sizes.len(), |cohort| cohort.seats(self.sizes.len()))
    }

    /// Whether a node stands for another client in each round.
    pub(crate) fn is_drawn(&self) -> bool {
        self.cohort.is_some_and(Cohort::is_drawn)
    }

    /// The local epochs, if those make a round, which is then one step of the run.
    pub(crate) fn epochs(&self) -> Option<u64> {
        match self.cohort?.work {
            Work::Epochs(epochs) => Some(epochs),
            Work::Steps(_) => None,
        }
    }

    /// Under a cohort, who works on each node in the round that has this step of the run. Finding them
    /// takes no look at the other clients.
    pub(crate) fn seats(&self, step: u64) -> Option<Vec<Seat>> {
        let period = self.cohort?.period();
        let round = step.saturating_sub(1) / period;
        let mut clients = Vec::from_iter(0..self.nodes());
        if self.is_drawn() {
            let order = Permutation::new(self.key.at(round), self.sizes.len() as u32);
            clients.iter_mut().for_each(|client| *client = order.get(*client as u32) as usize);
            // Neighbours with equally long batches can share a pass.
            clients.sort_unstable_by_key(|&client| (self.sizes[client], client));
        }
        let seat = |client| {
            let steps = period * self.local_steps(client);
            Seat { client, steps, earlier_steps: round * steps }
        };
        Some(clients.into_iter().map(seat).collect())
    }

    /// The places of a client's batch with this number, counted from 1, in the stream of its examples.
    pub(crate) fn batch(&self, client: usize, step: u64) -> Range<u64> {
        let len = self.batch_len(client) as u64;
        if self.epochs().is_none() {
            return (step - 1) * len..step * len;
        }
        let size = self.sizes[client] as u64;
        let batches_in_epoch = size.div_ceil(len);
        let epoch_start = (step - 1) / batches_in_epoch * size;
        let start = (step - 1) % batches_in_epoch * len;
        epoch_start + start..epoch_start + size.min(start + len)
    }

    /// The examples that all nodes together take in a step of the run, on average.
    pub(crate) fn examples_per_step(&self) -> f64 {
        self.of_all_nodes(|client| match self.epochs() {
            Some(epochs) => epochs * self.sizes[client] as u64,
            None => self.batch_len(client) as u64,
        })
    }

    /// The steps that all nodes together take in a step of the run, on average.
    pub(crate) fn node_steps_per_step(&self) -> f64 {
        self.of_all_nodes(|client| self.local_steps(client))
    }

    /// The expected sum of an amount over the clients of a round.
    fn of_all_nodes(&self, amount: impl Fn(usize) -> u64) -> f64 {
        let total: u64 = (0..self.sizes.len()).map(amount).sum();
        total as f64 * (self.nodes() as f64 / self.sizes.len() as f64)
    }

    /// A client's steps in one step of the run.
    fn local_steps(&self, client: usize) -> u64 {
        let batches_in_epoch = self.sizes[client].div_ceil(self.batches.of(client)) as u64;
        self.epochs().map_or(1, |epochs| epochs * batches_in_epoch)
    }

    fn batch_len(&self, client: usize) -> usize {
        let size = self.batches.of(client);
        if self.are_clients { size.min(self.sizes[client]) } else { size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_ends_with_a_short_batch() {
        let population =
            Population::new(vec![10, 3], 4.into(), 0).of_clients(Some(Cohort::epochs(2)));
        let batches = |client| [1, 2, 3, 4].map(|step| population.batch(client, step));
        assert_eq!(batches(0), [0..4, 4..8, 8..10, 10..14]);
        assert_eq!(batches(1), [0..3, 3..6, 6..9, 9..12]);
        assert_eq!((population.node_steps_per_step(), population.examples_per_step()), (8.0, 26.0));
    }
}
