//! Which keys a tile of queries meets, and the masks for those that it does not see.

use cubecl::prelude::*;

use super::super::{KeyTile, QueryTile, Sizes};
use super::*;

/// The tiles of keys and values that a tile of queries meets, one in each turn.
#[derive(CubeType)]
pub(super) struct Keys {
    /// Of the keys in the first turn.
    first: Place,
    pub(super) turns: usize,
    /// The first key that the tile's last query sees. Only earlier keys are hidden from any by a limit.
    latest_start: usize,
    /// The same for this thread's two queries.
    own_starts: Array<usize>,
    #[cube(comptime)]
    is_limited: bool,
}

#[cube]
impl Keys {
    pub(super) fn of(tile: &QueryTile, statistics: &[f32], sizes: &Sizes) -> Keys {
        let first_key =
            sizes.first_key(statistics, tile.sequence, tile.first_query) / PANEL * PANEL;
        let mut own_starts = Array::<usize>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            own_starts[row] =
                sizes.first_key(statistics, tile.sequence, tile.first_query + own_row(row));
        }
        Keys {
            first: tile_at(tile.sequence, sizes.heads + tile.head / sizes.group(), first_key),
            turns: (tile.first_query - first_key) / PANEL + 1,
            latest_start: sizes.first_key(statistics, tile.sequence, tile.first_query + PANEL - 1),
            own_starts,
            is_limited: comptime!(sizes.is_limited),
        }
    }

    /// Fills a turn's stage with its keys and then its values, if there are any.
    pub(super) fn load<C: Copies>(
        &self,
        ring: &Ring,
        qkv: &C,
        turn: usize,
        sizes: &Sizes,
        #[comptime] form: Form,
    ) {
        let copies = ring.fills_here() && turn < self.turns;
        if copies {
            let first_key = self.first.row + turn * PANEL;
            let keys = tile_at(self.first.matrix, self.first.head, first_key);
            let values = tile_at(self.first.matrix, self.first.head + sizes.kv_heads, first_key);
            let filled = ring.filled(turn);
            let stage = ring.stage(turn);
            load_tile::<C>(stage, qkv, &keys, &filled, form);
            load_tile::<C>(stage + comptime!(form.tile_bytes()), qkv, &values, &filled, form);
        }
        ring.finish_filling(turn, copies);
    }

    /// Takes out those of a turn's scores whose query does not see their key.
    pub(super) fn mask(&self, scores: &mut Array<f32>, turn: usize) {
        if turn + 1 == self.turns {
            mask_diagonal(scores, true);
        }
        if comptime!(self.is_limited) {
            let first_key = self.first.row + turn * PANEL;
            if first_key < self.latest_start {
                mask_beyond(scores, first_key, &self.own_starts, true);
            }
        }
    }
}

/// Under limits, takes out the scores of the queries in a turn that do not see a tile's keys. Nothing is
/// kept from turn to turn, since wide heads leave no registers for it.
#[cube]
pub(super) fn mask_queries(
    scores: &mut Array<f32>,
    tile: &KeyTile,
    turn: usize,
    statistics: &[f32],
    sizes: &Sizes,
) {
    let first_query = tile.queries(turn, sizes, PANEL).first_query;
    if first_query == tile.first_key {
        mask_diagonal(scores, false);
    }
    let mut own_ends = Array::<usize>::new(2usize);
    #[unroll]
    for row in 0..2usize {
        own_ends[row] = sizes.query_end(statistics, tile.sequence, tile.first_key + own_row(row));
    }
    // The earlier key's queries end first.
    if own_ends[0] < first_query + PANEL {
        mask_beyond(scores, first_query, &own_ends, false);
    }
}

/// On the diagonal, takes out the scores of keys that come after their query.
#[cube]
pub(super) fn mask_diagonal(scores: &mut Array<f32>, #[comptime] rows_are_queries: bool) {
    #[unroll]
    for at in 0..SCORES {
        let row = own_row(comptime!(row_of(at)));
        let is_seen = if rows_are_queries { own_column(at) <= row } else { row <= own_column(at) };
        scores[at] = select(is_seen, scores[at], crate::lanes::LOWEST);
    }
}

/// Takes out the scores beyond the limits of this thread's rows: a query's first key, or the end of a
/// key's queries. The columns are the positions from `first` on.
#[cube]
fn mask_beyond(
    scores: &mut Array<f32>,
    first: usize,
    limits: &Array<usize>,
    #[comptime] rows_are_queries: bool,
) {
    #[unroll]
    for at in 0..SCORES {
        let limit = limits[comptime!(row_of(at))];
        let column = first + own_column(at);
        let is_seen = if rows_are_queries { column >= limit } else { column < limit };
        scores[at] = select(is_seen, scores[at], crate::lanes::LOWEST);
    }
}
