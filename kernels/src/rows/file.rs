//! The file in which rows wait that the host's memory has no room for.
//!
//! It has no name, so the system removes it however the process ends. It is read and written, and not
//! mapped: rows are copied on their way to a device anyway, and a full disk is then an error, not a signal.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

/// A file that is lent out in extents.
#[derive(Debug)]
pub(super) struct RowFile {
    file: File,
    /// In floats, as are all places here.
    end: u64,
    /// The starts of the extents that were given back, by their length.
    free: BTreeMap<usize, Vec<u64>>,
}

/// The place of one row.
#[derive(Debug)]
pub(super) struct Extent {
    start: u64,
    len: usize,
    /// The floats from here on stand for zeros, whatever an earlier row has left there.
    written: usize,
}

impl RowFile {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, end: 0, free: BTreeMap::new() })
    }

    /// An extent of `len` zeros.
    pub(super) fn lend(&mut self, len: usize) -> Extent {
        let start = self.free.get_mut(&len).and_then(Vec::pop).unwrap_or(self.end);
        self.end = self.end.max(start + len as u64);
        Extent { start, len, written: 0 }
    }

    pub(super) fn take_back(&mut self, extent: &Extent) {
        self.free.entry(extent.len).or_default().push(extent.start);
    }

    pub(super) fn read(&mut self, extent: &Extent, at: usize, into: &mut [f32]) -> io::Result<()> {
        let (stored, zeros) = into.split_at_mut(into.len().min(extent.written.saturating_sub(at)));
        zeros.fill(0.0);
        self.seek(extent, at)?;
        self.file.read_exact(bytemuck::cast_slice_mut(stored))
    }

    pub(super) fn write(
        &mut self,
        extent: &mut Extent,
        at: usize,
        values: &[f32],
    ) -> io::Result<()> {
        let gap = at.saturating_sub(extent.written);
        self.seek(extent, at - gap)?;
        io::copy(&mut io::repeat(0).take((gap * size_of::<f32>()) as u64), &mut self.file)?;
        self.file.write_all(bytemuck::cast_slice(values))?;
        extent.written = extent.written.max(at + values.len());
        Ok(())
    }

    fn seek(&mut self, extent: &Extent, at: usize) -> io::Result<()> {
        let byte = (extent.start + at as u64) * size_of::<f32>() as u64;
        self.file.seek(SeekFrom::Start(byte)).map(drop)
    }
}
