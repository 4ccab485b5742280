//! Keyed randomness.

use manynode_kernels::Permutation;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Names a stream of random numbers. A draw is a function of its key, so all nodes get the same, and so does a
/// resumed run. `fleet.key(purpose).at(fleet.step)` is another in each step.
#[pyclass(frozen, from_py_object, module = "manynode")]
#[derive(Clone, Copy)]
pub(super) struct Key(pub(super) manynode::Key);

/// Some positions of a row, which all nodes know, so that only their values are charged.
#[pyclass(frozen, from_py_object, module = "manynode")]
#[derive(Clone)]
pub(super) struct Mask(pub(super) manynode::Mask);

#[pymethods]
impl Key {
    /// An independent key for a step, a node or another counter.
    fn at(&self, index: u64) -> Self {
        Self(self.0.at(index))
    }

    /// A number from 0 up to 1.
    fn uniform(&self) -> f64 {
        self.0.uniform()
    }

    /// A number from the standard normal distribution.
    fn normal(&self) -> f64 {
        self.0.normal()
    }

    /// The numbers below `count`, in a random order.
    fn permutation(&self, count: u32) -> Vec<u32> {
        if count == 0 {
            return Vec::new();
        }
        let mut order: Vec<_> = (0..count).collect();
        Permutation::new(self.0, count).apply(&mut order);
        order
    }

    /// A `numpy.random.Generator` that starts from this key.
    fn generator<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("numpy.random")?.call_method1("default_rng", (self.0.bits(),))
    }

    fn __repr__(&self) -> String {
        format!("<manynode.Key {:016x}>", self.0.bits())
    }
}

#[pymethods]
impl Mask {
    /// Each position on its own, with this probability.
    #[staticmethod]
    fn random(key: Key, probability: f64) -> PyResult<Self> {
        if !(0.0..=1.0).contains(&probability) {
            let problem = format!("`probability` must be from 0 to 1, not {probability}");
            return Err(PyValueError::new_err(problem));
        }
        Ok(Self(manynode::Mask::random(key.0, probability)))
    }

    /// Slice number `index`, wrapping around, of a random order that is cut into `slices` parts.
    #[staticmethod]
    fn slice(key: Key, index: u64, slices: usize) -> Self {
        Self(manynode::Mask::slice(key.0, index, slices))
    }

    /// These positions.
    #[staticmethod]
    fn listed(positions: Vec<usize>) -> Self {
        Self(manynode::Mask::listed(positions))
    }
}
