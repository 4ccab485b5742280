//! A product on any tensor cores, through CubeCL's fragments.
//!
//! A workgroup computes one square tile. Each of its subgroups keeps a part of it in fragments. While
//! they multiply one step's factors from shared memory, the threads load the next step's.

use burn::tensor::Device;
use cubecl::ir::{ElemType, FloatKind, HardwareProperties};
use cubecl::prelude::*;

use super::Multiply;
use super::jobs::{Job, Jobs, Tile};
use crate::device::{self, Fragment};
use crate::lanes::{load, store};
use crate::launch::{Gpu, LANES, Lanes, again};
use crate::matrices::Grid;

const TF32: ElemType = ElemType::Float(FloatKind::TF32);
/// The subgroups that multiply, and how they share a tile.
const SUBGROUPS: usize = DOWN * ACROSS;
const DOWN: usize = 2;
const ACROSS: usize = 4;
/// What a step takes of each row of the left factor.
const DEPTH_BYTES: usize = 64;
/// Spare bytes after each row put its neighbours into other banks of shared memory.
const SPARE_BYTES: usize = 16;
/// About as many workgroups as keep a large GPU busy.
const BUSY_WORKGROUPS: usize = 256;
/// A shorter piece of a sum does not pay for being added.
const SHORTEST_PIECE: usize = 512;

pub(crate) fn has_tf32(device: &Device) -> bool {
    device::fragment(device, TF32).is_some()
}

/// What a device's tensor cores multiply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cores {
    fragment: Fragment,
    factors: ElemType,
}

impl Cores {
    pub(super) fn find(device: &Device, stored: ElemType, allows_tf32: bool) -> Option<Self> {
        let factors = if allows_tf32 && has_tf32(device) { TF32 } else { stored };
        let fragment = device::fragment(device, factors)?;
        let hardware = &device::properties(device)?.hardware;
        let has_threads =
            SUBGROUPS * subgroup_size(hardware) <= hardware.max_units_per_cube as usize;
        let has_memory = hardware.max_shared_memory_size >= 32 << 10;
        (has_threads && has_memory).then_some(Self { fragment, factors })
    }

    /// Of a tile. With more than eight fragments along it, the sums would not fit in registers.
    fn side(self, out: Grid) -> usize {
        let is_large = out.rows.min(out.columns) > 64 && self.fragment.m == 16;
        if is_large { 128 } else { 64 }
    }

    /// The number of pieces, up to `most`, to cut the sums of one matrix into.
    pub(super) fn pieces(self, out: Grid, inner: usize, most: usize) -> usize {
        let side = self.side(out);
        let tiles = out.rows.div_ceil(side) * out.columns.div_ceil(side);
        (BUSY_WORKGROUPS / tiles).min(inner / SHORTEST_PIECE).clamp(1, most)
    }
}

/// At most. If the driver picks a smaller size, the further subgroups only help to load.
fn subgroup_size(hardware: &HardwareProperties) -> usize {
    hardware.plane_size_max.max(32) as usize
}

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    tile: Tile,
    fragment: Fragment,
    threads: usize,
    stages: usize,
    left: Stage,
    right: Stage,
}

/// One step of one factor in shared memory, in the order of its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Stage {
    /// Whether its rows are rows of the left factor or columns of the right one.
    rows_are_outer: bool,
    rows: usize,
    /// The values in a vector.
    vector: usize,
    /// The vectors of a row, and those from one row to the next.
    vectors: usize,
    stride: usize,
}

impl Stage {
    fn len(self) -> usize {
        self.rows * self.stride
    }

    /// For the left factor (`A`) or the right one (`B`).
    fn layout(self, ident: cmma::MatrixIdent) -> cmma::MatrixLayout {
        let is_left = ident == cmma::MatrixIdent::A;
        let is_transposed = if is_left { !self.rows_are_outer } else { self.rows_are_outer };
        if is_transposed { cmma::MatrixLayout::ColMajor } else { cmma::MatrixLayout::RowMajor }
    }
}

