use burn::tensor::Device;
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use rayon::prelude::*;

use super::{IGNORED, cpu};
use crate::cpu::TASK;
use crate::lanes::{LOWEST, fill_from, largest, load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, THREADS, launch};
use crate::matrices::Grid;
use crate::team::Teams;

/// A value for each row of each node.
#[derive(Clone, Debug)]
pub(super) struct Outcomes {
    pub(super) losses: Buffer,
    /// One if the first of the row's largest logits is at the target, and otherwise zero.
    pub(super) hits: Buffer,
}

impl Outcomes {
    pub(super) fn scratch(rows: usize, device: &Device) -> Self {
        Self { losses: Buffer::scratch(rows, device), hits: Buffer::scratch(rows, device) }
    }
}

/// Notes the outcome of each row of logits, and replaces the row by the slopes of its loss: the
/// softmax, less one at the target. All are zero if the target is ignored.
pub(super) struct Softmax {
    /// Dense. Columns from `classes` on are padding, which only a GPU has, and become zero.
    pub(super) grid: Grid,
    pub(super) classes: usize,
    /// Where these rows lie among the `all_rows` targets and outcomes of each node.
    pub(super) first_row: usize,
    pub(super) all_rows: usize,
    /// A factor on the slopes.
    pub(super) scale: f32,
}

impl Softmax {
    pub(super) fn run(self, logits: &mut Buffer, targets: &Buffer, outcomes: &mut Outcomes) {
        launch(self, [logits, &mut outcomes.losses, &mut outcomes.hits], [targets]);
    }
}

impl Kernel<3, 1> for Softmax {
    fn cpu(&self, [logits, losses, hits]: [&mut [f32]; 3], [targets]: [&[f32]; 1]) {
        let Self { grid, classes, first_row, all_rows, scale } = *self;
        for (node, logits) in logits.chunks_exact_mut(grid.rows * classes).enumerate() {
            let first = node * all_rows + first_row;
            let rows = first..first + grid.rows;
            let of_task = (16 * TASK).div_ceil(classes);
            let tasks = (
                logits.par_chunks_mut(of_task * classes),
                targets[rows.clone()].par_chunks(of_task),
                losses[rows.clone()].par_chunks_mut(of_task),
                hits[rows].par_chunks_mut(of_task),
            );
            tasks.into_par_iter().for_each(|(logits, targets, losses, hits)| {
                cpu::Rows { logits, classes, targets, losses, hits, scale }.softmax();
            });
        }
    }

    fn gpu(&self, gpu: &Gpu, [logits, losses, hits]: [BufferArg; 3], [targets]: [BufferArg; 1]) {
        let Self { grid, classes, first_row, all_rows, scale } = *self;
        // Only CUDA promises so large a workgroup whatever registers the kernel needs.
        let is_cuda = gpu.client.properties().hardware.num_streaming_multiprocessors.is_some();
        let teams = Teams::of_at_most(
            if is_cuda { LARGEST_TEAM } else { THREADS },
            grid.nodes * grid.rows,
            classes,
        );
        let (count, dim) = teams.threads(gpu);
        let [dtype] = gpu.types();
        // SAFETY: the kernel stays inside the grid, whatever the targets are, and its rows are
        // among those that have a target and an outcome.
        unsafe {
            softmax_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                vector_size([grid.columns]),
                logits,
                losses,
                hits,
                targets,
                grid.arg(),
                teams.arg(),
                classes,
                first_row,
                all_rows,
                scale,
                teams.threads,
                dtype,
            );
        }
    }
}

/// With so many threads on a row, few rows are under way at once. They are then still in the cache when they are
/// read for the second time.
const LARGEST_TEAM: usize = 1024;
const IGNORED_BITS: u32 = IGNORED.cast_unsigned();
/// The vectors that a thread reads at once, so that many loads are under way.
const BATCH: usize = 4;

/// A thread's next [`BATCH`] vectors of a row of logits, with [`LOWEST`] past the last class.
#[cube]
fn load_batch<E: Float, N: Size>(
    logits: &[Vector<E, N>],
    start: usize,
    first_column: usize,
    columns: usize,
    classes: usize,
    teams: &Teams,
) -> Array<Lanes> {
    let mut batch = Array::<Lanes>::new(BATCH);
    #[unroll]
    for at in 0..BATCH {
        let column = first_column + at * teams.column_step();
        batch[at] = fill_from(load(logits, start, column, columns), column, classes, LOWEST);
    }
    batch
}

