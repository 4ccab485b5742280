//! The one transformer that predicts each next token. A [`Family`] describes it by an [`Architecture`].

mod applied;
mod architecture;
mod choices;
mod counted;
mod family;
mod forward;
pub(crate) mod lora;
mod module;
mod sample;
mod size;
mod tensors;

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{Device, Tensor};
use manynode_base::settings::toml::Table;
use manynode_base::settings::{Description, Section, Settings};
use manynode_base::{Error, Key, Result};
use manynode_data::Sequences;
use manynode_train::weights::Weights;
use manynode_train::{Model, Pass, PassMemory, Score};

pub use self::architecture::{Architecture, Block, Form, Hidden, Layer, Role, Routing};
pub use self::choices::{ChoiceScores, score_choices};
use self::counted::{Counted, balance_of, tokens_in};
pub use self::family::Family;
use self::lora::adapted_layer;
pub use self::lora::{Lora, merge_adapters};
use self::module::Values;
pub use self::sample::Sampling;
use self::size::Sizes;
pub use self::size::{model_size, params};
pub(crate) use self::tensors::Halves;
use self::tensors::{Source, TensorList};
use crate::config_file::ConfigFile;

/// A decoder-only transformer of any [`Family`].
#[derive(Clone, Debug)]
pub struct Decoder {
    design: Arc<Design>,
    values: Arc<Values>,
}

/// All of a decoder that training does not change.
#[derive(Debug)]
struct Design {
    family: Box<dyn Family>,
    /// The family's, as `[model]` has them.
    settings: Table,
    description: Description,
    architecture: Architecture,
    sizes: Sizes,
    tensors: TensorList,
}

impl Design {
    fn new(family: &(impl Family + Settings), vocab: usize, seed: u64) -> Result<Self> {
        let architecture = family.architecture(vocab)?;
        architecture.check()?;
        Ok(Self {
            family: Box::new(family.clone()),
            settings: Section::read(Table::new(), |it| family.clone().read_settings(it)).resolved,
            description: family.describe_settings(family.kind()),
            sizes: Sizes::of(&architecture),
            tensors: TensorList::new(&architecture, Key::new(seed).with(family.kind())),
            architecture,
        })
    }

    fn import(&self, weights: &mut Weights) -> Result<()> {
        weights.remove_wrappers();
        self.family.import(&self.architecture, weights)
    }
}

impl Decoder {
    /// The model of this family for `vocab` different tokens, with initial weights that follow from `seed`.
    pub fn new(
        family: &(impl Family + Settings),
        vocab: usize,
        seed: u64,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self::with_design(Design::new(family, vocab, seed)?, None, device))
    }

    /// The same with the tensors of `weights`, so that only adapters are drawn.
    pub(crate) fn from_weights(
        family: &(impl Family + Settings),
        vocab: usize,
        seed: u64,
        mut weights: Weights,
        halves: Halves,
    ) -> Result<Self> {
        let design = Design::new(family, vocab, seed)?;
        design.import(&mut weights)?;
        let source = Source { weights: &weights, halves };
        let model = Self::with_design(design, Some(source), &Device::flex());
        // Filling would widen them too, but on one thread.
        let matrices = model.design.tensors.matrices.iter().zip(&model.values.matrices);
        let is_float =
            |name: &String| weights.tensors.get(name).is_some_and(|it| it.dtype().is_float());
        let types: HashMap<_, _> = matrices
            .map(|(entry, it)| (entry.name(), it.val().dtype()))
            .filter(|(name, _)| is_float(name))
            .collect();
        weights.convert(|name| types.get(name).copied());
        model.fill(weights)
    }

    fn with_design(design: Design, source: Option<Source>, device: &Device) -> Self {
        let TensorList { matrices, stacks, vectors, .. } = &design.tensors;
        let values = Values {
            matrices: matrices.iter().map(|entry| entry.init(source, device)).collect(),
            stacks: stacks.iter().map(|entry| entry.init(source, device)).collect(),
            vectors: vectors.iter().map(|entry| entry.init(source, device)).collect(),
        };
        Self { design: Arc::new(design), values: Arc::new(values) }
    }

    /// Takes its tensors from one of our files or from a published model of its family. It refuses a file
    /// whose `config.json` describes another model.
    pub fn load(self, weights: Weights) -> Result<Self> {
        let Design { family, settings, .. } = &*self.design;
        if weights.note.is_none()
            && let Some(config) = ConfigFile::of(weights.origin())?
        {
            let model_type = config.model_type()?;
            if !family.model_types().contains(&model_type.as_str()) {
                let file = config.path.display();
                let problem = format!("is {}, but {file} describes a {model_type}", family.kind());
                return Err(Error::setting("model.kind", problem));
            }
            family.read_config(config)?.require_of_built(settings)?;
        }
        self.load_tensors(weights)
    }

    /// The same for a model whose settings have been checked.
    pub(crate) fn load_tensors(self, mut weights: Weights) -> Result<Self> {
        self.design.import(&mut weights)?;
        self.fill(weights)
    }

    /// Takes tensors that have our names. It keeps its adapters if `weights` have none.
    fn fill(self, mut weights: Weights) -> Result<Self> {
        let Design { architecture, tensors, .. } = &*self.design;
        if architecture.lora.is_some()
            && weights.tensors.keys().all(|it| adapted_layer(it).is_none())
        {
            let matrices = tensors.matrices.iter().zip(&self.values.matrices);
            for (entry, factor) in matrices.filter(|(entry, _)| entry.is_trained) {
                let data = factor.val().try_into_data().map_err(Error::device)?;
                weights.tensors.insert(entry.name(), data);
            }
        }
        weights.load_into(self)
    }
}

impl Model for Decoder {
    type Batch = Sequences;

    fn loss(&self, batch: Sequences, pass: &Pass) -> Tensor<1> {
        let targets = Counted::of(&batch, pass);
        let factor = self.design.architecture.routing().map_or(0.0, |it| it.balance_loss);
        let balance = (factor > 0.0).then(|| balance_of(&batch));
        let losses = targets.mean_losses(self.predict(batch, balance.clone(), pass));
        match balance {
            Some(balance) => balance.added_to(losses, factor),
            None => losses,
        }
    }

    fn score(&self, batch: Sequences, pass: &Pass) -> Score {
        let targets = Counted::of(&batch, pass);
        let tokens = tokens_in(&batch);
        let balance = self.design.architecture.routing().map(|_| balance_of(&batch));
        let predictions = self.predict(batch, balance.clone(), pass);
        let hits = predictions.hits();
        let score = Score::new(targets.mean_losses(predictions)).with_hits(hits, targets.total);
        match balance.and_then(|balance| balance.load()) {
            Some(load) => score.with_expert_load(load.squeeze_dim(0), tokens),
            None => score,
        }
    }

    fn stacked_activations(&self) -> Option<usize> {
        Some(self.design.sizes.activations)
    }

    fn describe(&self) -> Description {
        self.design.description.clone()
    }

    fn pass_memory(&self) -> PassMemory {
        self.design.sizes.pass_memory
    }

    fn tokens_per_example(&self) -> Option<usize> {
        Some(self.design.architecture.context)
    }

    fn flops_per_example(&self) -> Option<f64> {
        Some(self.design.sizes.flops)
    }
}
