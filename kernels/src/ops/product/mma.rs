//! Half-precision products on NVIDIA's cards from Ampere on.
//!
//! A workgroup computes one tile, and each of its four warps a quarter. The copies of the next three
//! steps are always under way, and a warp loads its next squares while it multiplies the present ones.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::jobs::{Job, Jobs, Origin, Tile};
use super::results::{InTile, Results};
use super::{Multiply, Placed};
use crate::launch::{Gpu, LANES, Lanes, again};
use crate::ptx::mma::{self, SQUARE};
use crate::ptx::*;

pub(super) const TILE: Tile = Tile { height: 2 * PANEL, width: 2 * PANEL, depth: 2 * SQUARE };
/// They take 64 KiB, so most cards have room for two workgroups on a multiprocessor.
const STAGES: usize = 4;
/// What one warp multiplies of one factor in a step. A stage has two of the left, and two of the right.
const BLOCK_BYTES: usize = PANEL * TILE.depth * 2;
const STAGE_BYTES: usize = 4 * BLOCK_BYTES;
/// Along each side of a warp's quarter.
const SQUARES: usize = PANEL / SQUARE;

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    half_type: &'static str,
    left_rows_are_outer: bool,
    right_rows_are_outer: bool,
}

/// Of a block.
fn row_bytes(rows_are_outer: bool) -> usize {
    2 * if rows_are_outer { TILE.depth } else { PANEL }
}

