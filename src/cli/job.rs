//! Joins a built-in model to its data, and hides which pair it is from the commands.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::Device;
use manynode::data::{self, Loaded, Schema, Table, Windows};
use manynode::models::{Cnn, Gpt, Llama};
use manynode::{Dataset, DeviceInfo, Error, Model, Result, Trainer, Weights};
use manynode_engine::device::{gpu_memory, is_cpu};
use manynode_engine::{Footprint, Inside, world};
use manynode_report::AnyRun;
use serde::{Deserialize, Serialize};

use super::config::{Config, DataConfig, Length, ModelConfig};
use super::output;

/// The examples in a synthetic pool, unless the nodes' batches need more.
const SYNTHETIC_POOL: usize = 4096;

/// Data on a device, from which runs can be started.
pub(super) struct Job {
    pub(super) device_info: DeviceInfo,
    device: Device,
    data: Data,
    pub(super) schema: Schema,
    pub(super) checksum: u32,
    /// In the training and the validation set.
    pub(super) examples: [usize; 2],
}

enum Data {
    Table(Sets<Table>),
    Windows(Sets<Windows>),
}

type Sets<D> = (Arc<D>, Option<Arc<D>>);

/// What is saved beside a model's tensors, so that it can be used without its run.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ModelNote {
    pub(super) model: toml::Table,
    pub(super) data: Schema,
}

/// Finds and starts a device, and says so if it only imitates a GPU.
pub(super) fn open_device(name: &str) -> Result<(DeviceInfo, Device)> {
    let info = DeviceInfo::find_in_turn(name, world::rank_on_machine())?;
    if info.is_software {
        output::note(format!(
            "note: {} is a software adapter ({}), far slower than `cpu`",
            info.name, info.model
        ));
    }
    let device = info.open()?;
    if !is_cpu(&device) && !info.is_software && gpu_memory(&device).is_none() {
        output::note(format!(
            "note: this build cannot ask {} for its memory, or use its tensor cores; build with `--features vulkan` (`metal` on a Mac), or set `memory`",
            info.name
        ));
    }
    Ok((info, device))
}

impl ModelNote {
    /// What differs between two models in a way that the shapes of their tensors do not show.
    pub(super) fn clash(&self, other: &Self) -> Option<&'static str> {
        fn differ<T: PartialEq>(first: &[T], second: &[T]) -> bool {
            !first.is_empty() && !second.is_empty() && first != second
        }
        let setting =
            |key| self.model.get(key).zip(other.model.get(key)).is_some_and(|(a, b)| a != b);
        let clashes = [
            ("labels", differ(&self.data.labels, &other.data.labels)),
            ("characters", differ(&self.data.vocabulary, &other.data.vocabulary)),
            ("columns", differ(&self.data.features, &other.data.features)),
            ("`model.heads`", setting("heads")),
            ("`model.activation`", setting("activation")),
            ("`model.rope_theta`", setting("rope_theta")),
            ("`model.norm_eps`", setting("norm_eps")),
        ];
        clashes.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }

    pub(super) fn standardises_like(&self, other: &Self) -> bool {
        (&self.data.mean, &self.data.deviation) == (&other.data.mean, &other.data.deviation)
    }

    pub(super) fn of(weights: &Weights) -> Option<Self> {
        serde_json::from_str(weights.note.as_deref()?).ok()
    }
}

