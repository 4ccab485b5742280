//! One file for each command. Each passes its arguments on, and prints the result.

pub(super) mod advise;
pub(super) mod average;
pub(super) mod bench;
pub(super) mod calibrate;
pub(super) mod check;
pub(super) mod compare;
pub(super) mod devices;
pub(super) mod eval;
pub(super) mod export;
pub(super) mod forecast;
pub(super) mod inspect;
pub(super) mod plan;
pub(super) mod report;
pub(super) mod run;
pub(super) mod sample;
pub(super) mod tune;
