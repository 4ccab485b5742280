use manynode_base::settings::{SearchRange, Section};
use manynode_train::{Compression, Optimizer, Sgd};

use crate::Diloco;
use crate::parts::{DeltaCompression, round_lengths};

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
    let compression = DeltaCompression::by_tiles(sparse.error_feedback(decay));
    Diloco::new(sync_every).outer(Sgd::new(lr)).compressing(compression)
}

/// Under `rule = "flat"` it takes the top-k of whole rows, as version 0.1.0 did.
pub(crate) fn read(section: &mut Section) -> Diloco {
    let sync_every = section.get("sync_every", 20);
    let sparse = Compression::top_k(0.03, 4096).value_bits(2).read_top_k(section);
    let decay = section.get("decay", 0.95);
    let lr = section.get("lr", 1.0);
    let is_flat = section.choice("rule", "authors", &[("authors", false), ("flat", true)]);
    section.tune("sync_every", round_lengths());
    section.tune("density", SearchRange::log(0.005, 0.3).sets_traffic());
    section.tune("decay", SearchRange::near_one(0.5, 0.999));
    section.tune("lr", SearchRange::log(0.2, 2.0));
    // DiLoCo would name these as keys of its `outer` and `compression`.
    section.keep_error(Sgd::new(lr).check("strategy"));
    if !is_flat {
        return sparse_loco(sync_every, sparse, decay, lr);
    }
    let compression = sparse.error_feedback(decay);
    section.keep_error(compression.check("strategy"));
    Diloco::new(sync_every).outer(Sgd::new(lr)).compression(compression)
}
