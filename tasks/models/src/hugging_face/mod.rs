//! Models as Hugging Face's libraries describe and save them.

mod base;
mod export;
mod families;
mod shape;
mod tokenizer_files;

pub use self::base::Base;
pub use self::export::{Family, Published};
pub use self::shape::{Shape, embedded_tokens};
pub use self::tokenizer_files::tokenizer_files;
pub use super::gpt::layouts::{positions, restore_positions};
