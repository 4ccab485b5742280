//! How a warp applies an activation or its slopes to its sums, a panel at a time.

use cubecl::prelude::*;

use crate::launch::{LANES, Lanes};
use crate::matrices::Grid;
use crate::ops::activation::{Function, values_and_slopes};
use crate::ptx::*;

/// The neighbouring values that a thread has in a row.
pub(super) type Pair<E> = Vector<E, Const<2>>;

/// The sums that a thread has in each panel.
const OF_PANEL: usize = PANEL / 2;
const OF_SQUARE: usize = OF_PANEL / SQUARES_IN_SLOT;

/// Four of a thread's sums: a pair in each of its two rows.
#[cube]
fn four(sums: &Array<f32>, #[comptime] first: usize) -> Lanes {
    let mut values = Lanes::new(0.0f32);
    #[unroll]
    for at in 0..LANES {
        values.insert(at, sums[comptime!(first + at)]);
    }
    values
}

#[cube]
fn put_four(values: &mut Array<f32>, #[comptime] first: usize, four: Lanes) {
    #[unroll]
    for at in 0..LANES {
        values[comptime!(first + at)] = four.extract(at);
    }
}

#[cube]
fn panel_at(place: &Place, #[comptime] panel: usize) -> Place {
    Place {
        matrix: place.matrix,
        row: place.row,
        head: place.head,
        column: place.column + comptime!(panel * PANEL),
    }
}

/// Sends the function's values to `out`, and its slopes to `slopes`. Both have a half type. They go to their
/// slots square by square, since the registers would not hold a panel of each.
#[cube]
pub(super) fn send_activated(
    outbox: &mut Outbox,
    sums: &Array<f32>,
    out: &Map,
    slopes: &Map,
    place: &Place,
    #[comptime] width: usize,
    #[comptime] function: Function,
    #[comptime] writing: Writing,
) {
    let half_type = comptime!(type_name(writing.dtype));
    #[unroll]
    for panel in 0..comptime!(width / PANEL) {
        outbox.wait_for_slots(2usize);
        #[unroll]
        for square in 0..SQUARES_IN_SLOT {
            let mut results = Array::<f32>::new(OF_SQUARE);
            let mut own_slopes = Array::<f32>::new(OF_SQUARE);
            #[unroll]
            for group in 0..OF_SQUARE / LANES {
                let first = comptime!(group * LANES);
                let own = four(sums, comptime!(panel * OF_PANEL + square * OF_SQUARE + first));
                let (values, their_slopes) = values_and_slopes(own, function);
                put_four(&mut results, first, values);
                put_four(&mut own_slopes, first, their_slopes);
            }
            put_square(outbox.slot(0usize), square, halves(&results, 0usize, half_type));
            put_square(outbox.slot(1usize), square, halves(&own_slopes, 0usize, half_type));
        }
        outbox.send_slot(out, place, comptime!(panel * PANEL), writing);
        outbox.send_slot(slopes, place, comptime!(panel * PANEL), writing);
    }
}

/// The number of a pair. One past an edge is moved inside, since its product is never written.
#[cube]
fn pair_at(grid: &Grid, matrix: usize, row: usize, column: usize) -> usize {
    (grid.row_start(matrix, row.min(grid.rows - 1)) + column.min(grid.columns - 2)) / 2
}

/// Asks for a warp's slopes, so that they are in the cache by the time that its sums are done.
#[cube]
pub(super) fn prefetch_slopes<E: Float>(
    slopes: &[Pair<E>],
    grid: &Grid,
    place: &Place,
    #[comptime] width: usize,
) {
    #[unroll]
    for two_panels in 0..comptime!(width.div_ceil(2 * PANEL)) {
        let column = place.column + comptime!(2 * two_panels * PANEL) + lane() / WARP_ROWS * PANEL;
        let at = pair_at(grid, place.matrix, place.row + lane() % WARP_ROWS, column);
        let pointer = slopes[at..at + 1].as_ptr();
        gpu_asm!("prefetch.L2 [{}];", in(_) pointer);
    }
}

/// Sends the sums times the slopes.
#[cube]
pub(super) fn send_times_slopes<E: Float>(
    outbox: &mut Outbox,
    sums: &Array<f32>,
    out: &Map,
    slopes: &[Pair<E>],
    grid: &Grid,
    place: &Place,
    #[comptime] width: usize,
    #[comptime] writing: Writing,
) {
    #[unroll]
    for panel in 0..comptime!(width / PANEL) {
        let mut results = Array::<f32>::new(OF_PANEL);
        #[unroll]
        for pair in 0..OF_PANEL / 2 {
            let first = comptime!(panel * OF_PANEL + 2 * pair);
            let row = place.row + own_row(comptime!(row_of(first))) % WARP_ROWS;
            let factors =
                slopes[pair_at(grid, place.matrix, row, place.column + own_column(first))];
            #[unroll]
            for at in 0..2usize {
                results[comptime!(2 * pair + at)] =
                    sums[comptime!(first + at)] * f32::cast_from(factors.extract(at));
            }
        }
        outbox.send(&results, out, &panel_at(place, panel), PANEL, writing);
    }
}
