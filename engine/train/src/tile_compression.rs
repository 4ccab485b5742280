use manynode_base::{Result, require};
use manynode_comm::{Compression, Exchange};
use manynode_kernels::{Codec, Rounding};
use manynode_kernels::{Rows, SENT_ZERO, Tiling, quantise_to_bin_means};

use crate::{Layout, Span, row_blocks};

/// SparseLoCo's compression, which takes each tensor by itself: error feedback, the largest values of
/// each tile, and bins that follow the statistics of all that were kept.
#[derive(Clone, Copy, Debug)]
pub struct TileCompression {
    density: f64,
    /// The most values in a tile.
    chunk: usize,
    /// `None` if values travel as they are.
    bits: Option<u32>,
    decay: f64,
}

impl TileCompression {
    /// The density, chunk, bits and feedback of `top_k`. `None` if that is another compression.
    pub fn of(top_k: &Compression) -> Option<Self> {
        let (Codec { run, density, rounding }, decay) = top_k.top_k_parts()?;
        let bits = if let Rounding::Levels { bits } = rounding { Some(bits) } else { None };
        Some(Self { density, chunk: run, bits, decay })
    }

    /// Refuses settings that cannot work. Keys in errors start with `section`.
    pub fn check(&self, section: &str) -> Result<()> {
        let most = Tiling::LARGEST_TILE;
        let key = format!("{section}.chunk");
        require((1..=most).contains(&self.chunk), &key, format!("from 1 to {most}"), self.chunk)?;
        let others = Compression::top_k(self.density, 1).value_bits(self.bits.unwrap_or(32));
        others.error_feedback(self.decay).check(section)
    }

    /// An exchange among all nodes with the cost of this form, which takes the mean at each position
    /// over the nodes that sent it.
    pub fn exchange(&self, layout: &Layout) -> Exchange {
        let bytes = layout.spans().iter().map(|span| self.payload_bytes(span)).sum();
        Exchange::everyone().mean_of_senders().by_all_gather().payload_bytes(bytes)
    }

    /// Adds `values` to the decayed `residual`, and moves what is sent of that back into `values`.
    pub fn apply(&self, values: &mut Rows, residual: &mut Rows, layout: &Layout) -> Result<()> {
        if !values.has_values() {
            return Ok(());
        }
        residual.combine(self.decay as f32, 1.0, values)?;
        for span in layout.spans() {
            let tiling = self.tiling(span);
            for rows in row_blocks(values, span.columns.len()) {
                let owed = residual.view(rows.clone(), span.columns.clone())?;
                // A zero that is kept still counts in the statistics, and its node as a sender.
                let is_zero = owed.clone().abs().lower_elem(SENT_ZERO);
                let owed = owed.mask_fill(is_zero, SENT_ZERO);
                let mut sent = tiling.keep_largest(owed.clone(), self.kept(&tiling))?;
                if let Some(bits) = self.bits {
                    sent = quantise_to_bin_means(sent, bits)?;
                }
                residual.assign(rows.start, span.columns.start, owed - sent.clone())?;
                values.assign(rows.start, span.columns.start, sent)?;
            }
        }
        Ok(())
    }

    fn tiling(&self, span: &Span) -> Tiling {
        let [height, width] = span.matrix_shape();
        Tiling::new(&[span.matrix_count() * height, width], self.chunk.isqrt())
    }

    fn kept(&self, tiling: &Tiling) -> usize {
        ((self.density * tiling.tile_len() as f64).round_ties_even() as usize).max(1)
    }

    fn payload_bytes(&self, span: &Span) -> usize {
        let tiling = self.tiling(span);
        let kept = tiling.tiles() * self.kept(&tiling);
        let floats = kept * size_of::<f32>();
        let values = match self.bits {
            // The mean, and the mean of each bin, travel with the tensor.
            Some(bits) => (kept * bits as usize).div_ceil(8) + (1 + (1 << bits)) * size_of::<f32>(),
            None => floats,
        };
        if kept == span.columns.len() {
            return values;
        }
        let index_bits = tiling.tile_len().next_power_of_two().ilog2() as usize;
        values + (kept * index_bits).div_ceil(8)
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use manynode_base::Key;
    use manynode_comm::packing::{pack, unpack};

    use super::*;

    #[test]
    fn the_bin_means_of_sparse_loco_travel_exactly_and_in_no_more_bytes_than_are_charged() {
        let layout = Layout::of_shapes(&[vec![64, 64], vec![64], vec![64, 10], vec![10]]);
        let values: Vec<_> = (0..4810).map(|at| Key::new(at).normal() as f32).collect();
        let tiles = TileCompression::of(&Compression::top_k(0.03, 4096).value_bits(2)).unwrap();
        let mut rows = Rows::from_values(1, &values, &Device::flex()).unwrap();
        let mut residual = rows.zeros_like(1).unwrap();
        tiles.apply(&mut rows, &mut residual, &layout).unwrap();

        let row = rows.to_vec().unwrap();
        let exchange = tiles.exchange(&layout);
        let codec = exchange.packing().unwrap();
        let packed = pack(&row, codec);
        assert_eq!(unpack(&packed, row.len(), codec), row);
        assert!(packed.len() as u64 <= exchange.payload(row.len()), "{}", packed.len());
    }
}
