//! A product on any tensor cores.
//!
//! A workgroup computes one square tile, and each of its four crews keeps a quarter of it in fragments.
//! While they multiply one step's factors from shared memory, the threads load the next step's.

use burn::tensor::Device;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use super::Multiply;
use super::jobs::{Jobs, Origin, Tile};
use super::results::{InTile, Results};
use crate::fragments::*;
use crate::launch::{Gpu, LANES, Lanes, again};
use crate::matrices::Grid;
use crate::{Precision, hardware};

const CREWS: usize = 4;
/// What a step takes of each row of the left factor.
const DEPTH_BYTES: usize = 64;
const LARGE_SIDE: usize = 128;
/// Of both factors.
const LARGEST_STAGE_BYTES: usize = 2 * LARGE_SIDE * (DEPTH_BYTES + SPARE_BYTES);

/// None unless the device has the threads and the shared memory that the kernel needs.
pub(super) fn cores(device: &Device, precision: Precision) -> Option<Cores> {
    let mut cores = Cores::find(device, precision)?;
    if hardware::cuda_capability(device).is_some() {
        // There a subgroup's quarter of the larger tile leaves too few registers for the loads.
        cores = cores.with_twice_the_crew();
    }
    let hardware = &hardware::properties(device)?.hardware;
    let has_threads = CREWS * cores.crew <= hardware.max_units_per_cube as usize;
    let least_bytes = window_bytes(cores) + LARGEST_STAGE_BYTES;
    (has_threads && least_bytes <= hardware.max_shared_memory_size).then_some(cores)
}

fn window_bytes(cores: Cores) -> usize {
    cores.window_vectors(CREWS) * LANES * size_of::<f32>()
}

/// Whether a result fills more than the smaller tiles.
pub(super) fn is_large(out: Grid) -> bool {
    out.rows.min(out.columns) > LARGE_SIDE / 2
}

/// A quarter of the larger tile fits in registers only as large fragments of large subgroups.
pub(super) fn tile(cores: Cores, out: Grid) -> Tile {
    let has_registers = cores.fragment.m == 16 && cores.smallest_subgroup >= 32;
    let side = if is_large(out) && has_registers { LARGE_SIDE } else { LARGE_SIDE / 2 };
    Tile { height: side, width: side, depth: DEPTH_BYTES / cores.factors.size() }
}

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    tile: Tile,
    cores: Cores,
    threads: usize,
    stages: usize,
    left: Stage,
    right: Stage,
}

/// One step of one factor in shared memory, in the order of its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Stage {
    layout: Layout,
    rows: usize,
    /// Of a row.
    vectors: usize,
}

impl Stage {
    fn len(self) -> usize {
        self.rows * self.layout.stride
    }
}

impl Form {
    fn new(multiply: &Multiply, cores: Cores, hardware: &HardwareProperties) -> Self {
        let bytes = cores.factors.size();
        let tile = tile(cores, multiply.out);
        let vector = (16 / bytes).min(hardware.max_vector_size);
        let stage = |rows_are_outer| {
            let rows = if rows_are_outer { tile.height } else { tile.depth };
            let vectors = tile.height * tile.depth / rows / vector;
            let stride = vectors + SPARE_BYTES / bytes / vector;
            Stage { layout: Layout { rows_are_outer, vector, stride }, rows, vectors }
        };
        let left = stage(!multiply.left.is_transposed);
        let right = stage(multiply.right.is_transposed);
        let room = hardware.max_shared_memory_size - window_bytes(cores);
        let stages = (room / ((left.len() + right.len()) * vector * bytes)).min(2);
        Self { tile, cores, threads: CREWS * cores.crew, stages, left, right }
    }

    /// The vectors of a stage that each thread loads. Together the threads take whole rows at a time.
    fn loads(self, stage: Stage) -> usize {
        (stage.rows * stage.vectors).div_ceil(self.threads)
    }
}

impl Multiply {
    pub(super) fn launch_on_fragments(
        &self,
        gpu: &Gpu,
        cores: Cores,
        [out, slopes, left, right, bias, starts]: [&BufferArg; 6],
    ) {
        let form = Form::new(self, cores, &gpu.client.properties().hardware);
        let jobs = Jobs::new(self, form.tile);
        let [out_type, _, stored_type] = gpu.types();
        // SAFETY: the kernel stays inside the four grids, which are aligned for its vectors. It touches
        // the slopes only if it finishes with them.
        unsafe {
            fragments_product_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(jobs.count),
                CubeDim::new_1d(form.threads as u32),
                form.left.layout.vector,
                again(out),
                again(slopes),
                again(left),
                again(right),
                again(bias),
                again(starts),
                self.results(),
                self.left.grid.arg(),
                self.right.grid.arg(),
                jobs.arg(),
                form,
                [out_type, stored_type, cores.factors],
            );
        }
    }
}

