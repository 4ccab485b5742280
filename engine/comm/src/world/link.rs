//! What is needed of a way to reach other processes.

use manynode_base::Result;

/// Where a process stands among those of a run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) rank: usize,
    pub(super) count: usize,
    pub(super) rank_on_machine: usize,
    /// The lowest rank on this machine.
    pub(super) machine: usize,
}

/// All ranks make the same calls in the same order.
pub(super) trait Link: Send + Sync {
    fn place(&self) -> Place;
    fn sum_floats(&self, values: &mut [f32]) -> Result<()>;
    fn sum_doubles(&self, values: &mut [f64]) -> Result<()>;
    /// Sends `outbox[r]` to rank `r`, and returns what each has sent here. This rank's own is empty.
    fn exchange(&self, outbox: &[&[u8]]) -> Result<Vec<Vec<u8>>>;
    /// The same beside the other calls, which it does not hold up. These have an order of their own.
    fn exchange_in_background(&self, outbox: &[&[u8]]) -> Result<Vec<Vec<u8>>>;
    /// To one rank, which must `receive` it.
    fn send(&self, rank: usize, bytes: &[u8]) -> Result<()>;
    fn receive(&self, rank: usize, bytes: &mut [u8]) -> Result<()>;
    /// Whether it may be called from a second thread.
    fn allows_threads(&self) -> bool;
    fn finish(&self);
    fn abort(&self, status: u8);
}
