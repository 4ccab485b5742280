//! What a configuration needs of a kind of model.

use burn::tensor::Device;
use manynode_base::settings::Settings;
use manynode_base::{Error, Result};
use manynode_data::Schema;
use manynode_train::weights::Weights;
use manynode_train::{Model, ModelSize};

use super::Sampling;

/// The settings of one `model.kind`, from which a model is made once the data is known.
pub trait ModelKind: Settings + Send + Sync + 'static {
    /// What it makes.
    type Model: Model;

    /// A model for data of this form. Its initial weights must follow from `seed`.
    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Self::Model>;

    /// The parameters that it would have, so that one that cannot fit is refused before it is made.
    fn count_params(&self, _data: &Schema) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Its tensors for a vocabulary of this size, if it is a language model that need not be built to be planned.
    #[doc(hidden)]
    fn size(&self, _vocab: usize) -> Option<Result<ModelSize>> {
        None
    }

    /// For a language model, the tokens in an example.
    fn context(&self) -> Option<usize> {
        None
    }

    /// Gives the model the weights of `model.init`, or of a finished run.
    fn load(model: Self::Model, weights: Weights) -> Result<Self::Model> {
        weights.load_into(model)
    }

    /// For a language model, the `count` tokens that follow `prompt`.
    fn generate(
        _model: &Self::Model,
        _prompt: &[u32],
        _count: usize,
        _sampling: &Sampling,
    ) -> Result<Vec<u32>> {
        Err(Error::setting("model.kind", "is a model that does not generate text"))
    }
}
