//! The one transformer that predicts each next token. A [`Family`] describes it by an [`Architecture`].

mod architecture;
mod counted;
mod family;
mod forward;
pub(crate) mod lora;
mod module;
mod sample;
mod size;
mod tensors;

use std::sync::Arc;

use burn::tensor::{Device, Tensor};
use manynode_base::settings::toml::Table;
use manynode_base::settings::{Description, Section, Settings};
use manynode_base::{Error, Key, Result};
use manynode_data::Sequences;
use manynode_train::weights::Weights;
use manynode_train::{Model, Pass, PassMemory, Score};

pub use self::architecture::{Architecture, Block, Form, Hidden, Layer, Role};
use self::counted::Counted;
pub use self::family::Family;
use self::lora::adapted_layer;
pub use self::lora::{Lora, merge_adapters};
use self::module::Values;
pub use self::sample::Sampling;
use self::size::Sizes;
pub use self::size::{model_size, params};
use self::tensors::TensorList;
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

impl Decoder {
    /// The model of this family for `vocab` different tokens, with initial weights that follow from `seed`.
    pub fn new(
        family: &(impl Family + Settings),
        vocab: usize,
        seed: u64,
        device: &Device,
    ) -> Result<Self> {
        let architecture = family.architecture(vocab)?;
        architecture.check()?;
        let tensors = TensorList::new(&architecture, Key::new(seed).with(family.kind()));
        let values = Values {
            matrices: tensors.matrices.iter().map(|entry| entry.init(device)).collect(),
            vectors: tensors.vectors.iter().map(|entry| entry.init(device)).collect(),
        };
        let design = Design {
            family: Box::new(family.clone()),
            settings: Section::read(Table::new(), |it| family.clone().read_settings(it)).resolved,
            description: family.describe_settings(family.kind()),
            sizes: Sizes::of(&architecture),
            architecture,
            tensors,
        };
        Ok(Self { design: Arc::new(design), values: Arc::new(values) })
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

    /// The same for a model whose settings have been checked. It keeps its adapters if `weights` have none.
    pub(crate) fn load_tensors(self, mut weights: Weights) -> Result<Self> {
        let Design { family, architecture, tensors, .. } = &*self.design;
        weights.remove_wrappers();
        family.import(architecture, &mut weights)?;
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
        targets.mean_losses(self.predict(batch, pass))
    }

    fn score(&self, batch: Sequences, pass: &Pass) -> Score {
        let targets = Counted::of(&batch, pass);
        let predictions = self.predict(batch, pass);
        let hits = predictions.hits();
        Score::new(targets.mean_losses(predictions)).with_hits(hits, targets.total)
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
