//! How a run's settings deal its data out, and how long that makes it.

use manynode_base::{Error, Key, Result};
use serde::{Deserialize, Serialize};

use super::{Length, Settings, SharedData, Source};
use crate::data::{Population, Sampler, Shard, shards_of_clients, shards_of_sources};
use crate::{DataSource, Dataset, Partition, Quota, Strategy};

/// How the data was dealt out before the number of nodes changed. A checkpoint holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Dealing {
    pub(crate) batch_sizes: Vec<usize>,
    /// Those of each of the data's sources.
    pub(crate) source_weights: Vec<Vec<f64>>,
    /// By each node.
    pub(crate) batches_taken: Vec<u64>,
}

impl Settings {
    /// The examples that all nodes together take in a step on average, on shards of these sizes. Clients
    /// may take turns, and have smaller batches.
    pub fn examples_per_step(&self, shard_sizes: Vec<usize>, strategy: &dyn Strategy) -> f64 {
        self.population(shard_sizes, strategy).examples_per_step()
    }

    /// Its length, on this many training examples with this many tokens in each.
    pub fn quota(
        &self,
        examples_per_step: f64,
        examples: usize,
        tokens_per_example: Option<usize>,
    ) -> Result<Quota> {
        Ok(match self.length {
            Length::Steps(steps) => Quota::of_steps(steps),
            Length::Epochs(epochs) => Quota::of_work(epochs * examples as f64 / examples_per_step),
            Length::Tokens(tokens) => {
                let problem = "is for language models; give `steps` or `epochs`";
                let length = tokens_per_example.ok_or_else(|| Error::setting("tokens", problem))?;
                Quota::of_work(tokens as f64 / (examples_per_step * length.max(1) as f64))
            }
        })
    }

    /// The examples that each node, or each client, has of `data`.
    pub fn shard_sizes<D: Dataset + ?Sized>(&self, data: &D) -> Result<Vec<usize>> {
        Ok(self.shards(data, data.sources())?.iter().map(Shard::len).collect())
    }

    fn shards<D: Dataset + ?Sized>(&self, data: &D, sources: &[DataSource]) -> Result<Vec<Shard>> {
        if self.partition == Partition::Clients {
            return shards_of_clients(data, self.nodes);
        }
        self.batch_size.check(self.nodes)?;
        let batches = self.batches();
        let key = Key::new(self.seed).with("partition");
        if !sources.is_empty() && !matches!(self.partition, Partition::Dirichlet(_)) {
            let is_shuffled = self.partition == Partition::Iid;
            return shards_of_sources(sources, self.nodes, &batches, is_shuffled, key);
        }
        self.partition.shards(data.examples(), |at| data.class(at), self.nodes, &batches, key)
    }

    fn population(&self, shard_sizes: Vec<usize>, strategy: &dyn Strategy) -> Population {
        let population = Population::new(shard_sizes, self.batches(), self.seed);
        let cohort = strategy.cohort();
        let are_clients = cohort.is_some() || self.partition == Partition::Clients;
        if are_clients { population.of_clients(cohort) } else { population }
    }

    /// The data sets (one, or one for each node) and the nodes' shards of them.
    pub(crate) fn deal<Batch>(
        &self,
        source: Source<Batch>,
        strategy: &dyn Strategy,
    ) -> Result<(Vec<SharedData<Batch>>, Sampler)> {
        let is_shared = matches!(source, Source::Shared(_));
        let (data, shards): (_, Vec<_>) = match source {
            Source::Shared(data) => {
                let shards = self.shards(&*data, data.sources())?;
                (vec![data], shards)
            }
            Source::PerNode(factory) => {
                let data: Vec<_> = (0..self.nodes).map(factory).collect();
                let shards =
                    data.iter().map(|data| Shard::whole(data.examples())).collect::<Result<_>>()?;
                (data, shards)
            }
        };
        let population = self.population(shards.iter().map(Shard::len).collect(), strategy);
        let mut sampler = Sampler::new(shards, self.shuffle_key(), population);
        sampler.can_be_dealt_anew &= is_shared;
        Ok((data, sampler))
    }

    fn shuffle_key(&self) -> Option<Key> {
        self.shuffle.then(|| Key::new(self.seed).with("shuffle"))
    }

    /// The nodes' shards of these `sources` of `data`, with which they read on where `earlier` ones stopped.
    pub(crate) fn deal_after<D: Dataset + ?Sized>(
        &self,
        earlier: &[Dealing],
        data: &D,
        sources: &[DataSource],
    ) -> Result<Sampler> {
        let shards = self.shards(data, sources)?;
        let sizes = shards.iter().map(Shard::len).collect();
        let population = Population::new(sizes, self.batches(), self.seed);
        let Some((last, before)) = earlier.split_last() else {
            return Ok(Sampler::new(shards, self.shuffle_key(), population));
        };
        let settings = Self {
            nodes: last.batches_taken.len(),
            batch_size: last.batch_sizes.clone().into(),
            batch_by_speed: false,
            ..self.clone()
        };
        let mut earlier_sources = sources.to_vec();
        for (source, weights) in earlier_sources.iter_mut().zip(&last.source_weights) {
            source.weights.clone_from(weights);
        }
        // Nodes that are as many as earlier ones must not read in their order.
        let shuffle = self.shuffle_key().map(|key| key.with("dealing").at(earlier.len() as u64));
        let mut sampler = Sampler::new(shards, shuffle, population);
        sampler.continue_from(
            &settings.deal_after(before, data, &earlier_sources)?,
            &last.batches_taken,
        );
        Ok(sampler)
    }
}
