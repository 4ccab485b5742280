use manynode_engine::{Compression, Sgd};

use crate::Diloco;

/// SparseLoCo (Sarfi et al., arXiv 2508.15706): DiLoCo in which error feedback takes the place of the
/// outer momentum.
///
/// ```text
/// eₖ ← β·eₖ + (θ − θₖ);  sₖ ← quantise(top-k of each chunk of eₖ);  eₖ ← eₖ − sₖ
/// θ ← θ − η·mean sₖ
/// ```
///
/// `sparse` is such a compression, usually `Compression::top_k(0.03, 4096).value_bits(2)`, `decay` is
/// β, and `lr` is η. In this reading a chunk is a run of the row, not a square of a matrix; the mean is
/// over all nodes, whether they sent a position or not; and the levels are evenly spaced.
pub fn sparse_loco(sync_every: u64, sparse: Compression, decay: f64, lr: f64) -> Diloco {
    Diloco::new(sync_every).outer(Sgd::new(lr)).compression(sparse.error_feedback(decay))
}
