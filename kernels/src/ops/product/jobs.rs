//! How a product on tensor cores is shared out among workgroups.

use cubecl::prelude::*;

use super::Multiply;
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
    pieces: usize,
    steps: usize,
}

/// One piece of the sums of one tile.
#[derive(CubeType)]
pub(super) struct Job {
    pub(super) node: usize,
    /// Which matrix of the result it writes.
    pub(super) matrix: usize,
    pub(super) top: usize,
    pub(super) first_column: usize,
    pub(super) first_step: usize,
    pub(super) end_step: usize,
}

impl Jobs {
    pub(super) fn new(multiply: &Multiply, tile: Tile) -> Self {
        let down = multiply.out.rows.div_ceil(tile.height);
        let across = multiply.out.columns.div_ceil(tile.width);
        Self {
            count: multiply.out.nodes * down * across,
            down,
            across,
            pieces: multiply.pieces(),
            steps: multiply.left.columns().div_ceil(tile.depth),
        }
    }

    pub(super) fn arg(self) -> JobsLaunch {
        JobsLaunch::new(self.count, self.down, self.across, self.pieces, self.steps)
    }
}

#[cube]
impl Jobs {
    pub(super) fn job(&self, number: usize, #[comptime] tile: Tile) -> Job {
        let matrix = number / (self.down * self.across);
        let in_matrix = number % (self.down * self.across);
        let band_top = in_matrix / (BAND * self.across) * BAND;
        let band_height = (self.down - band_top).min(BAND);
        let in_band = in_matrix % (BAND * self.across);
        let piece = matrix % self.pieces;
        Job {
            node: matrix / self.pieces,
            matrix,
            top: (band_top + in_band % band_height) * tile.height,
            first_column: in_band / band_height * tile.width,
            first_step: piece * self.steps / self.pieces,
            end_step: (piece + 1) * self.steps / self.pieces,
        }
    }
}
