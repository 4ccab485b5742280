//! How a head's rows get into shared memory.

use cubecl::prelude::*;

use super::super::{QueryTile, Sizes};
use super::Tiles;
use crate::fragments::FRAGMENT_ALIGNMENT;
use crate::lanes::load;
use crate::launch::LANES;

/// Four values.
pub(super) type Quad<E> = Vector<E, Const<LANES>>;
/// Queries, keys, values or gradients, in the type that products take.
pub(super) type HeadTile<S> = Shared<[Quad<S>]>;

#[cube]
pub(super) fn head_tile<S: Float>(
    #[comptime] rows: usize,
    #[comptime] tiles: Tiles,
) -> HeadTile<S> {
    Shared::new_aligned_slice(comptime!(rows * tiles.head_stride()), FRAGMENT_ALIGNMENT)
}

/// Where a tile of one head's rows lies in a buffer.
#[derive(CubeType)]
pub(in super::super) struct HeadRows {
    /// Of the head's first position.
    pub(super) start: usize,
    pub(super) stride: usize,
    /// The tile's first position.
    pub(super) first: usize,
}

#[cube]
impl HeadRows {
    /// Of queries, keys or values. `head` counts through all three.
    pub(super) fn of_qkv(sizes: &Sizes, sequence: usize, head: usize, first: usize) -> HeadRows {
        HeadRows { start: sizes.queries_start(sequence, head), stride: sizes.columns(), first }
    }

    pub(super) fn row_start(&self, row: usize) -> usize {
        self.start + (self.first + row) * self.stride
    }

    /// The values that a row has: none, past the end of the sequence.
    pub(super) fn columns(&self, row: usize, sizes: &Sizes) -> usize {
        select(self.first + row < sizes.length, sizes.head_width, 0usize)
    }
}

/// A thread's part of a tile that is on its way to shared memory, while the one before is multiplied.
#[derive(CubeType)]
pub(super) struct Coming<E: Float> {
    held: Array<Quad<E>>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    loads: usize,
    #[cube(comptime)]
    tiles: Tiles,
}

#[cube]
impl<E: Float> Coming<E> {
    pub(super) fn new(#[comptime] rows: usize, #[comptime] tiles: Tiles) -> Coming<E> {
        let loads = comptime!((rows * tiles.width / LANES).div_ceil(tiles.threads()));
        Coming::<E> { held: Array::new(loads), rows, loads, tiles }
    }

    fn row(&self, #[comptime] at: usize) -> usize {
        (UNIT_POS as usize + comptime!(at * self.tiles.threads()))
            / comptime!(self.tiles.width / LANES)
    }

    fn vector(&self, #[comptime] at: usize) -> usize {
        (UNIT_POS as usize + comptime!(at * self.tiles.threads()))
            % comptime!(self.tiles.width / LANES)
    }

    /// Begins to load the rows, with zeros past their ends.
    pub(super) fn fetch<N: Size>(
        &mut self,
        buffer: &[Vector<E, N>],
        rows: &HeadRows,
        sizes: &Sizes,
    ) {
        let size = buffer.vector_size();
        #[unroll]
        for at in 0..self.loads {
            let start = rows.row_start(self.row(at));
            let column = self.vector(at) * LANES;
            let columns = rows.columns(self.row(at), sizes);
            if comptime!(size == LANES) {
                // Without a conversion, nothing waits for the values yet.
                self.held[at] = Quad::<E>::cast_from(0.0f32);
                if column < columns {
                    self.held[at] = Quad::<E>::cast_from(buffer[(start + column) / LANES]);
                }
            } else {
                self.held[at] = Quad::<E>::cast_from(load(buffer, start, column, columns));
            }
        }
    }

    pub(super) fn put<S: Float>(&self, tile: &mut HeadTile<S>) {
        let stride = comptime!(self.tiles.head_stride());
        #[unroll]
        for at in 0..self.loads {
            if self.row(at) < self.rows {
                tile[self.row(at) * stride + self.vector(at)] = Quad::<S>::cast_from(self.held[at]);
            }
        }
    }
}

/// A workgroup's own tile. It can be read after the next barrier.
#[cube]
pub(super) fn own_tile<S: Float, E: Float, N: Size>(
    buffer: &[Vector<E, N>],
    rows: &HeadRows,
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
) -> HeadTile<S> {
    let mut tile = head_tile::<S>(tiles.own, tiles);
    let mut coming = Coming::<E>::new(tiles.own, tiles);
    coming.fetch::<N>(buffer, rows, sizes);
    coming.put::<S>(&mut tile);
    tile
}

/// Fills a tile that is met one vector after another, which takes hardly any registers.
#[cube]
fn copy_rows<S: Float, E: Float, N: Size>(
    tile: &mut HeadTile<S>,
    buffer: &[Vector<E, N>],
    rows: &HeadRows,
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
) {
    let of_row = comptime!(tiles.width / LANES);
    let vectors = comptime!(tiles.met * of_row);
    for at in range_stepped(UNIT_POS as usize, vectors, comptime!(tiles.threads())) {
        let row = at / of_row;
        let vector = at % of_row;
        let values = load(buffer, rows.row_start(row), vector * LANES, rows.columns(row, sizes));
        tile[row * comptime!(tiles.head_stride()) + vector] = Quad::<S>::cast_from(values);
    }
}

