//! Models and data of any kind, with their types hidden.

mod data;
mod model;

pub use self::data::Data;
pub(crate) use self::data::{DataConfig, Standardisation};
pub use self::model::ModelConfig;
pub(crate) use self::model::{Built, Setup};
