//! Which keys a query sees, under a sliding window and among packed conversations.
//!
//! Both only move a query's first key forward, and a later query never starts earlier. So one table
//! serves both: each query's first key, and for each key the end of the queries that see it. The table
//! follows the logarithms of the sums in their buffer, since a kernel may bind no more buffers than it does.

use burn::tensor::{Int, Tensor};
use cubecl::prelude::*;

use super::{Sizes, SizesExpand};
use crate::cpu::host_index;
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, thread};

/// The table holds floats, which count exactly up to here.
const LONGEST: usize = 1 << 24;

/// Several conversations in each sequence, which do not attend to each other.
///
/// [`Rotary`](crate::layers::Rotary) positions need not start again with each, since a score depends
/// only on the distance between its query and its key.
#[derive(Clone, Debug)]
pub struct Packing {
    pub(super) positions: Tensor<2, Int>,
}

impl Packing {
    /// From each token's position in its own conversation, such as 0, 1, 2, 0, 1, 0.
    ///
    /// # Shapes
    /// - `positions`: `[sequences, length]`
    pub fn new(positions: Tensor<2, Int>) -> Self {
        Self { positions: positions.without_autodiff() }
    }
}

/// What hides earlier keys from a query.
#[derive(Clone, Debug, Default)]
pub(super) struct Limits {
    pub(super) window: Option<usize>,
    pub(super) packing: Option<Packing>,
}

impl Limits {
    /// Whether they can hide anything in a sequence of this length.
    pub(super) fn apply_at(&self, length: usize) -> bool {
        self.packing.is_some() || self.window.is_some_and(|window| window < length)
    }

    /// The most keys before its own that a query sees.
    pub(super) fn reach(&self, length: usize) -> usize {
        self.window.unwrap_or(length).min(length) - 1
    }

    /// Writes the table after the logarithms in `statistics`.
    pub(super) fn tabulate(&self, sizes: Sizes, statistics: &mut Buffer) {
        assert!(sizes.length <= LONGEST, "attention: {} positions are too many", sizes.length);
        let positions = match &self.packing {
            Some(packing) => Buffer::indices(packing.positions.clone()),
            None => Buffer::unused(&statistics.device()),
        };
        let reach = self.reach(sizes.length);
        launch(
            Tabulate { sizes, reach, is_packed: self.packing.is_some() },
            [statistics],
            [&positions],
        );
    }
}

#[cube]
impl Sizes {
    /// Where the table has the first keys of a sequence's queries. A query past the end has its own.
    pub(super) fn first_keys_start(&self, sequence: usize) -> usize {
        self.statistics_start(self.sequences, 0usize) + 2 * sequence * self.padded_length()
    }

    /// Where it has the ends of the queries that see each key.
    pub(super) fn query_ends_start(&self, sequence: usize) -> usize {
        self.first_keys_start(sequence) + self.padded_length()
    }

    pub(super) fn first_key(&self, statistics: &[f32], sequence: usize, query: usize) -> usize {
        if comptime!(self.is_limited) {
            statistics[self.first_keys_start(sequence) + query] as usize
        } else {
            0usize.runtime()
        }
    }

    pub(super) fn query_end(&self, statistics: &[f32], sequence: usize, key: usize) -> usize {
        if comptime!(self.is_limited) {
            statistics[self.query_ends_start(sequence) + key] as usize
        } else {
            self.length
        }
    }
}

struct Tabulate {
    sizes: Sizes,
    reach: usize,
    is_packed: bool,
}

impl Kernel<1, 1> for Tabulate {
    /// The CPU needs only the first keys.
    fn cpu(&self, [statistics]: [&mut [f32]; 1], [positions]: [&[f32]; 1]) {
        let Self { sizes, reach, is_packed } = *self;
        for sequence in 0..sizes.sequences {
            let table =
                &mut statistics[sizes.first_keys_start(sequence)..][..sizes.padded_length()];
            let mut start = 0;
            for (query, first_key) in table.iter_mut().enumerate() {
                if query >= sizes.length {
                    start = query;
                } else if is_packed {
                    let bits = positions[sequence * sizes.length + query];
                    let own = query.saturating_sub(host_index("packing", bits, LONGEST));
                    assert!(
                        own == start || own == query,
                        "packing: position {query} neither follows the one before, nor is 0"
                    );
                    start = own;
                }
                *first_key = start.max(query.saturating_sub(reach)) as f32;
            }
        }
    }

    fn gpu(&self, gpu: &Gpu, [statistics]: [BufferArg; 1], [positions]: [BufferArg; 1]) {
        let Self { sizes, reach, is_packed } = *self;
        let threads = gpu.threads(sizes.sequences * sizes.padded_length());
        // SAFETY: the statistics have room for the table, and positions are read only if there are any.
        unsafe {
            dispatch!(
                gpu,
                threads,
                limits_kernel(statistics, positions, sizes.arg(), reach, is_packed)
            )
        }
    }
}

/// Of a query inside the sequence whose positions begin at `start`.
#[cube]
fn first_key_of(
    positions: &[u32],
    start: usize,
    query: usize,
    reach: usize,
    #[comptime] is_packed: bool,
) -> usize {
    let mut seen = query.min(reach);
    if is_packed {
        seen = seen.min(positions[start + query] as usize);
    }
    query - seen
}

/// Whatever the positions are, a query sees its own key, and every entry lies inside the sequence's tiles.
#[cube(launch_unchecked)]
fn limits_kernel(
    statistics: &mut [f32],
    positions: &[u32],
    sizes: &Sizes,
    reach: usize,
    #[comptime] is_packed: bool,
) {
    let sequence = thread() / sizes.padded_length();
    let own = thread() % sizes.padded_length();
    if sequence >= sizes.sequences {
        terminate!();
    }
    let start = sequence * sizes.length;
    let mut first_key = own;
    if own < sizes.length {
        first_key = first_key_of(positions, start, own, reach, is_packed);
    }
    // Bisects for the first later query that starts after this key.
    let mut end = sizes.length.min(own + 1);
    let mut latest = sizes.length;
    while end < latest {
        let middle = (end + latest) / 2;
        if first_key_of(positions, start, middle, reach, is_packed) > own {
            latest = middle;
        } else {
            end = middle + 1;
        }
    }
    statistics[sizes.first_keys_start(sequence) + own] = first_key as f32;
    statistics[sizes.query_ends_start(sequence) + own] = end as f32;
}
