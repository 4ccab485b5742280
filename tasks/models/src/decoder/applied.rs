//! A decoder's layers, applied with the weights of one pass.

use burn::module::Param;
use burn::tensor::Tensor;
use manynode_train::layers::{self, Linear, Norm, Residual, SideBySide, Weight};
use manynode_train::{Pass, Precision};

use super::tensors::Indices;
use super::{Decoder, Form, Role};

/// The layers of one block, or those outside the blocks, with the weights of a pass.
pub(super) struct Applied<'a> {
    pub(super) model: &'a Decoder,
    pub(super) indices: &'a [Indices],
    pub(super) pass: &'a Pass,
}

impl Applied<'_> {
    pub(super) fn with_role(&self, role: Role) -> impl Iterator<Item = Indices> {
        self.indices.iter().copied().filter(move |layer| layer.role == role)
    }

    pub(super) fn matrix(&self, index: usize) -> Weight {
        self.weight(&self.model.values.matrices[index])
    }

    pub(super) fn stack(&self, index: usize) -> Weight {
        self.weight(&self.model.values.stacks[index])
    }

    /// Outside training it computes in `f32`, also with a frozen matrix that is stored in `bf16`.
    fn weight<const D: usize>(&self, param: &Param<Tensor<D>>) -> Weight {
        let weight = self.pass.weight(param);
        if self.pass.is_training() { weight } else { weight.at(Precision::F32) }
    }

    fn vector(&self, index: usize) -> Weight {
        self.pass.weight(&self.model.values.vectors[index])
    }

    pub(super) fn tokens(&self) -> Weight {
        self.matrix(self.indices[0].weight)
    }

    /// `[vocab, width]`
    pub(super) fn output_weight(&self) -> Weight {
        self.with_role(Role::Head).next().map_or_else(|| self.tokens(), |it| self.matrix(it.weight))
    }

    pub(super) fn norm(&self, role: Role) -> Option<Norm> {
        let eps = self.model.design.architecture.norm_eps;
        let Indices { form, weight, bias, .. } = self.with_role(role).next()?;
        let gain = self.vector(weight);
        Some(match form {
            Form::LayerNorm => Norm::layer(gain, bias.map(|it| self.vector(it)), eps),
            Form::OffsetRmsNorm => Norm::rms(gain, eps).with_unit_offset(),
            _ => Norm::rms(gain, eps),
        })
    }

    /// The stream through the norm with this role, if there is one.
    pub(super) fn normed(&self, role: Role, stream: &mut Residual) -> Tensor<3> {
        if let Some(norm) = self.norm(role) {
            return stream.normed(&norm);
        }
        let sum = stream.clone().into_tensor();
        *stream = Residual::new(sum.clone());
        sum
    }

    /// The same for values that are no part of the stream yet.
    pub(super) fn through_norm(&self, role: Role, values: Tensor<3>) -> Tensor<3> {
        match self.norm(role) {
            Some(norm) => norm.of(values),
            None => values,
        }
    }

    /// Applies the layers with this role, and puts their results side by side.
    pub(super) fn linear(&self, role: Role, input: Tensor<3>) -> Tensor<3> {
        let parts: Vec<_> = self.with_role(role).collect();
        let lora = self.model.design.architecture.lora.as_ref();
        // Weights that are being trained lie side by side in the rows. Joining others would copy them.
        if lora.is_none() && (self.pass.is_training() || parts.len() == 1) {
            return self.joined(&parts).apply(input);
        }
        let layers = Vec::from_iter(parts.iter().map(|part| self.joined(&[*part])));
        let mut results = SideBySide::new(&layers, &input);
        for (part, layer) in parts.iter().zip(layers) {
            results = results.push(layer, input.clone());
            if let Some((a, lora)) = part.adapter.zip(lora) {
                let low_rank =
                    layers::linear_transposed(input.clone(), self.matrix(a)) * lora.scale();
                results = results.plus(Linear::transposed(self.matrix(a + 1)), low_rank);
            }
        }
        results.into_tensor()
    }

    /// These layers as one.
    pub(super) fn joined(&self, parts: &[Indices]) -> Linear {
        let weights: Vec<_> = parts.iter().map(|part| self.matrix(part.weight)).collect();
        let biases: Option<Vec<_>> = parts.iter().map(|it| Some(self.vector(it.bias?))).collect();
        Linear {
            weight: Weight::join(&weights),
            bias: biases.map(|biases| Weight::join(&biases)),
            is_transposed: parts[0].form != Form::Linear,
        }
    }
}
