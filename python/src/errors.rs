//! The engine's errors as Python's exceptions, and a user's exceptions on their way through the engine.

use manynode::Error;
use pyo3::prelude::*;

use crate::watch::Watch;

mod python {
    pyo3::import_exception!(manynode._errors, Error);
    pyo3::import_exception!(manynode._errors, DeviceError);
    pyo3::import_exception!(manynode._errors, DivergedError);
    pyo3::import_exception!(manynode._errors, InputError);
    pyo3::import_exception!(manynode._errors, OutputError);
    pyo3::import_exception!(manynode._errors, SettingError);
}

/// The exception with this error's message.
pub(crate) fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Setting { key, .. } => python::SettingError::new_err((message, key)),
        Error::Input { path, .. } => python::InputError::new_err((message, path)),
        Error::Output { path, .. } => python::OutputError::new_err((message, path)),
        Error::Diverged { node, step, .. } => python::DivergedError::new_err((message, node, step)),
        Error::Device(_) => python::DeviceError::new_err(message),
        _ => python::Error::new_err(message),
    }
}

/// An error that stands for an exception in a user's code. If the call ends with it, or with one that quotes
/// it, that very exception is raised, with its traceback.
pub(crate) fn carry(exception: PyErr) -> Error {
    let message = exception.to_string();
    if let Some(watch) = Watch::current() {
        watch.keep_exception(message.clone(), exception);
    }
    Error::Contract(message)
}

/// What a panic becomes.
pub(crate) fn internal_failure(cause: &str) -> PyErr {
    python::Error::new_err(format!("an internal failure ended the run: {cause}"))
}
