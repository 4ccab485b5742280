//! Cross-entropy, by itself and together with the output layer before it.

mod cpu;
mod kernels;

use burn::tensor::{DType, Device, Int, Tensor};

use self::kernels::{Outcomes, Softmax, sum_of_each_node};
use super::Weight;
use super::tape::Tape;
use crate::hardware::{binding_limit, is_gpu};
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices};
use crate::ops::product::{ALIGNED, Product};

/// A target whose row has no loss, no gradient and no hit. The row still counts in a mean.
pub const IGNORED: i32 = -100;

/// Each node's mean cross-entropy, in nats, over its even share of the rows.
///
/// # Shapes
/// - `logits`: `[rows, classes]`
/// - `targets`: `[rows]`
/// - result: `[nodes]`
pub fn cross_entropy(logits: Tensor<2>, targets: Tensor<1, Int>, nodes: usize) -> Tensor<1> {
    let [rows, classes] = logits.dims();
    assert_eq!(targets.dims(), [rows], "cross-entropy: one target for each row");
    assert!(rows > 0 && rows.is_multiple_of(nodes), "cross-entropy: {rows} rows for {nodes} nodes");
    let grid = Grid::dense(nodes, rows / nodes, classes);
    let share = 1.0 / grid.rows as f32;

    let mut tape = Tape::default();
    let logits = tape.input(logits);
    let mut slopes = Matrices::new(logits.values.cast(DType::F32), grid);
    let device = slopes.buffer.device();
    let mut outcomes = Outcomes::scratch(rows, &device);
    let softmax = Softmax { grid, classes, first_row: 0, all_rows: grid.rows, scale: 1.0 };
    softmax.run(&mut slopes.buffer, &Buffer::indices(targets), &mut outcomes);
    let losses = sum_of_each_node(&outcomes.losses, nodes, grid.rows, share);

    tape.finish(losses, [nodes], move |upstream, gradients| {
        gradients.of_input(logits.gradient, || {
            let mut gradient = Matrices::scratch(grid, DType::F32, &device);
            gradient.target().copy_scaled(&slopes, &upstream, share);
            gradient.buffer
        });
    })
}

/// How well each node predicted its targets.
#[derive(Clone, Debug)]
pub struct Predictions {
    losses: Tensor<1>,
    outcomes: Outcomes,
    rows: usize,
}

impl Predictions {
    /// Each node's mean cross-entropy, in nats.
    pub fn losses(self) -> Tensor<1> {
        self.losses
    }

    /// Each node's sum of cross-entropies over its divisor, such as the number of its targets that are not
    /// [`IGNORED`].
    ///
    /// # Shapes
    /// - `divisors` and result: `[nodes]`
    pub fn losses_over(self, divisors: Tensor<1>) -> Tensor<1> {
        self.losses * (divisors.recip() * self.rows as f32)
    }

    /// The cross-entropy of each row of all nodes, without a gradient.
    pub fn of_rows(&self) -> Tensor<1> {
        self.outcomes.losses.tensor()
    }

    /// For each node, the number of rows whose largest logit is at the target.
    pub fn hits(&self) -> Tensor<1, Int> {
        let [nodes] = self.losses.dims();
        sum_of_each_node(&self.outcomes.hits, nodes, self.rows, 1.0).take().int()
    }
}

/// The most logits of a node that [`linear_cross_entropy`] holds at once on `device`.
pub fn logits_held(device: &Device) -> usize {
    // Each chunk reads the weight and adds to its gradient, so chunks should not be small.
    let bytes = if is_gpu(device) { binding_limit(device) / 4 } else { 64 << 20 };
    bytes / size_of::<f32>()
}

/// The [`cross_entropy`] of [`linear_transposed`](super::linear_transposed), a chunk of rows at a
/// time, so that the logits never exist whole.
///
/// # Shapes
/// - `input`: `[rows, width]`
/// - `weight`: `[classes, width]`
/// - `targets`: `[rows]`
pub fn linear_cross_entropy(
    input: Tensor<2>,
    weight: Weight,
    targets: Tensor<1, Int>,
) -> Predictions {
    let held = logits_held(&input.device());
    linear_cross_entropy_within(input, weight, targets, held)
}

