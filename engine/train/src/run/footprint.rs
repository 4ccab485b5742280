//! What a run's model and settings add to the memory of its nodes.

use manynode_kernels::Precision;

use crate::model::Blueprint;
use crate::trainer::Settings;
use crate::{Footprint, Model};

impl Footprint {
    pub(super) fn with_passes<M: Model>(
        mut self,
        blueprint: &Blueprint<M>,
        validation_examples: usize,
    ) -> Self {
        let module = blueprint.module();
        // Only the stacked form at full precision works on the rows without copies.
        let is_in_place =
            module.stacked_activations().is_some() && blueprint.precision == Precision::F32;
        self.frozen_values = blueprint.frozen_values;
        self.pass_rows = if is_in_place { 0 } else { 3 };
        let values =
            module.activations().unwrap_or(0).saturating_add(module.pass_memory().chunked_logits);
        let example_bytes = values.saturating_mul(size_of::<f32>());
        self.validation_bytes = (example_bytes as u64).saturating_mul(validation_examples as u64);
        self
    }

    pub(super) fn with_settings(mut self, settings: &Settings, has_optimizer_parts: bool) -> Self {
        self.reserve = settings.reserve;
        if has_optimizer_parts {
            // A part's weights and gradients are copied out, by way of a third copy.
            self.scratch_values = self.scratch_values.max(3 * self.params);
        }
        self
    }
}
