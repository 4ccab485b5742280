//! Tells the user that a device does less than was hoped.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use manynode_base::listener;

/// Tells the listener, unless the same has been said before.
pub(crate) fn note(text: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(text.clone()) {
        listener::note(text);
    }
}
