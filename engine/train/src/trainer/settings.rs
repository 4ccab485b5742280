//! The settings of a training run that belong to none of its parts: their defaults, keys and checks.

use manynode_base::settings::{Auto, Description, Either, Field, Quantity, Section, Size};
use manynode_base::{Error, Key, Result, require};
use manynode_cluster::{Cluster, DEFAULT_STEP_TIME, USUAL_CARD, USUAL_SPEED};
use manynode_kernels::{Precision, Rows};

use super::{SharedData, Source};
use crate::data::{Population, Sampler, Shard, shards_of_clients};
use crate::memory::Reserve;
use crate::{Dataset, Partition, Placement, Quota, Schedule, Strategy};

const DEFAULT_STEPS: u64 = 600;

/// What a [`Trainer`](crate::Trainer) and a file can both set.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are those of the trainer's builder methods")]
pub struct Settings {
    pub nodes: usize,
    pub length: Length,
    pub seed: u64,
    pub batch_size: usize,
    /// `None` for as few as fit in memory.
    pub micro_batches: Option<usize>,
    pub memory: Option<u64>,
    pub(crate) reserve: Reserve,
    pub precision: Precision,
    pub recompute: bool,
    pub optimizer_state: Placement,
    pub skip_non_finite: bool,
    pub partition: Partition,
    pub shuffle: bool,
    pub clip_norm: Option<f64>,
    pub schedule: Schedule,
    pub cluster: Cluster,
    /// Whether a configuration gives neither the time of a step nor an accelerator.
    pub(crate) assumes_step_time: bool,
    pub log_every: u64,
    pub eval_every: u64,
}

/// How long a run trains.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// The steps of each node.
    Steps(u64),
    /// The passes of all nodes together over the data.
    Epochs(f64),
    /// The tokens of all nodes together.
    Tokens(u64),
}

impl Length {
    /// The keys that give it, of which only one may be set.
    pub const KEYS: [&str; 3] = manynode_store::LENGTH_KEYS;
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            nodes: 4,
            length: Length::Steps(DEFAULT_STEPS),
            seed: 0,
            batch_size: 32,
            micro_batches: Some(1),
            memory: None,
            reserve: Reserve::default(),
            precision: Precision::F32,
            recompute: false,
            optimizer_state: Placement::Device,
            skip_non_finite: false,
            partition: Partition::Iid,
            shuffle: true,
            clip_norm: None,
            schedule: Schedule::constant(),
            cluster: Cluster::default(),
            assumes_step_time: false,
            log_every: 10,
            eval_every: 0,
        }
    }
}

/// The keys lie in several tables, which they share with other parts of a run.
impl Settings {
    /// Reads the keys that stand before any table.
    pub fn read_top(&mut self, top: &mut Section) {
        self.nodes = top.get("nodes", self.nodes);
        self.length = read_length(top);
        self.seed = top.get("seed", self.seed);
        self.precision = top.field("precision", self.precision);
        self.recompute = top.optional("recompute").unwrap_or(self.recompute);
        let responses = [("stop", false), ("skip", true)];
        self.skip_non_finite = top.choice_or("on_non_finite", self.skip_non_finite, &responses);
        self.memory = Self::read_memory(top);
    }

    /// Reads `memory`, which every kind of run has.
    pub fn read_memory(top: &mut Section) -> Option<u64> {
        top.optional::<Quantity<Size>>("memory").map(|size| size.value as u64)
    }

    /// Reads the keys of `[data]` that say how examples reach the nodes.
    pub fn read_data(&mut self, data: &mut Section) {
        let partitions = [
            ("iid", Partition::Iid),
            ("contiguous", Partition::Contiguous),
            ("dirichlet", Partition::Dirichlet(0.5)),
            ("clients", Partition::Clients),
        ];
        self.partition = data.choice_or("partition", self.partition, &partitions);
        if let Partition::Dirichlet(alpha) = self.partition {
            self.partition = Partition::Dirichlet(data.get("alpha", alpha));
        }
        self.shuffle = data.get("shuffle", self.shuffle);
        self.batch_size = data.get("batch_size", self.batch_size);
        let parts = self.micro_batches.map_or(Either::Second(Auto), Either::First);
        self.micro_batches = match data.get("micro_batches", parts) {
            Either::First(parts) => Some(parts),
            Either::Second(Auto) => None,
        };
    }

