//! Which tile a GPU's workgroup takes.

use cubecl::prelude::*;

use super::Sizes;

/// A tile of one head's queries.
#[derive(CubeType)]
pub(super) struct QueryTile {
    pub(super) sequence: usize,
    pub(super) head: usize,
    pub(super) first_query: usize,
}

#[cube]
impl QueryTile {
    /// Late queries see the most keys, so they start first. A workgroup past the last tile ends here.
    pub(super) fn of_workgroup(sizes: &Sizes, #[comptime] side: usize) -> QueryTile {
        let tile_count = sizes.length.div_ceil(side);
        let from_end = CUBE_POS / sizes.heads / sizes.sequences;
        if from_end >= tile_count {
            terminate!();
        }
        QueryTile {
            sequence: CUBE_POS / sizes.heads % sizes.sequences,
            head: CUBE_POS % sizes.heads,
            first_query: (tile_count - 1 - from_end) * side,
        }
    }
}

/// A tile of keys, and the tiles of queries that see it: those from it to its last query, of each head in its group.
#[derive(CubeType)]
pub(super) struct KeyTile {
    pub(super) sequence: usize,
    pub(super) kv_head: usize,
    pub(super) first_key: usize,
    pub(super) turns_per_head: usize,
    pub(super) turns: usize,
}

#[cube]
impl KeyTile {
    /// Its tiles have `keys` and `queries` positions. A workgroup past the last tile ends here.
    pub(super) fn of_workgroup(
        sizes: &Sizes,
        statistics: &[f32],
        #[comptime] keys: usize,
        #[comptime] queries: usize,
    ) -> KeyTile {
        let first_key = CUBE_POS / sizes.kv_heads / sizes.sequences * keys;
        if first_key >= sizes.length {
            terminate!();
        }
        let sequence = CUBE_POS / sizes.kv_heads % sizes.sequences;
        let end = sizes.query_end(statistics, sequence, first_key + keys - 1);
        let turns_per_head = (end - first_key).div_ceil(queries);
        KeyTile {
            sequence,
            kv_head: CUBE_POS % sizes.kv_heads,
            first_key,
            turns_per_head,
            turns: turns_per_head * sizes.group(),
        }
    }

    /// Those that it meets in a turn.
    pub(super) fn queries(
        &self,
        turn: usize,
        sizes: &Sizes,
        #[comptime] queries: usize,
    ) -> QueryTile {
        QueryTile {
            sequence: self.sequence,
            head: self.kv_head * sizes.group() + turn / self.turns_per_head,
            first_query: self.first_key + turn % self.turns_per_head * queries,
        }
    }
}
