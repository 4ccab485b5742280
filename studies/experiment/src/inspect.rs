//! Describes a run without training it.

use std::collections::BTreeMap;

use burn::tensor::Device;
use manynode_base::Result;
use manynode_train::device::DeviceInfo;
use manynode_train::weights::Weights;
use manynode_train::workflow::Workflow;
use manynode_train::{Arrangement, Footprint, ModelSize, Sizing, World, strategy_memory};
use serde::Serialize;

use crate::job::Job;
use crate::plan::as_stored;
use crate::workflows::{Evolve, LeagueConfig, Rl, WorkflowConfig};
use crate::{Command, Config, Controls, Experiment, PROGRAM, Request, SavedRun, Source};

/// What `manynode inspect` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Every setting. Of a run that a program has made, those that it has recorded.
    pub settings: toml::Table,
    /// The values in the model's tensors, with running statistics. It is `None` for a program's run that
    /// has not saved its model yet.
    pub total_params: Option<usize>,
    /// What only a run of `train` has.
    #[serde(flatten)]
    pub training: Option<TrainingFacts>,
    /// The steps of its checkpoints.
    pub checkpoints: Vec<u64>,
}

/// The model, data and memory of a run of `train`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainingFacts {
    /// The parameters that are stepped and sent.
    pub trainable_params: usize,
    /// How many layers of each type have parameters.
    pub layers: BTreeMap<String, usize>,
    /// The size of the training set.
    pub train_examples: usize,
    /// The size of the validation set.
    pub validation_examples: usize,
    /// Weights, gradients and optimizer state.
    pub memory_per_node_bytes: u64,
    /// The same for all nodes, with the strategy's state.
    pub memory_bytes: u64,
    /// How the nodes would share the memory of the run's device, on this machine and now.
    pub arrangement: Option<Arrangement>,
    /// Or else why the run cannot start here.
    pub refusal: Option<String>,
}

impl Experiment {
    /// Describes the run, as `manynode inspect CONFIG` does. It reads the data, and trains nothing.
    pub fn inspect(&self) -> Result<Inspection> {
        self.0.inspect()
    }
}

impl Request {
    fn inspect(&self) -> Result<Inspection> {
        match self.command {
            Command::Train => self.inspect_training(),
            Command::Evolve => self.inspect_workflow::<Evolve>(),
            Command::Rl => self.inspect_workflow::<Rl>(),
            Command::League => self.inspect_workflow::<LeagueConfig>(),
        }
    }

    fn inspect_training(&self) -> Result<Inspection> {
        let config = Config::new(&self.source, &self.registry)?;
        let (job, run) = Job::miniature(&config)?;
        let size = as_stored(run.model_size, &config)?;
        let layout = &size.layout;
        let footprint = Footprint::new(
            config.held_nodes(),
            layout.width(),
            Some(layout),
            &config.optimizer,
            config.trainer.optimizer_state,
            World::of_process(),
        )
        .with_strategy(strategy_memory(
            &config.strategy,
            config.held_nodes(),
            layout,
            config.optimizer.clone(),
        ))
        .with_frozen_values(size.frozen_values, size.frozen_halves);
        let inspection = Inspection::new(config.resolved.clone(), Some(&run.workflow.weights()?));
        // The run would have the memory that its miniature holds.
        drop(run.workflow);
        let arrangement = arrangement(&config, &size, job.data.validation_examples);
        let training = TrainingFacts {
            trainable_params: layout.width(),
            layers: run.layers,
            train_examples: job.data.train_examples,
            validation_examples: job.data.validation_examples,
            memory_per_node_bytes: footprint.bytes_per_node(),
            memory_bytes: footprint.bytes(),
            refusal: arrangement.as_ref().err().map(ToString::to_string),
            arrangement: arrangement.ok(),
        };
        Ok(Inspection { training: Some(training), ..inspection })
    }

    fn inspect_workflow<Kind: WorkflowConfig>(&self) -> Result<Inspection> {
        let config = Kind::resolve(&self.source, &self.registry)?;
        let weights = config.start(Device::flex(), None)?.weights()?;
        Ok(Inspection::new(config.resolved, Some(&weights)))
    }
}

fn arrangement(
    config: &Config,
    size: &ModelSize,
    validation_examples: usize,
) -> Result<Arrangement> {
    let device = DeviceInfo::find(&config.device)?.open()?;
    let mut sizing =
        Sizing::new(size, &config.trainer, &config.strategy, &config.optimizer, &device);
    sizing.validation_examples = validation_examples;
    sizing.arrangement()
}

impl SavedRun {
    /// Describes it, as `manynode inspect DIR` does.
    pub fn inspect(&self) -> Result<Inspection> {
        let source = Source::of_run(&self.folder, &self.overrides)?;
        let command = source.kind_of_run();
        let is_from_program = source.command() == Some(PROGRAM);
        let request = Request::new(command, source, &self.registry, Controls::default());
        let saved_model = || self.folder.existing_model().ok().map(Weights::read).transpose();
        let mut inspection = if is_from_program {
            Inspection::new(self.folder.settings()?, saved_model()?.as_ref())
        } else if command != Command::Train
            && let Some(weights) = saved_model()?
        {
            // A league's model grows as it goes.
            Inspection::new(request.settings()?, Some(&weights))
        } else {
            request.inspect()?
        };
        inspection.checkpoints = self.folder.checkpoint_steps();
        Ok(inspection)
    }
}

impl Inspection {
    fn new(settings: toml::Table, model: Option<&Weights>) -> Self {
        let count = |model: &Weights| model.tensors.values().map(|it| it.num_elements()).sum();
        Self { settings, total_params: model.map(count), training: None, checkpoints: Vec::new() }
    }
}
