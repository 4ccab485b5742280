//! Reads the folders of runs, and makes tables, plots and traces of them. It starts no run, and changes
//! no run's files.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod page;
mod report;

pub use page::{Figure, Page};
pub use report::{Report, Retiming, Standing, WholeRun, find_runs, tailor};
