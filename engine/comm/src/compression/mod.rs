//! Lossy forms in which values travel.

mod settings;

use manynode_kernels::{Codec, Feedback, MiniFloat, Rounding, compress};

pub use self::settings::Route;
use manynode_base::{Result, require};
use manynode_kernels::Rows;

use crate::{Exchange, Scope};

/// Values that share their scales under [`Compression::bits`] and [`Compression::sign`].
const BLOCK: usize = 256;
/// Values that share a scale in the microscaling formats.
const MX_BLOCK: usize = 32;

/// A lossy form in which an exchange's values travel. The values really lose that precision, and the
/// bytes count indices and scales.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compression {
    codec: Codec,
    is_sparse: bool,
    feedback: Option<f64>,
    rounds_result: bool,
}

impl Default for Compression {
    /// None: four bytes for each value.
    fn default() -> Self {
        Self::dense(Rounding::Exact)
    }
}

impl Compression {
    /// Two bytes for each value, as `f16`.
    pub fn f16() -> Self {
        Self::dense(Rounding::F16)
    }

    /// Two bytes for each value, as `bf16`.
    pub fn bf16() -> Self {
        Self::dense(Rounding::Bf16)
    }

    /// MXFP8: one byte for each value, as an E4M3 float. Each block of 32 shares a power of two, which
    /// takes one more byte.
    pub fn fp8() -> Self {
        Self::mini_floats(MiniFloat::E4M3)
    }

    /// MXFP4: as [`fp8`](Self::fp8), with four bits for each value, as an E2M1 float.
    pub fn fp4() -> Self {
        Self::mini_floats(MiniFloat::E2M1)
    }

    /// One bit for each value: its sign, times the mean magnitude of its block of 256, which travels as
    /// a float. It loses so much that it should have [`error_feedback`](Self::error_feedback).
    pub fn sign() -> Self {
        Self::dense(Rounding::Sign)
    }

    /// Blocks of 256 values, each value the nearest of `2^bits` levels from the block's least to its
    /// greatest, which travel as two floats.
    pub fn bits(bits: u32) -> Self {
        Self::dense(Rounding::Levels { bits })
    }

    /// The share `density` of each run of `chunk` values that has the largest magnitudes, with their
    /// indices. Such payloads cannot be added up in transit, so they travel by all-gather.
    pub fn top_k(density: f64, chunk: usize) -> Self {
        Self {
            codec: Codec { run: chunk, density, rounding: Rounding::Exact },
            is_sparse: true,
            feedback: None,
            rounds_result: false,
        }
    }

    fn mini_floats(format: MiniFloat) -> Self {
        let mut compression = Self::dense(Rounding::Mini(format));
        compression.codec.run = MX_BLOCK;
        compression
    }

    fn dense(rounding: Rounding) -> Self {
        Self {
            codec: Codec { run: BLOCK, density: 1.0, rounding },
            is_sparse: false,
            feedback: None,
            rounds_result: false,
        }
    }

    /// Rounds the values that are kept to `bits` bits; 32 leaves them as they are.
    #[must_use]
    pub fn value_bits(mut self, bits: u32) -> Self {
        self.codec.rounding = if bits == 32 { Rounding::Exact } else { Rounding::Levels { bits } };
        self
    }

    /// Each node keeps what it failed to send, and adds `decay` times that to its next contribution.
    #[must_use]
    pub fn error_feedback(self, decay: f64) -> Self {
        Self { feedback: Some(decay), ..self }
    }

    /// Sets whether an all-reduce rounds its result to this form too, as a real one must to send it
    /// back at the same size. Top-k, gossip and a server have no such way back, and are not affected.
    #[must_use]
    pub fn round_result(self, rounds_result: bool) -> Self {
        Self { rounds_result, ..self }
    }

    /// How it rounds, and the decay of its error feedback. `None` unless this is top-k.
    pub fn top_k_parts(&self) -> Option<(Codec, f64)> {
        self.is_sparse.then_some((self.codec, self.feedback.unwrap_or(0.0)))
    }

