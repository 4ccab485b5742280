//! Built-in models and data readers.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

pub mod data;
pub mod models;
