//! The arrays of a checkpoint, which pass between the device and the file a few rows at a time.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapMut};
use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::{Manifest, STATE, Unreadable};
use crate::{Error, Result, Rows};

const _: () = assert!(cfg!(target_endian = "little"), "arrays are written as they lie in memory");

/// A two-dimensional array to save.
pub(super) enum Entry {
    /// Values on the host, and how many are in a row.
    Doubles(Vec<f64>, usize),
    Floats(Vec<f32>, [usize; 2]),
    Rows(Rows),
    Bytes(Vec<u8>),
}

impl Entry {
    pub(super) fn bytes(&self) -> usize {
        let (dtype, [rows, width]) = self.form();
        rows * width * dtype.bitsize() / 8
    }

    fn form(&self) -> (Dtype, [usize; 2]) {
        match self {
            Self::Doubles(values, width) => (Dtype::F64, [values.len() / width, *width]),
            Self::Floats(_, shape) => (Dtype::F32, *shape),
            Self::Rows(rows) => (Dtype::F32, [rows.rows(), rows.width()]),
            Self::Bytes(bytes) => (Dtype::U8, [1, bytes.len()]),
        }
    }
}

/// Writes and syncs the file, and returns its size and checksum.
pub(super) fn write(path: &Path, mut entries: Vec<(String, Entry)>) -> Result<(u64, u32)> {
    let failed = |error: &dyn std::fmt::Display| Error::output(path, error);
    // With wider types first, every array is aligned.
    entries.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.form().0.bitsize()));
    let mut end = 0;
    let describe = |(name, entry): &(String, Entry)| {
        let (dtype, shape) = entry.form();
        let start = end;
        end += entry.bytes();
        (name.clone(), TensorInfo { dtype, shape: shape.into(), data_offsets: (start, end) })
    };
    let header =
        Metadata::new(None, entries.iter().map(describe).collect()).map_err(|it| failed(&it))?;
    let mut header = serde_json::to_vec(&header).map_err(|it| failed(&it))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = File::create(path).map_err(|it| failed(&it))?;
    let mut checksum = crc32fast::Hasher::new();
    let mut append = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes).map_err(|it| failed(&it))
    };
    append(&(header.len() as u64).to_le_bytes())?;
    append(&header)?;
    for (_, entry) in &entries {
        match entry {
            Entry::Doubles(values, _) => append(bytemuck::cast_slice(values))?,
            Entry::Floats(values, _) => append(bytemuck::cast_slice(values))?,
            Entry::Bytes(bytes) => append(bytes)?,
            Entry::Rows(rows) => {
                rows.read_in_blocks(|values| append(bytemuck::cast_slice(values)))?
            }
        }
    }
    file.sync_all().map_err(|it| failed(&it))?;
    Ok(((8 + header.len() + end) as u64, checksum.finalize()))
}

/// A file whose size and checksum are those in its manifest.
pub(super) struct StateFile {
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
        if crc32fast::hash(&bytes) == manifest.state_crc32 {
            Ok(Self { path: path.into(), bytes })
        } else {
            Err(damaged(&"its checksum does not match"))
        }
    }

    /// A file that another rank has opened and sent.
    pub(super) fn copy_of(bytes: &[u8]) -> Result<Self> {
        let copy = MmapMut::map_anon(bytes.len()).and_then(|mut copy| {
            copy.copy_from_slice(bytes);
            copy.make_read_only()
        });
        Ok(Self { path: STATE.into(), bytes: copy.map_err(|error| Error::input(STATE, error))? })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn names(&self) -> Result<Vec<String>> {
        Ok(self.tensors()?.names().into_iter().map(str::to_owned).collect())
    }

    /// An array's values, and its rows and width.
    pub(super) fn array<T: bytemuck::Pod>(&self, name: &str) -> Result<(&[T], [usize; 2])> {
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