/// As [`linear_cross_entropy`], with at most `held` logits of each node at once.
pub fn linear_cross_entropy_within(
    input: Tensor<2>,
    weight: Weight,
    targets: Tensor<1, Int>,
    held: usize,
) -> Predictions {
    let [classes, width] = weight.shape("cross-entropy");
    let [all_rows, input_width] = input.dims();
    assert_eq!(
        input_width, width,
        "cross-entropy: the input's last dimension must match the weight"
    );
    assert_eq!(targets.dims(), [all_rows], "cross-entropy: one target for each row");
    let nodes = weight.nodes();
    let rows = weight.rows_per_node("cross-entropy", all_rows);
    let share = 1.0 / rows as f32;

    let Weight { dtype, precision, .. } = weight;
    let mut tape = Tape::default();
    let input = tape.input(input);
    let weight = tape.weight(&weight, [classes, width]);
    let device = input.values.device();
    // A vocabulary such as 50,257 would keep a GPU from reading rows of logits as vectors.
    let padded = if is_gpu(&device) { classes.next_multiple_of(ALIGNED) } else { classes };
    let input_type = input.values.dtype();
    let inputs = Matrices::new(input.values, Grid::dense(nodes, rows, width)).cast(dtype);
    let weights = if dtype == DType::F32 && padded == classes {
        // A frozen weight in `bf16` is widened once for all chunks.
        Matrices::new(weight.values.buffer.cast(dtype), weight.values.grid)
    } else {
        weight.values.padded([padded, width], dtype)
    };
    let targets = Buffer::indices(targets);

    // The gradients are taken while a chunk's logits are at hand, and only scaled afterwards.
    let scratch = |grid| Matrices::scratch(grid, DType::F32, &device);
    let mut of_inputs = input.gradient.is_wanted().then(|| scratch(inputs.grid));
    let mut of_weights = weight.gradient.is_wanted().then(|| scratch(weights.grid));
    let mut outcomes = Outcomes::scratch(all_rows, &device);
    // In `f16`, the probabilities of a large vocabulary would be subnormal, which a GPU may take for zero.
    let scale = if dtype == DType::F16 { 16_384.0 } else { 1.0 };
    // Unless the buffer forces it, chunks do not depend on the nodes, and so neither does the order of sums.
    let bindable = binding_limit(&device) / size_of::<f32>() / nodes;
    let chunk_rows = rows_per_chunk(rows, held.min(bindable) / padded);
    for first_row in (0..rows).step_by(chunk_rows) {
        let chunk = first_row..rows.min(first_row + chunk_rows);
        let part = inputs.narrow(chunk.clone());
        let mut logits = Matrices::scratch(Grid::dense(nodes, chunk.len(), padded), dtype, &device);
        Product::new(part.factor(), weights.factor().transposed(), precision)
            .write(logits.target());
        let softmax = Softmax { grid: logits.grid, classes, first_row, all_rows: rows, scale };
        softmax.run(&mut logits.buffer, &targets, &mut outcomes);
        let slopes = logits.factor();
        if let Some(gradient) = &mut of_inputs {
            Product::new(slopes, weights.factor(), precision)
                .write(gradient.target().narrow(chunk));
        }
        if let Some(gradient) = &mut of_weights {
            let target = gradient.target().adding(first_row > 0);
            Product::new(slopes.transposed(), part.factor(), precision).write(target);
        }
    }

    let losses = sum_of_each_node(&outcomes.losses, nodes, rows, share);
    let losses = tape.finish(losses, [nodes], move |upstream, gradients| {
        if let Some(unscaled) = of_inputs {
            let mut gradient = Matrices::scratch(unscaled.grid, input_type, &device);
            gradient.target().copy_scaled(&unscaled, &upstream, share / scale);
            gradients.of_input(input.gradient, || gradient.buffer);
        }
        if let Some(unscaled) = of_weights {
            gradients.of_weight(weight.gradient, |mut it| {
                it.copy_scaled(&unscaled, &upstream, share / scale)
            });
        }
    });
    Predictions { losses, outcomes, rows }
}

/// Cuts `rows` into nearly equal chunks of at most `most` rows, which suit tensor cores if they can.
fn rows_per_chunk(rows: usize, most: usize) -> usize {
    let multiple = if most >= 64 { 64 } else { 1 };
    let most = (most / multiple * multiple).max(1);
    rows.div_ceil(rows.div_ceil(most)).next_multiple_of(multiple)
}
