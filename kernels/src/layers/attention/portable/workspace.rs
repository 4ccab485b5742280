//! The shared memory through which scores and weights pass, and each thread's place in it.

use cubecl::prelude::*;

use super::Tiles;
use super::loading::Quad;
use crate::fragments::{FRAGMENT_ALIGNMENT, Window, subgroup_size};
use crate::launch::{LANES, Lanes};

/// This thread's number, such that the threads of a crew follow each other.
#[cube]
fn unit(#[comptime] tiles: Tiles) -> usize {
    if comptime!(tiles.cores.is_some()) {
        PLANE_POS as usize * subgroup_size(comptime!(tiles.cores.unwrap()))
            + UNIT_POS_PLANE as usize
    } else {
        UNIT_POS as usize
    }
}

/// This thread's row of the own tile.
#[cube]
pub(super) fn own_row(#[comptime] tiles: Tiles) -> usize {
    unit(tiles) / tiles.sharers
}

/// The first column of this thread's vector number `vector`.
#[cube]
pub(super) fn own_column(#[comptime] vector: usize, #[comptime] tiles: Tiles) -> usize {
    (unit(tiles) % tiles.sharers + comptime!(vector * tiles.sharers)) * LANES
}

/// Waits for all threads that work on this thread's rows.
#[cube]
pub(super) fn sync_rows(#[comptime] tiles: Tiles) {
    if comptime!(tiles.cores.is_some_and(|cores| cores.is_crew_one_subgroup())) {
        sync_plane();
    } else {
        sync_cube();
    }
}

#[derive(CubeType)]
pub(in super::super) struct Workspace<S: Float> {
    /// Of the last product.
    pub(super) results: Shared<[Lanes]>,
    pub(super) weights: Shared<[Quad<S>]>,
    pub(super) window: Window,
    /// One for each own row.
    pub(super) factors: Shared<[f32]>,
    /// One for each thread.
    exchanged: Shared<[f32]>,
    #[cube(comptime)]
    tiles: Tiles,
}

#[cube]
impl<S: Float> Workspace<S> {
    pub(super) fn new(#[comptime] tiles: Tiles) -> Workspace<S> {
        let results = comptime!(tiles.own * tiles.result_stride());
        let weights = comptime!(tiles.own * tiles.weight_stride());
        Workspace::<S> {
            results: Shared::new_aligned_slice(results, FRAGMENT_ALIGNMENT),
            weights: Shared::new_aligned_slice(weights, FRAGMENT_ALIGNMENT),
            window: Shared::new_aligned_slice(
                comptime!(tiles.window_vectors()),
                FRAGMENT_ALIGNMENT,
            ),
            factors: Shared::new_slice(tiles.own),
            exchanged: Shared::new_slice(comptime!(tiles.threads())),
            tiles,
        }
    }

    fn own_place(&self, #[comptime] vector: usize, #[comptime] stride: usize) -> usize {
        own_row(self.tiles) * stride + own_column(vector, self.tiles) / LANES
    }

    pub(super) fn own_result(&self, #[comptime] vector: usize) -> Lanes {
        self.results[self.own_place(vector, comptime!(self.tiles.result_stride()))]
    }

    pub(super) fn set_own_weights(&mut self, #[comptime] vector: usize, values: Lanes) {
        let place = self.own_place(vector, comptime!(self.tiles.weight_stride()));
        self.weights[place] = Quad::<S>::cast_from(values);
    }

    /// The sum of the values of this row's threads. There must be a barrier between two such calls.
    pub(super) fn row_sum(&mut self, value: f32) -> f32 {
        self.combine(value, false)
    }

    pub(super) fn row_max(&mut self, value: f32) -> f32 {
        self.combine(value, true)
    }

    fn combine(&mut self, value: f32, #[comptime] is_max: bool) -> f32 {
        let sharers = comptime!(self.tiles.sharers);
        self.exchanged[unit(self.tiles)] = value;
        sync_rows(self.tiles);
        let first = own_row(self.tiles) * sharers;
        let mut combined = self.exchanged[first];
        #[unroll]
        for sharer in 1..sharers {
            let other = self.exchanged[first + sharer];
            combined = if is_max { combined.max(other) } else { combined + other };
        }
        combined
    }
}
