//! The settings of a training run that belong to none of its parts: their defaults, keys and checks.

use std::path::PathBuf;
use std::sync::Arc;

use manynode_base::settings::{
    Auto, Description, Either, Field, Quantity, Section, Settings as _, Size, check, if_given,
    no_key,
};
use manynode_base::{Error, Result, require, settings};
use manynode_cluster::{
    Cluster, DEFAULT_STEP_TIME, Layers, StageLoad, USUAL_CARD, USUAL_SPEED, describe_cluster,
    longest_step, read_cluster,
};
use manynode_kernels::{Policy, Precision, Rows};

use super::{RealModel, Trainer};
use crate::memory::Reserve;
use crate::{BatchSizes, Model, Partition, Placement, Schedule, Strategy};

settings! {
    #[open]
    /// What a [`Trainer`] and a file can both set.
    #[derive(Debug)]
    #[allow(missing_docs, reason = "the fields are those of the trainer's builder methods")]
    pub struct Settings {
        pub nodes: usize = 4, check up_to(Rows::MAX_ROWS);
        pub length: Length = Length::Steps(600),
            check |_, it: Length| it.check(), read |own: Length, top, _| own.read(top);
        pub seed: u64 = 0;
        pub precision: Precision = Precision::F32;
        pub recompute: bool = false, read if_given;
        pub skip_non_finite: bool = false, key "on_non_finite",
            read |own, top, key| top.choice_or(key, own, &[("stop", false), ("skip", true)]);
        pub memory: Option<u64> = None, read |own, top, _| Self::read_memory(top).or(own);
        pub spill_folder: Option<PathBuf> = None;
        pub(crate) reserve: Reserve = Reserve::default(), read no_key;

        pub partition: Partition = Partition::Iid, in "data", read read_partition;
        pub shuffle: bool = true, in "data";
        /// As it was given; [`batches`](Self::batches) has those that the nodes take.
        pub batch_size: BatchSizes = 32.into(), in "data";
        pub batch_by_speed: bool = false, in "data", read if_given;
        /// `None` for as few as fit in memory.
        pub micro_batches: Option<usize> = Some(1), in "data", read read_count_or_auto;

        pub optimizer_state: Placement = Placement::Device, in "optimizer", key "state";
        pub clip_norm: Option<f64> = None, in "optimizer", check check::if_set(|key, it: f64| {
            require((it as f32).is_normal() && it > 0.0, key, "above 0 and finite", it)
        });
        pub schedule: Schedule = Schedule::constant(), in "schedule", key "",
            check |key, it: Schedule| it.check(key), read |own: Schedule, table, _| own.read_keys(table);

        /// Whether a configuration gives neither the time of a step nor an accelerator.
        pub(crate) assumes_step_time: bool = false, in "cluster",
            read |_, table, _| !table.was_given("step_time") && !table.was_given("accelerator");
        pub cluster: Cluster = Cluster::default(), in "cluster",
            read |_, table, _| read_cluster(table, nodes, DEFAULT_STEP_TIME);
        pub real: Option<Arc<RealModel>> = None, read no_key;
        pub log_every: u64 = 10, in "log", key "every";
        pub eval_every: u64 = 0, in "eval", key "every";
    }
}

/// Defines a builder method for each named setting.
macro_rules! setters {
    ($($(#[$doc:meta])+ $field:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $field(mut self, $field: $type) -> Self {
            self.settings.$field = $field.into();
            self
        }
    )+};
}

impl<M: Model> Trainer<M> {
    /// Trains for this many steps on each node.
    pub fn steps(mut self, steps: u64) -> Self {
        self.settings.length = Length::Steps(steps);
        self
    }

    /// Trains until the nodes together have drawn this many times the data, rounded up to a step. Work
    /// that a failure or a deadline throws away is made up for.
    pub fn epochs(mut self, epochs: f64) -> Self {
        self.settings.length = Length::Epochs(epochs);
        self
    }

    /// Trains a language model until the nodes together have seen this many tokens, counted as
    /// [`epochs`](Self::epochs) are.
    pub fn tokens(mut self, tokens: u64) -> Self {
        self.settings.length = Length::Tokens(tokens);
        self
    }

