//! Settings, and how they are read.

mod section;
#[doc(hidden)]
pub mod table;
mod units;
mod values;

pub use self::section::{Findings, Read, Section};
pub use self::units::{Dimension, Quantity, Rate, Size, Time};
pub use self::values::{Auto, Either, Setting};
