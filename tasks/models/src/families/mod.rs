//! The families of decoders, one in each file.

mod gpt;
mod layouts;
mod llama;
mod rope_scaling;

use manynode_base::settings::Settings;
use manynode_base::{Result, require};

pub(crate) use self::gpt::POSITIONS;
pub use self::gpt::{Gpt, GptConfig};
pub(crate) use self::layouts::{change, rename_layers};
pub use self::llama::{Llama, LlamaConfig};
pub use self::rope_scaling::RopeScaling;
use crate::decoder::Family;

/// Something that is told of each family.
pub trait Families: Sized {
    /// Adds the family that has these defaults.
    #[must_use]
    fn with_family(self, defaults: impl Family + Settings) -> Self;

    /// Adds all built-in families.
    #[must_use]
    fn with_all_families(self) -> Self {
        self.with_family(GptConfig::default()).with_family(LlamaConfig::default())
    }
}

/// Each block is listed, also in a plan.
fn check_layers(key: &str, layers: usize) -> Result<()> {
    require((1..=1 << 14).contains(&layers), key, "from 1 to 16384", layers)
}
