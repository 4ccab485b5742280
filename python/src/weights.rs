use std::path::PathBuf;

use burn::tensor::DType;
use manynode::Weights;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::errors::raise;

/// What NumPy needs to make an array.
#[derive(IntoPyObject)]
pub(crate) struct Array<'py> {
    name: String,
    shape: Vec<usize>,
    dtype: &'static str,
    bytes: Bound<'py, PyByteArray>,
}

/// The tensors of a model's file, or of the model in a folder.
#[pyfunction]
pub(crate) fn read_weights(py: Python<'_>, path: PathBuf) -> PyResult<Vec<Array<'_>>> {
    let weights = py.detach(|| Weights::read(path)).map_err(raise)?;
    let arrays = weights.tensors.into_iter().map(|(name, data)| {
        let (dtype, data) = match numpy_name(data.dtype()) {
            Some(dtype) => (dtype, data),
            None => ("float32", data.convert::<f32>()),
        };
        let bytes = PyByteArray::new(py, data.as_bytes());
        Array { name, shape: data.shape().to_vec(), dtype, bytes }
    });
    Ok(arrays.collect())
}

/// NumPy has no `bf16`.
fn numpy_name(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::F64 => "float64",
        DType::F32 => "float32",
        DType::F16 => "float16",
        DType::I64 => "int64",
        DType::I32 => "int32",
        DType::I16 => "int16",
        DType::I8 => "int8",
        DType::U8 => "uint8",
        DType::Bool(_) => "bool",
        _ => return None,
    })
}
