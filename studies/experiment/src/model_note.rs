//! The metadata of `model.safetensors`.

use std::collections::BTreeMap;
use std::path::Path;

use manynode_base::settings::{Section, Settings};
use manynode_data::Schema;
use manynode_models::Lora;
use manynode_models::hugging_face::Base;
use manynode_train::weights::{self, Weights};
use serde::{Deserialize, Serialize};

/// What is saved beside a model's tensors, so that it can be used without its run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ModelNote {
    pub(crate) model: toml::Table,
    pub(crate) data: Schema,
    /// The text of `tokenizer.json` and the files that go with it, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) tokenizer_files: BTreeMap<String, String>,
    /// The published model that it comes from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) base: Option<Base>,
    /// Of the data that it was trained and validated on. Older models have none, nor do those of token files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) data_checksum: Option<String>,
}

impl ModelNote {
    /// What differs between two models in a way that the shapes of their tensors do not show.
    pub(crate) fn clash(&self, other: &Self) -> Option<&'static str> {
        fn differ<T: PartialEq>(first: &[T], second: &[T]) -> bool {
            !first.is_empty() && !second.is_empty() && first != second
        }
        let setting =
            |key| self.model.get(key).zip(other.model.get(key)).is_some_and(|(a, b)| a != b);
        let is_known = |data: &Schema| data.tokenizer.is_some() || !data.vocabulary.is_empty();
        let has_other_tokenizer = is_known(&self.data)
            && is_known(&other.data)
            && self.data.tokenizer != other.data.tokenizer;
        let clashes = [
            ("`data.tokenizer`", has_other_tokenizer),
            ("labels", differ(&self.data.labels, &other.data.labels)),
            ("characters", differ(&self.data.vocabulary, &other.data.vocabulary)),
            ("columns", differ(&self.data.features, &other.data.features)),
            ("`model.heads`", setting("heads")),
            ("`model.activation`", setting("activation")),
            ("`model.rope_theta`", setting("rope_theta")),
            ("`model.rope_scaling`", setting("rope_scaling")),
            ("`model.yarn`", setting("yarn")),
            ("`model.sliding_window`", setting("sliding_window")),
            ("`model.active_experts`", setting("active_experts")),
            ("`model.norm_eps`", setting("norm_eps")),
        ];
        clashes.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }

    pub(crate) fn standardises_like(&self, other: &Self) -> bool {
        (&self.data.mean, &self.data.deviation) == (&other.data.mean, &other.data.deviation)
    }

    /// The settings of the model's adapters, if it has any.
    pub(crate) fn lora(&self) -> Option<Lora> {
        let table = self.model.get("lora")?.as_table()?.clone();
        Some(Section::read(table, |section| Lora::default().read_settings(section)).value)
    }

    /// Reads it without the tensors.
    pub(crate) fn in_file(path: &Path) -> Option<Self> {
        serde_json::from_str(&weights::read_note(path)?).ok()
    }

    pub(crate) fn of(weights: &Weights) -> Option<Self> {
        serde_json::from_str(weights.note.as_deref()?).ok()
    }
}