    /// Gives each node a batch of its own size. Means then weigh the nodes by those, and a shared data set
    /// is dealt out in proportion to them.
    pub fn batch_sizes(mut self, sizes: Vec<usize>) -> Self {
        self.settings.batch_size = sizes.into();
        self
    }

    /// Cuts each batch into as few equal parts as fit in memory, going by [`Model::activations`].
    pub fn auto_micro_batches(mut self) -> Self {
        self.settings.micro_batches = None;
        self
    }

    /// Counts `bytes` of the host's memory that the caller will take beside the run. `advice` names the
    /// caller's settings that make those and the batches smaller.
    #[doc(hidden)]
    pub fn reserve(mut self, bytes: u64, advice: &'static str) -> Self {
        self.settings.reserve = Reserve { bytes, advice };
        self
    }

    /// Sets where nodes wait that fit neither the device nor the host's memory; by default, in the cache.
    pub fn spill_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.spill_folder = Some(folder.into());
        self
    }

    setters! {
        /// Sets the bytes that the run may use; by default, what the device has.
        memory: u64,
        /// Sets the type that passes compute in.
        precision: Precision,
        /// Sets whether the backward pass computes the activations of each block again, in place of
        /// keeping them. That takes about a third more time and far less memory, and needs a model
        /// that uses [`Pass::recomputable`](crate::Pass::recomputable), as the built-in transformers do.
        recompute: bool,
        /// Sets where the optimizer keeps its state.
        optimizer_state: Placement,
        /// Sets whether a step with a NaN or infinite loss or gradient is skipped on all nodes, or,
        /// by default, ends the run.
        skip_non_finite: bool,
        /// Sets the number of simulated nodes.
        nodes: usize,
        /// Sets the seed of every random choice, and of parameters that are still uninitialised.
        seed: u64,
        /// Sets the examples that each node takes in a step.
        batch_size: usize,
        /// Sets whether only the fastest node takes [`batch_size`](Self::batch_size), and each other one
        /// what it computes in the same time.
        batch_by_speed: bool,
        /// Cuts each batch into this many equal parts, whose gradients are averaged.
        micro_batches: usize,
        /// Sets how a shared data set is dealt out to the nodes.
        partition: Partition,
        /// Sets whether each node reads its shard in a new order each epoch, or always in order.
        shuffle: bool,
        /// Scales a node's gradient down to this norm, taken over all its parameters.
        clip_norm: f64,
        /// Sets the schedule of the inner learning rate.
        schedule: Schedule,
        /// Sets the machines and network that simulated time follows from.
        cluster: Cluster,
        /// Records every this many steps (by default 10), besides evaluated steps and the last.
        log_every: u64,
        /// Evaluates every this many steps; with 0, the default, only at the end.
        eval_every: u64,
    }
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

    fn read(self, top: &mut Section) -> Self {
        for key in Self::KEYS {
            top.displaces(
                key,
                &Vec::from_iter(Self::KEYS.into_iter().filter(|other| *other != key)),
            );
        }
        let given: Vec<_> = Self::KEYS.into_iter().filter(|key| top.peek(key).is_some()).collect();
        if let [first, second, ..] = given[..] {
            top.refuse(second, format!("cannot be set together with `{first}`"));
        }
        let epochs = top.optional("epochs").map(Self::Epochs);
        let tokens = top.optional("tokens").map(Self::Tokens);
        match epochs.or(tokens).unwrap_or(self) {
            Self::Steps(steps) => Self::Steps(top.get("steps", steps)),
            other => {
                // It is a known key all the same.
                top.optional::<u64>("steps");
                other
            }
        }
    }

    fn check(self) -> Result<()> {
        match self {
            Self::Steps(steps) => check::at_least_one("steps", steps),
            Self::Tokens(tokens) => check::at_least_one("tokens", tokens),
            Self::Epochs(epochs) => {
                require(epochs.is_finite() && epochs > 0.0, "epochs", "above 0", epochs)
            }
        }
    }
}

fn up_to(most: usize) -> impl FnOnce(&str, usize) -> Result<()> {
    move |key, count| require((1..=most).contains(&count), key, format!("from 1 to {most}"), count)
}

