//! Data sets, from which batches are taken.

pub(crate) mod packed;
mod store;
pub(crate) mod stream;
pub(crate) mod table;
pub(crate) mod windows;
