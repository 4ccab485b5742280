//! The only way in which values cross between nodes.

mod blocks;
mod exchange;
mod faulty;
mod network;
mod outline;
mod packed_rows;
pub mod packing;
mod ranks;
mod robust;
mod rounds;
mod selection;
mod transport;

pub use exchange::Exchange;
pub use faulty::Faulty;
pub use network::{Measured, Network};
pub use outline::Outline;
pub use transport::Shares;

use manynode_base::Result;
use manynode_kernels::{OuterSgd, Rows};

use crate::{Scope, State};

/// Moves values between nodes, counts the bytes that a real network would carry, and advances the
/// simulated clock.
///
/// Buffers have one row for each of `Fleet::local_nodes`; nodes are named by their number
/// in the whole cluster. Nodes that are down take no part. The trait is sealed, so that it can gain methods.
pub trait Collectives: sealed::Sealed {
    /// Sets each member's row to the reduced value of its group.
    fn all_reduce(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()>;

    /// An all-reduce that leaves `rows` alone and returns the result as one row.
    fn reduced(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows>;

    /// Starts [`reduced`](Self::reduced) in the background. Across MPI ranks it really runs while they
    /// compute. The buffer `name` of `state` holds its place, so that a checkpoint has its result, and must
    /// be left alone until [`finish_reduced`](Self::finish_reduced).
    fn start_reduced(
        &mut self,
        name: &str,
        rows: &Rows,
        exchange: &Exchange,
        state: &mut State,
    ) -> Result<()>;

    /// Waits for the reduction that was started under this name, and takes its result out of `state`.
    fn finish_reduced(&mut self, name: &str, state: &mut State) -> Result<Rows>;

    /// An all-reduce of `rows`, a step of `sgd` on the one row of `shared` with the gradient
    /// `shared − result`, and a copy of `shared` into each member's row, all in one pass.
    fn outer_step(
        &mut self,
        rows: &mut Rows,
        shared: &mut Rows,
        sgd: OuterSgd,
        state: Scope,
        exchange: &Exchange,
    ) -> Result<()>;

    /// Gives the `i`-th of `n` members the reduced value of columns `i·width/n..(i+1)·width/n`. The
    /// rest of its row is unspecified afterwards.
    fn reduce_scatter(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()>;

    /// Returns a row for every node of the cluster, with zeros for those that are not members.
    fn all_gather(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows>;

    /// Copies the row of `root` to the other members.
    fn broadcast(&mut self, rows: &mut Rows, root: usize, exchange: &Exchange) -> Result<()>;

    /// Copies the row of one node to another. The exchange's members are not used.
    fn send(&mut self, rows: &mut Rows, from: usize, to: usize, exchange: &Exchange) -> Result<()>;

    /// Sets each node's row to the reduced value of its own and those of the nodes that it `hears`.
    fn gossip(&mut self, rows: &mut Rows, hears: &[Vec<usize>], exchange: &Exchange) -> Result<()>;

    /// Waits for what was started [`in_background`](Exchange::in_background) under this name.
    fn wait(&mut self, name: &str) -> Result<()>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::Network {}
}
