//! Models and data sets that are written in Python.

#![expect(unsafe_code, reason = "memory is shared with Python without a copy")]

mod data;
mod dlpack;
mod host_array;
mod module;
mod passes;
mod view;

use std::sync::Arc;

use burn::tensor::Device;
use manynode::{Result, Weights};
use manynode_base::settings::{Section, Settings};
use manynode_data::Schema;
use manynode_models::ModelKind;
use manynode_train::Precision;
use pyo3::prelude::*;

use self::data::{PythonData, PythonSet};
use self::module::PythonModel;
pub(crate) use self::view::View;
use crate::Kinds;
use crate::errors::carry;

/// Their `model.kind` and `data.kind`.
const KIND: &str = "python";

/// Adds a `manynode._passes.Recipe` and the `manynode._dataset.Examples` that it trains on.
#[pyfunction]
pub(crate) fn add_model(
    mut kinds: PyRefMut<Kinds>,
    recipe: Bound<PyAny>,
    train: Bound<PyAny>,
    validation: Option<Bound<PyAny>>,
) -> PyResult<&'static str> {
    let model = PythonKind { identity: recipe.extract()?, recipe: Arc::new(recipe.unbind()) };
    let train = PythonSet::new(train)?;
    let data = PythonData { train, validation: validation.map(PythonSet::new).transpose()? };
    kinds.0 = kinds.0.clone().model(KIND, model).data(KIND, data);
    Ok(KIND)
}

#[derive(Clone)]
struct PythonKind {
    recipe: Arc<Py<PyAny>>,
    identity: Identity,
}

/// What tells one model from another in a run's folder.
#[derive(Clone, FromPyObject)]
struct Identity {
    name: String,
    /// A checksum of all that a checkpoint does not hold.
    structure: String,
    /// A checksum of the rest.
    initial_weights: String,
}

impl Settings for PythonKind {
    fn read_settings(self, section: &mut Section) -> Self {
        let Identity { name, structure, initial_weights } = &self.identity;
        section.get("name", name.clone());
        if section.get("structure", structure.clone()) != *structure {
            let problem = "is that of another model: the one given differs in its layers, its settings or its frozen weights";
            section.refuse("structure", problem);
        }
        // A checkpoint replaces them, so a resume takes the folder's word.
        section.get("initial_weights", initial_weights.clone());
        self
    }
}

impl ModelKind for PythonKind {
    type Model = PythonModel;

    fn build(&self, _: &Schema, seed: u64, _: &Device) -> Result<PythonModel> {
        let start =
            |py: Python| PythonModel::new(self.recipe.bind(py).call_method1("start", (seed,))?);
        Python::attach(start).map_err(carry)
    }

    fn build_from(
        &self,
        data: &Schema,
        seed: u64,
        weights: Weights,
        _: Precision,
    ) -> Result<PythonModel> {
        let model = weights.load_into(self.build(data, seed, &Device::flex())?)?;
        model.hand_over_frozen().map(|()| model)
    }
}
