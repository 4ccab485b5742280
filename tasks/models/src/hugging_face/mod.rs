//! Models as Hugging Face's libraries describe and save them.

mod base;
mod export;
mod generation;
mod positions;
mod tokenizer_files;

use std::path::Path;

use manynode_base::Result;
use manynode_base::settings::Settings;
use manynode_train::weights;

pub use self::base::Base;
pub use self::export::{Exporter, Published, without_adapters};
pub use self::positions::{positions, restore_positions};
pub use self::tokenizer_files::tokenizer_files;
use crate::config_file::ConfigFile;
pub use crate::config_file::Shape;
use crate::decoder::Family;
use crate::families::Families;

impl Families for Vec<Box<dyn Family>> {
    fn with_family(mut self, defaults: impl Family + Settings) -> Self {
        self.push(Box::new(defaults));
        self
    }
}

/// Whether `kind` is the `model.kind` of a built-in family of decoders.
pub fn is_family(kind: &str) -> bool {
    Vec::new().with_all_families().iter().any(|family| family.kind() == kind)
}

impl Shape {
    /// Reads the shape of the model in a file or folder: from a checkpoint of nanoGPT, or else from the
    /// `config.json` beside the weights. It is `None` if nothing there describes a transformer.
    pub fn of(model: &Path) -> Result<Option<Self>> {
        let Some(mut config) = ConfigFile::of(model)? else { return Ok(None) };
        let families = Vec::new().with_all_families();
        let model_type = config.model_type()?;
        let Some(family) = families.iter().find(|it| it.model_types().contains(&&*model_type))
        else {
            let known: Vec<_> = families.iter().flat_map(|family| family.model_types()).collect();
            return Err(config.unsupported("model_type", known.join(", ")));
        };
        config.state("model.kind", family.kind(), "model_type");
        family.read_config(config).map(Some)
    }
}

/// The rows of the token embedding in a file of weights, if it has one.
pub fn embedded_tokens(file: &Path) -> Option<usize> {
    let endings = ["wte.weight", "tokens.weight", "lm_head.weight"];
    let is_table = |name: &str| endings.iter().any(|ending| name.ends_with(ending));
    weights::read_shapes(file).into_iter().find(|(name, _)| is_table(name))?.1.first().copied()
}
