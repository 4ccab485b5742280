//! Neighbouring threads that share a row, and combine their results in a fixed order.
//!
//! Every thread of a workgroup must take part in each sum, even one whose row does not exist.

use cubecl::prelude::*;

use crate::launch::{Gpu, LANES, THREADS};

/// The vectors that each thread should have, so that combining costs little beside reading.
const VECTORS_PER_THREAD: usize = 6;

/// Teams of `size` threads for `rows` rows.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
pub(crate) struct Teams {
    pub(crate) rows: usize,
    pub(crate) size: usize,
    /// Of a workgroup.
    pub(crate) threads: usize,
}

impl Teams {
    pub(crate) fn for_rows(rows: usize, columns: usize) -> Self {
        Self::of_at_most(THREADS, rows, columns)
    }

    /// Only for a kernel that sizes its shared memory by `threads`.
    pub(crate) fn of_at_most(largest: usize, rows: usize, columns: usize) -> Self {
        let size = columns.div_ceil(LANES * VECTORS_PER_THREAD).next_power_of_two().min(largest);
        Self { rows, size, threads: size.max(THREADS) }
    }

    pub(crate) fn threads(self, gpu: &Gpu) -> (CubeCount, CubeDim) {
        (
            gpu.workgroups((self.rows * self.size).div_ceil(self.threads)),
            CubeDim::new_1d(self.threads as u32),
        )
    }

    pub(crate) fn arg(self) -> TeamsLaunch {
        TeamsLaunch::new(self.rows, self.size, self.threads)
    }
}

#[cube]
impl Teams {
    /// This thread's row, which may lie past the last.
    pub(crate) fn row(&self) -> usize {
        CUBE_POS * (self.threads / self.size) + UNIT_POS as usize / self.size
    }

    /// The first column that this thread takes.
    pub(crate) fn first_column(&self) -> usize {
        UNIT_POS as usize % self.size * LANES
    }

    /// The distance to the next column that it takes.
    pub(crate) fn column_step(&self) -> usize {
        self.size * LANES
    }

    /// `columns`, or none if this thread has no row.
    pub(crate) fn columns(&self, columns: usize) -> usize {
        select(self.row() < self.rows, columns, 0usize)
    }

    /// The sum of the team's values. `shared` has a place for each thread of the workgroup.
    pub(crate) fn sum(&self, value: f32, shared: &mut Shared<[f32]>) -> f32 {
        self.combine(value, shared, false)
    }

    /// The largest of the team's values.
    pub(crate) fn max(&self, value: f32, shared: &mut Shared<[f32]>) -> f32 {
        self.combine(value, shared, true)
    }

    fn combine(&self, value: f32, shared: &mut Shared<[f32]>, #[comptime] is_max: bool) -> f32 {
        let unit = UNIT_POS as usize;
        let member = unit % self.size;
        shared[unit] = value;
        sync_cube();
        let mut half = self.size / 2;
        while half > 0 {
            if member < half {
                let other = shared[unit + half];
                if is_max {
                    shared[unit] = shared[unit].max(other);
                } else {
                    shared[unit] += other;
                }
            }
            sync_cube();
            half /= 2;
        }
        let combined = shared[unit - member];
        sync_cube();
        combined
    }
}
