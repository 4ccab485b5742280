//! A model of any kind, with its type hidden.

use std::any::Any;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use manynode_base::{Error, Result};
use manynode_data::{Questions, Schema};
use manynode_models::decoder::score_choices;
use manynode_models::{Decoder, Family, ModelKind, Sampling};
use manynode_train::weights::Weights;
use manynode_train::{
    Evaluation, Footprint, Model, Optimizer, Run, Strategy, Trainer, TrainerSettings, TrainingRun,
    World, internals, require_bindable,
};

use super::data::Data;

/// The settings of `[model]` that belong to its kind. Its sizes at both ends come from the data.
#[derive(Clone)]
pub struct ModelConfig {
    pub(crate) kind: Arc<dyn AnyKind>,
}

/// What a run needs besides its model and data.
pub(crate) struct Setup<'a> {
    pub(crate) settings: &'a TrainerSettings,
    pub(crate) strategy: &'a Arc<dyn Strategy>,
    pub(crate) optimizer: &'a Arc<dyn Optimizer>,
    pub(crate) device: &'a Device,
    /// What every evaluation asks the model.
    pub(crate) questions: Option<Arc<Questions>>,
    /// Whether the model is evaluated before the first step.
    pub(crate) evaluates_start: bool,
}

/// A model on its device, outside any run.
pub(crate) struct Built {
    pub(crate) generate: Generator,
    /// The same model, if it is of this type.
    pub(crate) decoder: Option<Decoder>,
}

/// Continues a prompt by at most this many tokens.
type Generator = Box<dyn Fn(&[u32], usize, &Sampling) -> Result<Vec<u32>> + Send + Sync>;

/// What is done with a model whose type is not known.
pub(crate) trait AnyKind: Any + Send + Sync {
    fn tokens_in_example(&self) -> Option<usize>;
    fn as_family(&self) -> Option<&dyn Family>;
    /// Sets up a run, whose model starts from `weights` or else from the seed.
    fn start(&self, data: &Data, weights: Option<Weights>, setup: Setup) -> Result<TrainingRun>;
    fn evaluate(&self, data: &Data, weights: Weights, setup: Setup) -> Result<Evaluation>;
    fn built(&self, schema: &Schema, weights: Weights, device: &Device) -> Result<Built>;
}

impl ModelConfig {
    pub(crate) fn new(kind: impl ModelKind) -> Self {
        Self { kind: Arc::new(kind) }
    }

    /// The tokens in an example, if it is a language model.
    pub fn context(&self) -> Option<usize> {
        self.kind.tokens_in_example()
    }

    /// Its settings, if it is a decoder.
    pub(crate) fn family(&self) -> Option<&dyn Family> {
        self.kind.as_family()
    }

    /// Its settings, if they are of this type.
    pub fn as_kind<Kind: ModelKind>(&self) -> Option<&Kind> {
        (&*self.kind as &dyn Any).downcast_ref()
    }
}

impl<Kind: ModelKind> AnyKind for Kind {
    fn tokens_in_example(&self) -> Option<usize> {
        self.context()
    }

    fn as_family(&self) -> Option<&dyn Family> {
        self.family()
    }

    fn start(&self, data: &Data, weights: Option<Weights>, setup: Setup) -> Result<TrainingRun> {
        Ok(run_of(self, data, weights, setup)?.into())
    }

    fn evaluate(&self, data: &Data, weights: Weights, setup: Setup) -> Result<Evaluation> {
        run_of(self, data, Some(weights), setup)?.evaluate()
    }

    fn built(&self, schema: &Schema, weights: Weights, device: &Device) -> Result<Built> {
        let model = self.build_for_inference(schema, weights, device)?;
        require_bindable(&model, device)?;
        let model = model.valid().to_device(device);
        let decoder = as_decoder(&model).cloned();
        let generate: Generator = Box::new(move |prompt, count, sampling| {
            Kind::generate(&model, prompt, count, sampling)
        });
        Ok(Built { generate, decoder })
    }
}

fn run_of<Kind: ModelKind>(
    kind: &Kind,
    data: &Data,
    weights: Option<Weights>,
    setup: Setup,
) -> Result<Run<Kind::Model>> {
    let sets = data.sets::<<Kind::Model as Model>::Batch>()?;
    let Setup { settings, strategy, optimizer, device, questions, evaluates_start } = setup;
    settings.check_for(&**strategy)?;
    if let Some(params) = kind.count_params(&data.schema)? {
        let nodes = settings.held_nodes(&**strategy);
        Footprint::new(
            nodes,
            params,
            None,
            optimizer,
            settings.optimizer_state,
            World::of_process(),
        )
        .require_least_room(settings.memory, device)?;
    }
    // The trainer moves the model to the device, once it has seen that each tensor fits there.
    let precision = settings.precision.stored_on(device);
    let model = match weights {
        Some(weights) => kind.build_from(&data.schema, settings.seed, weights, precision)?,
        None => kind.build(&data.schema, settings.seed, &Device::flex())?,
    };
    let mut trainer = Trainer::new(model, sets.train.clone(), strategy.clone())
        .with_settings(settings.clone())
        .optimizer(optimizer.clone())
        .device(device);
    if let Some(validation) = &sets.validation {
        trainer = trainer.validation(validation.clone());
    }
    let mut run = trainer.start()?;
    if let Some(questions) = questions {
        internals::add_figures(&mut run, move |model| choice_columns(model, &questions));
    }
    if evaluates_start {
        internals::evaluate_start(&mut run);
    }
    Ok(run)
}

fn as_decoder(model: &impl Model) -> Option<&Decoder> {
    (model as &dyn Any).downcast_ref()
}

fn choice_columns(model: &impl Model, questions: &Questions) -> Result<Vec<(String, f64)>> {
    let decoder =
        as_decoder(model).ok_or_else(|| Error::setting("eval.choices", "needs a decoder"));
    let figures = score_choices(decoder?, questions)?.figures();
    Ok(figures.map(|(column, value)| (column.to_owned(), value)).into())
}
