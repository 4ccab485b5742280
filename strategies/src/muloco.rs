use manynode_base::settings::{Section, Settings};
use manynode_train::{Muon, MuonMatrices, MuonPolynomial, MuonScale};

use crate::Diloco;
use crate::parts::nesterov;

/// MuLoCo (Thérien et al., arXiv 2505.23725): DiLoCo with Muon inside for the hidden matrices, and
/// AdamW for the rest. Muon has the form of the authors' code:
///
/// ```text
/// b ← μ·b + g;  θₖ ← (1 − lr·wd)·θₖ − lr·√(outputs/inputs)·orthogonalise(b)
/// ```
///
/// It returns the strategy, with an outer momentum of 0.6, and the inner optimizer to give to the
/// trainer, at a rate of 0.02.
pub fn muloco(sync_every: u64) -> (Diloco, Muon) {
    (Diloco::new(sync_every).outer(nesterov(0.6)), muon())
}

pub(crate) fn muon() -> Muon {
    Muon::default()
        .matrices(MuonMatrices::Hidden)
        .nesterov(false)
        .scale(MuonScale::Spectral)
        .polynomial(MuonPolynomial::Tuned)
}

pub(crate) fn read(section: &mut Section) -> Diloco {
    let (defaults, _) = muloco(30);
    defaults.read_settings(section)
}
