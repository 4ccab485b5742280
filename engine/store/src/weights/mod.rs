//! Models in and out of files, with PyTorch's names and layouts.
//!
//! A `Linear` weight is stored as `[outputs, inputs]`, and a norm's `gamma` and `beta` as `weight`
//! and `bias`. A tied tensor is stored once, under the first of its names.

mod formats;
mod modules;
mod pytorch;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use burn::tensor::{Bytes, DType, TensorData};
use manynode_base::durable::write_pieces_atomically;
use manynode_base::{Error, Result};
use rayon::prelude::*;
use safetensors::tensor::Dtype;

pub use self::formats::{FILE_NAMES, file_in, file_names, read_note, read_shapes, shard_names};
pub use self::modules::layers_by_type;
pub use self::pytorch::read_model_args;
use crate::safetensors_file::{Form, start_of_file};

/// The one metadata key that is written. With several, their order would differ from run to run.
const NOTE: &str = "manynode";

const TYPES: [(Dtype, DType); 10] = [
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I16, DType::I16),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool(burn::tensor::BoolStore::Native)),
];

/// The content of a model's file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Weights {
    /// The tensors by name.
    pub tensors: BTreeMap<String, TensorData>,
    /// Text that is kept with them.
    pub note: Option<String>,
    /// The file that they came from, for messages.
    origin: PathBuf,
    has_inputs_first: bool,
}

impl Weights {
    /// Reads a safetensors or PyTorch file, an index of shards, or the model in a folder.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let origin = file_in(path.as_ref())?;
        Ok(Self {
            tensors: formats::read_tensors(&origin)?,
            note: read_note(&origin),
            origin,
            has_inputs_first: false,
        })
    }

    /// The file that they came from. It is empty if they came from a module.
    pub fn origin(&self) -> &Path {
        &self.origin
    }

    /// Removes what `torch.compile` and PyTorch's DDP add to the names of a model's tensors.
    pub fn remove_wrappers(&mut self) {
        self.rename(|name| name.replace("_orig_mod.", ""));
        if self.tensors.keys().all(|name| name.starts_with("module.")) {
            self.rename(|name| name["module.".len()..].into());
        }
    }

    /// Tells [`load_into`](Self::load_into) that the weights of `Linear` layers are `[inputs, outputs]` already,
    /// as GPT-2 was published.
    pub fn mark_inputs_first(&mut self) {
        self.has_inputs_first = true;
    }

    /// Gives every tensor a new name.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> String) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|(name, data)| (new_name(&name), data)).collect();
    }

    /// Writes a safetensors file, which is afterwards either whole or as it was before.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.with_pieces(path.as_ref(), |pieces| write_pieces_atomically(path.as_ref(), pieces))?
    }

    /// The content of a file that errors call `path`.
    pub fn bytes(&self, path: &Path) -> Result<Vec<u8>> {
        self.with_pieces(path, |pieces| pieces.concat())
    }

    fn with_pieces<T>(&self, path: &Path, take: impl FnOnce(&[&[u8]]) -> T) -> Result<T> {
        let metadata = self.note.clone().map(|note| HashMap::from([(NOTE.into(), note)]));
        let (start, names) = self.start_of_file(metadata, path)?;
        let values = names.iter().map(|name| self.tensors[name].as_bytes());
        Ok(take(&Vec::from_iter([start.as_slice()].into_iter().chain(values))))
    }

    /// The pieces of a file that has the mark which `transformers` asks for in place of the note. Errors call
    /// it `path`.
    pub fn into_file_for_transformers(mut self, path: &Path) -> Result<Vec<Bytes>> {
        let (start, names) =
            self.start_of_file(Some([("format".into(), "pt".into())].into()), path)?;
        let values =
            names.iter().filter_map(|name| self.tensors.remove(name)).map(TensorData::into_bytes);
        Ok([Bytes::from_bytes_vec(start)].into_iter().chain(values).collect())
    }

    /// With the names of the tensors in the order in which their values must follow.
    fn start_of_file(
        &self,
        metadata: Option<HashMap<String, String>>,
        path: &Path,
    ) -> Result<(Vec<u8>, Vec<String>)> {
        let mut forms = Vec::new();
        for (name, data) in &self.tensors {
            let unknown =
                || Error::output(path, format!("`{name}` has the type {:?}", data.dtype()));
            let (dtype, _) =
                TYPES.iter().find(|(_, it)| *it == data.dtype()).ok_or_else(unknown)?;
            forms.push(Form { name: name.clone(), dtype: *dtype, shape: data.shape().to_vec() });
        }
        forms.sort_by_key(|form| std::cmp::Reverse(form.dtype));
        let names = forms.iter().map(|form| form.name.clone()).collect();
        let start = start_of_file(metadata, forms.into_iter())
            .map_err(|error| Error::output(path, error))?;
        Ok((start, names))
    }

    /// Gives each tensor the type that `dtype_of` its name says, if it says any. It works on all threads.
    pub fn convert(&mut self, dtype_of: impl Fn(&str) -> Option<DType> + Sync) {
        let tensors = std::mem::take(&mut self.tensors).into_par_iter();
        let converted = |(name, data): (String, TensorData)| {
            let dtype = dtype_of(&name).unwrap_or(data.dtype());
            (name, data.convert_dtype(dtype))
        };
        self.tensors = tensors.map(converted).collect();
    }

    /// A checksum of the tensors and the note, by which a change of either shows.
    pub fn checksum(&self) -> String {
        let mut checksum = crc32fast::Hasher::new();
        for (name, data) in &self.tensors {
            checksum.update(name.as_bytes());
            checksum.update(data.as_bytes());
        }
        checksum.update(self.note.as_deref().unwrap_or_default().as_bytes());
        format!("{:08x}", checksum.finalize())
    }
}
