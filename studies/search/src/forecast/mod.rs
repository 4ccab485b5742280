//! Fits loss against size, and forecasts it for a larger model.

mod cells;
mod curve;
mod form;
mod in_report;
mod ladder;
mod law;
mod observation;
mod plot;
mod runs;
mod scaling;

pub(crate) use self::in_report::with_fit;
pub use self::observation::Observation;
pub use self::scaling::{Forecast, Scaling};
