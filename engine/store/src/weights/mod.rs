//! Models in and out of files, with PyTorch's names and layouts.
//!
//! A `Linear` weight is stored as `[outputs, inputs]`, and a norm's `gamma` and `beta` as `weight`
//! and `bias`. A tied tensor is stored once, under the first of its names.

mod formats;
mod modules;
mod pytorch;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use burn::tensor::{DType, TensorData};
use safetensors::tensor::{Dtype, TensorView};

pub use self::formats::{FILE_NAMES, file_in, file_names, read_note, read_shapes, shard_names};
pub use self::modules::layers_by_type;
pub use self::pytorch::read_model_args;
use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result};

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
}

impl Weights {
    /// Reads a safetensors or PyTorch file, an index of shards, or the model in a folder.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let origin = file_in(path.as_ref())?;
        Ok(Self { tensors: formats::read_tensors(&origin)?, note: read_note(&origin), origin })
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

    /// Gives every tensor a new name.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> String) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|(name, data)| (new_name(&name), data)).collect();
    }

    /// Writes a safetensors file, which is afterwards either whole or as it was before.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path.as_ref(), &self.bytes(path.as_ref())?)
    }

    /// The content of a file that errors call `path`.
    pub fn bytes(&self, path: &Path) -> Result<Vec<u8>> {
        self.serialize(self.note.clone().map(|note| HashMap::from([(NOTE.into(), note)])), path)
    }

    /// The same with the mark that `transformers` asks for in place of the note.
    pub fn bytes_for_transformers(&self, path: &Path) -> Result<Vec<u8>> {
        self.serialize(Some([("format".into(), "pt".into())].into()), path)
    }

    fn serialize(&self, metadata: Option<HashMap<String, String>>, path: &Path) -> Result<Vec<u8>> {
        let mut views = Vec::new();
        for (name, data) in &self.tensors {
            let unknown =
                || Error::output(path, format!("`{name}` has the type {:?}", data.dtype()));
            let (dtype, _) =
                TYPES.iter().find(|(_, it)| *it == data.dtype()).ok_or_else(unknown)?;
            let view = TensorView::new(*dtype, data.shape().to_vec(), data.as_bytes());
            views.push((name, view.map_err(|error| Error::output(path, error))?));
        }
        safetensors::serialize(views, metadata).map_err(|error| Error::output(path, error))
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