    /// Reads the keys of `[optimizer]` that every kind of optimizer has.
    pub fn read_optimizer(&mut self, optimizer: &mut Section) {
        self.optimizer_state = optimizer.field("state", self.optimizer_state);
        self.clip_norm = optimizer.field("clip_norm", self.clip_norm);
    }

    /// Reads `[cluster]`, `[log]` and `[eval]`.
    pub fn read_tables(&mut self, top: &mut Section) {
        self.assumes_step_time =
            ["cluster.step_time", "cluster.accelerator"].iter().all(|key| top.peek(key).is_none());
        self.cluster =
            top.section("cluster", |it| Cluster::read(it, self.nodes, DEFAULT_STEP_TIME));
        self.log_every = top.section("log", |it| it.get("every", self.log_every));
        self.eval_every = top.section("eval", |it| it.get("every", self.eval_every));
    }

    /// The settings that change the result.
    pub(crate) fn describe(&self) -> Description {
        // With no `..` here, a new field does not compile until it is described or passed over.
        let Self {
            // The run's identity has the steps that this comes to.
            length: _,
            // The cluster has the time that this comes to.
            assumes_step_time: _,
            // These change only the memory that it takes.
            memory: _,
            reserve: _,
            recompute: _,
            nodes,
            seed,
            batch_size,
            micro_batches,
            precision,
            optimizer_state,
            skip_non_finite,
            partition,
            shuffle,
            clip_norm,
            schedule,
            cluster,
            log_every,
            eval_every,
        } = self;
        // A number that is chosen to fit the memory may differ on another device.
        let parts = micro_batches.map_or_else(Description::default, Description::value);
        Description::default()
            .part("data.micro_batches", parts)
            .with("nodes", nodes)
            .with("seed", seed)
            .with("precision", precision)
            .with("skip_non_finite", skip_non_finite)
            .with("data.batch_size", batch_size)
            .part("data.partition", Description::value(format_args!("{partition:?}")))
            .with("data.shuffle", shuffle)
            .with("optimizer.state", optimizer_state)
            .with("optimizer.clip_norm", clip_norm)
            .with("schedule", schedule)
            .part("cluster", cluster.describe())
            .with("log.every", log_every)
            .with("eval.every", eval_every)
    }
}

fn read_length(top: &mut Section) -> Length {
    let given: Vec<_> = Length::KEYS.into_iter().filter(|key| top.peek(key).is_some()).collect();
    if let [first, second, ..] = given[..] {
        top.refuse(second, format!("cannot be set together with `{first}`"));
    }
    let epochs = top.optional("epochs").map(Length::Epochs);
    let tokens = top.optional("tokens").map(Length::Tokens);
    let Some(length) = epochs.or(tokens) else {
        return Length::Steps(top.get("steps", DEFAULT_STEPS));
    };
    // It is a known key all the same.
    top.optional::<u64>("steps");
    length
}

impl Settings {
    /// The nodes that hold weights under this strategy: all, or the clients of one round.
    pub fn held_nodes(&self, strategy: &dyn Strategy) -> usize {
        strategy.cohort().map_or(self.nodes, |cohort| cohort.seats(self.nodes))
    }

    /// The operations of one node in a step, if those of an example are known.
    pub fn step_flops(&self, flops_per_example: Option<f64>) -> Option<f64> {
        flops_per_example.map(|flops| flops * self.batch_size as f64)
    }

