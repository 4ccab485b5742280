//! Run folders, and the tables, plots and traces that are made of them.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod added_keys;
mod filing;
mod folder;
pub mod format;
pub mod plots;
mod report;
mod run_folder;
mod sweep;
mod training;
pub mod workflow;

pub use added_keys::complete_settings;
pub use filing::{Filing, Notice};
pub use folder::Folder;
pub use report::{Report, Standing};
pub use run_folder::RunFolder;
pub use sweep::{Sweep, run_case};
pub use training::{AnyRun, Summary};
