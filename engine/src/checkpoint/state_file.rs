//! The arrays of a checkpoint, which pass between the device and the file a few rows at a time.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::{Manifest, STATE, Unreadable};
use crate::{Error, Result, Rows};

const _: () = assert!(cfg!(target_endian = "little"), "arrays are written as they lie in memory");

/// A two-dimensional array to save.
pub(crate) enum Entry<'a> {
    Rows(&'a Rows),
    /// Values on the host, and how many are in a row.
    Doubles(Vec<f64>, usize),
}

/// Writes and syncs the file, and returns its size and checksum. Doubles must come first, so that
/// every array is aligned.
pub(super) fn write(path: &Path, entries: &[(String, Entry)]) -> Result<(u64, u32)> {
    let failed = |error: &dyn std::fmt::Display| Error::output(path, error);
    let mut end = 0;
    let describe = |(name, entry): &(String, Entry)| {
        let (dtype, shape) = match entry {
            Entry::Rows(rows) => (Dtype::F32, vec![rows.rows(), rows.width()]),
            Entry::Doubles(values, width) => (Dtype::F64, vec![values.len() / width, *width]),
        };
        let start = end;
        end += shape[0] * shape[1] * dtype.bitsize() / 8;
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let header =
        Metadata::new(None, entries.iter().map(describe).collect()).map_err(|it| failed(&it))?;
    let mut header = serde_json::to_vec(&header).map_err(|it| failed(&it))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let (mut file, mut checksum) =
        (File::create(path).map_err(|it| failed(&it))?, crc32fast::Hasher::new());
    let mut append = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes).map_err(|it| failed(&it))
    };
    append(&(header.len() as u64).to_le_bytes())?;
    append(&header)?;
    for (_, entry) in entries {
        match entry {
            Entry::Doubles(values, _) => append(bytemuck::cast_slice(values))?,
            Entry::Rows(rows) => {
                rows.read_in_blocks(|values| append(bytemuck::cast_slice(values)))?
            }
        }
    }
    file.sync_all().map_err(|it| failed(&it))?;
    Ok(((8 + header.len() + end) as u64, checksum.finalize()))
}

/// A file whose size and checksum are those in its manifest.
pub(crate) struct StateFile {
    path: PathBuf,
    bytes: Mmap,
}

impl StateFile {
    #[expect(unsafe_code, reason = "memory mapping")]
    pub(super) fn open(path: &Path, manifest: &Manifest) -> std::result::Result<Self, Unreadable> {
        let damaged = |why: &dyn std::fmt::Display| Unreadable::Damaged(format!("{STATE}: {why}"));
        let file = File::open(path).map_err(|error| damaged(&error))?;
        // SAFETY: checkpoints are never changed once they have their name, and the folder is locked.
        let bytes = unsafe { Mmap::map(&file) }.map_err(|error| damaged(&error))?;
        if bytes.len() as u64 != manifest.state_bytes {
            return Err(damaged(&format!(
                "it has {} bytes, not {}",
                bytes.len(),
                manifest.state_bytes
            )));
        }
        match crc32fast::hash(&bytes) == manifest.state_crc32 {
            true => Ok(Self { path: path.into(), bytes }),
            false => Err(damaged(&"its checksum does not match")),
        }
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        Ok(self.tensors()?.names().into_iter().map(str::to_owned).collect())
    }

    /// An array's values, and its rows and width.
    pub(crate) fn array<T: bytemuck::Pod>(&self, name: &str) -> Result<(&[T], [usize; 2])> {
        let tensor =
            self.tensors()?.tensor(name).map_err(|error| Error::input(&self.path, error))?;
        let values = if tensor.data().is_empty() {
            Ok(&[][..])
        } else {
            bytemuck::try_cast_slice(tensor.data())
        };
        match (values, tensor.shape()) {
            (Ok(values), &[rows, width]) if values.len() == rows * width => {
                Ok((values, [rows, width]))
            }
            _ => Err(Error::input(&self.path, format!("`{name}` has an unexpected type or shape"))),
        }
    }

    fn tensors(&self) -> Result<SafeTensors<'_>> {
        SafeTensors::deserialize(&self.bytes).map_err(|error| Error::input(&self.path, error))
    }
}