impl Form {
    fn new(multiply: &Multiply, cores: Cores, hardware: &HardwareProperties) -> Self {
        let bytes = cores.factors.size();
        let side = cores.side(multiply.out);
        let tile = Tile { height: side, width: side, depth: DEPTH_BYTES / bytes };
        let vector = (16 / bytes).min(hardware.max_vector_size);
        let stage = |rows_are_outer| {
            let rows = if rows_are_outer { side } else { tile.depth };
            let vectors = side * tile.depth / rows / vector;
            let stride = vectors + SPARE_BYTES / bytes / vector;
            Stage { rows_are_outer, rows, vector, vectors, stride }
        };
        let mut form = Self {
            tile,
            fragment: cores.fragment,
            threads: SUBGROUPS * subgroup_size(hardware),
            stages: 2,
            left: stage(!multiply.left.is_transposed),
            right: stage(multiply.right.is_transposed),
        };
        let stage_bytes = (form.left.len() + form.right.len()) * vector * bytes;
        if 2 * stage_bytes + form.result_vectors() * 16 > hardware.max_shared_memory_size {
            form.stages = 1;
        }
        form
    }

    /// The rows and the columns of a subgroup's part.
    fn part_rows(self) -> usize {
        self.tile.height / DOWN
    }

    fn part_columns(self) -> usize {
        self.tile.width / ACROSS
    }

    /// The fragments of a part, down and across.
    fn fragments_down(self) -> usize {
        self.part_rows() / self.fragment.m
    }

    fn fragments_across(self) -> usize {
        self.part_columns() / self.fragment.n
    }

    fn fragment_vectors(self) -> usize {
        self.fragment.m * self.fragment.n / LANES
    }

    /// Results leave through shared memory, one fragment of each subgroup at a time.
    fn result_vectors(self) -> usize {
        SUBGROUPS * self.fragment_vectors()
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
        [out, left, right, bias]: [&BufferArg; 4],
    ) {
        let form = Form::new(self, cores, &gpu.client.properties().hardware);
        let jobs = Jobs::new(self, form.tile);
        let [out_type, stored_type] = gpu.types();
        // SAFETY: the kernel stays inside the four grids, which are aligned for its vectors.
        unsafe {
            fragments_product_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(jobs.count),
                CubeDim::new_1d(form.threads as u32),
                form.left.vector,
                again(out),
                again(left),
                again(right),
                again(bias),
                self.out.arg(),
                self.left.grid.arg(),
                self.right.grid.arg(),
                self.bias.unwrap_or(Grid::dense(0, 0, 0)).arg(),
                jobs.arg(),
                u32::from(self.add),
                form,
                [out_type, stored_type, cores.factors],
            );
        }
    }
}

#[cube(launch_unchecked)]
fn fragments_product_kernel<O: Float, E: Float, S: Float, N: Size>(
    out: &mut [Vector<O, Const<LANES>>],
    left: &[Vector<E, N>],
    right: &[Vector<E, N>],
    bias: &[Lanes],
    out_grid: &Grid,
    left_grid: &Grid,
    right_grid: &Grid,
    bias_grid: &Grid,
    jobs: &Jobs,
    add: u32,
    #[comptime] form: Form,
    #[define(O, E, S)] _types: [ElemType; 3],
) {
    if CUBE_POS >= jobs.count {
        terminate!();
    }
    let job = jobs.job(CUBE_POS, form.tile);
    let mut left_stages = shared_stages::<S, N>(form.left, form);
    let mut right_stages = shared_stages::<S, N>(form.right, form);
    let mut lefts = Array::<Vector<E, N>>::new(comptime!(form.loads(form.left)));
    let mut rights = Array::<Vector<E, N>>::new(comptime!(form.loads(form.right)));
    let sums = zero_sums(form);

    let first = job.first_step;
    fetch(&mut lefts, left, left_grid, job.node, job.top, first, form.left, form);
    fetch(&mut rights, right, right_grid, job.node, job.first_column, first, form.right, form);
    for step in first..job.end_step {
        let stage = step % form.stages;
        if comptime!(form.stages == 1) {
            sync_cube();
        }
        put(&mut left_stages, &lefts, stage, form.left, form);
        put(&mut right_stages, &rights, stage, form.right, form);
        sync_cube();
        let next = step + 1;
        fetch(&mut lefts, left, left_grid, job.node, job.top, next, form.left, form);
        fetch(&mut rights, right, right_grid, job.node, job.first_column, next, form.right, form);
        if multiplies() {
            multiply(&sums, &left_stages, &right_stages, stage, form);
        }
    }
    write(out, bias, out_grid, bias_grid, &sums, &job, add, form);
}