impl Job {
    pub(super) fn load(config: &Config) -> Result<Self> {
        let (info, device) = open_device(&config.device)?;
        let pool = SYNTHETIC_POOL.max(
            config.nodes.min(manynode::Rows::MAX_ROWS).saturating_mul(config.batching.batch_size),
        );
        let context = match config.model.context() {
            Some(context) => context,
            None if matches!(config.data, DataConfig::Text { .. } | DataConfig::Tokens { .. }) => {
                return Err(mismatch());
            }
            None => 0,
        };
        let table = |loaded: Loaded<Table>| Self::new(&info, &device, loaded, Data::Table);
        let windows = |loaded: Loaded<Windows>| Self::new(&info, &device, loaded, Data::Windows);
        Ok(match &config.data {
            DataConfig::Digits { validation } => table(data::digits(*validation, &device)?),
            DataConfig::Csv(csv) => table(csv.load(&device)?),
            DataConfig::Idx { path, validation } => {
                table(data::read_idx(path, validation.as_ref(), &device)?)
            }
            DataConfig::SyntheticClasses { features, classes, validation } => {
                table(data::synthetic_classes(pool, *features, *classes, *validation, &device)?)
            }
            DataConfig::Text { path, validation } => {
                windows(data::read_characters(path, validation, context, &device)?)
            }
            DataConfig::Tokens { path, kind, vocab, validation } => {
                windows(data::read_tokens(path, *kind, *vocab, validation, context, &device)?)
            }
            DataConfig::SyntheticTokens { vocab, validation } => {
                windows(data::synthetic_tokens(pool, *vocab, context, *validation, &device)?)
            }
        })
    }

    fn new<D: Dataset>(
        info: &DeviceInfo,
        device: &Device,
        loaded: Loaded<D>,
        wrap: fn(Sets<D>) -> Data,
    ) -> Self {
        let Loaded { train, validation, schema, checksum, notes, .. } = loaded;
        notes.iter().for_each(|note| output::note(format!("note: {note}")));
        let examples = [train.examples(), validation.as_ref().map_or(0, D::examples)];
        let data = wrap((Arc::new(train), validation.map(Arc::new)));
        Self { device_info: info.clone(), device: device.clone(), data, schema, checksum, examples }
    }

    /// Reads a model's file, and refuses one that means something else than this run's model.
    pub(super) fn read_weights(&self, path: &Path, config: &Config) -> Result<Weights> {
        let weights = Weights::read(path)?;
        match ModelNote::of(&weights).and_then(|theirs| theirs.clash(&self.note(config))) {
            Some(what) => {
                Err(Error::input(path, format!("was trained with other {what} than this run has")))
            }
            None => Ok(weights),
        }
    }

    pub(super) fn note(&self, config: &Config) -> ModelNote {
        let mut model = config.resolved["model"].as_table().cloned().unwrap_or_default();
        model.remove("init");
        ModelNote { model, data: self.schema.clone() }
    }

