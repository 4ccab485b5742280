//! What `torch.save` writes. No code in such a file is run.

use std::path::Path;

use burn::tensor::{BoolStore, DType, TensorData};
use manynode_base::{Error, Result};
use pytorch_reader::{DType as TheirType, PickleValue, PytorchReader};
use serde_json::{Map, Value};

use super::formats::{Tensors, first_bytes};

/// Where checkpoints usually keep the model, beside the optimizer's state.
const MODEL_KEYS: [&str; 3] = ["model", "state_dict", "model_state_dict"];

/// A zip archive, or before PyTorch 1.6 the pickle of a magic number.
pub(super) fn is_start_of_file(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\x80\x02\x8a\x0a\x6c\xfc")
}

fn open(path: &Path) -> Result<PytorchReader> {
    let under_key = |key| PytorchReader::with_top_level_key(path, key).ok();
    let nested = MODEL_KEYS.into_iter().filter_map(under_key).find(|reader| !reader.is_empty());
    nested
        .map_or_else(|| PytorchReader::new(path), Ok)
        .map_err(|error| Error::input(path, format!("cannot be read as a PyTorch file ({error})")))
}

/// None, if it is no such file.
pub(super) fn read_shapes(path: &Path) -> Vec<(String, Vec<usize>)> {
    let is_pytorch = first_bytes(path, 8).is_ok_and(|start| is_start_of_file(&start));
    let reader = is_pytorch.then(|| open(path).ok()).flatten();
    let tensors = reader.into_iter().flat_map(PytorchReader::into_tensors);
    tensors.map(|(name, tensor)| (name, tensor.shape().to_vec())).collect()
}

pub(super) fn read_tensors(path: &Path) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for (name, tensor) in open(path)?.into_tensors() {
        let bytes = tensor.read().map_err(|error| Error::input(path, error))?;
        let dtype = our_type(tensor.dtype());
        tensors.insert(name, TensorData::from_bytes_vec(bytes, tensor.shape().to_vec(), dtype));
    }
    Ok(tensors)
}

/// The numbers and booleans under `model_args`, where a checkpoint of nanoGPT gives its shape.
pub fn read_model_args(path: &Path) -> Option<Map<String, Value>> {
    if !is_start_of_file(&first_bytes(path, 8).ok()?) {
        return None;
    }
    let PickleValue::Dict(args) = PytorchReader::read_pickle_data(path, Some("model_args")).ok()?
    else {
        return None;
    };
    let as_json = |(key, value)| match value {
        PickleValue::Bool(value) => Some((key, value.into())),
        PickleValue::Int(value) => Some((key, value.into())),
        _ => None,
    };
    Some(args.into_iter().filter_map(as_json).collect())
}

fn our_type(dtype: TheirType) -> DType {
    match dtype {
        TheirType::F64 => DType::F64,
        TheirType::F32 => DType::F32,
        TheirType::F16 => DType::F16,
        TheirType::BF16 => DType::BF16,
        TheirType::I64 => DType::I64,
        TheirType::I32 => DType::I32,
        TheirType::I16 => DType::I16,
        TheirType::I8 => DType::I8,
        TheirType::U64 => DType::U64,
        TheirType::U32 => DType::U32,
        TheirType::U16 => DType::U16,
        TheirType::U8 => DType::U8,
        TheirType::Bool => DType::Bool(BoolStore::Native),
    }
}
