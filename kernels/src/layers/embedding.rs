use burn::tensor::{DType, Int, Tensor};
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::Weight;
use super::tape::Tape;
use crate::cpu::{host_index, vectorised};
use crate::device::is_cpu;
use crate::lanes::{load, store, vector_size};
use crate::launch::{
    BUSY_THREADS, Buffer, Gpu, Kernel, LANES, LOOP_TURNS, again, dispatch, launch, thread,
};
use crate::matrices::{Grid, Matrices};
use crate::ops::column_sums::column_sums;

/// The rows of `table` that `indices` name, in the table's precision. Their gradient is summed in
/// `f32`, in the order of the indices.
///
/// # Shapes
/// - `table`: `[entries, width]`
/// - `indices`: `[sequences, length]`
/// - result: `[sequences, length, width]`
pub fn embedding(table: Weight, indices: Tensor<2, Int>) -> Tensor<3> {
    let [entries, width] = table.shape("embedding");
    let [sequences, length] = indices.dims();
    let rows =
        Grid::dense(table.nodes(), table.rows_per_node("embedding", sequences * length), width);

    let dtype = table.dtype;
    let mut tape = Tape::default();
    let table = tape.weight(&table, [entries, width]);
    let output = gather(&table.values, indices.clone(), rows, dtype);
    let indices = Buffer::indices(indices);

    tape.finish(output, [sequences, length, width], move |upstream, gradients| {
        gradients.of_weight(table.gradient, |mut target| {
            target.start_adding();
            launch(Scatter { rows, table: target.grid }, [target.buffer], [&upstream, &indices]);
        });
    })
}

fn gather(table: &Matrices, indices: Tensor<2, Int>, rows: Grid, dtype: DType) -> Buffer {
    let Matrices { buffer, grid } = table;
    let device = buffer.device();
    // The CPU's kernel would widen a whole frozen table for a few of its rows.
    if is_cpu(&device) && buffer.dtype() == DType::BF16 && grid.stored().nodes == 1 {
        let table = buffer.tensor().reshape([grid.rows, grid.columns]);
        return Buffer::flat(table.select(0, indices.without_autodiff().flatten(0, 1))).cast(dtype);
    }
    let mut output = Buffer::scratch_of(rows.len(), dtype, &device);
    launch(Gather { rows, table: *grid }, [&mut output], [buffer, &Buffer::indices(indices)]);
    output
}

/// Adds row `i` of `table` to position `i` of each sequence, as learned positions are.
///
/// # Shapes
/// - `input` and result: `[sequences, length, width]`
/// - `table`: `[at least length, width]`
pub fn add_positions(input: Tensor<3>, table: Weight) -> Tensor<3> {
    let shape @ [sequences, length, width] = input.dims();
    let [positions, table_width] = table.shape("positions");
    assert!(
        length <= positions && width == table_width,
        "positions: a table of [{positions}, {table_width}] for sequences of [{length}, {width}]"
    );
    let grid =
        Grid::dense(table.nodes(), table.rows_per_node("positions", sequences), length * width);

    let mut tape = Tape::default();
    let input = tape.input(input);
    let table = tape.weight(&table.leading(length), [1, grid.columns]);
    let mut output = Matrices::new(input.values, grid);
    output.target().adding(true).copy(&table.values.repeated(grid.rows));

    tape.finish(output.buffer, shape, move |upstream, gradients| {
        let upstream = Matrices::new(upstream, grid);
        gradients.of_weight(table.gradient, |target| column_sums(target, &upstream));
        gradients.of_input(input.gradient, || upstream.buffer);
    })
}

struct Gather {
    rows: Grid,
    table: Grid,
}

impl Kernel<1, 2> for Gather {
    fn cpu(&self, [output]: [&mut [f32]; 1], [table, indices]: [&[f32]; 2]) {
        for (at, (out, &index)) in output.chunks_mut(self.rows.columns).zip(indices).enumerate() {
            let entry = host_index("embedding", index, self.table.rows);
            out.copy_from_slice(&table[self.table.row(at / self.rows.rows, entry)]);
        }
    }

