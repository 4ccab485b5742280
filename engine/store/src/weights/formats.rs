//! The forms in which a model's tensors lie on disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use burn::tensor::TensorData;
use manynode_base::{Error, Result, host_memory, text};
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{NOTE, TYPES, pytorch};
use crate::safetensors_file::{self, Contents, LARGEST_HEADER, for_burn};

pub(super) type Tensors = BTreeMap<String, TensorData>;

/// The files of a folder that may hold a model or list its shards, the most usual first.
pub const FILE_NAMES: [&str; 5] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "ckpt.pt",
];

/// The file that holds the model in a folder, or lists its shards. A file stands for itself.
pub fn file_in(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    let names = file_names(path)?;
    let file = names.iter().map(|name| path.join(name)).find(|file| file.exists());
    let problem = match (file, path.join("adapter_config.json").exists()) {
        (Some(file), false) => return Ok(file),
        (Some(file), true) => format!(
            "holds a PEFT adapter (adapter_config.json) beside its model; merge the two with PEFT first, or name {} to go without the adapter",
            file.display()
        ),
        (None, true) => {
            "holds a PEFT adapter without its base model; merge the two with PEFT first".into()
        }
        (None, false) => format!("has no model: none of {}", names.join(", ")),
    };
    Err(Error::input(path, problem))
}

/// The names that the model in a folder may have: the one that its `config.json` gives, or the usual ones.
pub fn file_names(folder: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Config {
        transformers_weights: String,
    }

    let path = folder.join("config.json");
    let json = text::read(&path, LARGEST_HEADER).unwrap_or_default();
    match serde_json::from_str(&json) {
        Ok(Config { transformers_weights: name }) if is_file_name(&name) => Ok(vec![name]),
        Ok(Config { transformers_weights: name }) => Err(Error::input(
            path,
            format!("has `transformers_weights` = `{name}`, which is not beside it"),
        )),
        Err(_) => Ok(FILE_NAMES.map(String::from).into()),
    }
}

fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name() == Some(name.as_ref())
}

/// The files that an index of shards lists. They lie beside it.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let json = text::read(index, LARGEST_HEADER)?;
    let Index { weight_map } = serde_json::from_str(&json)
        .map_err(|error| Error::input(index, format!("is no index of shards ({error})")))?;
    let names: BTreeSet<_> = weight_map.into_values().collect();
    match names.iter().find(|name| !is_file_name(name)) {
        Some(name) => Err(Error::input(index, format!("lists `{name}`, which is not beside it"))),
        None => Ok(names),
    }
}

/// The note in a safetensors file. The tensors are not read.
pub fn read_note(path: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        metadata: BTreeMap<String, String>,
    }

    read_header::<Header>(path)?.metadata.remove(NOTE)
}

/// The shape of each tensor in a file or its shards, as far as those can be read. The values are not.
pub fn read_shapes(path: &Path) -> BTreeMap<String, Vec<usize>> {
    let mut shapes = BTreeMap::new();
    for file in parts_of(path).unwrap_or_default() {
        match read_header::<Metadata>(&file) {
            Some(header) => {
                let tensors = header.tensors().into_iter();
                shapes.extend(tensors.map(|(name, info)| (name, info.shape.clone())));
            }
            None => shapes.extend(pytorch::read_shapes(&file)),
        }
    }
    shapes
}

fn read_header<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&safetensors_file::read_header(&File::open(path).ok()?).ok()?).ok()
}

/// The shards that an index lists. Any other file stands for itself.
fn parts_of(path: &Path) -> Result<Vec<PathBuf>> {
    if path.extension().is_none_or(|it| it != "json") {
        return Ok(vec![path.into()]);
    }
    Ok(shard_names(path)?.iter().map(|name| path.with_file_name(name)).collect())
}

pub(super) fn read_tensors(path: &Path) -> Result<Tensors> {
    let files = parts_of(path)?;
    // The tensors may become twice as wide, while the file's are still held.
    let size: u64 = files.iter().map(|file| fs::metadata(file).map_or(0, |it| it.len())).sum();
    host_memory::require_for_file(path, size.saturating_mul(3))?;
    let mut tensors = Tensors::new();
    for file in files {
        tensors.extend(read_file(&file)?);
    }
    Ok(tensors)
}

/// Goes by the first bytes, since `.bin` says nothing.
fn read_file(path: &Path) -> Result<Tensors> {
    let start = first_bytes(path, 64)?;
    if pytorch::is_start_of_file(&start) {
        pytorch::read_tensors(path)
    } else if start.starts_with(b"version https://git-lfs") {
        Err(Error::input(path, "only points to a file in Git LFS; fetch that with `git lfs pull`"))
    } else if start.starts_with(b"GGUF") {
        Err(Error::input(path, "is a GGUF file; only safetensors and PyTorch files can be read"))
    } else {
        read_safetensors(path)
    }
}

fn read_safetensors(path: &Path) -> Result<Tensors> {
    let damaged = |error| Error::input(path, format!("is not a whole safetensors file ({error})"));
    let contents = Contents::of(path).map_err(damaged)?;
    let mut tensors = Tensors::new();
    for (name, (info, bytes)) in contents.read().map_err(|error| Error::input(path, error))? {
        let unknown = || Error::input(path, format!("`{name}` has the type {}", info.dtype));
        let (_, dtype) = TYPES.iter().find(|(it, _)| *it == info.dtype).ok_or_else(unknown)?;
        tensors.insert(
            name.into(),
            TensorData::from_bytes(for_burn(bytes), info.shape.clone(), *dtype),
        );
    }
    Ok(tensors)
}

/// Fewer than `count`, if the file is shorter.
pub(super) fn first_bytes(path: &Path, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(count).read_to_end(&mut bytes));
    read.map_err(|error| Error::input(path, error))?;
    Ok(bytes)
}
