use burn::tensor::Tensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use rayon::prelude::*;

use super::tape::Tape;
use crate::cpu::{TASK, math, vectorised};
use crate::lanes::{load, sigmoid, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, dispatch, launch, thread};
use crate::ops::activation::{CUBIC, ROOT};

/// `gate · sigmoid(gate) · up`, the function in a Llama's MLP.
///
/// # Shapes
/// - `gate_and_up`: `[.., 2 * width]`: the gates, then the values that they multiply
/// - result: `[.., width]`
pub fn swiglu<const D: usize>(gate_and_up: Tensor<D>) -> Tensor<D> {
    gated(gate_and_up, Gate::Silu)
}

/// `gelu_tanh(gate) · up`, the function in a Gemma's MLP. The shapes are those of [`swiglu`].
pub fn geglu<const D: usize>(gate_and_up: Tensor<D>) -> Tensor<D> {
    gated(gate_and_up, Gate::GeluTanh)
}

/// Both are `gate · sigmoid(inner(gate))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Gate {
    Silu,
    GeluTanh,
}

/// The sigmoid's argument, and the slope of that.
#[cube]
#[inline(always)]
fn inner(gate: f32, #[comptime] kind: Gate) -> (f32, f32) {
    let cubic = CUBIC * gate * gate;
    match kind {
        Gate::Silu => (gate, 1.0f32.runtime()),
        Gate::GeluTanh => {
            (2.0f32 * ROOT * gate * (1.0f32 + cubic), 2.0f32 * ROOT * (1.0f32 + 3.0f32 * cubic))
        }
    }
}

/// The sigmoids of four gates, and the slopes of their arguments.
#[cube]
fn openings(gates: Lanes, #[comptime] kind: Gate) -> (Lanes, Lanes) {
    let mut arguments = gates;
    let mut slopes = gates;
    #[unroll]
    for lane in 0..LANES {
        let (argument, slope) = inner(gates.extract(lane), kind);
        arguments.insert(lane, argument);
        slopes.insert(lane, slope);
    }
    (sigmoid(arguments), slopes)
}

fn gated<const D: usize>(gate_and_up: Tensor<D>, kind: Gate) -> Tensor<D> {
    let mut shape = gate_and_up.dims();
    let columns = shape[D - 1];
    assert!(
        columns > 0 && columns.is_multiple_of(2),
        "a gated MLP: {columns} columns are not two halves"
    );
    let sizes = Sizes { rows: shape[..D - 1].iter().product(), width: columns / 2 };
    shape[D - 1] = sizes.width;

    let mut tape = Tape::default();
    let input = tape.input(gate_and_up);
    let mut values = input.values;
    let mut output = Buffer::scratch_of(sizes.rows * sizes.width, values.dtype(), &values.device());
    launch(Forward(sizes, kind), [&mut output], [&values]);

    tape.finish(output, shape, move |upstream, gradients| {
        gradients.of_input(input.gradient, || {
            launch(Backward(sizes, kind), [&mut values], [&upstream]);
            values
        });
    })
}

#[derive(Clone, Copy)]
struct Sizes {
    rows: usize,
    width: usize,
}

impl Sizes {
    fn threads(self, gpu: &Gpu) -> (CubeCount, CubeDim) {
        gpu.threads(self.rows * self.width.div_ceil(LANES))
    }
}

struct Forward(Sizes, Gate);

impl Kernel<1, 1> for Forward {
    fn cpu(&self, [output]: [&mut [f32]; 1], [input]: [&[f32]; 1]) {
        let Self(Sizes { width, .. }, kind) = *self;
        let rows = output.par_chunks_mut(width).zip(input.par_chunks(2 * width));
        rows.with_min_len(TASK / width).for_each(|(output, input)| {
            let (gates, ups) = input.split_at(width);
            vectorised!({
                for ((out, &gate), up) in output.iter_mut().zip(gates).zip(ups) {
                    *out = gate * math::sigmoid(inner(gate, kind).0) * up;
                }
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [output]: [BufferArg; 1], [input]: [BufferArg; 1]) {
        let Self(Sizes { rows, width }, kind) = *self;
        let threads = self.0.threads(gpu);
        let [dtype] = gpu.types();
        let size = vector_size([width]);
        // SAFETY: the kernel stays below `rows` and `width`, by which the buffers were sized.
        unsafe {
            dispatch!(gpu, threads, swiglu_kernel(size, output, input, rows, width, kind, dtype))
        }
    }
}

#[cube(launch_unchecked)]
fn swiglu_kernel<E: Float, N: Size>(
    output: &mut [Vector<E, N>],
    input: &[Vector<E, N>],
    rows: usize,
    width: usize,
    #[comptime] kind: Gate,
    #[define(E)] _dtype: ElemType,
) {
    let row = thread() / width.div_ceil(LANES);
    let column = thread() % width.div_ceil(LANES) * LANES;
    if row < rows {
        let gate = load(input, 2 * row * width, column, width);
        let up = load(input, (2 * row + 1) * width, column, width);
        let (open, _) = openings(gate, kind);
        store(output, row * width, column, width, gate * open * up);
    }
}

/// Replaces the input by its gradient.
struct Backward(Sizes, Gate);

impl Kernel<1, 1> for Backward {
    fn cpu(&self, [input]: [&mut [f32]; 1], [upstream]: [&[f32]; 1]) {
        let Self(Sizes { width, .. }, kind) = *self;
        let rows = input.par_chunks_mut(2 * width).zip(upstream.par_chunks(width));
        rows.with_min_len(TASK / width).for_each(|(input, upstream)| {
            let (gates, ups) = input.split_at_mut(width);
            vectorised!({
                for ((gate, up), upstream) in gates.iter_mut().zip(ups).zip(upstream) {
                    let (argument, slope) = inner(*gate, kind);
                    let open = math::sigmoid(argument);
                    let of_gate = upstream * *up * open * (1.0 + *gate * (1.0 - open) * slope);
                    *up = upstream * *gate * open;
                    *gate = of_gate;
                }
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [input]: [BufferArg; 1], [upstream]: [BufferArg; 1]) {
        let Self(Sizes { rows, width }, kind) = *self;
        let [dtype] = gpu.types();
        let size = vector_size([width]);
        // SAFETY: the kernel stays below `rows` and `width`, by which the buffers were sized.
        unsafe {
            dispatch!(
                gpu,
                self.0.threads(gpu),
                swiglu_gradient_kernel(size, input, upstream, rows, width, kind, dtype)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn swiglu_gradient_kernel<E: Float, N: Size>(
    input: &mut [Vector<E, N>],
    upstream: &[Vector<E, N>],
    rows: usize,
    width: usize,
    #[comptime] kind: Gate,
    #[define(E)] _dtype: ElemType,
) {
    let row = thread() / width.div_ceil(LANES);
    let column = thread() % width.div_ceil(LANES) * LANES;
    if row < rows {
        let one = Lanes::new(1.0f32);
        let gate = load(&*input, 2 * row * width, column, width);
        let up = load(&*input, (2 * row + 1) * width, column, width);
        let (open, slope) = openings(gate, kind);
        let passed = load(upstream, row * width, column, width) * open;
        let of_gate = passed * up * (one + gate * (one - open) * slope);
        store(input, 2 * row * width, column, width, of_gate);
        store(input, (2 * row + 1) * width, column, width, passed * gate);
    }
}
