//! What a configuration needs of a kind of model.

use burn::tensor::{DType, Device};
use manynode_base::settings::Settings;
use manynode_base::{Error, Result, host_memory};
use manynode_data::Schema;
use manynode_train::device::is_cpu;
use manynode_train::weights::Weights;
use manynode_train::{Model, Precision};

use crate::decoder::{self, Decoder, Family, Halves, Sampling};

/// The settings of one `model.kind`, from which a model is made once the data is known.
pub trait ModelKind: Settings + Send + Sync + 'static {
    /// What it makes.
    type Model: Model;

    /// A model for data of this form. Its initial weights must follow from `seed`.
    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Self::Model>;

    /// The same on the CPU, with `weights` in place of the initial ones, for a run that keeps its values
    /// at this `precision`.
    fn build_from(
        &self,
        data: &Schema,
        seed: u64,
        weights: Weights,
        _precision: Precision,
    ) -> Result<Self::Model> {
        Self::load(self.build(data, seed, &Device::flex())?, weights)
    }

    /// The same for a model that will only be asked, on `device`. It must give the results of `f32`.
    fn build_for_inference(
        &self,
        data: &Schema,
        weights: Weights,
        _device: &Device,
    ) -> Result<Self::Model> {
        self.build_from(data, 0, weights, Precision::F32)
    }

    /// The parameters that it would have, so that one that cannot fit is refused before it is made.
    fn count_params(&self, _data: &Schema) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Its family, if it is a [`Decoder`]. That is planned without being built, and can be exported.
    fn family(&self) -> Option<&dyn Family> {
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

    /// For a language model, at most `count` tokens that follow `prompt`.
    fn generate(
        _model: &Self::Model,
        _prompt: &[u32],
        _count: usize,
        _sampling: &Sampling,
    ) -> Result<Vec<u32>> {
        Err(Error::setting("model.kind", "is a model that does not generate text"))
    }
}

impl<F: Family + Settings> ModelKind for F {
    type Model = Decoder;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Decoder> {
        require_room(decoder::model_size(self, data.outputs)?.frozen_values, DType::F32)?;
        Decoder::new(self, data.outputs, seed, device)
    }

    fn build_from(
        &self,
        data: &Schema,
        seed: u64,
        weights: Weights,
        precision: Precision,
    ) -> Result<Decoder> {
        let halves = if precision == Precision::Bf16 { Halves::Frozen } else { Halves::None };
        decoder_from(self, data, seed, weights, halves)
    }

    fn build_for_inference(
        &self,
        data: &Schema,
        weights: Weights,
        device: &Device,
    ) -> Result<Decoder> {
        decoder_from(
            self,
            data,
            0,
            weights,
            if is_cpu(device) { Halves::Matrices } else { Halves::None },
        )
    }

    /// Under LoRA, those of the adapters.
    fn count_params(&self, data: &Schema) -> Result<Option<usize>> {
        Ok(Some(decoder::model_size(self, data.outputs)?.layout.width()))
    }

    fn family(&self) -> Option<&dyn Family> {
        Some(self)
    }

    fn context(&self) -> Option<usize> {
        Some(self.context_length())
    }

    fn load(model: Decoder, weights: Weights) -> Result<Decoder> {
        model.load_tensors(weights)
    }

    fn generate(
        model: &Decoder,
        prompt: &[u32],
        count: usize,
        sampling: &Sampling,
    ) -> Result<Vec<u32>> {
        model.sample(prompt, count, sampling)
    }
}

fn decoder_from(
    family: &(impl Family + Settings),
    data: &Schema,
    seed: u64,
    weights: Weights,
    halves: Halves,
) -> Result<Decoder> {
    let is_bf16 = weights.tensors.values().any(|it| it.dtype() == DType::BF16);
    let dtype = if is_bf16 && halves != Halves::None { DType::BF16 } else { DType::F32 };
    require_room(decoder::model_size(family, data.outputs)?.frozen_values, dtype)?;
    Decoder::from_weights(family, data.outputs, seed, weights, halves)
}

/// Refuses a frozen base that the host cannot hold. It lies in no node's row, so nothing else has counted it yet.
fn require_room(frozen_values: usize, dtype: DType) -> Result<()> {
    host_memory::require_for_run((frozen_values * dtype.size()) as u64, None, "use a smaller model")
}
