//! Attention for a text that is written one token at a time.

use burn::tensor::{Tensor, activation};

use super::Attention;
use crate::layers::{Weight, linear, linear_transposed};

/// The keys and values of the tokens that one layer of attention has seen of one sequence.
#[derive(Clone, Debug, Default)]
pub struct KeyValueCache {
    /// `[2 * kv_heads, tokens, head_width]`: the keys, and then the values. Those that a window has left
    /// behind are dropped.
    seen: Option<Tensor<3>>,
    tokens: usize,
}

impl KeyValueCache {
    /// The number of tokens that it has seen.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Applies `attention` to the tokens so far and those of `qkv`, which it then holds
    /// too. The first call takes any number of tokens, and each later one a single token.
    pub fn attend(&mut self, qkv: Tensor<3>, attention: &Attention) -> Tensor<3> {
        let heads = attention.heads;
        let [sequences, length, columns] = qkv.dims();
        assert_eq!(sequences, 1, "a cache of keys and values holds one sequence");
        assert!(
            attention.limits.packing.is_none(),
            "a cache of keys and values holds one conversation"
        );
        self.tokens += length;
        let head_width = heads.width_in(columns);
        let query_width = heads.queries * head_width;
        let new = qkv.clone().narrow(2, query_width, columns - query_width);
        let new = new.reshape([length, 2 * heads.keys, head_width]).swap_dims(0, 1);
        let Some(earlier) = self.seen.take() else {
            self.seen = Some(new);
            return attention.apply(qkv);
        };
        assert_eq!(length, 1, "a cache of keys and values grows by one token at a time");
        let seen = Tensor::cat(vec![earlier, new], 1);
        let held = seen.dims()[1];
        let tokens = attention.limits.reach(held) + 1;
        let seen = seen.narrow(1, held - tokens, tokens);

        // Burn's own product would round `f32` to TF32 on CUDA. Ours takes each head for a node's weight.
        let as_weight = |first_head: usize| {
            let part = seen.clone().narrow(0, first_head, heads.keys);
            Weight::stack(part.reshape([heads.keys, tokens * head_width]), &[tokens, head_width])
        };
        let queries = qkv.narrow(2, 0, query_width).reshape([heads.queries, head_width]);
        let scale = attention.sizes(1, tokens, head_width).scale;
        let scores = linear_transposed(queries, as_weight(0)) * scale;
        let mixed = linear(activation::softmax(scores, 1), as_weight(heads.keys), None);
        self.seen = Some(seen);
        mixed.reshape([1, 1, query_width])
    }
}
