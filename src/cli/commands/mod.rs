//! One file for each command.

pub(super) mod average;
pub(super) mod bench;
pub(super) mod check;
pub(super) mod compare;
pub(super) mod devices;
pub(super) mod eval;
pub(super) mod evolve;
pub(super) mod inspect;
pub(super) mod league;
pub(super) mod plan;
pub(super) mod report;
pub(super) mod rl;
pub(super) mod runs;
pub(super) mod sample;
pub(super) mod train;
