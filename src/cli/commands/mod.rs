//! One file for each command.

pub(super) mod average;
pub(super) mod bench;
pub(super) mod compare;
pub(super) mod devices;
pub(super) mod eval;
pub(super) mod inspect;
pub(super) mod sample;
pub(super) mod train;
