//! Causal attention that never stores its scores.
//!
//! The forward pass keeps only the logarithm of each query's sum of weights. The backward pass
//! computes the scores again from it, a tile at a time, as FlashAttention does (Dao, 2023).

mod cache;
mod choice;
mod composed;
mod cpu;
mod limits;
mod passes;
mod portable;
mod ptx;
mod workgroups;

use burn::tensor::{DType, Device, Tensor};
use cubecl::prelude::*;

pub use self::cache::KeyValueCache;
use self::choice::Plan;
use self::limits::Limits;
pub use self::limits::Packing;
use self::passes::Passes;
use self::workgroups::{KeyTile, QueryTile};
use super::tape::Tape;
use crate::Precision;
use crate::cpu::matmul::Factors;
use crate::hardware::is_gpu;

/// How many heads of queries there are, and how many of keys and values they share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub(super) queries: usize,
    pub(super) keys: usize,
}

impl Heads {
    /// Each run of `heads / kv_heads` heads of queries shares one head of keys and values.
    pub fn new(heads: usize, kv_heads: usize) -> Self {
        assert!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "attention: {heads} heads cannot share {kv_heads} of keys and values evenly"
        );
        Self { queries: heads, keys: kv_heads }
    }

    /// The width of a head, if `columns` hold all queries, keys and values.
    pub(super) fn width_in(self, columns: usize) -> usize {
        let all = self.queries + 2 * self.keys;
        assert!(
            columns > 0 && columns.is_multiple_of(all),
            "attention: {columns} columns do not hold queries, keys and values of {self:?}",
        );
        columns / all
    }
}

/// [`grouped_causal_attention`] with options.
#[derive(Clone, Debug)]
pub struct Attention {
    heads: Heads,
    precision: Precision,
    scale: Option<f32>,
    limits: Limits,
}

impl Attention {
    /// With these heads, whose width follows from the input.
    pub fn new(heads: Heads) -> Self {
        Self { heads, precision: Precision::F32, scale: None, limits: Limits::default() }
    }

    /// A device that is faster at `precision` rounds the factors of its products to that.
    #[must_use]
    pub fn at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Multiplies the scores by `scale`, in place of one over the root of a head's width.
    #[must_use]
    pub fn with_scale(self, scale: f32) -> Self {
        assert!(scale.is_finite() && scale > 0.0, "attention: a scale of {scale}");
        Self { scale: Some(scale), ..self }
    }

    /// Lets a query see only this many keys: its own, and those right before it.
    #[must_use]
    pub fn with_window(mut self, window: Option<usize>) -> Self {
        assert_ne!(window, Some(0), "attention: a window must hold a query's own key");
        self.limits.window = window;
        self
    }

    /// Lets a query see only the keys of its own conversation.
    #[must_use]
    pub fn with_packing(mut self, packing: Option<Packing>) -> Self {
        self.limits.packing = packing;
        self
    }

    /// Each query's weighted mean of the values, in the shapes of [`grouped_causal_attention`].
    pub fn apply(&self, qkv: Tensor<3>) -> Tensor<3> {
        let [sequences, length, columns] = qkv.dims();
        if let Some(Packing { positions }) = &self.limits.packing {
            assert_eq!(
                positions.dims(),
                [sequences, length],
                "attention: a position for each token"
            );
        }
        let sizes = self.sizes(sequences, length, self.heads.width_in(columns));
        let device = qkv.device().without_autodiff();
        let plan = Plan::new(sizes, qkv.dtype(), self.precision, &device);
        if plan.is_none() && is_gpu(&device) {
            return composed::attention(qkv, sizes, &self.limits, self.precision);
        }

        let passes = Passes { sizes, factors: Factors::from(self.precision).if_faster(), plan };
        let mut tape = Tape::default();
        let qkv = tape.input(qkv);
        let attended = passes.forward(&qkv.values, &self.limits);
        let shape = [sequences, length, sizes.width()];
        tape.finish(attended.output.clone(), shape, move |upstream, gradients| {
            gradients.of_input(qkv.gradient, || passes.backward(&qkv.values, &attended, &upstream));
        })
    }

    /// The scores of one sequence that it must store on `device`: none, unless no tile fits there.
    pub fn stored_scores(
        &self,
        length: usize,
        head_width: usize,
        dtype: DType,
        device: &Device,
    ) -> usize {
        let sizes = self.sizes(1, length, head_width);
        let has_tiles = Plan::new(sizes, dtype, self.precision, device).is_some();
        if has_tiles || !is_gpu(device) { 0 } else { sizes.heads.saturating_mul(length * length) }
    }

    fn sizes(&self, sequences: usize, length: usize, head_width: usize) -> Sizes {
        let Heads { queries: heads, keys: kv_heads } = self.heads;
        let scale = self.scale.unwrap_or_else(|| usual_scale(head_width));
        let is_limited = self.limits.apply_at(length);
        Sizes { sequences, length, heads, kv_heads, head_width, scale, is_limited }
    }
}

/// Scaled dot-product attention in which each position sees itself and those before it.
///
/// # Shapes
/// - `qkv`: `[sequences, length, (heads + 2 * kv_heads) * head_width]`: queries, keys and values,
///   each with its heads side by side
/// - result: `[sequences, length, heads * head_width]`
pub fn grouped_causal_attention(qkv: Tensor<3>, heads: Heads) -> Tensor<3> {
    Attention::new(heads).apply(qkv)
}

fn usual_scale(head_width: usize) -> f32 {
    1.0 / (head_width as f32).sqrt()
}

/// A query's largest score before it has seen a key. A hidden key's score is far lower still, and so has
/// no weight even in a tile whose keys are all hidden.
const BEFORE_ANY_KEY: f32 = -1e15;
/// The side of the largest tile, and the queries that the CPU takes at a time.
const LARGEST_SIDE: usize = 64;

#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Sizes {
    sequences: usize,
    length: usize,
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    /// The factor on the scores.
    scale: f32,
    /// Whether there is a table of [`limits`].
    #[cube(comptime)]
    is_limited: bool,
}

#[cube]
impl Sizes {
    /// Of the result.
    fn width(&self) -> usize {
        self.heads * self.head_width
    }

    /// Of the queries, keys and values together.
    fn columns(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_width
    }

    /// The heads of queries that share one of keys and values.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Where a head's first query lies.
    fn queries_start(&self, sequence: usize, head: usize) -> usize {
        sequence * self.length * self.columns() + head * self.head_width
    }

    fn keys_start(&self, sequence: usize, kv_head: usize) -> usize {
        self.queries_start(sequence, self.heads + kv_head)
    }

    fn values_start(&self, sequence: usize, kv_head: usize) -> usize {
        self.queries_start(sequence, self.heads + self.kv_heads + kv_head)
    }

    fn output_start(&self, sequence: usize, head: usize) -> usize {
        sequence * self.length * self.width() + head * self.head_width
    }

    /// With whole tiles.
    fn padded_length(&self) -> usize {
        self.length.div_ceil(LARGEST_SIDE) * LARGEST_SIDE
    }

    /// In a buffer with one value for each query of each head. Each head has whole tiles there.
    fn statistics_start(&self, sequence: usize, head: usize) -> usize {
        (sequence * self.heads + head) * self.padded_length()
    }
}

impl Sizes {
    fn statistics_len(self) -> usize {
        self.statistics_start(self.sequences, 0)
    }

    fn arg(self) -> SizesLaunch {
        let Self { sequences, length, heads, kv_heads, head_width, scale, is_limited } = self;
        SizesLaunch::new(sequences, length, heads, kv_heads, head_width, scale, is_limited)
    }
}
