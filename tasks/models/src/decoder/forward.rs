//! The decoder's operations, for training one node or many, and for writing.

use burn::tensor::{Int, Tensor};
use manynode_data::Sequences;
use manynode_train::layers::{
    self, Attention, KeyValueCache, Norm, Packing, Predictions, Residual, Weight,
};
use manynode_train::{Pass, Precision};

use super::tensors::Indices;
use super::{Architecture, Decoder, Form, Hidden, Role};

/// What all blocks of one forward pass share.
#[derive(Clone, Default)]
struct Context {
    /// Each token's position in its own conversation, if several share a sequence.
    positions: Option<Tensor<2, Int>>,
}

impl Decoder {
    /// The logits of the token that follows each position.
    ///
    /// # Shapes
    /// - `tokens`: `[sequences, length]`
    /// - result: `[sequences, length, vocab]`
    pub fn forward(&self, tokens: Tensor<2, Int>, pass: &Pass) -> Tensor<3> {
        self.logits(self.features(tokens, &Context::default(), pass), pass)
    }

    pub(super) fn logits(&self, features: Tensor<3>, pass: &Pass) -> Tensor<3> {
        layers::linear_transposed(features, self.ends(pass).output_weight())
    }

    pub(super) fn predict(&self, batch: Sequences, pass: &Pass) -> Predictions {
        let context = &Context { positions: batch.positions };
        let features = self.features(batch.inputs, context, pass).flatten(0, 1);
        let targets = batch.targets.flatten(0, 1);
        layers::linear_cross_entropy(features, self.ends(pass).output_weight(), targets)
    }

    /// What the output layer is given, as `[sequences, length, width]`.
    fn features(&self, tokens: Tensor<2, Int>, context: &Context, pass: &Pass) -> Tensor<3> {
        let mut stream = self.embed(tokens, 0, context, pass);
        for index in 0..self.design.tensors.blocks.len() {
            let model = self.clone();
            let context = context.clone();
            stream = pass.recomputable(stream, move |stream, pass| {
                model.block(index, stream, None, &context, pass)
            });
        }
        self.ends(pass).normed(Role::FinalNorm, &mut stream)
    }

    /// The same in inference, for tokens that follow those in `caches`, which has one for each block.
    pub(super) fn features_after(
        &self,
        tokens: Tensor<2, Int>,
        caches: &mut [KeyValueCache],
    ) -> Tensor<3> {
        let pass = &Pass::inference();
        let mut stream = self.embed(tokens, caches[0].tokens(), &Context::default(), pass);
        for (index, cache) in caches.iter_mut().enumerate() {
            stream = self.block(index, stream, Some(cache), &Context::default(), pass);
        }
        self.ends(pass).normed(Role::FinalNorm, &mut stream)
    }

    /// The residual stream of sequences that start at position `first`.
    fn embed(
        &self,
        tokens: Tensor<2, Int>,
        first: usize,
        context: &Context,
        pass: &Pass,
    ) -> Residual {
        let ends = self.ends(pass);
        let [_, length] = tokens.dims();
        let mut embedded = layers::embedding(ends.tokens().at(Precision::F32), tokens);
        if let Some(positions) = ends.with_role(Role::Positions).next() {
            let table = match first {
                0 => ends.matrix(positions.weight),
                _ => self.values.matrices[positions.weight].val().narrow(0, first, length).into(),
            };
            embedded = match context.positions.clone() {
                Some(packed) => embedded + layers::embedding(table.at(Precision::F32), packed),
                None => layers::add_positions(embedded, table),
            };
        }
        Residual::new(pass.dropout(embedded, self.design.architecture.dropout))
    }