    /// If nothing says how long a step of so many operations takes, the operations in a second that are
    /// assumed: those of the usual card, or for a small model as many as fill the default step.
    pub fn assumed_speed(&self, step_flops: f64) -> Option<f64> {
        self.assumes_step_time.then(|| USUAL_SPEED.min(step_flops / self.cluster.longest_step()))
    }

    /// The card whose speed is assumed for a step of so many operations, if any is.
    pub fn assumed_card(&self, step_flops: Option<f64>) -> Option<&'static str> {
        (self.assumed_speed(step_flops?)? == USUAL_SPEED).then_some(USUAL_CARD)
    }

    /// Its cluster, with the time of a step on the card that is assumed, if any is.
    pub fn cluster_with_assumed_step(&self, step_flops: Option<f64>) -> Cluster {
        match step_flops.filter(|_| self.assumed_card(step_flops).is_some()) {
            Some(flops) => self.cluster.clone().step_time(flops / USUAL_SPEED),
            None => self.cluster.clone(),
        }
    }

    /// Refuses settings that cannot work under this strategy.
    pub fn check_for(&self, strategy: &dyn Strategy) -> Result<()> {
        if let Some(cohort) = strategy.cohort() {
            cohort.check(self.nodes, &self.cluster)?;
        }
        let nodes = self.held_nodes(strategy);
        if self.partition == Partition::Clients && nodes > Rows::MAX_ROWS {
            let problem = format!(
                "names {nodes} clients, and at most {} can train at once; set `strategy.clients_per_round` under `fedavg` or `fedadam`",
                Rows::MAX_ROWS
            );
            return Err(Error::setting("data.client", problem));
        }
        Self { nodes, ..self.clone() }.check()
    }

    fn check(&self) -> Result<()> {
        let Self { nodes, batch_size, .. } = *self;
        let micro_batches = self.micro_batches.unwrap_or(1);
        let most = Rows::MAX_ROWS;
        require((1..=most).contains(&nodes), "nodes", format!("from 1 to {most}"), nodes)?;
        match self.length {
            Length::Steps(steps) => require(steps > 0, "steps", "1 or more", steps)?,
            Length::Tokens(tokens) => require(tokens > 0, "tokens", "1 or more", tokens)?,
            Length::Epochs(epochs) => {
                require(epochs.is_finite() && epochs > 0.0, "epochs", "above 0", epochs)?
            }
        }
        require(
            (1..=1 << 24).contains(&batch_size),
            "data.batch_size",
            "from 1 to 16777216",
            batch_size,
        )?;
        let divides = micro_batches > 0 && batch_size.is_multiple_of(micro_batches);
        let allowed = format!("a divisor of `data.batch_size`, which is {batch_size}");
        require(divides, "data.micro_batches", allowed, micro_batches)?;
        if let Some(norm) = self.clip_norm {
            require(
                (norm as f32).is_normal() && norm > 0.0,
                "optimizer.clip_norm",
                "above 0 and finite",
                norm,
            )?;
        }
        self.schedule.check("schedule")?;
        self.cluster.check(nodes)
    }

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
        Ok(self.shards(data)?.iter().map(Shard::len).collect())
    }

    fn shards<D: Dataset + ?Sized>(&self, data: &D) -> Result<Vec<Shard>> {
        if self.partition == Partition::Clients {
            return shards_of_clients(data, self.nodes);
        }
        let key = Key::new(self.seed).with("partition");
        self.partition.shards(data.examples(), |at| data.class(at), self.nodes, key)
    }

    fn population(&self, shard_sizes: Vec<usize>, strategy: &dyn Strategy) -> Population {
        let population = Population::new(shard_sizes, self.batch_size, self.seed);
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
        let (data, shards): (_, Vec<_>) = match source {
            Source::Shared(data) => {
                let shards = self.shards(&*data)?;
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
        let shuffle = self.shuffle.then(|| Key::new(self.seed).with("shuffle"));
        Ok((data, Sampler { shards, shuffle, seats: population.seats(1), population }))
    }
}