/// The two tiles that a workgroup meets in a turn, and those of the next turn.
#[derive(CubeType)]
pub(super) struct Met<S: Float, E: Float> {
    pub(super) first: HeadTile<S>,
    pub(super) second: HeadTile<S>,
    next_first: Coming<E>,
    next_second: Coming<E>,
    #[cube(comptime)]
    tiles: Tiles,
}

#[cube]
impl<S: Float, E: Float> Met<S, E> {
    pub(super) fn new(#[comptime] tiles: Tiles) -> Met<S, E> {
        Met::<S, E> {
            first: head_tile::<S>(tiles.met, tiles),
            second: head_tile::<S>(tiles.met, tiles),
            next_first: Coming::<E>::new(tiles.met, tiles),
            next_second: Coming::<E>::new(tiles.met, tiles),
            tiles,
        }
    }

    /// Replaces the tiles with those that were fetched. These are the only barriers of a turn at
    /// which the whole workgroup waits, if each crew is one subgroup.
    pub(super) fn advance(&mut self) {
        sync_cube();
        self.next_first.put::<S>(&mut self.first);
        self.next_second.put::<S>(&mut self.second);
        sync_cube();
    }

    /// Begins to load the keys and the values that a head's queries meet from `first_key` on, if threads
    /// can hold them.
    pub(super) fn fetch_keys_and_values<N: Size>(
        &mut self,
        qkv: &[Vector<E, N>],
        queries: &QueryTile,
        first_key: usize,
        sizes: &Sizes,
    ) {
        if comptime!(self.tiles.holds_next) {
            self.next_first.fetch::<N>(qkv, &key_rows(queries, first_key, sizes), sizes);
            self.next_second.fetch::<N>(qkv, &value_rows(queries, first_key, sizes), sizes);
        }
    }

    /// Replaces the tiles with those from `first_key` on, and fetches the next ones before `end_key`.
    pub(super) fn advance_to_keys<N: Size>(
        &mut self,
        qkv: &[Vector<E, N>],
        queries: &QueryTile,
        first_key: usize,
        end_key: usize,
        sizes: &Sizes,
    ) {
        if comptime!(self.tiles.holds_next) {
            self.advance();
            let next_key = first_key + comptime!(self.tiles.met);
            if next_key < end_key {
                self.fetch_keys_and_values::<N>(qkv, queries, next_key, sizes);
            }
        } else {
            let keys = key_rows(queries, first_key, sizes);
            self.copy::<N>(qkv, &keys, qkv, &value_rows(queries, first_key, sizes), sizes);
        }
    }

    /// Replaces the tiles with queries and their upstream gradient, which have not been fetched.
    pub(super) fn load_queries<N: Size>(
        &mut self,
        qkv: &[Vector<E, N>],
        upstream: &[Vector<E, N>],
        tile: &QueryTile,
        sizes: &Sizes,
    ) {
        if comptime!(self.tiles.holds_next) {
            self.fetch_queries::<N>(qkv, upstream, tile, sizes);
            self.advance();
        } else {
            let queries = query_rows(tile, sizes);
            self.copy::<N>(qkv, &queries, upstream, &output_rows(tile, sizes), sizes);
        }
    }

    fn copy<N: Size>(
        &mut self,
        first: &[Vector<E, N>],
        first_rows: &HeadRows,
        second: &[Vector<E, N>],
        second_rows: &HeadRows,
        sizes: &Sizes,
    ) {
        sync_cube();
        copy_rows::<S, E, N>(&mut self.first, first, first_rows, sizes, self.tiles);
        copy_rows::<S, E, N>(&mut self.second, second, second_rows, sizes, self.tiles);
        sync_cube();
    }

    /// Begins to load queries and their upstream gradient.
    pub(super) fn fetch_queries<N: Size>(
        &mut self,
        qkv: &[Vector<E, N>],
        upstream: &[Vector<E, N>],
        tile: &QueryTile,
        sizes: &Sizes,
    ) {
        self.next_first.fetch::<N>(qkv, &query_rows(tile, sizes), sizes);
        self.next_second.fetch::<N>(upstream, &output_rows(tile, sizes), sizes);
    }
}

#[cube]
fn key_rows(queries: &QueryTile, first_key: usize, sizes: &Sizes) -> HeadRows {
    let head = sizes.heads + queries.head / sizes.group();
    HeadRows::of_qkv(sizes, queries.sequence, head, first_key)
}

#[cube]
fn value_rows(queries: &QueryTile, first_key: usize, sizes: &Sizes) -> HeadRows {
    let head = sizes.heads + queries.head / sizes.group() + sizes.kv_heads;
    HeadRows::of_qkv(sizes, queries.sequence, head, first_key)
}

#[cube]
pub(super) fn query_rows(tile: &QueryTile, sizes: &Sizes) -> HeadRows {
    HeadRows::of_qkv(sizes, tile.sequence, tile.head, tile.first_query)
}

#[cube]
pub(super) fn output_rows(tile: &QueryTile, sizes: &Sizes) -> HeadRows {
    let start = sizes.output_start(tile.sequence, tile.head);
    HeadRows { start, stride: sizes.width(), first: tile.first_query }
}