impl Multiply {
    pub(super) fn launch_on_mma(
        &self,
        gpu: &Gpu,
        [out, slopes, left, right, bias, starts]: [&BufferArg; 6],
    ) {
        let [out_type, _, factor_type] = gpu.types();
        let form = Form {
            half_type: type_name(factor_type),
            left_rows_are_outer: !self.left.is_transposed,
            right_rows_are_outer: self.right.is_transposed,
        };
        let jobs = Jobs::new(self, TILE);
        let factor = |buffer, it: Placed| Region::bind(buffer, factor_type, it.grid, 1, PANEL);
        // SAFETY: the kernel stays inside the four grids, which are aligned for its copies. It touches
        // the slopes only if it finishes with them.
        unsafe {
            mma_product_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(jobs.count),
                CubeDim::new_1d(WARPGROUP as u32),
                again(out),
                again(slopes),
                factor(left, self.left),
                factor(right, self.right),
                again(bias),
                again(starts),
                self.results(),
                jobs.arg(),
                form,
                out_type,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn mma_product_kernel<O: Float>(
    out: &mut [Vector<O, Const<LANES>>],
    slopes: &mut [Vector<O, Const<LANES>>],
    left: &Region,
    right: &Region,
    bias: &[Lanes],
    starts: &[u32],
    results: &Results,
    jobs: &Jobs,
    #[comptime] form: Form,
    #[define(O)] _out_type: ElemType,
) {
    // The rows of squares lie side by side, as one row.
    let sums =
        Sums::declare("sums", SQUARES * PANEL, form.half_type, comptime!(Generation::Ampere));
    if CUBE_POS >= jobs.count {
        terminate!();
    }
    let job = jobs.job(CUBE_POS, starts, TILE);
    if jobs.skips(&job, job.top) {
        terminate!();
    }
    let memory = shared_memory(STAGES * STAGE_BYTES);
    #[unroll]
    for ahead in 0..STAGES - 1 {
        load_step(memory, left, right, &job, job.first_step + ahead, form);
    }
    sums.clear_unless(false);

    let mut early = Squares::new();
    let mut late = Squares::new();
    wait_for_copies(STAGES - 2);
    early.load(stage(memory, job.first_step), 0usize, form);
    for step in job.first_step..job.end_step {
        late.load(stage(memory, step), SQUARE, form);
        // Every warp had read the stage of the step before when it came to the last barrier.
        load_step(memory, left, right, &job, step + (STAGES - 1), form);
        early.add_to(&sums);
        wait_for_copies(STAGES - 2);
        early.load(stage(memory, step + 1), 0usize, form);
        late.add_to(&sums);
    }

    wait_for_copies(0usize);
    write(out, slopes, bias, results, &job, &sums.values(), memory + own_warp() * SLOT_BYTES);
}

#[cube]
fn own_warp() -> usize {
    UNIT_POS as usize / WARP
}

#[cube]
fn stage(memory: usize, step: usize) -> usize {
    memory + step % STAGES * STAGE_BYTES
}

/// Begins the copies of a step as one batch, which is empty past the job's end.
#[cube]
fn load_step(
    memory: usize,
    left: &Region,
    right: &Region,
    job: &Job,
    step: usize,
    #[comptime] form: Form,
) {
    if step < job.end_step {
        let lefts = stage(memory, step);
        let rights = lefts + 2 * BLOCK_BYTES;
        load_blocks(lefts, left, job.node, &job.left, step, form.left_rows_are_outer);
        load_blocks(rights, right, job.node, &job.right, step, form.right_rows_are_outer);
    }
    commit_copies();
}

#[cube]
fn load_blocks(
    address: usize,
    factor: &Region,
    node: usize,
    origin: &Origin,
    step: usize,
    #[comptime] rows_are_outer: bool,
) {
    let row_bytes = comptime!(row_bytes(rows_are_outer));
    let inner = origin.inner + step * comptime!(TILE.depth);
    #[unroll]
    for block in 0..2usize {
        let outer = origin.outer + comptime!(block * PANEL);
        let place = factor_place(node, outer, inner, rows_are_outer);
        let start = address + comptime!(block * BLOCK_BYTES);
        factor.load(&place, start, comptime!(BLOCK_BYTES / row_bytes), row_bytes);
    }
}

/// What a warp multiplies in half a step.
#[derive(CubeType)]
struct Squares {
    lefts: Array<Halves>,
    rights: Array<Halves>,
}

#[cube]
impl Squares {
    fn new() -> Squares {
        Squares { lefts: Array::new(SQUARES), rights: Array::new(SQUARES) }
    }

    fn load(&mut self, stage: usize, #[comptime] inner: usize, #[comptime] form: Form) {
        let left = block(stage, own_warp() / 2, form.left_rows_are_outer);
        let right = block(stage, 2 + own_warp() % 2, form.right_rows_are_outer);
        #[unroll]
        for at in 0..SQUARES {
            self.lefts[at] = mma::square(&left, comptime!(at * SQUARE), inner, true);
            self.rights[at] = mma::square(&right, comptime!(at * SQUARE), inner, false);
        }
    }

    fn add_to(&self, sums: &Sums) {
        #[unroll]
        for at in 0..SQUARES * SQUARES {
            let left = self.lefts[comptime!(at / SQUARES)];
            mma::add_product(sums, at, left, self.rights[comptime!(at % SQUARES)]);
        }
    }
}

#[cube]
fn block(stage: usize, number: usize, #[comptime] rows_are_outer: bool) -> Factor {
    let address = stage + number * BLOCK_BYTES;
    Factor::with_rows_of(address, rows_are_outer, comptime!(row_bytes(rows_are_outer)))
}

/// The sums go through a slot of shared memory, so that neighbouring threads write neighbouring values.
#[cube]
fn write<O: Float>(
    out: &mut [Vector<O, Const<LANES>>],
    slopes: &mut [Vector<O, Const<LANES>>],
    bias: &[Lanes],
    results: &Results,
    job: &Job,
    sums: &Array<f32>,
    slot: usize,
) {
    let piece = lane() % 8;
    #[unroll]
    for down in 0..SQUARES {
        let top = own_warp() / 2 * PANEL + comptime!(down * SQUARE);
        // The branch also keeps ptxas from loading all slopes at once, for which it lacks the registers.
        if job.top + top < job.end_row {
            // A slot holds two squares.
            #[unroll]
            for pair in 0..SQUARES / 2 {
                let column = own_warp() % 2 * PANEL + comptime!(2 * pair * SQUARE) + piece * LANES;
                sync_warp();
                put_floats(slot, sums, comptime!(8 * (down * SQUARES + 2 * pair)));
                sync_warp();
                for round in 0..4usize {
                    let row = 4 * round + lane() / 8;
                    let place = InTile { row: top + row, column };
                    results.write(out, slopes, bias, job, place, slot_floats(slot, row, piece));
                }
            }
        }
    }
}
