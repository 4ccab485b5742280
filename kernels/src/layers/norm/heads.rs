//! Norms of the queries and the keys, where they lie among the values.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use super::{Backward, Form, Forward, Norm, add_up};
use crate::launch::{Buffer, launch};
use crate::layers::Heads;
use crate::layers::tape::{Gradients, Sink, Tape};
use crate::matrices::{Grid, Matrices, Target};
use crate::ops::dropout::Masks;

/// Takes the norms of the queries and of the keys, and leaves the values as they are. The norms have no bias.
///
/// A gain as wide as a head norms each head by itself, as in Qwen3 and Gemma 3. One as wide as all heads
/// norms them together, as in OLMo 2.
///
/// # Shapes
/// - `qkv` and result: as for [`grouped_causal_attention`](crate::layers::grouped_causal_attention)
pub fn norm_heads(qkv: Tensor<3>, heads: Heads, queries: &Norm, keys: &Norm) -> Tensor<3> {
    let shape @ [sequences, length, columns] = qkv.dims();
    let head_width = heads.width_in(columns);
    let first_key = heads.queries * head_width;
    let first_value = first_key + heads.keys * head_width;
    let place = |part: Range<usize>| Grid {
        start: part.start,
        columns: part.len(),
        ..Grid::dense(1, sequences * length, columns)
    };

    let mut tape = Tape::default();
    let input = tape.input(qkv);
    let mut values = input.values;
    let parts = [(queries, 0..first_key), (keys, first_key..first_value)]
        .map(|(norm, columns)| Part::forward(norm, &mut values, place(columns), &mut tape));

    tape.finish(values, shape, move |mut upstream, gradients| {
        parts.into_iter().for_each(|part| part.backward(&mut upstream, gradients));
        gradients.of_input(input.gradient, || upstream);
    })
}

/// What the backward pass needs of the queries' norm, or of the keys'.
struct Part {
    /// Where they lie among the others.
    place: Grid,
    form: Form,
    /// A dense copy in `f32`, from before the norm.
    input: Buffer,
    gains: Matrices,
    of_gain: Sink,
}

impl Part {
    fn forward(norm: &Norm, qkv: &mut Buffer, place: Grid, tape: &mut Tape) -> Self {
        let [width] = norm.gain.shape("norm of heads");
        let fits = place.columns.is_multiple_of(width) && norm.bias.is_none();
        assert!(fits, "norm of heads: a gain of {width}, or a bias, for {} values", place.columns);
        let form = norm.form(&[place.len() / width, width]);
        let gain = tape.weight(&norm.gain, [1, width]);
        let gains = norm.factors(gain.values);
        let input = take(qkv, place, DType::F32);

        let device = qkv.device();
        let unused = || Buffer::unused(&device);
        let mut normed = Buffer::scratch_of(place.len(), qkv.dtype(), &device);
        let biases = Grid::dense(0, 0, 0);
        let kernel =
            Forward { form, gains: gains.grid, biases, masks: Masks::default(), has_branch: false };
        launch(kernel, [&mut normed, &mut unused()], [&unused(), &input, &gains.buffer, &unused()]);
        put(qkv, place, normed);
        Self { place, form, input, gains, of_gain: gain.gradient }
    }

    /// Replaces its part of `upstream` by the gradient of its input.
    fn backward(self, upstream: &mut Buffer, gradients: &mut Gradients) {
        let Self { place, form, input, gains, of_gain } = self;
        let device = upstream.device();
        let of_normed = take(upstream, place, upstream.dtype());
        let mut of_input = Buffer::scratch(place.len(), &device);
        let kernel = Backward {
            form,
            gains: gains.grid,
            masks: Masks::default(),
            add: false,
            has_branch: false,
            weights: 1,
        };
        let parts = kernel.run(
            [&mut Buffer::unused(&device), &mut of_input],
            [&of_normed, &input, &gains.buffer],
        );
        put(upstream, place, of_input);
        gradients.of_weight(of_gain, |target| add_up(target, &parts, 0));
    }
}

/// A dense copy of what lies at `place`.
fn take(all: &Buffer, place: Grid, dtype: DType) -> Buffer {
    Matrices::new(all.clone(), place).dense_copy([place.rows, place.columns], dtype).buffer
}

fn put(all: &mut Buffer, place: Grid, dense: Buffer) {
    let dense = Matrices::new(dense, Grid::dense(1, place.rows, place.columns));
    Target { buffer: all, grid: place, add: false }.copy(&dense);
}
