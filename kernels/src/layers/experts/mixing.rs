//! Takes tokens to their experts' rows, and sums what comes back.
//!
//! A row that no token has is zero. The experts have no biases, so it stays zero through them, and
//! serves as its own gradient.

use burn::tensor::{DType, Tensor};
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use rayon::prelude::*;

use super::Sizes;
use super::seating::Seating;
use crate::cpu::line::with_lines;
use crate::cpu::{TASK, vectorised};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, THREADS, dispatch, launch, thread};
use crate::layers::tape::Tape;
use crate::team::Teams;

/// `[rows, width]` in `dtype`, with a copy of each token in each of its seats.
pub(super) fn spread<const D: usize>(
    input: Tensor<D>,
    seating: &Seating,
    dtype: DType,
) -> Tensor<2> {
    let sizes = seating.sizes;
    let seats = seating.seats.clone();
    let mut tape = Tape::default();
    let input = tape.input(input);
    let input_type = input.values.dtype();
    let device = input.values.device();
    let len = seating.rows() * sizes.width;
    let mut rows = if seating.rows() == sizes.all_choices() {
        Buffer::scratch_of(len, dtype, &device)
    } else {
        Buffer::new(Tensor::zeros([len], (&device, dtype)))
    };
    launch(Spread(sizes), [&mut rows], [&input.values, &seats]);

    let slot = input.gradient;
    tape.finish(rows, [seating.rows(), sizes.width], move |upstream, gradients| {
        gradients.of_input(slot, || collect(&upstream, &seats, None, sizes, input_type));
    })
}

/// For each token, the sum of its rows times their gates.
pub(super) fn mix<const D: usize>(
    rows: Tensor<2>,
    gates: Tensor<2>,
    Seating { sizes, seats, .. }: Seating,
    shape: [usize; D],
) -> Tensor<D> {
    let mut tape = Tape::default();
    let mut rows = tape.input(rows);
    let gates = tape.input(gates);
    let output = collect(&rows.values, &seats, Some(&gates.values), sizes, rows.values.dtype());

    tape.finish(output, shape, move |upstream, gradients| {
        let mut of_gates = Buffer::scratch(sizes.all_choices(), &upstream.device());
        launch(Unmix(sizes), [&mut rows.values, &mut of_gates], [&upstream, &gates.values, &seats]);
        gradients.of_input(rows.gradient, || rows.values);
        gradients.of_input(gates.gradient, || of_gates);
    })
}

fn collect(
    rows: &Buffer,
    seats: &Buffer,
    gates: Option<&Buffer>,
    sizes: Sizes,
    dtype: DType,
) -> Buffer {
    let mut output = Buffer::scratch_of(sizes.all_tokens() * sizes.width, dtype, &rows.device());
    let kernel = Collect { sizes, has_gates: gates.is_some() };
    launch(kernel, [&mut output], [rows, seats, gates.unwrap_or(seats)]);
    output
}

/// Each choice's row, so that threads can write those of different tokens.
fn seated<'a>(rows: &'a mut [f32], seats: &[f32], width: usize) -> Vec<&'a mut [f32]> {
    let mut rows: Vec<_> = rows.chunks_mut(width).collect();
    seats.iter().map(|seat| std::mem::take(&mut rows[seat.to_bits() as usize])).collect()
}

impl Sizes {
    fn tokens_per_task(self) -> usize {
        TASK / (self.active * self.width)
    }

    /// One for each four values of each token.
    fn threads(self, gpu: &Gpu) -> (CubeCount, CubeDim) {
        gpu.threads(self.all_tokens() * self.width.div_ceil(LANES))
    }
}

struct Spread(Sizes);

impl Kernel<1, 2> for Spread {
    fn cpu(&self, [rows]: [&mut [f32]; 1], [input, seats]: [&[f32]; 2]) {
        let Sizes { active, width, .. } = self.0;
        let mut rows = seated(rows, seats, width);
        let tokens = rows.par_chunks_mut(active).zip(input.par_chunks(width));
        tokens.with_min_len(self.0.tokens_per_task()).for_each(|(rows, token)| {
            rows.iter_mut().for_each(|row| row.copy_from_slice(token));
        });
    }

    fn gpu(&self, gpu: &Gpu, [rows]: [BufferArg; 1], [input, seats]: [BufferArg; 2]) {
        let threads = self.0.threads(gpu);
        // SAFETY: the kernel stays below the sizes, and each seat names a row.
        unsafe {
            dispatch!(
                gpu,
                threads,
                spread_kernel(
                    vector_size([self.0.width]),
                    rows,
                    input,
                    seats,
                    self.0.arg(),
                    gpu.types()
                )
            )
        }
    }
}

#[cube(launch_unchecked)]
fn spread_kernel<R: Float, T: Float, N: Size>(
    rows: &mut [Vector<R, N>],
    input: &[Vector<T, N>],
    seats: &[u32],
    sizes: &Sizes,
    #[define(R, T)] _types: [ElemType; 2],
) {
    let width = sizes.width;
    let token = thread() / width.div_ceil(LANES);
    let column = thread() % width.div_ceil(LANES) * LANES;
    if token < sizes.nodes * sizes.tokens {
        let values = load(input, token * width, column, width);
        for rank in 0..sizes.active {
            let seat = seats[token * sizes.active + rank] as usize;
            store(rows, seat * width, column, width, values);
        }
    }
}

