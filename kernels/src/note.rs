//! Tells the user that a device does less than was hoped.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

/// Writes to standard error, unless the same has been said before.
pub(crate) fn note(text: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(text.clone()) {
        // A closed pipe is the reader's choice, not a failure.
        let _ = writeln!(io::stderr(), "note: {text}");
    }
}
