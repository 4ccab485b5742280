//! Turns figures into text: numbers with units, tables, CSV, and plots as SVG. It opens no file.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

pub mod format;
pub mod plots;
