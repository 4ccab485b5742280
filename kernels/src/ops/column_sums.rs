//! Sums over the rows of each node, as the gradients of biases and gains are.

use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use crate::cpu::line::{for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Gpu, Kernel, LANES, Lanes, launch};
use crate::matrices::{Grid, Matrices, Target};

/// The rows that the CPU adds up before it goes on to the next columns.
const ROWS_IN_REGISTERS: usize = 8;
/// The rows that a thread reads at once, so that many loads are under way.
const BATCH: usize = 4;
/// Columns are cut into at least this many strips if they can be, each with a workgroup.
const STRIPS: usize = 64;
/// With fewer rows than this, a thread's sum would cost more to pass on than to take.
const ROWS_PER_THREAD: usize = 4 * BATCH;

/// A workgroup's threads, which form teams that each share the rows of four columns.
#[derive(Clone, Copy)]
struct Workgroup {
    threads: usize,
    /// A power of two, since a team adds up its sums by halves.
    team: usize,
}

impl Workgroup {
    const USUAL: usize = 256;
    const LARGE: usize = 1024;

    /// Few workgroups must read all the rows of a long batch, so there they are as large as can be.
    fn new(from: Grid, hardware: &HardwareProperties) -> Self {
        let has_large = hardware.max_units_per_cube as usize >= Self::LARGE;
        let threads = if from.rows > Self::LARGE && has_large { Self::LARGE } else { Self::USUAL };
        // Two vectors of `f32` are the least that a GPU fetches from memory.
        let least_vectors = 1 << (from.columns / LANES / STRIPS).max(2).ilog2();
        let useful = from.rows.div_ceil(ROWS_PER_THREAD).next_power_of_two();
        Self { threads, team: useful.min(threads / least_vectors).max(1) }
    }
}

/// Sums the rows of `values` into the one row of `target`.
pub(crate) fn column_sums(target: Target, values: &Matrices) {
    launch(
        ColumnSums { from: values.grid, to: target.grid, add: target.add },
        [target.buffer],
        [&values.buffer],
    );
}

struct ColumnSums {
    from: Grid,
    to: Grid,
    add: bool,
}

impl Kernel<1, 1> for ColumnSums {
    fn cpu(&self, [target]: [&mut [f32]; 1], [values]: [&[f32]; 1]) {
        let Self { from, to, add } = *self;
        with_lines!(|lines| {
            for node in 0..from.nodes {
                let sums = &mut target[to.row(node, 0)];
                for top in (0..from.rows).step_by(ROWS_IN_REGISTERS) {
                    for_lines!(at in from.columns => {
                        let is_begun = add || top > 0;
                        let mut sum = if is_begun { lines.read(&sums[at]) } else { lines.splat(0.0) };
                        for row in top..from.rows.min(top + ROWS_IN_REGISTERS) {
                            sum = sum + lines.read(&values[at.after(from.row_start(node, row))]);
                        }
                        sum.write(&mut sums[at]);
                    });
                }
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [target]: [BufferArg; 1], [values]: [BufferArg; 1]) {
        let Self { from, to, add } = *self;
        let Workgroup { threads, team } = Workgroup::new(from, &gpu.client.properties().hardware);
        let strips = from.columns.div_ceil(threads / team * LANES);
        // SAFETY: the kernel stays inside both grids.
        unsafe {
            column_sums_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(from.nodes * strips),
                CubeDim::new_1d(threads as u32),
                vector_size([from.sizes(), to.sizes()].concat()),
                target,
                values,
                from.arg(),
                to.arg(),
                strips,
                team,
                u32::from(add),
                threads,
                gpu.types(),
            );
        }
    }
}

#[cube(launch_unchecked)]
fn column_sums_kernel<T: Float, S: Float, N: Size>(
    target: &mut [Vector<T, N>],
    values: &[Vector<S, N>],
    from: &Grid,
    to: &Grid,
    strips: usize,
    team: usize,
    add: u32,
    #[comptime] threads: usize,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let node = CUBE_POS / strips;
    if node >= from.nodes {
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let vectors = threads / team;
    let member = unit / vectors;
    let column = (CUBE_POS % strips * vectors + unit % vectors) * LANES;
    let mut own = Lanes::new(0.0f32);
    for first_row in range_stepped(member, from.rows, BATCH * team) {
        #[unroll]
        for offset in 0..BATCH {
            let row = first_row + offset * team;
            own += load(
                values,
                from.row_start(node, row),
                column,
                select(row < from.rows, from.columns, 0usize),
            );
        }
    }
    let mut shared = Shared::<[Lanes]>::new_slice(threads);
    shared[unit] = own;
    let mut half = team / 2;
    while half > 0 {
        sync_cube();
        if member < half {
            let other = shared[unit + half * vectors];
            shared[unit] += other;
        }
        half /= 2;
    }
    if member == 0 {
        let start = to.row_start(node, 0usize);
        let mut sum = shared[unit];
        if add != 0 {
            sum += load(&*target, start, column, to.columns);
        }
        store(target, start, column, to.columns, sum);
    }
}
