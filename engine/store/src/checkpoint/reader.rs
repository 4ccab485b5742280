//! Reads the arrays of a checkpoint. Only MPI rank 0 has the file, and it sends each other rank the
//! blocks that this needs. So all ranks must read the same arrays in the same order.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use manynode_base::{Error, Result, durable};
use manynode_comm::World;
use manynode_kernels::Rows;
use safetensors::tensor::{Metadata, TensorInfo};

use super::blocks::{Block, blocks};
use super::{Manifest, STATE, Unreadable};
use crate::safetensors_file::read_header;

/// A file whose size and checksum are those in its manifest.
pub(super) struct StateFile {
    path: PathBuf,
    pub(super) world: World,
    /// Absent on all ranks but the first.
    file: Option<File>,
    header: Vec<u8>,
    arrays: BTreeMap<String, TensorInfo>,
}

/// Where an array lies in the file.
struct Array {
    start: u64,
    height: usize,
    width: usize,
}

impl StateFile {
    pub(super) fn open(path: &Path, manifest: &Manifest) -> std::result::Result<Self, Unreadable> {
        let damaged = |why: &dyn std::fmt::Display| Unreadable::Damaged(format!("{STATE}: {why}"));
        let file = File::open(path).map_err(|error| damaged(&error))?;
        let bytes = file.metadata().map_err(|error| damaged(&error))?.len();
        if bytes != manifest.state_bytes {
            return Err(damaged(&format!("it has {bytes} bytes, not {}", manifest.state_bytes)));
        }
        if durable::checksum(&file).map_err(|error| damaged(&error))? != manifest.state_crc32 {
            return Err(damaged(&"its checksum does not match"));
        }
        let header = read_header(&file).map_err(|error| damaged(&error))?;
        let arrays = list_arrays(&header).map_err(|error| damaged(&error))?;
        Ok(Self { path: path.into(), world: World::ALONE, file: Some(file), header, arrays })
    }

    /// The file that rank 0 has opened, for all ranks.
    pub(super) fn shared(own: Option<Self>, world: World) -> Result<Self> {
        let header = world.of_first(own.as_ref().map_or(&[][..], |it| &it.header))?;
        if let Some(own) = own {
            return Ok(Self { world, ..own });
        }
        let arrays = list_arrays(&header).map_err(|error| Error::input(STATE, error))?;
        Ok(Self { path: STATE.into(), world, file: None, header, arrays })
    }

    /// In the same order on all ranks.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.arrays.keys().map(String::as_str)
    }

    /// The rows and the width of an array of floats.
    pub(super) fn shape(&self, name: &str) -> Result<[usize; 2]> {
        self.array::<f32>(name).map(|array| [array.height, array.width])
    }

    /// All values of an array.
    pub(super) fn values<T: Pod>(&self, name: &str) -> Result<Vec<T>> {
        let Array { start, height, width } = self.array::<T>(name)?;
        self.world.of_first(&self.read(start, height * width)?)
    }

    /// Fills `buffer` with the rows of an array from `first_row` on, as far as there are any. Both may differ
    /// from rank to rank.
    pub(super) fn fill(&self, name: &str, first_row: usize, buffer: &mut Rows) -> Result<()> {
        let Array { start, height, width } = self.array::<f32>(name)?;
        let count = buffer.rows().min(height.saturating_sub(first_row));
        let read = |first_row: usize, block: &Block| {
            let position = (first_row + block.rows.start) * width + block.columns.start;
            self.read::<f32>(start + (position * size_of::<f32>()) as u64, block.len())
        };
        let world = self.world;
        let wanted = world.gather(&[[first_row as u64, count as u64]])?.concat();
        if world.is_first() {
            for (rank, &[first_row, height]) in wanted.iter().enumerate().skip(1) {
                for block in blocks(height as usize, width) {
                    world.send(rank, &read(first_row as usize, &block)?)?;
                }
            }
        }
        for block in blocks(count, width) {
            let values = if world.is_first() {
                read(first_row, &block)?
            } else {
                world.receive(0, block.len())?
            };
            block.write(buffer, values)?;
        }
        Ok(())
    }

    fn array<T>(&self, name: &str) -> Result<Array> {
        let refuse = |problem: &str| Error::input(&self.path, format!("`{name}` {problem}"));
        let info = self.arrays.get(name).ok_or_else(|| refuse("is missing"))?;
        let start = (size_of::<u64>() + self.header.len() + info.data_offsets.0) as u64;
        match info.shape[..] {
            [height, width] if info.dtype.bitsize() == 8 * size_of::<T>() => {
                Ok(Array { start, height, width })
            }
            _ => Err(refuse("has an unexpected type or shape")),
        }
    }

    /// `len` values from the byte `start` on, or none on a rank without the file.
    fn read<T: Pod>(&self, start: u64, len: usize) -> Result<Vec<T>> {
        let Some(mut file) = self.file.as_ref() else { return Ok(Vec::new()) };
        let mut values = vec![T::zeroed(); len];
        file.seek(SeekFrom::Start(start))
            .and_then(|_| file.read_exact(bytemuck::cast_slice_mut(&mut values)))
            .map_err(|error| Error::input(&self.path, error))?;
        Ok(values)
    }
}

fn list_arrays(header: &[u8]) -> serde_json::Result<BTreeMap<String, TensorInfo>> {
    let metadata: Metadata = serde_json::from_slice(header)?;
    Ok(metadata.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect())
}
