//! `manynode._native`, on which the Python package stands.

mod call;
mod errors;
mod kinds;
mod model;
mod strategy;
mod watch;
mod weights;

use std::ffi::OsString;

use pyo3::prelude::*;

use self::kinds::Kinds;

/// The `manynode` command. It takes over the process, and gives its exit status.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| manynode::cli::exit_status_of(arguments, &manynode::Registry::default()))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Kinds>()?;
    module.add_class::<call::Reply>()?;
    module.add_function(wrap_pyfunction!(call::run, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_class::<model::View>()?;
    module.add_function(wrap_pyfunction!(model::add_model, module)?)?;
    module.add_function(wrap_pyfunction!(weights::read_weights, module)?)?;
    strategy::add_to(module)
}
