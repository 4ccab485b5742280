use manynode_engine::Muon;

use crate::Diloco;
use crate::common::nesterov;

/// MuLoCo: DiLoCo with Muon inside for the matrices and AdamW for the rest. It returns the strategy,
/// with an outer momentum of 0.6, and the inner optimizer to give to the trainer, at a rate of 0.02.
pub fn muloco(sync_every: u64) -> (Diloco, Muon) {
    (Diloco::new(sync_every).outer(nesterov(0.6)), Muon::new(0.02))
}
