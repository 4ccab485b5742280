//! Studies of several runs: compares and tunes strategies, times finished runs again, forecasts the loss of
//! larger ones, advises on a real run, and calibrates the clock.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

mod advice;
mod axis;
mod calibration;
mod comparison;
mod concurrent;
mod forecast;
mod plan_sweep;
mod retime;
mod sweep;
mod tuning;
mod unfinished;

pub use advice::{Advice, Advised, Advisor, SetAside, advise};
pub use calibration::{CalibratedRow, Calibration, Errors, calibrate};
pub use comparison::{Compared, ComparedRun, Comparison, compare};
pub use forecast::{Forecast, Observation, Scaling};
pub use plan_sweep::plan_sweep;
pub use retime::{report, report_for_params, report_for_plan};
pub use sweep::Sweep;
pub use tuning::{Tuned, TunedStrategy, Tuning, tune};
