use std::path::PathBuf;
use std::sync::Arc;

use manynode::strategies::Ddp;
use manynode::{Cluster, Optimizer, Placement, Precision, Result, Schedule, Sgd, Strategy};

use super::data::Batching;
use super::{DataConfig, ModelConfig, Settings, Source, cluster, data, model, optimizer, strategy};
use manynode_engine::settings::Section;
use manynode_engine::settings::{Quantity, Size};

pub(in crate::cli) type Config = Settings<Training>;

/// A training run's settings. Their types are checked here, and their ranges by what they configure.
pub(in crate::cli) struct Training {
    pub(in crate::cli) device: String,
    pub(in crate::cli) nodes: usize,
    pub(in crate::cli) length: Length,
    pub(in crate::cli) seed: u64,
    pub(in crate::cli) precision: Precision,
    pub(in crate::cli) recompute: bool,
    pub(in crate::cli) skip_non_finite: bool,
    pub(in crate::cli) memory: Option<u64>,
    pub(in crate::cli) model: ModelConfig,
    pub(in crate::cli) init: Option<PathBuf>,
    pub(in crate::cli) data: DataConfig,
    pub(in crate::cli) batching: Batching,
    pub(in crate::cli) optimizer: Arc<dyn Optimizer>,
    pub(in crate::cli) placement: Placement,
    pub(in crate::cli) clip_norm: Option<f64>,
    pub(in crate::cli) schedule: Schedule,
    pub(in crate::cli) strategy_name: &'static str,
    pub(in crate::cli) strategy: Arc<dyn Strategy>,
    pub(in crate::cli) cluster: Cluster,
    pub(in crate::cli) log_every: u64,
    pub(in crate::cli) eval_every: u64,
}

#[derive(Clone, Copy)]
pub(in crate::cli) enum Length {
    Steps(u64),
    Epochs(f64),
}

impl Config {
    pub(in crate::cli) fn new(source: &Source) -> Result<Self> {
        Self::one(source, "train", Training::read)
    }

    /// The settings of runs that are compared. A key is unknown only if none of them has it.
    pub(in crate::cli) fn compared(sources: &[Source]) -> Result<Vec<Self>> {
        Self::several(sources, "train", Training::read)
    }
}

impl Training {
    /// Turns them into the settings of the smallest run that holds the model, for looking at it.
    pub(in crate::cli) fn for_one_node(&mut self) {
        (self.nodes, self.precision, self.memory) = (1, Precision::F32, None);
        (self.strategy, self.cluster) = (Arc::new(Ddp::new()), Cluster::default());
        (self.batching.micro_batches, self.placement) = (None, Placement::Device);
        // It takes no step, so no optimizer state should count against memory.
        self.optimizer = Arc::new(Sgd::new(0.0));
    }

    fn read(top: &mut Section) -> Self {
        let device = top.get("device", "auto".to_owned());
        let nodes = top.get("nodes", 4);
        let length = read_length(top);
        let seed = top.get("seed", 0);
        let precision = optimizer::precision(top, "precision");
        let recompute = top.optional("recompute").unwrap_or(false);
        let skip_non_finite =
            top.choice("on_non_finite", "stop", &[("stop", false), ("skip", true)]);
        let memory = top.optional::<Quantity<Size>>("memory").map(|size| size.value as u64);

        let has_tokens = data::has_tokens(top);
        let (model, init) = top.section("model", |section| model::read(section, has_tokens));
        let (data, batching) = top.section("data", |section| data::read(section, &model));
        let is_muloco = strategy::is_muloco(top);
        let (mut inner, placement, clip_norm) = top.section("optimizer", |section| {
            (
                optimizer::inner(section, is_muloco),
                optimizer::placement(section),
                section.optional("clip_norm"),
            )
        });
        let schedule = top.section("schedule", |section| optimizer::schedule(section, "constant"));
        let (strategy_name, strategy) =
            top.section("strategy", |section| strategy::read(section, "diloco", &mut inner));
        let cluster = top.section("cluster", |section| cluster::read(section, nodes, "100 ms"));
        let log_every = top.section("log", |section| section.get("every", 10));
        let eval_every = top.section("eval", |section| section.get("every", 100));
        Self {
            device,
            nodes,
            length,
            seed,
            precision,
            recompute,
            skip_non_finite,
            memory,
            model,
            init,
            data,
            batching,
            optimizer: inner.optimizer,
            clip_norm,
            schedule,
            strategy_name,
            strategy,
            cluster,
            log_every,
            eval_every,
            placement,
        }
    }
}

fn read_length(top: &mut Section) -> Length {
    match top.optional("epochs") {
        Some(epochs) => {
            if top.optional::<u64>("steps").is_some() {
                top.refuse("epochs", "cannot be set together with `steps`");
            }
            Length::Epochs(epochs)
        }
        None => Length::Steps(top.get("steps", 600)),
    }
}
