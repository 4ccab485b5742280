//! Fits loss against size, and forecasts it for a larger model.

mod cells;
mod curve;
mod fade;
mod form;
mod in_report;
mod ladder;
mod law;
mod observation;
mod plot;
mod runs;
mod scaling;
mod token_factor;

pub(crate) use self::curve::Interval;
pub(crate) use self::in_report::with_fit;
pub use self::observation::Observation;
pub(crate) use self::plot::Fits;
pub use self::scaling::{Forecast, Scaling};
pub(crate) use self::token_factor::TokenFactor;
