//! Writes the arrays of a checkpoint, which pass from the devices to the file a block at a time.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use manynode_base::durable::SyncingFile;
use manynode_base::{Error, Result};
use manynode_comm::World;
use manynode_kernels::Rows;
use safetensors::tensor::Dtype;

use super::blocks::blocks;
use super::ranks;
use crate::safetensors_file::{Form, start_of_file};

const _: () = assert!(cfg!(target_endian = "little"), "arrays are written as they lie in memory");

/// A two-dimensional array to save.
pub(super) enum Entry {
    /// Values on the host, and how many are in a row.
    Doubles(Vec<f64>, usize),
    Rows(Rows),
    /// A row for each of `nodes` nodes, of which every MPI rank has its own.
    Spread {
        own: Rows,
        nodes: usize,
    },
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
            Self::Spread { own, nodes } => (Dtype::F32, [*nodes, own.width()]),
            Self::Rows(rows) => (Dtype::F32, [rows.rows(), rows.width()]),
            Self::Bytes(bytes) => (Dtype::U8, [1, bytes.len()]),
        }
    }
}

/// Puts wider types first, so that every array is aligned.
pub(super) fn sort(entries: &mut [(String, Entry)]) {
    entries.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.form().0.bitsize()));
}

/// Writes and syncs the file, and returns its size and checksum. `entries` must have been [`sort`]ed.
pub(super) fn write(path: &Path, entries: &[(String, Entry)], world: World) -> Result<(u64, u32)> {
    let failed = |error: &dyn std::fmt::Display| Error::output(path, error);
    let describe = |(name, entry): &(String, Entry)| {
        let (dtype, shape) = entry.form();
        Form { name: name.clone(), dtype, shape: shape.into() }
    };
    let start = start_of_file(None, entries.iter().map(describe)).map_err(|it| failed(&it))?;

    let file = File::create(path).map_err(|it| failed(&it))?;
    // Narrow rows are gathered, and wide ones pass the buffer by.
    let mut file = BufWriter::with_capacity(256 << 10, SyncingFile::new(&file));
    let mut checksum = crc32fast::Hasher::new();
    let mut append = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes).map_err(|it| failed(&it))
    };
    append(&start)?;
    for (number, (_, entry)) in entries.iter().enumerate() {
        match entry {
            Entry::Doubles(values, _) => append(bytemuck::cast_slice(values))?,
            Entry::Bytes(bytes) => append(bytes)?,
            Entry::Rows(own) | Entry::Spread { own, .. } => {
                for block in blocks(own.rows(), own.width()) {
                    let append_rows = |rows: &[&[f32]]| {
                        rows.iter().try_for_each(|row| append(bytemuck::cast_slice(row)))
                    };
                    own.with_rectangle(block.rows, block.columns, append_rows)??;
                }
            }
        }
        if let Entry::Spread { own, nodes } = entry {
            let append = |values: &[f32]| append(bytemuck::cast_slice(values));
            ranks::fetch(world, number, *nodes, own.width(), append)?;
        }
    }
    file.into_inner().map_err(|it| failed(it.error()))?.finish().map_err(|it| failed(&it))?;
    let values: usize = entries.iter().map(|(_, entry)| entry.bytes()).sum();
    Ok(((start.len() + values) as u64, checksum.finalize()))
}