#[cube(launch_unchecked)]
fn softmax_kernel<E: Float, N: Size>(
    logits: &mut [Vector<E, N>],
    losses: &mut [f32],
    hits: &mut [f32],
    targets: &[u32],
    grid: &Grid,
    teams: &Teams,
    classes: usize,
    first_row: usize,
    all_rows: usize,
    scale: f32,
    #[comptime] threads: usize,
    #[define(E)] _dtype: ElemType,
) {
    let start = teams.row() * grid.columns;
    let columns = teams.columns(grid.columns);
    let at = teams.row() / grid.rows * all_rows + first_row + teams.row() % grid.rows;
    let mut target = 0usize;
    let mut counts = true;
    if columns > 0 {
        counts = targets[at] != IGNORED_BITS;
        target = (targets[at] as usize).min(classes - 1);
    }
    let target_column = target / LANES * LANES;
    let around_target = load(&*logits, start, target_column, columns);
    let target_logit = around_target.extract_dynamic(target % LANES);

    // Each thread keeps its sum relative to the largest logit that it has seen so far.
    let mut own_largest = LOWEST.runtime();
    let mut own_sum = Lanes::new(0.0f32);
    let mut before_target = largest(fill_from(around_target, target_column, target, LOWEST));
    for first in range_stepped(teams.first_column(), columns, BATCH * teams.column_step()) {
        let batch = load_batch(&*logits, start, first, columns, classes, teams);
        let mut next = own_largest;
        #[unroll]
        for at in 0..BATCH {
            let of_vector = largest(batch[at]);
            let is_before = first + at * teams.column_step() < target_column;
            before_target = before_target.max(select(is_before, of_vector, LOWEST));
            next = next.max(of_vector);
        }
        own_sum *= Lanes::new((own_largest - next).exp());
        own_largest = next;
        #[unroll]
        for at in 0..BATCH {
            own_sum += (batch[at] - Lanes::new(next)).exp();
        }
    }
    let mut shared = Shared::<[f32]>::new_slice(threads);
    let row_largest = teams.max(own_largest, &mut shared);
    let sum = teams.sum(own_sum.vector_sum() * (own_largest - row_largest).exp(), &mut shared);
    let rival = teams.max(before_target, &mut shared);
    if teams.first_column() == 0 && columns > 0 {
        losses[at] = select(counts, sum.ln() + (row_largest - target_logit), 0.0f32);
        let is_hit = counts && target_logit == row_largest && rival < row_largest;
        hits[at] = select(is_hit, 1.0f32, 0.0f32);
    }
    // The target's logit is overwritten only after the whole team has read it.
    sync_storage();

    let scale = select(counts, scale, 0.0f32);
    let share = Lanes::new(scale / sum);
    let mut at_target = Lanes::new(0.0f32);
    #[unroll]
    for lane in 0..LANES {
        at_target.insert(lane, select(target_column + lane == target, scale, 0.0f32));
    }
    for first in range_stepped(teams.first_column(), columns, BATCH * teams.column_step()) {
        let batch = load_batch(&*logits, start, first, columns, classes, teams);
        #[unroll]
        for at in 0..BATCH {
            let column = first + at * teams.column_step();
            let mut slopes = (batch[at] - Lanes::new(row_largest)).exp() * share;
            if column == target_column {
                slopes -= at_target;
            }
            store(logits, start, column, columns, slopes);
        }
    }
}

/// For each node, `scale` times the sum of its `len` values.
pub(super) fn sum_of_each_node(values: &Buffer, nodes: usize, len: usize, scale: f32) -> Buffer {
    let mut sums = Buffer::scratch(nodes, &values.device());
    launch(Sum { nodes, len, scale }, [&mut sums], [values]);
    sums
}

struct Sum {
    nodes: usize,
    len: usize,
    scale: f32,
}

impl Kernel<1, 1> for Sum {
    fn cpu(&self, [sums]: [&mut [f32]; 1], [values]: [&[f32]; 1]) {
        for (out, values) in sums.iter_mut().zip(values.chunks_exact(self.len)) {
            let sum: f64 = values.iter().map(|&value| f64::from(value)).sum();
            *out = (sum * f64::from(self.scale)) as f32;
        }
    }

    fn gpu(&self, gpu: &Gpu, [sums]: [BufferArg; 1], [values]: [BufferArg; 1]) {
        let Self { nodes, len, scale } = *self;
        let teams = Teams::for_rows(nodes, len);
        let (count, dim) = teams.threads(gpu);
        // SAFETY: the kernel stays below `nodes` and `len`, by which the buffers were sized.
        unsafe {
            sum_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                1,
                sums,
                values,
                teams.arg(),
                len,
                scale,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn sum_kernel<N: Size>(
    sums: &mut [f32],
    values: &[Vector<f32, N>],
    teams: &Teams,
    len: usize,
    scale: f32,
) {
    let columns = teams.columns(len);
    let mut own = Lanes::new(0.0f32);
    for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
        own += load(values, teams.row() * len, column, columns);
    }
    let mut shared = Shared::<[f32]>::new_slice(THREADS);
    let sum = teams.sum(own.vector_sum(), &mut shared);
    if teams.first_column() == 0 && columns > 0 {
        sums[teams.row()] = sum * scale;
    }
}
