//! Attention on any GPU, with tensor cores or without.
//!
//! A workgroup keeps its *own* tile of positions in shared memory, and the tiles that it *meets* pass
//! through there. Scores go through shared memory too, since threads cannot read a fragment. So the
//! softmax is the same code either way, and only the [`HeadSums`] differ.

mod backward;
mod forward;
mod fragment_sums;
mod loading;
mod plain_sums;
mod tiles;
mod workspace;

use cubecl::prelude::*;

pub(super) use self::backward::backward;
pub(super) use self::forward::forward;
pub(super) use self::fragment_sums::FragmentSums;
use self::loading::{HeadRows, HeadTile};
pub(super) use self::plain_sums::PlainSums;
pub(super) use self::tiles::Tiles;
use self::workspace::Workspace;
use super::Sizes;

/// A head's worth of sums for each own position, and the products that lead to them.
#[cube]
pub(super) trait HeadSums: CubeType + Send + Sync + Sized + 'static {
    fn zeros(#[comptime] tiles: Tiles) -> Self;

    /// Leaves `own · metᵀ` as the workspace's results.
    fn score<S: Float>(
        work: &mut Workspace<S>,
        own: &HeadTile<S>,
        met: &HeadTile<S>,
        #[comptime] tiles: Tiles,
    );

    /// Adds the workspace's weights times `met`.
    fn add_mixed<S: Float>(
        sums: &mut Self,
        work: &mut Workspace<S>,
        met: &HeadTile<S>,
        #[comptime] tiles: Tiles,
    );

    /// Multiplies each row by the factor that its threads give.
    fn scale_rows<S: Float>(
        sums: &mut Self,
        work: &mut Workspace<S>,
        factor: f32,
        #[comptime] tiles: Tiles,
    );

    /// Writes those rows that are in the sequence.
    fn store<S: Float, E: Float, N: Size>(
        sums: &Self,
        work: &mut Workspace<S>,
        buffer: &mut [Vector<E, N>],
        rows: &HeadRows,
        sizes: &Sizes,
        #[comptime] tiles: Tiles,
    );
}
