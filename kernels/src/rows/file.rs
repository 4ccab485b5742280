//! The file in which rows wait that the host's memory has no room for.
//!
//! It has no name, so the system removes it however the process ends. It is read and written, and not
//! mapped: rows are copied on their way to a device anyway, and a full disk is then an error, not a signal.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

/// A file that is lent out in extents. It grows only when no part of it is free.
#[derive(Debug)]
pub(super) struct RowFile {
    file: File,
    /// In floats, as are all places here.
    end: u64,
    /// The end of each run that was given back, by its start.
    free: BTreeMap<u64, u64>,
}

/// The place of one row, which may fill several gaps that narrower rows have left.
#[derive(Debug)]
pub(super) struct Extent {
    runs: Vec<Range<u64>>,
    /// The floats from here on stand for zeros, whatever an earlier row has left there.
    written: usize,
}

impl RowFile {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, end: 0, free: BTreeMap::new() })
    }

    /// An extent of `len` zeros.
    pub(super) fn lend(&mut self, len: usize) -> Extent {
        let mut runs = Vec::new();
        let mut lacking = len as u64;
        while lacking > 0 {
            let (start, end_of_gap) =
                self.free.pop_first().unwrap_or((self.end, self.end + lacking));
            let end = end_of_gap.min(start + lacking);
            if end < end_of_gap {
                self.free.insert(end, end_of_gap);
            }
            self.end = self.end.max(end);
            lacking -= end - start;
            runs.push(start..end);
        }
        Extent { runs, written: 0 }
    }

    pub(super) fn take_back(&mut self, extent: &Extent) {
        for run in &extent.runs {
            let before = self.free.range(..run.start).next_back();
            let adjoining = before.filter(|&(_, &end)| end == run.start);
            let start = adjoining.map_or(run.start, |(&start, _)| start);
            let end = self.free.remove(&run.end).unwrap_or(run.end);
            self.free.insert(start, end);
        }
    }

    pub(super) fn read(&mut self, extent: &Extent, at: usize, into: &mut [f32]) -> io::Result<()> {
        let (stored, zeros) = into.split_at_mut(into.len().min(extent.written.saturating_sub(at)));
        zeros.fill(0.0);
        self.for_each_run(extent, at..at + stored.len(), |file, part| {
            file.read_exact(bytemuck::cast_slice_mut(&mut stored[part]))
        })
    }

    pub(super) fn write(
        &mut self,
        extent: &mut Extent,
        at: usize,
        values: &[f32],
    ) -> io::Result<()> {
        self.for_each_run(extent, extent.written..at, |file, skipped| {
            let bytes = (skipped.len() * size_of::<f32>()) as u64;
            io::copy(&mut io::repeat(0).take(bytes), file).map(drop)
        })?;
        self.for_each_run(extent, at..at + values.len(), |file, part| {
            file.write_all(bytemuck::cast_slice(&values[part]))
        })?;
        extent.written = extent.written.max(at + values.len());
        Ok(())
    }

    /// Goes to each run that holds some of `columns`, and tells `work` which, counted from the first.
    fn for_each_run(
        &mut self,
        extent: &Extent,
        columns: Range<usize>,
        mut work: impl FnMut(&mut File, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut first = 0;
        for run in &extent.runs {
            let next = first + (run.end - run.start) as usize;
            let held = columns.start.max(first)..columns.end.min(next);
            if !held.is_empty() {
                let place = run.start + (held.start - first) as u64;
                self.file.seek(SeekFrom::Start(place * size_of::<f32>() as u64))?;
                work(&mut self.file, held.start - columns.start..held.end - columns.start)?;
            }
            first = next;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_waiting_row_fills_the_gaps_of_narrow_ones() {
        let folder = tempfile::tempdir().unwrap();
        let mut file = RowFile::create(folder.path()).unwrap();
        let mut narrow = [(); 5].map(|()| file.lend(10));
        narrow.iter_mut().for_each(|extent| file.write(extent, 0, &[-1.0; 10]).unwrap());
        [0, 3, 2].into_iter().for_each(|at| file.take_back(&narrow[at]));

        let mut wide = file.lend(35);
        assert_eq!(wide.runs, [0..10, 20..40, 50..55]);
        let values = Vec::from_iter((0..35).map(|at| if at < 12 { 0.0 } else { at as f32 }));
        file.write(&mut wide, 12, &values[12..]).unwrap();
        let mut read = [1.0; 30];
        file.read(&wide, 5, &mut read).unwrap();
        assert_eq!(read, values[5..]);
        for kept in [1, 4] {
            file.read(&narrow[kept], 0, &mut read[..10]).unwrap();
            assert_eq!(read[..10], [-1.0; 10]);
        }
    }
}
