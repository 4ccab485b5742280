//! Whether an evolution fits in memory, decided before its search allocates anything.

use manynode_base::{Result, host_memory};

use crate::Evolution;
use crate::generation::batch_size;

/// The start, the centre and its optimizer's state, the best member, and their copies when saved.
const BYTES_PER_PARAMETER: u64 = 80;
/// A member that is being scored exists as draws, steps and values in `f64`, and twice in `f32`.
const BYTES_PER_SCORED_VALUE: u64 = 32;
const BYTES_PER_EPISODE: u64 = 192;
/// A member's fitness, rank and tally.
const BYTES_PER_MEMBER: u64 = 512;

impl Evolution {
    pub(crate) fn require_room(&self, params: usize) -> Result<()> {
        let batch = batch_size(params).min(self.population) as u64;
        let scored_member = BYTES_PER_SCORED_VALUE * params as u64
            + BYTES_PER_EPISODE * self.problem.episodes() as u64;
        let own = BYTES_PER_PARAMETER * params as u64
            + batch * scored_member
            + BYTES_PER_MEMBER * self.population as u64;
        let needed = own.saturating_add(self.search.memory_bytes(params, self.population));
        host_memory::require_for_run(needed, self.memory, "use a smaller `population` or model")
    }
}
