//! Turns a panic inside another crate's reader into an error about the file.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread will become an error, so that a panic hook should let it pass.
pub fn is_catching_panics() -> bool {
    IS_CATCHING.get()
}

/// Runs `read`, which may panic on a damaged file. The caller must not use its reader after an error.
pub(crate) fn catch<T, E: ToString>(read: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let was_catching = IS_CATCHING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(read));
    IS_CATCHING.set(was_catching);
    match outcome {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            let message = message.or(panic.downcast_ref::<&str>().copied());
            Err(message.unwrap_or("its reader failed").into())
        }
    }
}
