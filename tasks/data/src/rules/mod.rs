//! What the readers of all kinds of data have in common.

pub(crate) mod clients;
mod edition;
mod marks;
mod remarks;
pub(crate) mod spellings;
mod validation;

pub(crate) use self::edition::Edition;
pub(crate) use self::marks::Marks;
pub use self::marks::StartOfText;
pub(crate) use self::remarks::Remarks;
pub use self::validation::Validation;
pub(crate) use self::validation::held_out;
