//! Joins a model to its data and device.

use std::path::Path;

use burn::tensor::Device;
use manynode_engine::device::{DeviceInfo, gpu_memory, is_cpu};
use manynode_engine::weights::Weights;
use manynode_engine::{Error, Result, Rows, world};
use manynode_runs::AnyRun;
use manynode_tasks::data::{DataRequest, Schema};
use serde::{Deserialize, Serialize};

use super::config::{Config, Data, Setup, Training};
use super::output;

/// Data on a device, from which runs can be started.
pub(super) struct Job {
    pub(super) device_info: DeviceInfo,
    pub(super) device: Device,
    /// The training and validation sets.
    pub(super) data: Data,
}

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
    /// Opens the run's device, and loads its data.
    pub(super) fn load(config: &Training) -> Result<Self> {
        let (device_info, device) = open_device(&config.device)?;
        let nodes = config.trainer.nodes.min(Rows::MAX_ROWS);
        let examples_per_step = nodes.saturating_mul(config.trainer.batch_size);
        let request = DataRequest::new(&device, config.model.context(), examples_per_step);
        let data = config.data.load(&request)?;
        data.notes.iter().for_each(|note| output::note(format!("note: {note}")));
        Ok(Self { device_info, device, data })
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
        ModelNote { model, data: self.data.schema.clone() }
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
        config: &Training,
        weights: Option<Weights>,
    ) -> Result<Box<dyn AnyRun>> {
        let setup = Setup {
            settings: &config.trainer,
            strategy: &config.strategy,
            optimizer: &config.optimizer,
            device: &self.device,
        };
        config.model.start(&self.data, weights, setup)
    }
}
