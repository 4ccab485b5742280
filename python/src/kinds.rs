use manynode::Registry;
use pyo3::prelude::*;

/// The strategies, models and data that one call may name: the built-in ones, and those written in Python.
#[pyclass(module = "manynode._native")]
pub(crate) struct Kinds(pub(crate) Registry);

#[pymethods]
impl Kinds {
    #[new]
    fn new() -> Self {
        Self(Registry::default())
    }
}