/// Whether this thread's subgroup has a part of the tile.
#[cube]
fn multiplies() -> bool {
    (PLANE_POS as usize) < SUBGROUPS
}

#[cube]
fn shared_stages<S: Float, N: Size>(
    #[comptime] stage: Stage,
    #[comptime] form: Form,
) -> Shared<[Vector<S, N>]> {
    Shared::new_aligned_slice(comptime!(form.stages * stage.len()), device::FRAGMENT_ALIGNMENT)
}

#[cube]
fn zero_sums(#[comptime] form: Form) -> Sequence<cmma::Matrix<f32>> {
    let mut sums = Sequence::new();
    #[unroll]
    for _ in 0..comptime!(form.fragments_down() * form.fragments_across()) {
        sums.push(cmma::Matrix::<f32>::from_value(
            cmma::MatrixIdent::Accumulator,
            form.fragment.m,
            form.fragment.n,
            form.fragment.k,
            cmma::MatrixLayout::Undefined,
            0.0f32,
        ));
    }
    sums
}

/// Begins to load this thread's vectors of a step, with zeros past the edges. `outer` is the tile's
/// first row in the left factor, or its first column in the right one.
#[cube]
fn fetch<E: Float, N: Size>(
    held: &mut Array<Vector<E, N>>,
    factor: &[Vector<E, N>],
    grid: &Grid,
    node: usize,
    outer: usize,
    step: usize,
    #[comptime] stage: Stage,
    #[comptime] form: Form,
) {
    let inner = step * form.tile.depth;
    let top = if comptime!(stage.rows_are_outer) { outer } else { inner };
    let first_column = if comptime!(stage.rows_are_outer) { inner } else { outer };
    let column = first_column + UNIT_POS as usize % stage.vectors * stage.vector;
    let first_row = top + UNIT_POS as usize / stage.vectors;
    let first = (grid.row_start(node, first_row) + column) / stage.vector;
    #[unroll]
    for at in 0..comptime!(form.loads(stage)) {
        let further = comptime!(at * form.threads / stage.vectors);
        held[at] = Vector::<E, N>::cast_from(0.0f32);
        if first_row + further < grid.rows && column < grid.columns {
            held[at] = factor[first + further * (grid.row_stride / stage.vector)];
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
            stages[start + row * stage.stride] = Vector::cast_from(held[at]);
        }
    }
}

#[cube]
fn load_fragment<S: Float, N: Size>(
    stages: &Shared<[Vector<S, N>]>,
    number: usize,
    outer: usize,
    #[comptime] inner: usize,
    #[comptime] ident: cmma::MatrixIdent,
    #[comptime] stage: Stage,
    #[comptime] fragment: Fragment,
) -> cmma::Matrix<Vector<S, N>> {
    let within = if comptime!(stage.rows_are_outer) {
        outer * stage.stride + comptime!(inner / stage.vector)
    } else {
        outer / stage.vector + comptime!(inner * stage.stride)
    };
    let start = number * comptime!(stage.len()) + within;
    cmma::Matrix::<Vector<S, N>>::from_slice(
        ident,
        fragment.m,
        fragment.n,
        fragment.k,
        comptime!(stage.layout(ident)),
        &stages[start..stages.len()],
        comptime!((stage.stride * stage.vector) as u32),
    )
}

