//! Each multiprocessor runs one workgroup, which takes job after job. One thread of it keeps the copy
//! engine loading factors ahead, and two warpgroups multiply them and send off the results.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::finishing::{Pair, prefetch_slopes, send_activated, send_times_slopes};
use super::{WIDTHS, WIDTHS_WITH_ACTIVATION, best_width, processors};
use crate::launch::{Gpu, again};
use crate::matrices::Grid;
use crate::ops::product::jobs::{Job, Jobs, Tile};
use crate::ops::product::{Finish, Multiply, Placed};
use crate::ptx::*;

/// The rows of a tile: a panel's worth for each warpgroup.
pub(super) const HEIGHT: usize = 2 * PANEL;
const HOPPER: Generation = Generation::Hopper;
const MULTIPLYING_WARPS: usize = HEIGHT / WARP_ROWS;

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    width: usize,
    stages: usize,
    slots: usize,
    half_type: &'static str,
    left_rows_are_outer: bool,
    right_rows_are_outer: bool,
    has_bias: bool,
    finish: Finish,
    writing: Writing,
}

impl Form {
    fn tile(self) -> Tile {
        Tile { height: HEIGHT, width: self.width, depth: PANEL }
    }
}

fn stage_bytes(width: usize) -> usize {
    (HEIGHT + width) / PANEL * PANEL_BYTES
}

fn outbox_bytes(slots: usize) -> usize {
    MULTIPLYING_WARPS * Outbox::bytes(slots)
}