/// Sums each token's rows, in the order of its choices.
struct Collect {
    sizes: Sizes,
    has_gates: bool,
}

impl Kernel<1, 3> for Collect {
    fn cpu(&self, [output]: [&mut [f32]; 1], [rows, seats, gates]: [&[f32]; 3]) {
        let Sizes { active, width, .. } = self.sizes;
        let tokens = output.par_chunks_mut(width).enumerate();
        tokens.with_min_len(self.sizes.tokens_per_task()).for_each(|(token, sums)| {
            vectorised!({
                sums.fill(0.0);
                for at in token * active..(token + 1) * active {
                    let gate = if self.has_gates { gates[at] } else { 1.0 };
                    let row = &rows[seats[at].to_bits() as usize * width..];
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += gate * value);
                }
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [output]: [BufferArg; 1], [rows, seats, gates]: [BufferArg; 3]) {
        let threads = self.sizes.threads(gpu);
        // SAFETY: the kernel stays below the sizes, and each seat names a row.
        unsafe {
            dispatch!(
                gpu,
                threads,
                collect_kernel(
                    vector_size([self.sizes.width]),
                    output,
                    rows,
                    seats,
                    gates,
                    self.sizes.arg(),
                    self.has_gates,
                    gpu.types()
                )
            )
        }
    }
}

#[cube(launch_unchecked)]
fn collect_kernel<T: Float, R: Float, N: Size>(
    output: &mut [Vector<T, N>],
    rows: &[Vector<R, N>],
    seats: &[u32],
    gates: &[f32],
    sizes: &Sizes,
    #[comptime] has_gates: bool,
    #[define(T, R)] _types: [ElemType; 2],
) {
    let width = sizes.width;
    let token = thread() / width.div_ceil(LANES);
    let column = thread() % width.div_ceil(LANES) * LANES;
    if token < sizes.nodes * sizes.tokens {
        let mut sums = Lanes::new(0.0f32);
        for at in token * sizes.active..(token + 1) * sizes.active {
            let mut values = load(rows, seats[at] as usize * width, column, width);
            if has_gates {
                values *= Lanes::new(gates[at]);
            }
            sums += values;
        }
        store(output, token * width, column, width, sums);
    }
}

/// Takes the gates' gradient from the rows, and then replaces these by their own.
struct Unmix(Sizes);

impl Kernel<2, 3> for Unmix {
    fn cpu(&self, [rows, of_gates]: [&mut [f32]; 2], [upstream, gates, seats]: [&[f32]; 3]) {
        let Sizes { active, width, .. } = self.0;
        let choices = seated(rows, seats, width).into_par_iter().zip(of_gates).enumerate();
        choices.with_min_len(TASK / width).for_each(|(at, (row, of_gate))| {
            let upstream = &upstream[at / active * width..][..width];
            let gate = gates[at];
            with_lines!(|lines| {
                *of_gate = lines.dot(row, upstream);
                row.iter_mut().zip(upstream).for_each(|(value, it)| *value = gate * it);
            });
        });
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [rows, of_gates]: [BufferArg; 2],
        [upstream, gates, seats]: [BufferArg; 3],
    ) {
        let teams = Teams::for_rows(self.0.all_choices(), self.0.width);
        let threads = teams.threads(gpu);
        let [dtype] = gpu.types();
        // SAFETY: the kernel stays below the sizes, and each seat names a row.
        unsafe {
            dispatch!(
                gpu,
                threads,
                unmix_kernel(
                    vector_size([self.0.width]),
                    rows,
                    of_gates,
                    upstream,
                    gates,
                    seats,
                    teams.arg(),
                    self.0.arg(),
                    dtype
                )
            )
        }
    }
}

#[cube(launch_unchecked)]
fn unmix_kernel<E: Float, N: Size>(
    rows: &mut [Vector<E, N>],
    of_gates: &mut [f32],
    upstream: &[Vector<E, N>],
    gates: &[f32],
    seats: &[u32],
    teams: &Teams,
    sizes: &Sizes,
    #[define(E)] _dtype: ElemType,
) {
    let at = teams.row().min(teams.rows - 1);
    let columns = teams.columns(sizes.width);
    let start = seats[at] as usize * sizes.width;
    let mut products = Lanes::new(0.0f32);
    for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
        let passed = load(upstream, at / sizes.active * sizes.width, column, columns);
        products += passed * load(&*rows, start, column, columns);
        store(rows, start, column, columns, passed * Lanes::new(gates[at]));
    }
    let mut shared = Shared::<[f32]>::new_slice(THREADS);
    let of_gate = teams.sum(products.vector_sum(), &mut shared);
    if columns > 0 && teams.first_column() == 0 {
        of_gates[at] = of_gate;
    }
}