/// Adds the product of stage number `number` to this subgroup's sums. Each fragment is loaded once.
#[cube]
fn multiply<S: Float, N: Size>(
    sums: &Sequence<cmma::Matrix<f32>>,
    left: &Shared<[Vector<S, N>]>,
    right: &Shared<[Vector<S, N>]>,
    number: usize,
    #[comptime] form: Form,
) {
    let fragment = comptime!(form.fragment);
    let top = PLANE_POS as usize / ACROSS * comptime!(form.part_rows());
    let first_column = PLANE_POS as usize % ACROSS * comptime!(form.part_columns());
    #[unroll]
    for step in 0..comptime!(form.tile.depth / fragment.k) {
        let inner = comptime!(step * fragment.k);
        let mut rights = Sequence::<cmma::Matrix<Vector<S, N>>>::new();
        #[unroll]
        for across in 0..comptime!(form.fragments_across()) {
            let column = first_column + comptime!(across * fragment.n);
            let ident = comptime!(cmma::MatrixIdent::B);
            rights.push(load_fragment(right, number, column, inner, ident, form.right, fragment));
        }
        #[unroll]
        for down in 0..comptime!(form.fragments_down()) {
            let row = top + comptime!(down * fragment.m);
            let ident = comptime!(cmma::MatrixIdent::A);
            let first = load_fragment(left, number, row, inner, ident, form.left, fragment);
            #[unroll]
            for across in 0..comptime!(form.fragments_across()) {
                let sum = &sums[comptime!(down * form.fragments_across() + across)];
                cmma::execute(&first, &rights[across], sum, sum);
            }
        }
    }
}

/// Threads cannot read a fragment, so the sums go through shared memory.
#[cube]
fn write<O: Float>(
    out: &mut [Vector<O, Const<LANES>>],
    bias: &[Lanes],
    grid: &Grid,
    bias_grid: &Grid,
    sums: &Sequence<cmma::Matrix<f32>>,
    job: &Job,
    add: u32,
    #[comptime] form: Form,
) {
    let fragment = comptime!(form.fragment);
    let len = comptime!(form.result_vectors());
    let of_fragment = comptime!(form.fragment_vectors());
    let of_row = comptime!(fragment.n / LANES);
    let mut results = Shared::<[Lanes]>::new_aligned_slice(len, device::FRAGMENT_ALIGNMENT);
    #[unroll]
    for at in 0..comptime!(form.fragments_down() * form.fragments_across()) {
        sync_cube();
        if multiplies() {
            let own = &mut results[PLANE_POS as usize * of_fragment..len];
            cmma::store(own, &sums[at], comptime!(fragment.n as u32), cmma::MatrixLayout::RowMajor);
        }
        sync_cube();
        let top = job.top + comptime!(at / form.fragments_across() * fragment.m);
        let first_column = job.first_column + comptime!(at % form.fragments_across() * fragment.n);
        for vector in range_stepped(UNIT_POS as usize, len, form.threads) {
            let subgroup = vector / of_fragment;
            let part_top = subgroup / ACROSS * comptime!(form.part_rows());
            let part_column = subgroup % ACROSS * comptime!(form.part_columns());
            let row = top + part_top + vector % of_fragment / of_row;
            let column = first_column + part_column + vector % of_row * LANES;
            let columns = select(row < grid.rows, grid.columns, 0usize);
            let start = grid.row_start(job.matrix, row);
            let mut values = results[vector];
            if bias_grid.columns > 0 {
                values +=
                    load(bias, bias_grid.row_start(job.node, 0usize), column, bias_grid.columns);
            }
            if add != 0 {
                values += load(&*out, start, column, columns);
            }
            store(out, start, column, columns, values);
        }
    }
}
