//! Finds files, tells their kind, and unpacks or maps them.

pub(crate) mod folder;
pub(crate) mod read;
pub(crate) mod shard;
pub(crate) mod signature;
pub(crate) mod zstd;

pub(crate) use manynode_train::panics;