impl Multiply {
    pub(in super::super) fn launch_on_hopper(
        &self,
        gpu: &Gpu,
        [out, slopes, left, right, bias, starts]: [&BufferArg; 6],
    ) {
        let properties = gpu.client.properties();
        let processors = processors(properties);
        let steps = self.left.columns().div_ceil(PANEL).div_ceil(self.pieces());
        let activates = self.finish.function().is_some();
        let widths = if self.finish == Finish::Nothing { WIDTHS } else { WIDTHS_WITH_ACTIVATION };
        let width = best_width(widths, self.out, steps, processors).width;
        let [out_type, _, factor_type] = gpu.types();
        // The widest tiles need the room for a fourth stage.
        let slots = if width == 256 { 2 } else { 4 };
        let room = properties.hardware.max_shared_memory_size - outbox_bytes(slots);
        let form = Form {
            width,
            stages: room / Ring::bytes(1, stage_bytes(width)),
            slots,
            half_type: type_name(factor_type),
            left_rows_are_outer: !self.left.is_transposed,
            right_rows_are_outer: self.right.is_transposed,
            has_bias: self.bias.is_some(),
            finish: self.finish,
            writing: Writing { dtype: out_type, add: self.add },
        };
        let jobs = Jobs::new(self, form.tile());
        let factor = |buffer, it: Placed| Map::bind(buffer, factor_type, it.grid, 1, PANEL);
        // SAFETY: the copy engine stays inside the three grids, and the kernel inside that of the bias. The
        // slopes have the grid of the result, and are touched only if the kernel finishes with them.
        unsafe {
            hopper_product_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(jobs.count.min(processors)),
                CubeDim::new_1d(((MULTIPLYING_WARPS + 1) * WARP) as u32),
                Map::bind(out, out_type, self.out, 1, WARP_ROWS),
                Map::bind(if activates { slopes } else { out }, out_type, self.out, 1, WARP_ROWS),
                factor(left, self.left),
                factor(right, self.right),
                again(if self.finish == Finish::TimesSlopes { slopes } else { bias }),
                again(bias),
                again(starts),
                self.out.arg(),
                self.bias.unwrap_or(Grid::dense(0, 0, 0)).arg(),
                jobs.arg(),
                self.left.grid.stored().nodes,
                self.right.grid.stored().nodes,
                form,
                factor_type,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn hopper_product_kernel<E: Float>(
    out: &mut Map,
    new_slopes: &mut Map,
    left: &Map,
    right: &Map,
    slopes: &[Pair<E>],
    bias: &[f32],
    starts: &[u32],
    out_grid: &Grid,
    bias_grid: &Grid,
    jobs: &Jobs,
    left_nodes: usize,
    right_nodes: usize,
    #[comptime] form: Form,
    #[define(E)] _factor_type: ElemType,
) {
    let sums = Sums::declare("sums", form.width, form.half_type, HOPPER);
    let ring_offset = comptime!(outbox_bytes(form.slots));
    let stage_len = comptime!(stage_bytes(form.width));
    let memory = shared_memory(comptime!(ring_offset + Ring::bytes(form.stages, stage_len)));
    prefetch_map(&*out);
    prefetch_map(left);
    prefetch_map(right);
    let ring = Ring::new(memory + ring_offset, form.stages, stage_len, MULTIPLYING_WARPS, HOPPER);
    let warp = warp();

    if warp == MULTIPLYING_WARPS {
        if lane() == 0 {
            load_factors(&ring, left, right, jobs, starts, left_nodes, right_nodes, form);
        }
    } else {
        let mut outbox = Outbox::new(memory, warp, form.slots);
        let mut turn = 0usize;
        for number in range_stepped(CUBE_POS, jobs.count, CUBE_COUNT) {
            let job = jobs.job(number, starts, comptime!(form.tile()));
            let end_turn = turn + job.end_step - job.first_step;
            let row = job.top + warp * WARP_ROWS;
            let place = Place { matrix: job.matrix, row, head: 0usize, column: job.first_column };
            if comptime!(form.finish == Finish::TimesSlopes) {
                prefetch_slopes(slopes, out_grid, &place, form.width);
            }
            if comptime!(form.has_bias) {
                start_with_bias(&sums, bias, bias_grid, &job, form.width);
            }
            if !jobs.skips(&job, job.top) {
                multiply_stages(&sums, &ring, warp / 4, turn, end_turn, form);
            }
            turn = end_turn;

            if comptime!(form.finish == Finish::TimesSlopes) {
                send_times_slopes(
                    &mut outbox,
                    &sums.values(),
                    &*out,
                    slopes,
                    out_grid,
                    &place,
                    form.width,
                    form.writing,
                );
            } else if comptime!(form.finish != Finish::Nothing) {
                let function = comptime!(form.finish.function().unwrap());
                send_activated(
                    &mut outbox,
                    &sums.values(),
                    &*out,
                    &*new_slopes,
                    &place,
                    form.width,
                    function,
                    form.writing,
                );
            } else if !jobs.skips(&job, row) {
                outbox.send(&sums.values(), &*out, &place, form.width, form.writing);
            }
        }
        outbox.wait_until_sent();
    }
}

/// Fills a stage for every step of this workgroup's jobs: first the left factor, then the right one.
#[cube]
fn load_factors(
    ring: &Ring,
    left: &Map,
    right: &Map,
    jobs: &Jobs,
    starts: &[u32],
    left_nodes: usize,
    right_nodes: usize,
    #[comptime] form: Form,
) {
    let mut turn = 0usize;
    for number in range_stepped(CUBE_POS, jobs.count, CUBE_COUNT) {
        let job = jobs.job(number, starts, comptime!(form.tile()));
        let left_node = job.node % left_nodes;
        let right_node = job.node % right_nodes;
        for step in job.first_step..job.end_step {
            ring.wait_until_free(turn);
            let stage = ring.stage(turn);
            let filled = ring.filled(turn);
            let left_inner = job.left.inner + step * PANEL;
            let right_inner = job.right.inner + step * PANEL;
            #[unroll]
            for panel in 0..comptime!(HEIGHT / PANEL) {
                let outer = job.left.outer + comptime!(panel * PANEL);
                let place = factor_place(left_node, outer, left_inner, form.left_rows_are_outer);
                Map::load_panel(left, &place, stage + comptime!(panel * PANEL_BYTES), &filled);
            }
            #[unroll]
            for panel in 0..comptime!(form.width / PANEL) {
                let outer = job.right.outer + comptime!(panel * PANEL);
                let place = factor_place(right_node, outer, right_inner, form.right_rows_are_outer);
                let address = stage + comptime!((HEIGHT / PANEL + panel) * PANEL_BYTES);
                Map::load_panel(right, &place, address, &filled);
            }
            filled.arrive();
            turn += 1;
        }
    }
}

/// Sums this warpgroup's products of some turns' stages. Each begins while the one before still runs.
#[cube]
fn multiply_stages(
    sums: &Sums,
    ring: &Ring,
    warpgroup: usize,
    first_turn: usize,
    end_turn: usize,
    #[comptime] form: Form,
) {
    for turn in first_turn..end_turn {
        let stage = ring.stage(turn);
        let left = Factor::new(stage + warpgroup * PANEL_BYTES, form.left_rows_are_outer);
        let right_offset = comptime!(HEIGHT / PANEL * PANEL_BYTES);
        let right = Factor::new(stage + right_offset, form.right_rows_are_outer);
        ring.wait_until_filled(turn);
        start_products(HOPPER);
        sums.multiply(&left, &right, turn > first_turn || form.has_bias, PANEL);
        finish_products(HOPPER);
        wait_for_products(1usize, HOPPER);
        if turn > first_turn && lane() == 0 {
            ring.released(turn - 1).arrive();
        }
    }
    wait_for_products(0usize, HOPPER);
    if lane() == 0 {
        ring.released(end_turn - 1).arrive();
    }
}

#[cube]
fn start_with_bias(sums: &Sums, bias: &[f32], grid: &Grid, job: &Job, #[comptime] width: usize) {
    let start = grid.row_start(job.node, 0usize);
    #[unroll]
    for at in 0..comptime!(width / 2) {
        // What lands past the last column is never written.
        let column = (job.first_column + own_column(at)).min(grid.columns - 1);
        sums.set(at, bias[start + column]);
    }
}