    /// Whether values travel as they are.
    pub fn is_none(&self) -> bool {
        !self.is_sparse && self.codec.rounding == Rounding::Exact
    }

    /// Whether nodes keep what they fail to send.
    pub fn has_error_feedback(&self) -> bool {
        self.feedback.is_some()
    }

    /// Refuses settings that cannot work. Keys in errors start with `section`.
    pub fn check(&self, section: &str) -> Result<()> {
        let Codec { run, density, rounding } = self.codec;
        let key = |name| format!("{section}.{name}");
        require(
            density > 0.0 && density <= 1.0,
            &key("density"),
            "above 0 and at most 1",
            density,
        )?;
        require(
            run.is_power_of_two() && run <= 4096,
            &key("chunk"),
            "a power of two up to 4096",
            run,
        )?;
        if let Rounding::Levels { bits } = rounding {
            require((1..=8).contains(&bits), &key("bits"), "from 1 to 8, or 32", bits)?;
        }
        let decay = self.feedback.unwrap_or(0.0);
        require((0.0..=1.0).contains(&decay), &key("decay"), "from 0 to 1", decay)
    }

    /// The bytes of one node's contribution of `width` values.
    pub fn payload_bytes(&self, width: usize) -> usize {
        let of_run = |len: usize| {
            let kept = self.codec.kept(len);
            let rounding = self.codec.rounding;
            let values = (rounding.bits() as usize * kept).div_ceil(8);
            values + rounding.scale_bytes() * kept.min(1) + Self::index_bytes(kept, len)
        };
        width / self.codec.run * of_run(self.codec.run) + of_run(width % self.codec.run)
    }

    /// The bytes that say which `kept` of `len` positions were sent: `⌈log₂ len⌉` bits for each, or
    /// nothing if all were.
    pub fn index_bytes(kept: usize, len: usize) -> usize {
        if kept >= len { 0 } else { (kept * len.next_power_of_two().ilog2() as usize).div_ceil(8) }
    }

    /// `exchange` with the cost of this form, for rows of `width` values.
    pub fn charge(&self, width: usize, exchange: Exchange) -> Exchange {
        if self.is_none() {
            return exchange;
        }
        let mut exchange = exchange.payload_bytes(self.payload_bytes(width));
        exchange.codec = Some(self.codec);
        exchange.rounds_result = self.rounds_result;
        if self.is_sparse { exchange.by_all_gather() } else { exchange }
    }

    /// Turns the rows of the given nodes into what a receiver would decode, and returns `exchange`
    /// with the cost of that form. Residuals are kept in `state`.
    pub fn apply(
        &self,
        values: &mut Rows,
        nodes: &[usize],
        mut state: Scope,
        exchange: Exchange,
    ) -> Result<Exchange> {
        if self.is_none() {
            return Ok(exchange);
        }
        let rows = state.rows_of(nodes);
        let residual = self.feedback.map(|_| state.residual(values)).transpose()?;
        let feedback = residual
            .zip(self.feedback)
            .map(|(residual, decay)| Feedback { residual, decay: decay as f32 });
        compress(values, &rows, self.codec, feedback)?;
        Ok(self.charge(values.width(), exchange))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_count_values_indices_and_scales() {
        let bytes = |compression: Compression| compression.payload_bytes(4096 + 100);
        assert_eq!(
            [bytes(Compression::default()), bytes(Compression::f16())],
            [4 * 4196, 2 * 4196]
        );
        assert_eq!(
            [8, 4, 2].map(|bits| bytes(Compression::bits(bits))),
            [4196 + 136, 2098 + 136, 1049 + 136]
        );
        // There are 132 blocks of 32, and 17 of 256.
        assert_eq!(
            [Compression::fp8(), Compression::fp4(), Compression::sign()].map(bytes),
            [4196 + 132, 2098 + 132, 525 + 4 * 17]
        );
        // 41 indices of 12 bits, and one of 7.
        let top_k = Compression::top_k(0.01, 4096);
        assert_eq!(
            [bytes(top_k), bytes(top_k.value_bits(2))],
            [(164 + 62) + (4 + 1), (11 + 8 + 62) + (1 + 8 + 1)]
        );
    }
}
