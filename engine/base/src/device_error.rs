use std::path::{Path, PathBuf};

/// What can go wrong in a device operation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// An operation was given arguments that do not fit each other.
    #[error("{operation}: expected {expected}, got {got}")]
    #[non_exhaustive]
    Mismatch {
        /// The operation that refused.
        operation: &'static str,
        /// What it needs.
        expected: String,
        /// What it was given.
        got: String,
    },
    /// The device that was asked for is unknown or absent.
    #[error("device `{name}` {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The name that was asked for.
        name: String,
        /// Why it cannot be used, and what can.
        reason: String,
    },
    /// An operation needs the values of a buffer that has only a shape.
    #[error("{operation}: the buffer has a shape, and no values")]
    #[non_exhaustive]
    NoValues {
        /// The operation that refused.
        operation: &'static str,
    },
    /// Rows that the host's memory has no room for cannot be kept in a file either.
    #[error("the nodes' state cannot wait in `{}`: {reason}", folder.display())]
    #[non_exhaustive]
    NoRoom {
        /// The folder that was to hold the file.
        folder: PathBuf,
        /// Why it cannot.
        reason: String,
    },
    /// The device could not run or read back its work.
    #[error("the device failed: {0}")]
    Execution(String),
}

impl DeviceError {
    /// Arguments of `operation` that do not fit each other.
    pub fn mismatch(operation: &'static str, expected: impl ToString, got: impl ToString) -> Self {
        Self::Mismatch { operation, expected: expected.to_string(), got: got.to_string() }
    }

    /// A device that cannot be used.
    pub fn unavailable(name: &str, reason: String) -> Self {
        Self::Unavailable { name: name.to_owned(), reason }
    }

    /// An `operation` that was given a buffer without values.
    pub fn no_values(operation: &'static str) -> Self {
        Self::NoValues { operation }
    }

    /// A folder in which rows cannot wait.
    pub fn no_room(folder: &Path, reason: impl ToString) -> Self {
        Self::NoRoom { folder: folder.to_owned(), reason: reason.to_string() }
    }

    /// Keeps the cause of a backend's error and drops the backtrace that follows it.
    pub fn execution(error: impl ToString) -> Self {
        let text = error.to_string();
        let cause = text.lines().take_while(|line| !line.to_lowercase().contains("backtrace"));
        Self::Execution(cause.map(str::trim).collect::<Vec<_>>().join(" "))
    }
}
