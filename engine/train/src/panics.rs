//! Turns a panic in code that is not ours, such as another crate's reader, into an error.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread will become an error, so that a panic hook should let it pass.
pub fn is_catching_panics() -> bool {
    IS_CATCHING.get()
}

/// Runs `work`, which may panic. After an error, the caller must not use what that has changed.
pub fn catch<T, E: ToString>(work: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let was_catching = IS_CATCHING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    match outcome {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            let message = message.or(panic.downcast_ref::<&str>().copied());
            Err(message.unwrap_or("no cause was given").into())
        }
    }
}
