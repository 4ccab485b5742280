//! Strategies that are written in Python. `manynode/_strategy.py` and its neighbours are what users see of this.

mod arithmetic;
mod buffers;
mod collectives;
mod fleet;
mod hooks;
mod keys;
mod session;
mod settings;
mod tables;

use pyo3::prelude::*;

/// Adds the classes and functions that the package builds on.
pub(crate) fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<session::Call>()?;
    module.add_class::<session::Handle>()?;
    module.add_class::<collectives::Network>()?;
    module.add_class::<keys::Key>()?;
    module.add_class::<keys::Mask>()?;
    module.add_class::<tables::Aggregation>()?;
    module.add_class::<tables::Compression>()?;
    module.add_function(wrap_pyfunction!(settings::add_strategy, module)?)?;
    module.add_function(wrap_pyfunction!(settings::strategy_kinds, module)?)
}
