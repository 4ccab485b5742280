//! The metadata of `model.safetensors`.

use manynode_engine::weights::Weights;
use manynode_tasks::data::Schema;
use serde::{Deserialize, Serialize};

/// What is saved beside a model's tensors, so that it can be used without its run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ModelNote {
    pub(crate) model: toml::Table,
    pub(crate) data: Schema,
}

impl ModelNote {
    /// What differs between two models in a way that the shapes of their tensors do not show.
    pub(crate) fn clash(&self, other: &Self) -> Option<&'static str> {
        fn differ<T: PartialEq>(first: &[T], second: &[T]) -> bool {
            !first.is_empty() && !second.is_empty() && first != second
        }
        let setting =
            |key| self.model.get(key).zip(other.model.get(key)).is_some_and(|(a, b)| a != b);
        let clashes = [
            ("labels", differ(&self.data.labels, &other.data.labels)),
            ("characters", differ(&self.data.vocabulary, &other.data.vocabulary)),
            ("columns", differ(&self.data.features, &other.data.features)),
            ("`model.heads`", setting("heads")),
            ("`model.activation`", setting("activation")),
            ("`model.rope_theta`", setting("rope_theta")),
            ("`model.norm_eps`", setting("norm_eps")),
        ];
        clashes.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }

    pub(crate) fn standardises_like(&self, other: &Self) -> bool {
        (&self.data.mean, &self.data.deviation) == (&other.data.mean, &other.data.deviation)
    }

    pub(crate) fn of(weights: &Weights) -> Option<Self> {
        serde_json::from_str(weights.note.as_deref()?).ok()
    }
}
