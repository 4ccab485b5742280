//! What manynode keeps on disk: weights, checkpoints and the folders of runs.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod checkpoint;
pub mod folder;
mod history;
pub mod migrations;
mod resizing;
mod safetensors_file;
pub mod weights;
mod written;

pub use checkpoint::{
    Cadence, Checkpoints, LENGTH_KEYS, Resumed, Snapshot, Stored, for_device, is_due,
};
pub use folder::{Folder, Identity, OutputFolder, RunWriter};
pub use history::History;
pub use written::Written;