    /// Gives the validation inputs the form in which a model with this schema was trained.
    pub(super) fn standardise_as(
        &mut self,
        schema: &Schema,
    ) -> std::result::Result<(), &'static str> {
        if schema.features != self.schema.features || schema.mean.len() != self.schema.mean.len() {
            return Err("was trained on other columns, or with another `data.normalize`");
        }
        if let Data::Table((_, Some(table))) = &mut self.data
            && (&schema.mean, &schema.deviation) != (&self.schema.mean, &self.schema.deviation)
        {
            *table = Arc::new(table.restandardised(&self.schema, schema, &self.device));
        }
        Ok(())
    }

    /// Sets up a run from its first step, which checks every setting.
    pub(super) fn start_anew(&self, config: &Config) -> Result<Box<dyn AnyRun>> {
        let Some(path) = &config.init else { return self.start(config, None) };
        let weights = self.read_weights(path, config)?;
        if ModelNote::of(&weights)
            .is_some_and(|theirs| !theirs.standardises_like(&self.note(config)))
        {
            output::note(format!(
                "note: {} was trained on inputs that were standardised by other rows",
                path.display()
            ));
        }
        self.start(config, Some(weights))
    }

    /// Sets up a run, whose model starts from `weights` or else from the seed.
    pub(super) fn start(
        &self,
        config: &Config,
        weights: Option<Weights>,
    ) -> Result<Box<dyn AnyRun>> {
        let (Schema { inputs, outputs, image, .. }, device) = (&self.schema, &self.device);
        // The trainer moves the model to the device, once it has seen that each tensor fits there.
        let host = &Device::flex();
        // The model itself may be too large to make.
        let require_room = |params: usize| {
            let nodes = config.nodes.min(manynode::Rows::MAX_ROWS);
            Footprint::new(nodes, params, &config.optimizer, config.placement, &config.strategy)
                .require_room(0, config.memory, device)
        };
        match (config.model.clone(), &self.data) {
            (ModelConfig::Mlp(mut mlp), Data::Table(sets)) => {
                (mlp.inputs, mlp.outputs) = (*inputs, *outputs);
                require_room(mlp.params()?)?;
                self.begin(
                    config,
                    mlp.init(config.seed, host)?,
                    weights,
                    |it, weights| weights.load_into(it),
                    sets,
                )
            }
            (ModelConfig::Cnn(mut cnn), Data::Table(sets)) => {
                let side = inputs.isqrt();
                let square = (side * side == *inputs).then_some([1, side, side]);
                let no_image = || {
                    Error::setting(
                        "model.kind",
                        format!(
                            "can be \"cnn\" only for images, and {inputs} features are no square"
                        ),
                    )
                };
                (cnn.image, cnn.outputs) = (image.or(square).ok_or_else(no_image)?, *outputs);
                require_room(cnn.params()?)?;
                self.begin(config, cnn.init(config.seed, host)?, weights, Cnn::load, sets)
            }
            (ModelConfig::Gpt(mut gpt), Data::Windows(sets)) => {
                gpt.vocab = *outputs;
                require_room(gpt.params()?)?;
                self.begin(config, gpt.init(config.seed, host)?, weights, Gpt::load, sets)
            }
            (ModelConfig::Llama(mut llama), Data::Windows(sets)) => {
                llama.vocab = *outputs;
                require_room(llama.params()?)?;
                self.begin(config, llama.init(config.seed, host)?, weights, Llama::load, sets)
            }
            _ => Err(mismatch()),
        }
    }

    fn begin<M: Model, D: Dataset<Batch = M::Batch> + 'static>(
        &self,
        config: &Config,
        mut model: M,
        weights: Option<Weights>,
        load: fn(M, Weights) -> Result<M>,
        (train, validation): &Sets<D>,
    ) -> Result<Box<dyn AnyRun>> {
        if let Some(weights) = weights {
            model = load(model, weights)?;
        }
        let mut trainer = Trainer::new(model, train.clone(), config.strategy.clone())
            .device(&self.device)
            .nodes(config.nodes)
            .seed(config.seed)
            .precision(config.precision)
            .recompute(config.recompute)
            .skip_non_finite(config.skip_non_finite)
            .partition(config.batching.partition)
            .shuffle(config.batching.shuffle)
            .batch_size(config.batching.batch_size)
            .optimizer(config.optimizer.clone())
            .optimizer_state(config.placement)
            .schedule(config.schedule)
            .cluster(config.cluster.clone())
            .log_every(config.log_every)
            .eval_every(config.eval_every);
        trainer = match config.length {
            Length::Steps(steps) => trainer.steps(steps),
            Length::Epochs(epochs) => trainer.epochs(epochs),
        };
        trainer = match config.batching.micro_batches {
            Some(parts) => trainer.micro_batches(parts),
            None => trainer.auto_micro_batches(),
        };
        trainer = validation.iter().cloned().fold(trainer, Trainer::validation);
        trainer = config.clip_norm.into_iter().fold(trainer, Trainer::clip_norm);
        trainer = config.memory.into_iter().fold(trainer, Trainer::memory);
        Ok(Box::new(Inside(trainer.start()?)))
    }
}

fn mismatch() -> Error {
    let pairs = "\"gpt\" and \"llama\" go with text, tokens or synthetic, and \"mlp\" and \"cnn\" with digits, csv, idx or synthetic";
    Error::setting("model.kind", format!("does not fit `data.kind`: {pairs}"))
}
