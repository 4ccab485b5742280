//! The examples of version 0.1.0, unchanged. They are here to be compiled, and must never be edited.

#![allow(dead_code, deprecated)]

#[rustfmt::skip]
mod own_environment;
#[rustfmt::skip]
mod own_model;
#[rustfmt::skip]
mod own_strategy;

/// A name that has changed since.
type League = manynode::rl::Season;