#[cube(launch_unchecked)]
fn fragments_product_kernel<O: Float, E: Float, S: Float, N: Size>(
    out: &mut [Vector<O, Const<LANES>>],
    slopes: &mut [Vector<O, Const<LANES>>],
    left: &[Vector<E, N>],
    right: &[Vector<E, N>],
    bias: &[Lanes],
    starts: &[u32],
    results: &Results,
    left_grid: &Grid,
    right_grid: &Grid,
    jobs: &Jobs,
    #[comptime] form: Form,
    #[define(O, E, S)] _types: [ElemType; 3],
) {
    if CUBE_POS >= jobs.count {
        terminate!();
    }
    let job = jobs.job(CUBE_POS, starts, form.tile);
    if jobs.skips(&job, job.top) {
        terminate!();
    }
    let mut left_stages = shared_stages::<S, N>(form.left, form);
    let mut right_stages = shared_stages::<S, N>(form.right, form);
    let mut lefts = Array::<Vector<E, N>>::new(comptime!(form.loads(form.left)));
    let mut rights = Array::<Vector<E, N>>::new(comptime!(form.loads(form.right)));
    let half = comptime!(form.tile.height / 2);
    let sums = Sums::zeros(half, half, form.cores);
    let top = own_crew(form.cores) / 2 * half;
    let first_column = own_crew(form.cores) % 2 * half;

    let first = job.first_step;
    fetch(&mut lefts, left, left_grid, job.node, &job.left, first, form.left, form);
    fetch(&mut rights, right, right_grid, job.node, &job.right, first, form.right, form);
    for step in first..job.end_step {
        let stage = step % form.stages;
        if comptime!(form.stages == 1) {
            sync_cube();
        }
        put(&mut left_stages, &lefts, stage, form.left, form);
        put(&mut right_stages, &rights, stage, form.right, form);
        sync_cube();
        let next = step + 1;
        fetch(&mut lefts, left, left_grid, job.node, &job.left, next, form.left, form);
        fetch(&mut rights, right, right_grid, job.node, &job.right, next, form.right, form);
        sums.add_product(
            &left_stages[start(stage, top, form.left)..left_stages.len()],
            &right_stages[start(stage, first_column, form.right)..right_stages.len()],
            form.left.layout,
            form.right.layout,
            form.tile.depth,
        );
    }

    let len = comptime!(form.cores.window_vectors(CREWS));
    let mut window = Window::new_aligned_slice(len, FRAGMENT_ALIGNMENT);
    #[unroll]
    for at in 0..sums.count {
        if sums.any_has(at) {
            let vectors = sums.show(at, &mut window);
            for vector in range_stepped(UNIT_POS_PLANE as usize, vectors, subgroup_size(form.cores))
            {
                let shown = sums.shown(at, vector);
                let column = first_column + shown.column;
                results.write(
                    out,
                    slopes,
                    bias,
                    &job,
                    InTile { row: top + shown.row, column },
                    window[shown.index],
                );
            }
        }
    }
}

#[cube]
fn shared_stages<S: Float, N: Size>(
    #[comptime] stage: Stage,
    #[comptime] form: Form,
) -> Shared<[Vector<S, N>]> {
    Shared::new_aligned_slice(comptime!(form.stages * stage.len()), FRAGMENT_ALIGNMENT)
}

/// Where an outer index starts in stage number `number`.
#[cube]
fn start(number: usize, outer: usize, #[comptime] stage: Stage) -> usize {
    number * comptime!(stage.len()) + offset(outer, 0usize, stage.layout)
}

/// Begins to load this thread's vectors of a step, with zeros past the edges.
#[cube]
fn fetch<E: Float, N: Size>(
    held: &mut Array<Vector<E, N>>,
    factor: &[Vector<E, N>],
    grid: &Grid,
    node: usize,
    origin: &Origin,
    step: usize,
    #[comptime] stage: Stage,
    #[comptime] form: Form,
) {
    let outer = origin.outer;
    let inner = origin.inner + step * form.tile.depth;
    let top = if comptime!(stage.layout.rows_are_outer) { outer } else { inner };
    let first_column = if comptime!(stage.layout.rows_are_outer) { inner } else { outer };
    let column = first_column + UNIT_POS as usize % stage.vectors * stage.layout.vector;
    let first_row = top + UNIT_POS as usize / stage.vectors;
    let first = (grid.row_start(node, first_row) + column) / stage.layout.vector;
    #[unroll]
    for at in 0..comptime!(form.loads(stage)) {
        let further = comptime!(at * form.threads / stage.vectors);
        held[at] = Vector::<E, N>::cast_from(0.0f32);
        if first_row + further < grid.rows && column < grid.columns {
            held[at] = factor[first + further * (grid.row_stride / stage.layout.vector)];
        }
    }
}

/// Stores what [`fetch`] loaded into stage number `number`.
#[cube]
fn put<E: Float, S: Float, N: Size>(
    stages: &mut Shared<[Vector<S, N>]>,
    held: &Array<Vector<E, N>>,
    number: usize,
    #[comptime] stage: Stage,
    #[comptime] form: Form,
) {
    let start = number * comptime!(stage.len()) + UNIT_POS as usize % stage.vectors;
    #[unroll]
    for at in 0..comptime!(form.loads(stage)) {
        let row = UNIT_POS as usize / stage.vectors + comptime!(at * form.threads / stage.vectors);
        if comptime!(form.threads <= stage.rows * stage.vectors) || row < stage.rows {
            stages[start + row * stage.layout.stride] = Vector::cast_from(held[at]);
        }
    }
}
