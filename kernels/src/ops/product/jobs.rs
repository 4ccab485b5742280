//! How a product is shared out among workgroups.

use cubecl::prelude::*;

use super::Multiply;
use super::groups::Stacked;
use crate::matrices::Grid;

/// Jobs go down a band of this many tiles before they go across, so that those which run at the
/// same time find each other's factors in the cache.
const BAND: usize = 16;
/// About as many workgroups as keep a large GPU busy.
const BUSY_WORKGROUPS: usize = 256;
/// A shorter piece of a sum does not pay for being added.
const SHORTEST_PIECE: usize = 512;

/// The rows and columns of a tile of the result, and the inner values that it takes in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) depth: usize,
}

impl Tile {
    /// The number of pieces, up to `most`, to cut the sums of one matrix into.
    pub(super) fn pieces(self, out: Grid, inner: usize, most: usize) -> usize {
        let tiles = out.rows.div_ceil(self.height) * out.columns.div_ceil(self.width);
        (BUSY_WORKGROUPS / tiles).min(inner / SHORTEST_PIECE).clamp(1, most)
    }
}

#[derive(Clone, Copy, CubeLaunch, CubeType)]
pub(super) struct Jobs {
    pub(super) count: usize,
    /// The tiles of one matrix of the result.
    down: usize,
    across: usize,
    /// Into which each sum is cut: evenly, or by the groups.
    pieces: usize,
    steps: usize,
    /// Of one matrix of the result.
    rows: usize,
    groups: usize,
    /// From one group's matrix to the next, in stored rows.
    group_stride: usize,
    #[cube(comptime)]
    stacked: Stacked,
}

/// One piece of the sums of one tile.
#[derive(CubeType)]
pub(super) struct Job {
    pub(super) node: usize,
    /// Which matrix of the result it writes.
    pub(super) matrix: usize,
    pub(super) top: usize,
    /// The rows from here on are not its own.
    pub(super) end_row: usize,
    pub(super) first_column: usize,
    pub(super) left: Origin,
    pub(super) right: Origin,
    pub(super) first_step: usize,
    pub(super) end_step: usize,
}

/// Where step zero of a job lies in a factor.
#[derive(CubeType)]
pub(super) struct Origin {
    /// A row of the left factor, or a column of the right one.
    pub(super) outer: usize,
    pub(super) inner: usize,
}

impl Jobs {
    pub(super) fn new(multiply: &Multiply, tile: Tile) -> Self {
        let stacked = multiply.stacked();
        let groups = multiply.group_count();
        let in_stack = if stacked == Stacked::Result { groups } else { 1 };
        let rows = multiply.out.rows / in_stack;
        let down = rows.div_ceil(tile.height);
        let across = multiply.out.columns.div_ceil(tile.width);
        Self {
            count: multiply.out.nodes * in_stack * down * across,
            down,
            across,
            pieces: multiply.pieces() * in_stack,
            steps: multiply.left.columns().div_ceil(tile.depth),
            rows,
            groups,
            group_stride: multiply.rows_of_matrix(),
            stacked,
        }
    }

    pub(super) fn arg(self) -> JobsLaunch {
        let Self { count, down, across, pieces, steps, rows, groups, group_stride, stacked } = self;
        JobsLaunch::new(count, down, across, pieces, steps, rows, groups, group_stride, stacked)
    }
}

#[cube]
impl Jobs {
    /// Only a product with groups reads their `starts`.
    pub(super) fn job(&self, number: usize, starts: &[u32], #[comptime] tile: Tile) -> Job {
        let matrix = number / (self.down * self.across);
        let in_matrix = number % (self.down * self.across);
        let band_top = in_matrix / (BAND * self.across) * BAND;
        let band_height = (self.down - band_top).min(BAND);
        let in_band = in_matrix % (BAND * self.across);
        let piece = matrix % self.pieces;
        let node = matrix / self.pieces;
        let top = (band_top + in_band % band_height) * tile.height;
        let first_column = in_band / band_height * tile.width;
        let whole = Job {
            node,
            matrix,
            top,
            end_row: self.rows,
            first_column,
            left: Origin { outer: top, inner: 0usize },
            right: Origin { outer: first_column, inner: 0usize },
            first_step: piece * self.steps / self.pieces,
            end_step: (piece + 1) * self.steps / self.pieces,
        };
        if comptime!(self.stacked == Stacked::Nothing) {
            whole
        } else if comptime!(self.stacked == Stacked::Result) {
            self.summing_group(whole, piece, starts, tile.depth)
        } else {
            self.within_group(whole, starts)
        }
    }

    /// Whether the job has nothing for this row, which may lie in another group or past the last.
    pub(super) fn skips(&self, job: &Job, row: usize) -> bool {
        comptime!(self.stacked != Stacked::Nothing) && row >= job.end_row
    }

    /// The job that sums one group's rows into that group's matrix.
    fn summing_group(
        &self,
        job: Job,
        group: usize,
        starts: &[u32],
        #[comptime] depth: usize,
    ) -> Job {
        let at = job.node * (self.groups + 1) + group;
        let first_step = starts[at] as usize / depth;
        let end_step = starts[at + 1] as usize / depth;
        // Hopper's sums are cleared by their first step. One past the factors' edge reads zeros.
        let is_empty = first_step == end_step;
        Job {
            node: job.node,
            matrix: job.node,
            top: group * self.group_stride + job.top,
            end_row: (group + 1) * self.group_stride,
            first_column: job.first_column,
            left: job.left,
            right: job.right,
            first_step: select(is_empty, self.steps, first_step),
            end_step: select(is_empty, self.steps + 1, end_step),
        }
    }

    /// The job that multiplies a tile by its group's matrix. What it reads past the end of that matrix
    /// meets zeros, or lands in columns that are not written.
    fn within_group(&self, job: Job, starts: &[u32]) -> Job {
        let first = job.node * (self.groups + 1);
        let mut group = 0usize;
        let mut end = self.groups;
        while end - group > 1 {
            let middle = (group + end) / 2;
            let has_begun = starts[first + middle] as usize <= job.top;
            group = select(has_begun, middle, group);
            end = select(has_begun, end, middle);
        }
        let passed = group * self.group_stride;
        let right = if comptime!(self.stacked == Stacked::TransposedRight) {
            Origin { outer: job.first_column + passed, inner: 0usize }
        } else {
            Origin { outer: job.first_column, inner: passed }
        };
        let end_row = starts[first + self.groups] as usize;
        Job {
            node: job.node,
            matrix: job.matrix,
            top: job.top,
            end_row,
            first_column: job.first_column,
            left: job.left,
            right,
            first_step: 0usize,
            end_step: select(job.top < end_row, self.steps, 0usize),
        }
    }
}
