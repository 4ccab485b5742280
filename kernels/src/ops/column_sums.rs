//! Sums over the rows of each node, as the gradients of biases and gains are.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use crate::cpu::vectorised;
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, launch};
use crate::matrices::{Grid, Matrices, Target};

/// A workgroup takes this many neighbouring vectors of columns...
const VECTORS: usize = 4;
/// ...from this many rows at a time.
const ROWS: usize = 64;

/// A norm's input, with the mean and one over the deviation of each of its rows.
pub(crate) struct Standardised<'a> {
    pub(crate) input: &'a Buffer,
    pub(crate) statistics: &'a Buffer,
}

/// Sums the rows of dense `values` into the first row of `target`, each value times its counterpart
/// in `weights` if there are any. A second row of `target` gets the sums without weights.
pub(crate) fn column_sums(target: Target, values: &Matrices, weights: Option<Standardised>) {
    let kernel = ColumnSums {
        from: values.grid,
        to: target.grid,
        add: target.add,
        is_weighted: weights.is_some(),
    };
    let unused = Buffer::unused(&values.buffer.device());
    let weights = weights.unwrap_or(Standardised { input: &unused, statistics: &unused });
    launch(kernel, [target.buffer], [&values.buffer, weights.input, weights.statistics]);
}

struct ColumnSums {
    from: Grid,
    to: Grid,
    add: bool,
    is_weighted: bool,
}

impl Kernel<1, 3> for ColumnSums {
    fn cpu(&self, [target]: [&mut [f32]; 1], [values, input, statistics]: [&[f32]; 3]) {
        let Self { from, to, add, is_weighted } = *self;
        vectorised!({
            for (node, sums_row) in
                (0..from.nodes).flat_map(|node| (0..to.rows).map(move |row| (node, row)))
            {
                let sums = &mut target[to.row(node, sums_row)];
                if !add {
                    sums.fill(0.0);
                }
                for row in 0..from.rows {
                    let terms = sums.iter_mut().zip(&values[from.row(node, row)]);
                    if is_weighted && sums_row == 0 {
                        let [mean, scale] = statistics.as_chunks().0[node * from.rows + row];
                        for ((sum, value), input) in terms.zip(&input[from.row(node, row)]) {
                            *sum += value * ((input - mean) * scale);
                        }
                    } else {
                        terms.for_each(|(sum, value)| *sum += value);
                    }
                }
            }
        });
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [target]: [BufferArg; 1],
        [values, input, statistics]: [BufferArg; 3],
    ) {
        let Self { from, to, add, is_weighted } = *self;
        let strips = from.columns.div_ceil(VECTORS * LANES);
        // SAFETY: the kernel stays inside both grids. It reads the input, which has the grid of
        // the values, and two statistics for each row only if it was given them.
        unsafe {
            column_sums_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(from.nodes * strips),
                CubeDim::new_1d((VECTORS * ROWS) as u32),
                vector_size([from.sizes(), to.sizes()].concat()),
                target,
                values,
                input,
                statistics,
                from.arg(),
                to.arg(),
                strips,
                u32::from(add),
                is_weighted,
                gpu.types(),
            );
        }
    }
}

#[cube(launch_unchecked)]
fn column_sums_kernel<T: Float, S: Float, N: Size>(
    target: &mut [Vector<T, N>],
    values: &[Vector<S, N>],
    input: &[Vector<f32, N>],
    statistics: &[f32],
    from: &Grid,
    to: &Grid,
    strips: usize,
    add: u32,
    #[comptime] is_weighted: bool,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let node = CUBE_POS / strips;
    if node >= from.nodes {
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let column = (CUBE_POS % strips * VECTORS + unit % VECTORS) * LANES;
    let mut weighted = Lanes::new(0.0f32);
    let mut plain = Lanes::new(0.0f32);
    for row in range_stepped(unit / VECTORS, from.rows, ROWS) {
        let start = from.row_start(node, row);
        let mut term = load(values, start, column, from.columns);
        plain += term;
        if is_weighted {
            let at = 2 * (node * from.rows + row);
            let centred = load(input, start, column, from.columns) - Lanes::new(statistics[at]);
            term *= centred * Lanes::new(statistics[at + 1]);
        }
        weighted += term;
    }
    let mut sums = Shared::<[Lanes]>::new_slice(2 * VECTORS * ROWS);
    sums[unit] = weighted;
    sums[VECTORS * ROWS + unit] = plain;
    sync_cube();
    let sums_row = unit / VECTORS;
    if sums_row < to.rows {
        let mut sum = Lanes::new(0.0f32);
        for other in 0..ROWS {
            sum += sums[(sums_row * ROWS + other) * VECTORS + unit % VECTORS];
        }
        let start = to.row_start(node, sums_row);
        if add != 0 {
            sum += load(&*target, start, column, to.columns);
        }
        store(target, start, column, to.columns, sum);
    }
}
