//! Cuts an exchange between ranks into blocks of columns, where the host would hold a row for each node.

use manynode_base::Result;
use manynode_kernels::{Rows, Storage, cut};

/// The most values of all nodes in a block.
const VALUES: usize = 1 << 26;
/// A multiple of every codec's run, so that a block is packed as it would be within its row.
const GRAIN: usize = 4096;

/// They follow from the number of nodes alone, so all ranks cut alike, wherever their rows lie.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocks {
    pub(super) width: usize,
}

impl Blocks {
    pub(super) fn for_nodes(nodes: usize) -> Self {
        Self { width: (VALUES / nodes).next_multiple_of(GRAIN) }
    }

    /// Lets `work` change each block of `rows`.
    pub(super) fn change(
        self,
        rows: &mut Rows,
        work: impl Fn(&mut Rows) -> Result<()>,
    ) -> Result<()> {
        if rows.width() <= self.width {
            return work(rows);
        }
        for columns in cut(0..rows.width(), self.width) {
            let mut block = rows.columns(columns.clone())?;
            work(&mut block)?;
            rows.set_columns(columns.start, &block)?;
        }
        Ok(rows.share_equal(0..rows.rows())?)
    }

    /// Joins the `height` rows that `work` makes of each block.
    pub(super) fn map(
        self,
        rows: &Rows,
        height: usize,
        work: impl Fn(&Rows) -> Result<Rows>,
    ) -> Result<Rows> {
        if rows.width() <= self.width {
            return work(rows);
        }
        let mut whole = rows.zeros_like(height)?;
        for columns in cut(0..rows.width(), self.width) {
            whole.set_columns(columns.start, &work(&rows.columns(columns.clone())?)?)?;
        }
        Ok(whole)
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use manynode_base::Key;
    use manynode_kernels::{Codec, Reduction, Rounding, Waiting, compress};

    use super::super::ranks::AcrossRanks;
    use super::super::transport::Transport;
    use super::*;
    use crate::World;

    #[test]
    fn waiting_rows_in_blocks_give_what_whole_rows_give() {
        let codec = Codec { run: 256, density: 1.0, rounding: Rounding::Levels { bits: 4 } };
        let values = Vec::from_iter((0..4 * 9000).map(|at| Key::new(at).normal() as f32));
        let mut whole = Rows::from_values(4, &values, &Device::flex()).unwrap();
        compress(&mut whole, &[0, 1, 2, 3], codec, None).unwrap();
        let exchange = |mut rows: Rows, blocks: Blocks| {
            let ranks = AcrossRanks { world: World::ALONE, nodes: 4, local: 0..4, blocks };
            let all = Reduction::mean(&[vec![0, 1, 2, 3]]);
            let ring = Reduction::mean(&[vec![0, 1], vec![1, 2], vec![2, 3], vec![3, 0]]).to(&[]);
            let gathered = ranks.all_gather(&rows).unwrap();
            let mean = ranks.reduce(&rows, &all, Some(codec)).unwrap();
            let mixed = ranks.reduce_for_each(&rows, &ring, None).unwrap();
            ranks.all_reduce(&mut rows, &all, Some(codec)).unwrap();
            [gathered, mean, mixed, rows]
        };
        let waiting = Waiting::new(u64::MAX, "never used".into(), 1 << 20);
        let got = exchange(waiting.admit(&whole).unwrap(), Blocks { width: GRAIN });
        let expected = exchange(whole, Blocks::for_nodes(4));
        for (got, expected) in got.iter().zip(&expected) {
            assert!(got.waiting().is_some() && got.to_vec().unwrap() == expected.to_vec().unwrap());
        }
        // The rows that were reduced in place are stored once.
        assert_eq!(waiting.usage().on_host, (4 + 1 + 4 + 1) * 4 * 9000);
    }
}
