//! The families of decoders, one in each file.

mod experts;
mod gemma3;
mod gpt;
mod layouts;
mod like_llama;
mod llama;
mod mistral;
mod mixtral;
mod olmo2;
mod phi3;
mod qwen3;
mod qwen3_moe;
mod rope_scaling;
mod smollm3;
mod windows;

use manynode_base::settings::Settings;
use manynode_base::{Result, require};

pub(crate) use self::gpt::POSITIONS;
pub use self::gpt::{Gpt, GptConfig};
pub(crate) use self::layouts::{change, rename_layers};
use self::like_llama::LikeLlama;
pub use self::llama::{Llama, LlamaConfig};
pub use self::rope_scaling::{RopeScaling, Yarn};
use crate::decoder::Family;

/// Something that is told of each family.
pub trait Families: Sized {
    /// Adds the family that has these defaults.
    #[must_use]
    fn with_family(self, defaults: impl Family + Settings) -> Self;

    /// Adds all built-in families.
    #[must_use]
    fn with_all_families(self) -> Self {
        self.with_family(GptConfig::default())
            .with_family(LlamaConfig::default())
            .with_family(LikeLlama::<qwen3::Qwen3>::default())
            .with_family(LikeLlama::<mistral::Mistral>::default())
            .with_family(LikeLlama::<gemma3::Gemma3>::default())
            .with_family(LikeLlama::<phi3::Phi3>::default())
            .with_family(LikeLlama::<olmo2::Olmo2>::default())
            .with_family(LikeLlama::<smollm3::SmolLm3>::default())
            .with_family(LikeLlama::<qwen3_moe::Qwen3Moe>::default())
            .with_family(LikeLlama::<mixtral::Mixtral>::default())
    }
}

/// Each block is listed, also in a plan.
fn check_layers(key: &str, layers: usize) -> Result<()> {
    require((1..=1 << 14).contains(&layers), key, "from 1 to 16384", layers)
}
