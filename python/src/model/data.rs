//! A data set that only Python can read. The engine deals out its examples by their numbers.

use std::sync::{Arc, OnceLock};

use burn::tensor::Device;
use manynode::{Dataset, Result};
use manynode_base::listener;
use manynode_base::settings::{Section, Settings};
use manynode_data::{DataKind, DataRequest, Loaded, Schema};
use pyo3::prelude::*;

#[derive(Clone)]
pub(super) struct PythonData {
    pub(super) train: PythonSet,
    pub(super) validation: Option<PythonSet>,
}

#[derive(Clone)]
pub(super) struct PythonSet(Arc<Examples>);

struct Examples {
    /// A `manynode._dataset.Examples`.
    object: Py<PyAny>,
    count: usize,
    checksum: u32,
    clients: Option<Vec<usize>>,
    /// Finding them may read every example, so it waits until a partition asks.
    classes: OnceLock<Option<Vec<usize>>>,
}

/// Examples that have not been read yet. That is left to the pass, whose key their transforms then follow.
pub(super) struct Batch {
    set: PythonSet,
    pub(super) examples: Vec<usize>,
}

impl Batch {
    pub(super) fn set(&self) -> &Py<PyAny> {
        &self.set.0.object
    }
}

impl PythonSet {
    pub(super) fn new(object: Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(Arc::new(Examples {
            count: object.len()?,
            checksum: object.getattr("checksum")?.extract()?,
            clients: object.getattr("clients")?.extract()?,
            classes: OnceLock::new(),
            object: object.unbind(),
        })))
    }

    fn read_classes(&self) -> Option<Vec<usize>> {
        let read = |py: Python| self.0.object.bind(py).call_method0("classes")?.extract();
        Python::attach(read).unwrap_or_else(|exception: PyErr| {
            listener::warn(format!("the classes of the data could not be read: {exception}"));
            None
        })
    }
}

impl Dataset for PythonSet {
    type Batch = Batch;

    fn examples(&self) -> usize {
        self.0.count
    }

    fn batch(&self, examples: &[usize], _: &Device) -> Batch {
        Batch { set: self.clone(), examples: examples.to_vec() }
    }

    fn class(&self, example: usize) -> Option<usize> {
        self.0.classes.get_or_init(|| self.read_classes()).as_ref()?.get(example).copied()
    }

    fn client(&self, example: usize) -> Option<usize> {
        self.0.clients.as_ref()?.get(example).copied()
    }

    fn checksum(&self) -> Option<u32> {
        Some(self.0.checksum)
    }
}

impl Settings for PythonData {
    fn read_settings(self, _: &mut Section) -> Self {
        self
    }
}

impl DataKind for PythonData {
    type Set = PythonSet;

    fn load_for(&self, _: &DataRequest) -> Result<Loaded<PythonSet>> {
        Ok(Loaded::new(self.train.clone(), self.validation.clone(), Schema::default()))
    }
}