    fn block(
        &self,
        index: usize,
        mut stream: Residual,
        cache: Option<&mut KeyValueCache>,
        context: &Context,
        pass: &Pass,
    ) -> Residual {
        let Architecture { heads, hidden, dropout, ref blocks, .. } = self.design.architecture;
        let block = Layers { model: self, indices: &self.design.tensors.blocks[index], pass };

        let mut qkv =
            block.linear(Role::AttentionInput, block.normed(Role::AttentionNorm, &mut stream));
        if let Some(rotary) = &blocks[index].rotary {
            qkv = rotary.apply_from(cache.as_ref().map_or(0, |it| it.tokens()), qkv, heads);
        }
        let attention =
            Attention::new(heads).with_packing(context.positions.clone().map(Packing::new));
        let attended = match cache {
            Some(cache) => cache.attend(qkv, &attention),
            None => pass.attend(attention, qkv),
        };
        pass.add_dropped(&mut stream, block.linear(Role::AttentionOutput, attended), dropout);

        let widened = block.linear(Role::MlpInput, block.normed(Role::MlpNorm, &mut stream));
        let activated = match hidden {
            Hidden::Plain(activation) => activation.apply(widened),
            Hidden::Swiglu => layers::swiglu(widened),
        };
        pass.add_dropped(&mut stream, block.linear(Role::MlpOutput, activated), dropout);
        stream
    }

    fn ends<'a>(&'a self, pass: &'a Pass) -> Layers<'a> {
        Layers { model: self, indices: &self.design.tensors.ends, pass }
    }
}

/// The layers of one block, or those outside the blocks, with the weights of a pass.
struct Layers<'a> {
    model: &'a Decoder,
    indices: &'a [Indices],
    pass: &'a Pass,
}

impl Layers<'_> {
    fn with_role(&self, role: Role) -> impl Iterator<Item = Indices> {
        self.indices.iter().copied().filter(move |layer| layer.role == role)
    }

    fn matrix(&self, index: usize) -> Weight {
        self.pass.weight(&self.model.values.matrices[index])
    }

    fn vector(&self, index: usize) -> Weight {
        self.pass.weight(&self.model.values.vectors[index])
    }

    fn tokens(&self) -> Weight {
        self.matrix(self.indices[0].weight)
    }

    /// `[vocab, width]`
    fn output_weight(&self) -> Weight {
        self.with_role(Role::Head).next().map_or_else(|| self.tokens(), |it| self.matrix(it.weight))
    }

    /// The stream through the norm with this role, if there is one.
    fn normed(&self, role: Role, stream: &mut Residual) -> Tensor<3> {
        let eps = self.model.design.architecture.norm_eps;
        let Some(Indices { form, weight, bias, .. }) = self.with_role(role).next() else {
            *stream = Residual::new(stream.clone().into_tensor());
            return stream.clone().into_tensor();
        };
        stream.normed(&match form {
            Form::LayerNorm => {
                Norm::layer(self.vector(weight), bias.map(|it| self.vector(it)), eps)
            }
            _ => Norm::rms(self.vector(weight), eps),
        })
    }

    /// Applies the layers with this role, and puts their results side by side.
    fn linear(&self, role: Role, input: Tensor<3>) -> Tensor<3> {
        let parts: Vec<_> = self.with_role(role).collect();
        let lora = self.model.design.architecture.lora.as_ref();
        // Weights that are being trained lie side by side in the rows. Joining others would copy them.
        if self.pass.is_training() && lora.is_none() {
            return self.product(&parts, input);
        }
        let adapted = |part: &Indices| {
            let Some((a, lora)) = part.adapter.zip(lora) else {
                return self.product(&[*part], input.clone());
            };
            let low_rank = layers::linear_transposed(input.clone(), self.matrix(a)) * lora.scale();
            self.product(&[*part], input.clone())
                + layers::linear_transposed(low_rank, self.matrix(a + 1))
        };
        match parts.as_slice() {
            [only] => adapted(only),
            several => Tensor::cat(several.iter().map(adapted).collect(), 2),
        }
    }

    /// Multiplies by these layers as one matrix.
    fn product(&self, parts: &[Indices], input: Tensor<3>) -> Tensor<3> {
        let weights: Vec<_> = parts.iter().map(|part| self.matrix(part.weight)).collect();
        let biases: Option<Vec<_>> = parts.iter().map(|it| Some(self.vector(it.bias?))).collect();
        let bias = biases.map(|biases| Weight::join(&biases));
        match parts[0].form {
            Form::Linear => layers::linear(input, Weight::join(&weights), bias),
            _ => layers::linear_transposed_with_bias(input, Weight::join(&weights), bias),
        }
    }
}
