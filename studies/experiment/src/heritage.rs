//! What a language model takes over from `model.init`, beside the weights that it trains.

use std::path::Path;

use burn::tensor::TensorData;
use manynode_base::Result;
use manynode_data::{Tokenizer, hub};
use manynode_models::hugging_face::{self, Base};
use manynode_models::{GptConfig, Lora};
use manynode_train::weights::{self, Weights};

use crate::Training;
use crate::model_note::ModelNote;

const POSITIONS: &str = "positions";

#[derive(Clone, Default)]
pub(crate) struct Heritage {
    pub(crate) base: Base,
    /// All of a GPT's, of which the run trains only those of its context.
    positions: Option<TensorData>,
}

impl Heritage {
    /// From the `weights` of the run's `model.init`. Only a decoder has any.
    pub(crate) fn of(
        config: &Training,
        weights: &Weights,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Option<Self>> {
        let gpt = config.model.as_kind::<GptConfig>();
        let (Some(init), Some(family)) = (&config.init, config.model.family()) else {
            return Ok(None);
        };
        let lora = family.adapters();
        let base = match ModelNote::of(weights) {
            Some(note) => of_run(note, lora),
            None => {
                let mut base = Base::read(weights.origin(), tokenizer)?;
                base.name = lora.and_then(|_| published_name(init, weights.origin()));
                base
            }
        };
        let is_longer = |table: &&TensorData| table.shape().first() > gpt.map(|it| &it.context);
        let positions = gpt.and(hugging_face::positions(weights)).filter(is_longer).cloned();
        Ok(Some(Self { base, positions }))
    }

    /// As a run's folder keeps it.
    pub(crate) fn to_weights(&self) -> Weights {
        let mut weights = Weights::default();
        weights.note = serde_json::to_string(&self.base).ok();
        weights.tensors.extend(self.positions.clone().map(|table| (POSITIONS.into(), table)));
        weights
    }

    pub(crate) fn from_weights(mut weights: Weights) -> Option<Self> {
        let base = serde_json::from_str(weights.note.as_deref()?).ok()?;
        Some(Self { base, positions: weights.tensors.remove(POSITIONS) })
    }

    /// Adds to trained weights what the run has left aside.
    pub(crate) fn complete(&self, weights: &mut Weights) {
        if let Some(all) = &self.positions {
            hugging_face::restore_positions(weights, all);
        }
    }
}

/// The frozen weights stay those of an earlier run's base only if its adapters are trained on.
fn of_run(earlier: ModelNote, lora: Option<&Lora>) -> Base {
    let goes_on = lora.is_some() && earlier.lora().as_ref() == lora;
    let mut base = earlier.base.unwrap_or_default();
    base.name = base.name.filter(|_| goes_on);
    base
}

/// What `from_pretrained` takes to load this `file` of `init`: a name on the hub, or a folder.
fn published_name(init: &Path, file: &Path) -> Option<String> {
    let folder = file.parent()?;
    let is_loaded = folder.join("config.json").is_file()
        && weights::file_in(folder).is_ok_and(|loaded| loaded == file)
        && !file.ends_with("ckpt.pt");
    let on_hub = init.to_str()?.strip_prefix(hub::PREFIX);
    is_loaded.then(|| on_hub.map_or_else(|| folder.to_string_lossy().into_owned(), String::from))
}
