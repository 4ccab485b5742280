use manynode_engine::{Compression, Sgd};

use crate::Diloco;

/// SparseLoCo (Sarfi et al., arXiv 2508.15706), as its authors' code runs it: DiLoCo in which error
/// feedback takes the place of the outer momentum. For each tensor by itself:
///
/// ```text
/// eₖ ← β·eₖ + (θ − θₖ);  sₖ ← quantise(top-k of each tile of eₖ);  eₖ ← eₖ − sₖ
/// θ ← θ − η·(at each position, the mean of sₖ over the nodes that sent it)
/// ```
///
/// `sparse` gives the density, the most values in a tile and the bits, usually
/// `Compression::top_k(1.0 / 32.0, 4096).value_bits(2)`. `decay` is β, and `lr` is η.
///
/// Along each axis, a tile's side is the largest divisor that is not above the square root of that
/// chunk. The values that a node keeps of a tensor fall in `2^bits` equal bins that span three
/// deviations to each side of their mean, and each travels as the mean of its bin.
pub fn sparse_loco(sync_every: u64, sparse: Compression, decay: f64, lr: f64) -> Diloco {
    Diloco::new(sync_every).outer(Sgd::new(lr)).compression(sparse.error_feedback(decay)).by_tiles()
}
