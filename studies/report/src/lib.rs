//! Reads the folders of runs, and makes tables, plots and traces of them. It starts no run, and changes
//! no run's files.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod added_keys;
pub mod folder;
pub mod format;
pub mod plots;
mod report;
mod written;

pub use added_keys::complete_settings;
pub use folder::Folder;
pub use report::{Report, Retiming, Standing};
pub use written::Written;
