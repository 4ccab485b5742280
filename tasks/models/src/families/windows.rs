//! Sliding windows, as settings and as a `config.json` has them.

use manynode_base::settings::Setting;
use manynode_base::{Error, Result};
use serde_json::{Value as Json, json};

use super::like_llama::{check_blocks, read_layers};
use crate::config_file::ConfigFile;
use crate::decoder::Architecture;

/// The values of `model.sliding_window` and `model.sliding_layers`.
#[derive(Clone, Copy)]
pub(super) struct Windows<'a> {
    pub(super) window: Option<usize>,
    /// `None` stands for all.
    pub(super) blocks: Option<&'a [usize]>,
}

impl Windows<'_> {
    pub(super) fn everywhere(window: Option<usize>) -> Self {
        Self { window, blocks: None }
    }

    fn of_block(self, index: usize) -> Option<usize> {
        self.window.filter(|_| self.blocks.is_none_or(|blocks| blocks.contains(&index)))
    }

    pub(super) fn apply(self, architecture: &mut Architecture) -> Result<()> {
        check_blocks("model.sliding_layers", self.blocks, architecture.blocks.len())?;
        if self.window.is_none() && self.blocks.is_some_and(|blocks| !blocks.is_empty()) {
            return Err(Error::setting("model.sliding_layers", "needs `model.sliding_window`"));
        }
        for (index, block) in architecture.blocks.iter_mut().enumerate() {
            block.window = self.of_block(index);
        }
        Ok(())
    }

    /// Reads `sliding_window` and `layer_types`. Without the second, the blocks that `usually_slide` have the window.
    pub(super) fn read(
        config: &mut ConfigFile,
        usually_slide: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let layers = read_layers(config)?;
        let usual = (0..layers).map(|block| layer_type(usually_slide(block)).to_owned()).collect();
        let types: Vec<String> = config.read("layer_types", Some(usual))?;
        let is_known = |name: &String| [true, false].map(layer_type).contains(&name.as_str());
        if types.len() != layers || !types.iter().all(is_known) {
            return Err(config
                .unsupported("layer_types", "full_attention or sliding_attention for each layer"));
        }
        let sliding: Vec<_> = (0..layers).filter(|&it| types[it] == layer_type(true)).collect();
        if !sliding.is_empty() {
            config.take::<usize>("model.sliding_window", "sliding_window", None)?;
        }
        config.state("model.sliding_layers", sliding.to_toml(), "layer_types");
        Ok(())
    }

    /// Writes those two keys for a model of this many blocks, and `use_sliding_window`.
    pub(super) fn write(self, layers: usize, config: &mut Json) {
        config["layer_types"] =
            (0..layers).map(|it| layer_type(self.of_block(it).is_some())).collect();
        config["use_sliding_window"] = self.window.is_some().into();
        config["sliding_window"] = json!(self.window);
    }
}

fn layer_type(slides: bool) -> &'static str {
    if slides { "sliding_attention" } else { "full_attention" }
}
