use manynode::{Muon, MuonMatrices, MuonPolynomial, MuonScale};

use manynode_engine::settings::Section;

/// The keys of `[optimizer]` that say which form Muon has.
#[derive(Clone, Copy)]
pub(super) struct MuonForm {
    matrices: MuonMatrices,
    nesterov: bool,
    scale: MuonScale,
    polynomial: MuonPolynomial,
}

impl MuonForm {
    /// Under MuLoCo the defaults are those of its authors' code, and otherwise those of Jordan's.
    pub(super) fn read(section: &mut Section, nesterov_key: &'static str, is_muloco: bool) -> Self {
        let default = |muloco, alone| if is_muloco { muloco } else { alone };
        let matrices = [("all", MuonMatrices::All), ("hidden", MuonMatrices::Hidden)];
        let scales = [("at-least-one", MuonScale::AtLeastOne), ("spectral", MuonScale::Spectral)];
        let polynomials = [("classic", MuonPolynomial::Classic), ("tuned", MuonPolynomial::Tuned)];
        Self {
            matrices: section.choice("matrices", default("hidden", "all"), &matrices),
            nesterov: section.get(nesterov_key, !is_muloco),
            scale: section.choice("scale", default("spectral", "at-least-one"), &scales),
            polynomial: section.choice("polynomial", default("tuned", "classic"), &polynomials),
        }
    }

    pub(super) fn at_rate(self, lr: f64) -> Muon {
        Muon::new(lr)
            .matrices(self.matrices)
            .nesterov(self.nesterov)
            .scale(self.scale)
            .polynomial(self.polynomial)
    }
}