fn read_partition(default: Partition, data: &mut Section, key: &'static str) -> Partition {
    let partitions = [
        ("iid", Partition::Iid),
        ("contiguous", Partition::Contiguous),
        ("dirichlet", Partition::Dirichlet(0.5)),
        ("clients", Partition::Clients),
    ];
    match data.choice_or(key, default, &partitions) {
        Partition::Dirichlet(alpha) => Partition::Dirichlet(data.get("alpha", alpha)),
        other => other,
    }
}

fn read_count_or_auto(
    default: Option<usize>,
    data: &mut Section,
    key: &'static str,
) -> Option<usize> {
    match data.get(key, default.map_or(Either::Second(Auto), Either::First)) {
        Either::First(count) => Some(count),
        Either::Second(Auto) => None,
    }
}

impl Settings {
    /// Reads the keys that lie in this table, which they may share with other parts of a run.
    pub fn read(&mut self, section: &mut Section) {
        let table = section.dotted("");
        *self = self.clone().read_settings_in(section, table.trim_end_matches('.'));
    }

    /// Reads `memory`, which every kind of run has.
    pub fn read_memory(top: &mut Section) -> Option<u64> {
        top.optional::<Quantity<Size>>("memory").map(|size| size.value as u64)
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
            spill_folder: _,
            reserve: _,
            recompute: _,
            nodes,
            seed,
            batch_size,
            batch_by_speed,
            micro_batches,
            precision,
            optimizer_state,
            skip_non_finite,
            partition,
            shuffle,
            clip_norm,
            schedule,
            cluster,
            real,
            log_every,
            eval_every,
        } = self;
        // A number that is chosen to fit the memory may differ on another device.
        let parts = micro_batches.map_or(Description::value("auto"), Description::value);
        Description::default()
            .part("data.micro_batches", parts)
            .with("nodes", nodes)
            .with("seed", seed)
            .with("precision", precision)
            .with("skip_non_finite", skip_non_finite)
            .with("data.batch_size", batch_size)
            .with("data.batch_by_speed", batch_by_speed)
            .part("data.partition", Description::value(format_args!("{partition:?}")))
            .with("data.shuffle", shuffle)
            .with("optimizer.state", optimizer_state)
            .with("optimizer.clip_norm", clip_norm)
            .with("schedule", schedule)
            .part("cluster", describe_cluster(cluster))
            .with("real.params", &real.as_ref().map(|real| real.size.layout.width()))
            .with("log.every", log_every)
            .with("eval.every", eval_every)
    }

    /// Which steps that are not finite the run goes on after.
    pub(crate) fn policy(&self) -> Policy {
        Policy { skips: self.skip_non_finite, scales_loss: self.precision == Precision::F16 }
    }

    /// The nodes that hold weights under this strategy: all, or the clients of one round.
    pub fn held_nodes(&self, strategy: &dyn Strategy) -> usize {
        strategy.cohort().map_or(self.nodes, |cohort| cohort.seats(self.nodes))
    }

    /// The operations of the largest batch, if those of an example are known.
    pub fn step_flops(&self, flops_per_example: Option<f64>) -> Option<f64> {
        flops_per_example.map(|flops| flops * self.batch_size.largest() as f64)
    }

    /// What a pipeline would carry in a step of so many micro-batches, if the model's layers are known.
    pub(super) fn stage_load(
        &self,
        layers: Option<Layers>,
        micro_batches: usize,
    ) -> Option<StageLoad> {
        let layers = layers?;
        let micro_batches = micro_batches.max(1);
        let examples = self.batch_size.largest() as f64 / micro_batches as f64;
        let example_bytes = layers.values_between as f64 * self.precision.dtype().size() as f64;
        Some(StageLoad { layers, micro_batches, message_bytes: examples * example_bytes })
    }

    /// If nothing says how long a step of so many operations takes, the operations in a second that are
    /// assumed: those of the usual card, or for a small model as many as fill the default step.
    pub fn assumed_speed(&self, step_flops: f64) -> Option<f64> {
        self.assumes_step_time.then(|| USUAL_SPEED.min(step_flops / longest_step(&self.cluster)))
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
        Self { nodes, ..self.clone() }.check_settings("")?;
        self.check_batches(strategy)?;
        self.cluster.check(nodes)
    }
}
