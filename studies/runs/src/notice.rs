//! What a run tells its user while it goes.

use std::fmt::Display;
use std::io::{self, Write};

use manynode_train::{History, Resumed, world};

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
        let _ = writeln!(io::stderr(), "{}", escape_controls(&line.to_string()));
    }
}

/// Text that a terminal shows and does not obey: control characters other than tabs and the ends of
/// lines become escapes, as in JSON.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        if !letter.is_control() || matches!(letter, '\n' | '\t') || text[at..].starts_with("\r\n") {
            escaped.push(letter);
        } else {
            escaped += &format!("\\u{:04x}", u32::from(letter));
        }
    }
    escaped
}