    fn gpu(&self, gpu: &Gpu, [output]: [BufferArg; 1], [table, indices]: [BufferArg; 2]) {
        let Self { rows, table: grid } = *self;
        let size = vector_size(grid.sizes());
        // SAFETY: the kernel stays inside both grids, whatever the indices are.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(rows.nodes * rows.rows * rows.columns.div_ceil(LANES)),
                gather_kernel(size, output, table, indices, rows.arg(), grid.arg(), gpu.types())
            )
        }
    }
}

#[cube(launch_unchecked)]
fn gather_kernel<O: Float, T: Float, N: Size>(
    output: &mut [Vector<O, N>],
    table: &[Vector<T, N>],
    indices: &[u32],
    rows: &Grid,
    grid: &Grid,
    #[define(O, T)] _types: [ElemType; 2],
) {
    let width = rows.columns;
    let at = thread() / width.div_ceil(LANES);
    let column = thread() % width.div_ceil(LANES) * LANES;
    if at < rows.nodes * rows.rows {
        let entry = (indices[at] as usize).min(grid.rows - 1);
        let values = load(table, grid.row_start(at / rows.rows, entry), column, width);
        store(output, at * width, column, width, values);
    }
}

/// Adds each row to the entry that its index names.
struct Scatter {
    rows: Grid,
    table: Grid,
}

impl Kernel<1, 2> for Scatter {
    fn cpu(&self, [table]: [&mut [f32]; 1], [upstream, indices]: [&[f32]; 2]) {
        vectorised!({
            for (at, (row, index)) in upstream.chunks(self.rows.columns).zip(indices).enumerate() {
                let entry = self.table.row(at / self.rows.rows, index.to_bits() as usize);
                table[entry].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [table]: [BufferArg; 1], [upstream, indices]: [BufferArg; 2]) {
        let Self { rows, table: grid } = *self;
        let threads_per_owner = rows.nodes * rows.columns.div_ceil(LANES);
        // Every owner reads all indices, so there are no more than it takes to fill the device.
        let most = grid.rows.min(rows.rows).min(256);
        let owners = (BUSY_THREADS / threads_per_owner).clamp(1, most).next_power_of_two();
        let [_, dtype] = gpu.types();
        for first_row in (0..rows.rows).step_by(LOOP_TURNS) {
            let (count, dim) = gpu.threads(owners * threads_per_owner);
            // SAFETY: the kernel stays inside both grids, whatever the indices are.
            unsafe {
                scatter_kernel::launch_unchecked(
                    &gpu.client,
                    count,
                    dim,
                    vector_size(grid.sizes()),
                    again(&table),
                    again(&upstream),
                    again(&indices),
                    rows.arg(),
                    grid.arg(),
                    first_row,
                    rows.rows.min(first_row + LOOP_TURNS),
                    owners,
                    dtype,
                );
            }
        }
    }
}

/// The indices that a thread reads at once, so that it does not wait for each.
const BATCH: usize = 8;

/// Each entry belongs to one of `owners` threads, for each four columns. That thread adds all the
/// entry's rows in their order, so no atomics are needed and the sums repeat to the bit.
#[cube(launch_unchecked)]
fn scatter_kernel<E: Float, N: Size>(
    table: &mut [Vector<f32, N>],
    upstream: &[Vector<E, N>],
    indices: &[u32],
    rows: &Grid,
    grid: &Grid,
    first_row: usize,
    end_row: usize,
    owners: usize,
    #[define(E)] _dtype: ElemType,
) {
    let width = rows.columns;
    let vectors = width.div_ceil(LANES);
    let column = thread() % vectors * LANES;
    let owner = thread() / vectors % owners;
    let node = thread() / vectors / owners;
    if node >= rows.nodes {
        terminate!();
    }
    for first in range_stepped(first_row, end_row, BATCH) {
        let mut entries = Array::<usize>::new(BATCH);
        #[unroll]
        for at in 0..BATCH {
            let row = (first + at).min(end_row - 1);
            entries[at] = (indices[node * rows.rows + row] as usize).min(grid.rows - 1);
        }
        #[unroll]
        for at in 0..BATCH {
            if (entries[at] & (owners - 1)) == owner && first + at < end_row {
                let start = grid.row_start(node, entries[at]);
                let term = load(upstream, rows.row_start(node, first + at), column, width);
                let sum = load(&*table, start, column, width) + term;
                store(table, start, column, width, sum);
            }
        }
    }
}
