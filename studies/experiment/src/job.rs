//! Joins a model to its data and device.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use burn::tensor::Device;
use manynode_base::settings::table::{lookup, merge, nest};
use manynode_base::{Error, Result, listener};
use manynode_cluster::{longest_step, needs_step_flops};
use manynode_comm::World;
use manynode_data::{DataRequest, Questions, Tokenizer};
use manynode_models::decoder::merge_adapters;
use manynode_store::{OutputFolder, RunWriter};
use manynode_train::device::{DeviceInfo, gpu_memory, is_cpu};
use manynode_train::weights::Weights;
use manynode_train::{Evaluation, Precision, Rows, TrainingRun};

use crate::data_paths;
use crate::heritage::Heritage;
use crate::initial_weights::read_weights;
use crate::kinds::{Data, Setup};
use crate::model_note::ModelNote;
use crate::questions::Examinee;
use crate::training::{Config, Training, init};

/// The name under which a run's identity has the checksum of its data.
pub const DATA_CHECKSUM: &str = "checksum of the data";

const CHOICES: &str = "eval.choices";

/// Data on a device, from which runs can be started.
pub struct Job {
    /// The device that it lies on.
    pub device_info: DeviceInfo,
    pub(crate) device: Device,
    /// The training and validation sets.
    pub data: Data,
    /// Those of `eval.choices`.
    questions: Option<Arc<Questions>>,
    /// Known once `model.init` has been read, or else recalled from the folder of a run that is resumed.
    heritage: OnceLock<Option<Heritage>>,
}

/// The job that was loaded last, with its [`Job::key`]. Most runs of a study share it.
#[derive(Default)]
pub struct LastJob(Option<(String, Job)>);

impl LastJob {
    /// That of this run, which `load` makes unless it is the last one.
    pub fn get(&mut self, config: &Config, load: fn(&Training) -> Result<Job>) -> Result<&Job> {
        let key = Job::key(config);
        // The old data is given up before the new is loaded.
        let kept = self.0.take().filter(|(last, _)| *last == key);
        let job = kept.map_or_else(|| load(config), |(_, job)| Ok(job))?;
        Ok(&self.0.insert((key, job)).1)
    }
}

/// Finds and starts a device, and says so if it only imitates a GPU.
pub fn open_device(name: &str) -> Result<(DeviceInfo, Device)> {
    let info = DeviceInfo::find_in_turn(name, World::of_process().rank_on_machine())?;
    if info.is_software {
        listener::note(format!(
            "{} is a software adapter ({}), far slower than `cpu`",
            info.name, info.model
        ));
    }
    let device = info.open()?;
    if !is_cpu(&device) && !info.is_software && gpu_memory(&device).is_none() {
        listener::note(format!(
            "{} does not say how much memory it has, so only the setting `memory` limits the run",
            info.name
        ));
    }
    Ok((info, device))
}

impl Job {
    /// Opens the run's device, and loads its data.
    pub fn load(config: &Training) -> Result<Self> {
        let job = Self::load_quietly(config)?;
        job.data.notes.iter().for_each(listener::note);
        job.data.warnings.iter().for_each(listener::warn);
        Ok(job)
    }

    /// The same for looking at the data, whatever the run's device.
    pub fn load_on_cpu(config: &Training) -> Result<Self> {
        Self::load(&Training { device: "cpu".into(), ..config.clone() })
    }

    /// As [`load`](Self::load), without the reader's remarks.
    pub fn load_quietly(config: &Training) -> Result<Self> {
        let (device_info, device) = open_device(&config.device)?;
        let nodes = config.trainer.nodes.min(Rows::MAX_ROWS);
        let examples_per_step = config.trainer.batches().total(nodes);
        let request = DataRequest::new(&device, config.model.context(), examples_per_step);
        let mut data = config.data.load(&request)?;
        data.fit_to(&config.model);
        if let Some(standardisation) = &config.standardisation {
            data.standardise(standardisation, &device)?;
        }
        let examinee = Examinee {
            model: &config.model,
            tokenizer: data.tokenizer.as_ref(),
            vocab: data.schema.outputs,
            context: None,
        };
        let questions = config.choices.as_ref().map(|file| examinee.read(CHOICES, file));
        let questions = questions.transpose()?.map(Arc::new);
        data.notes.extend(questions.as_ref().and_then(|it| it.note.clone()));
        Ok(Self { device_info, device, data, questions, heritage: OnceLock::new() })
    }

