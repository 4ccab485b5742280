//! Fits loss against size, and forecasts it for a larger model.

mod curve;
mod form;
mod ladder;
mod law;
mod observation;
mod plot;
mod runs;
mod scaling;

pub use self::observation::Observation;
pub use self::scaling::{Forecast, Scaling};
