//! What a run tells its user while it goes.

use std::fmt::Display;
use std::io::{self, Write};

use manynode_engine::{History, Resumed, world};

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

/// Writes a note or a warning to standard error, unless another MPI rank speaks for all.
pub fn tell(line: impl Display) {
    if world::is_first() {
        // A closed pipe is the reader's choice, not a failure.
        let _ = writeln!(io::stderr(), "{line}");
    }
}
