//! What a run tells its user while it goes.

use manynode_train::{History, Resumed};

/// Something that a progress bar would show.
pub enum Notice<'a> {
    /// The run is about to go on.
    Started {
        /// Where it goes on from.
        resumed: &'a Resumed,
        /// The steps that it will have taken at its end.
        steps: u64,
    },
    /// It has taken this many steps.
    Stepped(u64),
    /// It has logged a row.
    Logged(&'a History),
}
