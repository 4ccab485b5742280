//! Keeps a run in its folder, and takes it from its newest checkpoint to its end.
//!
//! Training, evolution, RL and leagues all go through one driver, and the library's `Sweep` and the
//! command `compare` train their cases alike.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod driver;
mod logs;
mod notice;
mod run_folder;
mod summary;
mod sweep;
mod training;
pub mod workflow;
mod writer;

pub use notice::Notice;
pub use run_folder::RunFolder;
pub use summary::Summary;
pub use sweep::{Case, PAGE, Sweep, Trained};
pub use training::AnyRun;
pub use writer::RunWriter;
