//! Fetches memory that a thread needs next, while it multiplies.
//!
//! A product leaves the memory idle, and the copies between products wait for little else. Asking for many
//! lines at once would only move that wait, so each tile of a product asks for a few.

use std::cell::Cell;

use super::line::LINE;
use super::prefetch_run;

const MOST_REGIONS: usize = 8;

/// Rows of floats. They are never read, so `start` may dangle.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    start: *const f32,
    rows: usize,
    width: usize,
    stride: usize,
}

impl Region {
    const EMPTY: Self = Self { start: std::ptr::null(), rows: 0, width: 0, stride: 0 };

    /// Rows of `width`, the first of which lies `offset` floats past the start of `values`.
    pub(crate) fn rows(
        values: &[f32],
        offset: usize,
        [rows, width]: [usize; 2],
        stride: usize,
    ) -> Self {
        Self { start: values.as_ptr().wrapping_add(offset), rows, width, stride }
    }

    /// `len` floats in a row.
    pub(crate) fn run(values: &[f32], offset: usize, len: usize) -> Self {
        const WIDTH: usize = 4 * LINE;
        Self::rows(values, offset, [len.div_ceil(WIDTH), WIDTH], WIDTH)
    }
}

thread_local! {
    /// A stack, whose top is being fetched.
    static REGIONS: [Cell<Region>; MOST_REGIONS] = const { [const { Cell::new(Region::EMPTY) }; MOST_REGIONS] };
    /// Its height.
    static PENDING: Cell<usize> = const { Cell::new(0) };
}

/// Has this thread's next products fetch `regions` in turn, in place of what was expected before.
pub(crate) fn expect(regions: &[Region]) {
    assert!(regions.len() <= MOST_REGIONS);
    let last_first = regions.iter().rev().filter(|region| region.rows > 0);
    let count =
        REGIONS.with(|slots| slots.iter().zip(last_first).map(|(slot, &it)| slot.set(it)).count());
    PENDING.set(count);
}

/// As [`expect`], unless something is still expected.
pub(super) fn expect_if_idle(region: Region) {
    if PENDING.get() == 0 {
        expect(&[region]);
    }
}

/// Asks for about this many of the expected lines.
#[inline(always)]
pub(super) fn fetch(lines: usize) {
    // Only x86 has a prefetch in stable Rust.
    if cfg!(target_arch = "x86_64") && PENDING.get() > 0 {
        fetch_pending(lines);
    }
}

#[inline(never)]
fn fetch_pending(lines: usize) {
    REGIONS.with(|slots| {
        let slot = &slots[PENDING.get() - 1];
        let mut region = slot.get();
        let mut asked = 0;
        while asked < lines && region.rows > 0 {
            prefetch_run(region.start, region.width);
            region.start = region.start.wrapping_add(region.stride);
            region.rows -= 1;
            asked += region.width.div_ceil(LINE);
        }
        slot.set(region);
        PENDING.set(PENDING.get() - usize::from(region.rows == 0));
    });
}