    /// The settings that a job follows from. Runs with the same key can share one.
    pub fn key(config: &Config) -> String {
        let mut deciding = config.resolved.clone();
        // Data that is made, not read, may follow from the number of nodes.
        let is_read = !data_paths::trained_on(&deciding).is_empty();
        deciding.retain(|key, _| {
            ["device", "data", "model"].contains(&key) || (key == "nodes" && !is_read)
        });
        format!("{deciding}{}", config.text(CHOICES).unwrap_or_default())
    }

    /// Loads the data on the CPU, and sets up one node with the model, for looking at them.
    pub(crate) fn miniature(config: &Training) -> Result<(Self, TrainingRun)> {
        let job = Self::load_on_cpu(config)?;
        let run = job.start(&config.for_one_node(), None)?;
        Ok((job, run))
    }

    /// Reads a model's file, and refuses one that means something else than this run's model.
    pub(crate) fn read_weights(&self, path: &Path, config: &Config) -> Result<Weights> {
        let weights = read_weights(path)?;
        init::require_tokenizer(&weights, &self.data.schema)?;
        match ModelNote::of(&weights).and_then(|theirs| theirs.clash(&self.note(config))) {
            Some(what) => {
                Err(Error::input(path, format!("was trained with other {what} than this run has")))
            }
            None => Ok(weights),
        }
    }

    pub(crate) fn note(&self, config: &Config) -> ModelNote {
        let mut model = config.resolved["model"].as_table().cloned().unwrap_or_default();
        model.remove("init");
        let files = self.data.tokenizer.iter().flat_map(Tokenizer::files);
        let as_text =
            |(name, bytes): (String, Vec<u8>)| Some((name, String::from_utf8(bytes).ok()?));
        let is_of_tokens =
            lookup(&config.resolved, "data.kind").and_then(|it| it.as_str()) == Some("tokens");
        let tokenizer_files = files.filter_map(as_text).collect();
        ModelNote {
            model,
            data: self.data.schema.clone(),
            tokenizer_files,
            base: self.heritage().map(|heritage| heritage.base.clone()),
            // That of token files depends on their width, and the model's file must not.
            data_checksum: (!is_of_tokens).then(|| self.data_checksum()),
        }
    }

    /// Whether its device is a card on which `bf16` is several times as fast as `f32`.
    pub fn prefers_bf16(&self) -> bool {
        self.device_info.name.starts_with("cuda") && Precision::Bf16.is_on(&self.device)
    }

    /// As an identity has it.
    pub fn data_checksum(&self) -> String {
        format!("{:08x}", self.data.checksum)
    }

    fn heritage(&self) -> Option<&Heritage> {
        self.heritage.get()?.as_ref()
    }

    /// For a run that goes on without reading `model.init` again.
    pub(crate) fn recall_heritage(&self, folder: &OutputFolder) {
        self.heritage.get_or_init(|| folder.heritage().and_then(Heritage::from_weights));
    }

