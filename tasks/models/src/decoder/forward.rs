//! The decoder's operations, for training one node or many, and for writing.

use burn::tensor::{Int, Tensor};
use manynode_data::Sequences;
use manynode_train::layers::{
    self, Attention, Balance, Experts, KeyValueCache, Packing, Predictions, Residual,
};
use manynode_train::{Pass, Precision};

use super::applied::Applied;
use super::{Architecture, Decoder, Hidden, Role, Routing};

/// What all blocks of one forward pass share.
#[derive(Clone, Default)]
struct Context {
    /// Each token's position in its own conversation, if several share a sequence.
    positions: Option<Tensor<2, Int>>,
    /// Where mixtures note how they spread the tokens, if that is wanted.
    balance: Option<Balance>,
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

    pub(super) fn predict(
        &self,
        batch: Sequences,
        balance: Option<Balance>,
        pass: &Pass,
    ) -> Predictions {
        let context = &Context { positions: batch.positions, balance };
        let features = self.features(batch.inputs, context, pass).flatten(0, 1);
        let targets = batch.targets.flatten(0, 1);
        layers::linear_cross_entropy(features, self.ends(pass).output_weight(), targets)
    }

    /// The cross-entropy of `targets` at some `rows`, which count through all sequences. The others skip
    /// the output layer.
    pub(super) fn losses_at(
        &self,
        tokens: Tensor<2, Int>,
        rows: Tensor<1, Int>,
        targets: Tensor<1, Int>,
    ) -> Tensor<1> {
        let pass = &Pass::inference();
        let features: Tensor<2> = self.features(tokens, &Context::default(), pass).flatten(0, 1);
        let weight = self.ends(pass).output_weight();
        layers::linear_cross_entropy(features.select(0, rows), weight, targets).of_rows()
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
        if let Some(scale) = self.design.architecture.embedding_scale {
            embedded = embedded * scale;
        }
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
        let Architecture { dropout, ref blocks, .. } = self.design.architecture;
        let block = Applied { model: self, indices: &self.design.tensors.blocks[index], pass };

        let qkv =
            block.linear(Role::AttentionInput, block.normed(Role::AttentionNorm, &mut stream));
        let attended = self.attend(index, &block, qkv, cache, context);
        let output = block.linear(Role::AttentionOutput, attended);
        pass.add_dropped(
            &mut stream,
            block.through_norm(Role::AttentionOutputNorm, output),
            dropout,
        );

        let input = block.normed(Role::MlpNorm, &mut stream);
        let output = match blocks[index].routing {
            Some(routing) => experts(&block, routing).apply(input, context.balance.as_ref()),
            None => self.mlp(&block, input),
        };
        pass.add_dropped(&mut stream, block.through_norm(Role::MlpOutputNorm, output), dropout);
        stream
    }

    fn attend(
        &self,
        index: usize,
        block: &Applied,
        mut qkv: Tensor<3>,
        cache: Option<&mut KeyValueCache>,
        context: &Context,
    ) -> Tensor<3> {
        let Architecture { heads, attention_scale, ref blocks, .. } = self.design.architecture;
        if let Some((queries, keys)) = block.norm(Role::QueryNorm).zip(block.norm(Role::KeyNorm)) {
            qkv = layers::norm_heads(qkv, heads, &queries, &keys);
        }
        if let Some(rotary) = &blocks[index].rotary {
            qkv = rotary.apply_from(cache.as_ref().map_or(0, |it| it.tokens()), qkv, heads);
        }
        let packing = context.positions.clone().map(Packing::new);
        let mut attention =
            Attention::new(heads).with_window(blocks[index].window).with_packing(packing);
        if let Some(scale) = attention_scale {
            attention = attention.with_scale(scale as f32);
        }
        match cache {
            Some(cache) => cache.attend(qkv, &attention),
            None => block.pass.attend(attention, qkv),
        }
    }

    fn mlp(&self, block: &Applied, input: Tensor<3>) -> Tensor<3> {
        let Architecture { hidden, ref lora, .. } = self.design.architecture;
        if let (Hidden::Plain(activation), None) = (hidden, lora) {
            let [first, second] = [Role::MlpInput, Role::MlpOutput]
                .map(|role| block.joined(&Vec::from_iter(block.with_role(role))));
            return layers::two_layers(input, first, activation.function(), second);
        }
        let widened = block.linear(Role::MlpInput, input);
        let activated = match hidden {
            Hidden::Plain(activation) => activation.function().apply(widened),
            Hidden::Swiglu => layers::swiglu(widened),
            Hidden::Geglu => layers::geglu(widened),
        };
        block.linear(Role::MlpOutput, activated)
    }

    fn ends<'a>(&'a self, pass: &'a Pass) -> Applied<'a> {
        Applied { model: self, indices: &self.design.tensors.ends, pass }
    }
}

fn experts(block: &Applied, routing: Routing) -> Experts {
    let index = |role| block.with_role(role).next().expect("the architecture was checked").weight;
    Experts {
        router: block.matrix(index(Role::Router)),
        gate_and_up: block.stack(index(Role::MlpInput)),
        down: block.stack(index(Role::MlpOutput)),
        active: routing.active,
        renormalises: routing.renormalises,
    }
}
