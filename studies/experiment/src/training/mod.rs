//! The settings of a training run.

mod clients;
pub(crate) mod init;
mod prices;

use std::path::PathBuf;
use std::sync::Arc;

use manynode_base::settings::{Section, Setting};
use manynode_base::{Error, Result, listener};
use manynode_strategies::Ddp;
use manynode_train::workflow::Summary;
use manynode_train::{
    Cluster, Optimizer, OptimizerDefaults, Partition, Placement, Precision, Sgd, Strategy,
    TrainerSettings,
};

use self::clients::Census;
use self::prices::Prices;
use crate::kinds::{DataConfig, ModelConfig, Standardisation};
use crate::registry::read_checked;
use crate::source::REAL;
use crate::{Command, Registry, Resolved, Source};

/// A file's run is evaluated along the way, which a program's is not unless it asks.
const EVAL_EVERY: u64 = 100;

/// A training run's settings, with what is kept of them in its folder.
pub type Config = Resolved<Training>;

/// A training run's settings. Their types are checked here, and their ranges by what they configure.
#[derive(Clone)]
pub struct Training {
    pub(crate) device: String,
    /// Those that belong to none of its parts.
    pub trainer: TrainerSettings,
    /// The keys of `[model]`.
    pub model: ModelConfig,
    pub(crate) init: Option<PathBuf>,
    pub(crate) data: DataConfig,
    pub(crate) standardisation: Option<Standardisation>,
    /// The file of `eval.choices`.
    pub(crate) choices: Option<PathBuf>,
    pub(crate) optimizer: Arc<dyn Optimizer>,
    /// The value of `strategy.kind`.
    pub strategy_name: &'static str,
    /// What `[strategy]` describes.
    pub strategy: Arc<dyn Strategy>,
    pub(crate) prices: Prices,
    /// The run that it stands in for, under its own strategy.
    pub(crate) real_run: Option<Arc<Config>>,
}

/// The keys of `[real]`, which are read as those of a plan once all others are known.
struct RealKeys(toml::Table);

impl Setting for RealKeys {
    fn expected() -> String {
        "a table, as in `real.plan = FILE` or `real.params = 1e9`".into()
    }

    fn from_toml(value: &toml::Value) -> Option<Self> {
        value.as_table().cloned().map(Self)
    }

    fn to_toml(&self) -> toml::Value {
        self.0.clone().into()
    }
}

impl Config {
    /// Reads the settings of one run.
    pub fn new(source: &Source, registry: &Registry) -> Result<Self> {
        Ok(Self::compared(std::slice::from_ref(source), registry)?.remove(0))
    }

    /// The settings of runs that are compared. A key is unknown only if none of them has it.
    pub fn compared(sources: &[Source], registry: &Registry) -> Result<Vec<Self>> {
        let mut census = Census::new(registry);
        let complete = |source: &Source| census.complete(source.with_implied()?);
        let sources: Vec<_> = sources.iter().map(complete).collect::<Result<_>>()?;
        let configs = Self::several(&sources, Command::Train, |top| Training::read(top, registry))?;
        let timed = |(config, source): (Self, &Source)| config.with_real_clock(source, registry);
        configs.into_iter().zip(&sources).map(timed).collect()
    }

    /// The error for a key that this run does not have, which lists those that it has.
    pub fn unknown_key(&self, key: &str, value: &str, registry: &Registry) -> Error {
        let source = Source::of_settings(self.resolved.clone()).with(&format!("{key}={value}"));
        let error = source.and_then(|source| Self::new(&source, registry)).err();
        error.unwrap_or_else(|| Error::setting(key, "is not a setting"))
    }
}

impl Training {
    fn read(top: &mut Section, registry: &Registry) -> Self {
        let device = top.get("device", "auto".to_owned());
        let mut trainer = TrainerSettings::default();
        trainer.eval_every = EVAL_EVERY;
        trainer.read(top);

        let default_model = if has_tokens(top) { "gpt" } else { "mlp" };
        let mut init = None;
        let model = top.section("model", |section| {
            let model = registry.read_model(section, default_model);
            init = section.optional("init");
            model
        });
        let (data, standardisation) = top.section("data", |section| {
            let data = registry.read_data(section, &model);
            trainer.read(section);
            (data, Standardisation::read(section))
        });
        let defaults = OptimizerDefaults::default().needing_muon(registry.needed_muon(top));
        let mut inner = top.section("optimizer", |section| {
            let inner = defaults.read(section);
            trainer.read(section);
            inner
        });
        top.section("schedule", |section| trainer.read(section));
        let (strategy_name, strategy) = top
            .section("strategy", |section| registry.read_strategy(section, "diloco", &mut inner));
        for table in ["cluster", "log"] {
            top.section(table, |section| trainer.read(section));
        }
        let choices = top.section("eval", |section| {
            trainer.read(section);
            section.optional("choices")
        });
        top.optional::<RealKeys>(REAL);
        let prices = top.section("price", |section| read_checked(&Prices::default(), section));
        top.keep_error(prices.check_for(trainer.nodes));
        Self {
            device,
            trainer,
            model,
            init,
            data,
            standardisation,
            choices,
            optimizer: inner.optimizer,
            strategy_name,
            strategy,
            prices,
            real_run: None,
        }
    }

    /// The nodes that hold weights: all, or the clients of one round.
    pub fn held_nodes(&self) -> usize {
        self.trainer.held_nodes(&*self.strategy)
    }

    /// Says what is wrong with a run that has ended nonetheless.
    pub fn warn_about(&self, summary: &Summary) {
        let Summary { skipped_steps, steps, .. } = summary;
        if *skipped_steps > 0 && self.trainer.skip_non_finite {
            listener::warn(format!(
                "{skipped_steps} of {steps} steps were not finite, and were skipped"
            ));
        }
        if summary.val_loss.is_some_and(|loss| !loss.is_finite()) {
            listener::warn("the validation loss is NaN or infinite");
        }
    }

    /// The settings of the smallest run that holds the model, for looking at it.
    pub(crate) fn for_one_node(&self) -> Self {
        let mut trainer = self.trainer.clone();
        trainer.nodes = 1;
        trainer.batch_size = trainer.batch_size.largest().into();
        if trainer.partition == Partition::Clients {
            trainer.partition = Partition::Iid;
        }
        trainer.precision = Precision::F32;
        trainer.memory = None;
        trainer.cluster = Cluster::default();
        trainer.real = None;
        trainer.micro_batches = None;
        trainer.optimizer_state = Placement::Device;
        // It takes no step, so no optimizer state should count against memory.
        let optimizer = Arc::new(Sgd::new(0.0));
        Self { trainer, optimizer, strategy: Arc::new(Ddp::new()), ..self.clone() }
    }
}

/// Whether the data that was asked for is tokens, which decides the default model.
fn has_tokens(top: &Section) -> bool {
    let kind = top.peek("data.kind").and_then(|kind| kind.as_str()).unwrap_or_default();
    ["text", "tokens"].contains(&kind.to_lowercase().as_str()) || top.peek("data.vocab").is_some()
}