    /// Adds what is known only once the data has been read and the run set up.
    pub fn add_identity(&self, writer: &mut RunWriter, config: &Config, run: &TrainingRun) {
        let parts = run.micro_batches;
        merge(&mut writer.settings, nest("data.micro_batches", (parts as i64).into()));
        let settings = &mut writer.identity.settings;
        settings.insert("data.micro_batches".into(), parts.to_string());
        settings.insert(DATA_CHECKSUM.into(), self.data_checksum());
        if let Some(checksum) = self.questions.as_deref().map(Questions::checksum) {
            settings.insert(format!("checksum of {CHOICES}"), format!("{checksum:08x}"));
        }
        writer.identity.description = run.workflow.describe();
        if config.trainer.micro_batches.is_none() {
            // A resume takes the number from the folder's settings, and so no longer says "auto".
            writer.identity.description = run.workflow.describe().without("data.micro_batches");
        }
        writer.model_note = serde_json::to_string(&self.note(config)).ok();
        if let Some(scale) = self.data.schema.target_scale.clone() {
            writer.convert_model = Some(Box::new(move |weights| scale.fold_into(weights)));
        } else if let Some(heritage) = self.heritage().cloned() {
            writer.heritage = Some(heritage.to_weights());
            writer.convert_model = Some(Box::new(move |weights| heritage.complete(weights)));
        }
        // A large model's step takes longer than the default, and the folder says what was charged.
        let cluster = &config.trainer.cluster;
        let seconds = run.step_seconds;
        if !needs_step_flops(cluster) && seconds != longest_step(cluster) {
            let time = toml::Value::from(format!("{seconds} s"));
            writer.identity.settings.insert("cluster.step_time".into(), time.to_string());
            merge(&mut writer.settings, nest("cluster.step_time", time));
        }
    }

    /// Sets up a run from its first step, which checks every setting.
    pub fn start_anew(&self, config: &Config) -> Result<TrainingRun> {
        let setup = Setup { evaluates_start: config.init.is_some(), ..self.setup(config) };
        let run = self.start_from_init(config, setup)?;
        if let Some(warning) = config.trainer.schedule.warning(run.workflow.steps_in_all()) {
            listener::warn(warning);
        }
        Ok(run)
    }

    /// The same without what many trials would repeat, or not be judged by: a warning about the schedule,
    /// the evaluation at step 0, and `eval.choices`.
    pub fn start_trial(&self, config: &Config) -> Result<TrainingRun> {
        self.start_from_init(config, Setup { questions: None, ..self.setup(config) })
    }

    fn start_from_init(&self, config: &Config, setup: Setup) -> Result<TrainingRun> {
        let weights = config.init.as_ref().map(|path| self.initial_weights(path, config));
        config.model.kind.start(&self.data, weights.transpose()?, setup)
    }

    /// The weights at `path`, as a run starts from them.
    pub(crate) fn initial_weights(&self, path: &Path, config: &Config) -> Result<Weights> {
        let mut weights = self.read_weights(path, config)?;
        if self.heritage.get().is_none() {
            let heritage = Heritage::of(config, &weights, self.data.tokenizer.as_ref())?;
            self.heritage.get_or_init(|| heritage);
        }
        let ours = self.note(config);
        let theirs = ModelNote::of(&weights);
        // Adapters are trained on only by a run that has the same ones.
        if let Some(lora) = theirs.as_ref().and_then(ModelNote::lora)
            && ours.lora().as_ref() != Some(&lora)
        {
            merge_adapters(&lora, &mut weights)?;
        }
        if theirs.is_some_and(|theirs| theirs.data.mean.is_empty() != ours.data.mean.is_empty()) {
            return Err(Error::input(
                path,
                "was trained with another `data.normalize` than this run has",
            ));
        }
        Ok(weights)
    }

    /// Sets up a run, whose model starts from `weights` or else from the seed.
    pub fn start(&self, config: &Training, weights: Option<Weights>) -> Result<TrainingRun> {
        config.model.kind.start(&self.data, weights, self.setup(config))
    }

    /// Scores these weights on the validation set.
    pub(crate) fn evaluate(&self, config: &Training, weights: Weights) -> Result<Evaluation> {
        config.model.kind.evaluate(&self.data, weights, self.setup(config))
    }

    fn setup<'a>(&'a self, config: &'a Training) -> Setup<'a> {
        Setup {
            settings: &config.trainer,
            strategy: &config.strategy,
            optimizer: &config.optimizer,
            device: &self.device,
            questions: self.questions.clone(),
            evaluates_start: false,
        }
    }
}
