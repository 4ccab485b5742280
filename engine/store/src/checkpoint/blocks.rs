//! The pieces in which a buffer passes between a device, the MPI ranks and the file.

use std::ops::Range;

use manynode_base::Result;
use manynode_kernels::{Rows, Storage, cut};

/// The most values in a block.
const BLOCK: usize = 1 << 20;

/// Some whole rows, or a part of one row. Either way, its values follow each other in a file.
pub(super) struct Block {
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}

/// The blocks of a buffer of this shape, in order.
pub(super) fn blocks(height: usize, width: usize) -> impl Iterator<Item = Block> {
    cut(0..height, BLOCK / width.max(1)).flat_map(move |rows| {
        cut(0..width, BLOCK).map(move |columns| Block { rows: rows.clone(), columns })
    })
}

impl Block {
    pub(super) fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub(super) fn read(&self, buffer: &Rows) -> Result<Vec<f32>> {
        Ok(buffer.read_rectangle(self.rows.clone(), self.columns.clone())?)
    }

    /// Rows that wait are stored once if they turn out to be equal, as they were when they were saved.
    pub(super) fn write(&self, buffer: &mut Rows, values: Vec<f32>) -> Result<()> {
        buffer.write_rectangle(self.rows.clone(), self.columns.clone(), values)?;
        if self.columns.end == buffer.width() {
            buffer.share_equal(self.rows.clone())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use manynode_kernels::Waiting;

    use super::*;
    use crate::{Checkpoints, Snapshot, Stored};

    #[test]
    fn waiting_rows_are_saved_as_others_are_and_equal_ones_come_back_stored_once() {
        const WIDTH: usize = BLOCK + 100;
        let folder = tempfile::tempdir().unwrap();
        let mut values = vec![1.0; 4 * WIDTH];
        values[4 * WIDTH - 1] = 2.0;
        let rows = Rows::from_values(4, &values, &Device::flex()).unwrap();
        let room = || Waiting::new(4 * WIDTH as u64, folder.path().into(), 1 << 24);
        let saved_file = |name: &str, rows: &Rows| {
            let checkpoints = Checkpoints::open(folder.path().join(name)).unwrap();
            let mut snapshot = Snapshot::default();
            snapshot.rows_of_nodes("params", rows, 4).unwrap();
            snapshot.save(&checkpoints, 1).unwrap();
            std::fs::read(checkpoints.path(1).join(super::super::STATE)).unwrap()
        };
        assert!(saved_file("waiting", &room().admit(&rows).unwrap()) == saved_file("plain", &rows));

        let waiting = room();
        let like = waiting.admit(&rows.columns(0..2).unwrap()).unwrap().zeros_like(4).unwrap();
        let stored = Stored::required(&folder.path().join("plain"), |it| it).unwrap();
        let restored = stored.rows_of_nodes("params", 4, None, &like).unwrap();
        assert!(restored.to_vec().unwrap() == values);
        assert_eq!(waiting.usage().peak, 2 * 4 * WIDTH as u64);
    }
}
