//! Lossy compression in place: values become what a receiver would decode.

mod cpu;
mod gpu;
mod mini_float;

use std::sync::Arc;

use burn::tensor::Tensor;
use cubecl::prelude::BufferArg;

pub(super) use self::cpu::keep_largest_in_tiles;
pub use self::mini_float::MiniFloat;
use super::tiling::Tiling;
use crate::launch::{Buffer, Gpu, Kernel, launch};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Result, Rows};

/// The most values in a run, so that no GPU thread loops too long.
const LONGEST_RUN: usize = 1 << 17;

/// How each value that is kept travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// As it is.
    Exact,
    /// As the nearest `f16`, or the largest finite one.
    F16,
    /// As the nearest `bf16`, or the largest finite one.
    Bf16,
    /// As the nearest of `2^bits` evenly spaced levels from the run's least kept value to its greatest.
    Levels {
        /// From 1 to 8.
        bits: u32,
    },
    /// As the nearest such float, or the largest one, times a power of two that the run shares.
    Mini(MiniFloat),
    /// As its sign, times the mean magnitude of the run's kept values. Zero counts as positive.
    Sign,
}

impl Rounding {
    /// The bits of each value.
    pub fn bits(self) -> u32 {
        match self {
            Self::Exact => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Levels { bits } => bits,
            Self::Mini(format) => format.bits,
            Self::Sign => 1,
        }
    }

    /// The bytes of a run's scales.
    pub fn scale_bytes(self) -> usize {
        match self {
            Self::Exact | Self::F16 | Self::Bf16 => 0,
            Self::Levels { .. } => 8,
            Self::Mini(_) => 1,
            Self::Sign => 4,
        }
    }
}

/// Cuts a row into runs, keeps the values of largest magnitude in each, and rounds them. Among equal
/// magnitudes the earlier position wins. Values must be finite.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Codec {
    /// The length of a run; the last may be shorter.
    pub run: usize,
    /// The share of each run that is kept, rounded up.
    pub density: f64,
    /// What happens to those values.
    pub rounding: Rounding,
}

impl Codec {
    /// How many of a run of `len` values are kept.
    pub fn kept(&self, len: usize) -> usize {
        // The margin keeps rounding from turning a share of exactly k / len into k + 1.
        ((self.density * len as f64 - 1e-9).ceil() as usize).clamp(len.min(1), len)
    }
}

/// Error feedback: `decay` times the residual is added before compressing, and what compressing then
/// loses is the new residual.
#[derive(Debug)]
pub struct Feedback<'a> {
    /// Shaped like the values; zeros at first.
    pub residual: &'a mut Rows,
    /// 1 keeps all that was lost.
    pub decay: f32,
}

/// Compresses the given rows of `values` in one pass, and leaves the others alone.
pub fn compress(
    values: &mut Rows,
    rows: &[usize],
    codec: Codec,
    feedback: Option<Feedback>,
) -> Result<()> {
    const OPERATION: &str = "compress";
    if let Some(Feedback { residual, .. }) = &feedback {
        values.check_like(OPERATION, residual, values.rows())?;
    }
    let mut is_chosen = vec![false; values.rows()];
    for &row in rows {
        let outside = || Error::mismatch(OPERATION, format!("rows below {}", values.rows()), row);
        *is_chosen.get_mut(row).ok_or_else(outside)? = true;
    }
    let is_aligned =
        values.segments().iter().all(|segment| segment.columns.start.is_multiple_of(codec.run));
    if !(1..=LONGEST_RUN).contains(&codec.run) || !is_aligned {
        let expected =
            format!("runs of at most {LONGEST_RUN} that do not cross the buffer's segments");
        return Err(Error::mismatch(OPERATION, expected, codec.run));
    }
    let is_chosen: Arc<[_]> = is_chosen.into();
    let decay = feedback.as_ref().map(|feedback| feedback.decay);
    let buffers = [Some(values), feedback.map(|feedback| feedback.residual)];
    let reach = |operands: &[&Rows]| {
        Reach::by_row(operands, |row| is_chosen[row].then_some(())).in_runs_of(codec.run)
    };
    for_pieces(buffers, [], reach, |Piece { columns, stride }, buffers, []| {
        let is_chosen = is_chosen.clone();
        let width = columns.len();
        launch(Compress { codec, decay, is_chosen, width, stride, tiling: None }, buffers, []);
    })
}

impl Tiling {
    /// The most values that a tile may have for [`keep_largest`](Self::keep_largest).
    pub const LARGEST_TILE: usize = LONGEST_RUN;

    /// Zeroes all but the `count` values of largest magnitude in each tile.
    ///
    /// # Shapes
    /// - `values` and result: `[rows, values of the tensor]`
    pub fn keep_largest(&self, values: Tensor<2>, count: usize) -> Result<Tensor<2>> {
        let [rows, width] = self.check("top-k", &values)?;
        let run = self.tile_len();
        if run > LONGEST_RUN {
            return Err(Error::mismatch(
                "top-k",
                format!("tiles of at most {LONGEST_RUN} values"),
                run,
            ));
        }
        let codec = Codec { run, density: count as f64 / run as f64, rounding: Rounding::Exact };
        let is_chosen = vec![true; rows].into();
        let tiling = Some(self.places());
        let mut unused = Buffer::scratch(1, &values.device());
        let mut buffer = Buffer::new(values.flatten(0, 1));
        launch(
            Compress { codec, decay: None, is_chosen, width, stride: width, tiling },
            [&mut buffer, &mut unused],
            [],
        );
        Ok(buffer.take().reshape([rows, width]))
    }
}

struct Compress {
    codec: Codec,
    /// `None` without error feedback.
    decay: Option<f32>,
    is_chosen: Arc<[bool]>,
    width: usize,
    stride: usize,
    /// If runs are tiles: where each starts, and how far from there each of its values lies.
    tiling: Option<[Vec<u32>; 2]>,
}

impl Kernel<2, 0> for Compress {
    fn cpu(&self, [values, residual]: [&mut [f32]; 2], []: [&[f32]; 0]) {
        cpu::compress(self, values, residual);
    }

    fn gpu(&self, gpu: &Gpu, [values, residual]: [BufferArg; 2], []: [BufferArg; 0]) {
        gpu::compress(self, gpu, values, residual);
    }
}

/// The bits of the largest finite `f16` and `bf16`, as an `f32`.
const LARGEST_F16: u32 = 0x477f_e000;
const LARGEST_BF16: u32 = 0x7f7f_0000;
/// Below 2^-14, an `f16` is a multiple of 2^-24.
const SMALLEST_NORMAL_F16: u32 = 0x3880_0000;
const F16_STEPS_IN_ONE: f32 = 16_777_216.0;
const MAGNITUDE: u32 = 0x7fff_ffff;
