//! Finds a size that would fit, for a run that does not.

use manynode_base::Error;

use super::sizing::Sizing;
use crate::Placement;

impl Sizing<'_> {
    /// Adds to a refusal for want of memory what would be accepted. Each size that it names has been tried.
    pub(super) fn explain(&self, refusal: Error) -> Error {
        let Error::Setting { key, problem, .. } = &refusal else { return refusal };
        if key != "memory" {
            return refusal;
        }
        let mut sentences = vec![problem.clone()];
        sentences.extend(self.size_that_fits());
        let mut on_device = self.clone();
        on_device.settings.optimizer_state = Placement::Device;
        if self.settings.optimizer_state != Placement::Device && on_device.fits() {
            sentences.push("With `optimizer.state = \"device\"` all fit, by taking turns".into());
        }
        Error::setting("memory", sentences.join(". "))
    }

    fn size_that_fits(&self) -> Option<String> {
        let fits_with = |nodes| {
            let mut fewer = self.clone();
            fewer.settings.nodes = nodes;
            fewer.fits()
        };
        if let Some(nodes) = largest_below(self.settings.nodes, fits_with) {
            return Some(format!("`nodes = {nodes}` would fit"));
        }
        // The passes stay those of the large model, so the answer errs on the small side.
        let footprint = self.footprint_here().ok()?;
        let fits_with = |params| self.choose(footprint.shrunk_to(params)).is_ok();
        let params = largest_below(self.model.layout.width(), fits_with)?;
        Some(format!("A model of {params} parameters would fit"))
    }

    fn fits(&self) -> bool {
        self.footprint_here().and_then(|footprint| self.choose(footprint)).is_ok()
    }
}

/// By bisection, a number from 1 to below `too_large` that `fits`, while the next does not.
fn largest_below(mut too_large: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    if too_large <= 1 || !fits(1) {
        return None;
    }
    let mut fitting = 1;
    while fitting + 1 < too_large {
        let middle = fitting.midpoint(too_large);
        if fits(middle) { fitting = middle } else { too_large = middle }
    }
    Some(fitting)
}
