//! Attention for a text that is written one token at a time.

use burn::tensor::{DType, Tensor, activation};

use super::Attention;
use crate::Precision;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices};
use crate::ops::product::Product;

/// The tokens for which there is room beyond twice those that are kept. With a power of two, the rows of the
/// keys would compete for one set of the CPU's cache.
const SPARE_TOKENS: usize = 48;

/// The keys and values of the tokens that one layer of attention has seen of one sequence.
#[derive(Clone, Debug, Default)]
pub struct KeyValueCache {
    held: Option<Held>,
    tokens: usize,
}

/// Those of the latest tokens, in `f32`, and room for more. Each is the right factor of a product as it lies.
#[derive(Clone, Debug)]
struct Held {
    /// `[heads, head_width, room]`
    keys: Tensor<3>,
    /// `[heads, room, head_width]`
    values: Tensor<3>,
    len: usize,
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
        let by_head =
            qkv.clone().cast(DType::F32).reshape([length, columns / head_width, head_width]);
        let new = Held {
            keys: by_head.clone().narrow(1, heads.queries, heads.keys).permute([1, 2, 0]),
            values: by_head
                .clone()
                .narrow(1, heads.queries + heads.keys, heads.keys)
                .swap_dims(0, 1),
            len: length,
        };
        let Some(earlier) = self.held.take() else {
            self.held = Some(new);
            return attention.apply(qkv);
        };
        assert_eq!(length, 1, "a cache of keys and values grows by one token at a time");
        let reach = attention.limits.reach(earlier.len + 1);
        let held = self.held.insert(earlier.with_room(reach).followed_by(new));
        let scale = attention.sizes(1, reach + 1, head_width).scale;
        let mixed = held.attend(by_head.narrow(1, 0, heads.queries) * scale, reach + 1);
        mixed.reshape([1, 1, heads.queries * head_width]).cast(qkv.dtype())
    }
}

impl Held {
    /// The same with room for another token. If it has to move for that, only the last `kept` come along.
    fn with_room(self, kept: usize) -> Self {
        let [heads, room, head_width] = self.values.dims();
        if self.len < room {
            return self;
        }
        let room = (2 * kept).next_multiple_of(32) + SPARE_TOKENS;
        let zeros = |shape| Tensor::zeros(shape, (&self.values.device(), DType::F32));
        let empty = Self {
            keys: zeros([heads, head_width, room]),
            values: zeros([heads, room, head_width]),
            len: 0,
        };
        if kept == 0 {
            return empty;
        }
        let first = self.len - kept;
        empty.followed_by(Self {
            keys: self.keys.narrow(2, first, kept),
            values: self.values.narrow(1, first, kept),
            len: kept,
        })
    }

    fn followed_by(self, next: Self) -> Self {
        let [heads, _, head_width] = self.values.dims();
        let tokens = self.len..self.len + next.len;
        Self {
            len: tokens.end,
            keys: self.keys.slice_assign([0..heads, 0..head_width, tokens.clone()], next.keys),
            values: self.values.slice_assign([0..heads, tokens, 0..head_width], next.values),
        }
    }

    /// Mixes the values of the last `seen` tokens. Burn's own product would round `f32` to TF32 on CUDA, so ours
    /// takes each head for a node.
    fn attend(&self, queries: Tensor<3>, seen: usize) -> Tensor<1> {
        let [heads, room, head_width] = self.values.dims();
        let group = queries.dims()[1] / heads;
        let first = self.len - seen;
        let multiply = |left: Buffer, right: &Tensor<3>, grid: Grid| {
            let left = Matrices::new(left, Grid::dense(heads, group, grid.rows));
            let mut out = Matrices::scratch(
                Grid::dense(heads, group, grid.columns),
                DType::F32,
                &right.device(),
            );
            let right = Matrices::new(Buffer::flat(right.clone()), grid);
            Product::new(left.factor(), right.factor(), Precision::F32).write(out.target());
            out.buffer.take()
        };
        let keys = Grid::dense(heads, head_width, room).columns(first..self.len);
        let scores =
            multiply(Buffer::flat(queries), &self.keys, keys).reshape([heads * group, seen]);
        let values = Grid::dense(heads, room, head_width).narrow(first..self.len);
        multiply(Buffer::flat(activation::softmax(scores, 1)), &self.values, values)
    }
}
