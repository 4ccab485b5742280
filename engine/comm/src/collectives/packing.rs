//! The compact form in which a compressed row travels between ranks.
//!
//! Each run is: a flag for whether it lists positions, and if so their number and each of them; a flag
//! for whether its values are whole floats; and the values. A run that is not in its codec's form
//! falls back on whole floats, so nothing is lost beyond the rounding of a level. Floats that take only
//! a few values, as SparseLoCo's do, travel as a palette and an index for each.

use bitstream_io::{BitRead, BitReader, BitWrite, BitWriter, LittleEndian};
use burn::tensor::f16;
use manynode_kernels::{Codec, MiniFloat, Rounding};

/// The bits that give the length of a palette.
const PALETTE_BITS: u32 = 10;

/// How the values of one run become codes.
#[derive(Clone, Copy)]
enum Form {
    Floats,
    F16,
    Bf16,
    Levels { bits: u32, least: f32, step: f32 },
    Mini { format: MiniFloat, top_exponent: u32 },
    Signs { magnitude: f32 },
}

impl Form {
    fn of(values: &[f32], rounding: Rounding) -> Self {
        let levels = |bits: u32, start: [f32; 2]| {
            let [least, greatest] =
                values.iter().fold(start, |[low, high], &it| [low.min(it), high.max(it)]);
            Self::Levels { bits, least, step: (greatest - least) / ((1 << bits) - 1) as f32 }
        };
        let candidates = match rounding {
            Rounding::Exact => vec![],
            Rounding::F16 => vec![Self::F16],
            Rounding::Bf16 => vec![Self::Bf16],
            // A kept value that is zero is not listed, but may have been an end of the levels.
            Rounding::Levels { bits } => {
                vec![levels(bits, [f32::MAX, f32::MIN]), levels(bits, [0.0; 2])]
            }
            Rounding::Mini(format) => {
                vec![Self::Mini { format, top_exponent: MiniFloat::top_exponent(values) }]
            }
            Rounding::Sign => {
                vec![Self::Signs { magnitude: values.first().map_or(0.0, |it| it.abs()) }]
            }
        };
        let rounding_error =
            4.0 * f32::EPSILON * values.iter().fold(0.0, |largest, it| it.abs().max(largest));
        let keeps = |form: &Self| {
            let slack = if matches!(form, Self::Levels { .. }) { rounding_error } else { 0.0 };
            !values.is_empty()
                && values.iter().all(|&it| (form.decode(form.encode(it)) - it).abs() <= slack)
        };
        candidates.into_iter().find(keeps).unwrap_or(Self::Floats)
    }

    fn bits(self) -> u32 {
        match self {
            Self::Floats => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Levels { bits, .. } => bits,
            Self::Mini { format, .. } => format.bits,
            Self::Signs { .. } => 1,
        }
    }

    fn write_scales(self, write: &mut impl FnMut(u32, u32)) {
        match self {
            Self::Floats | Self::F16 | Self::Bf16 => {}
            Self::Levels { least, step, .. } => {
                write(32, least.to_bits());
                write(32, step.to_bits());
            }
            Self::Mini { top_exponent, .. } => write(8, top_exponent),
            Self::Signs { magnitude } => write(32, magnitude.to_bits()),
        }
    }

    fn encode(self, value: f32) -> u32 {
        match self {
            Self::Floats => value.to_bits(),
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => value.to_bits() >> 16,
            Self::Levels { bits, least, step } => {
                (((value - least) / step).round() as u32).min((1 << bits) - 1)
            }
            Self::Mini { format, top_exponent } => format.encode(value, top_exponent),
            Self::Signs { .. } => value.is_sign_negative().into(),
        }
    }

    fn decode(self, code: u32) -> f32 {
        match self {
            Self::Floats => f32::from_bits(code),
            Self::F16 => f16::from_bits(code as u16).to_f32(),
            Self::Bf16 => f32::from_bits(code << 16),
            Self::Levels { least, step, .. } => least + code as f32 * step,
            Self::Mini { format, top_exponent } => format.decode(code, top_exponent),
            Self::Signs { magnitude } => f32::from_bits(magnitude.to_bits() | code << 31),
        }
    }
}

fn index_bits(len: usize) -> u32 {
    len.next_power_of_two().ilog2().max(1)
}

/// The bits of the distinct values in rising order, or none unless listing them makes a run shorter.
fn palette(values: &[f32]) -> Vec<u32> {
    let mut palette: Vec<_> = values.iter().map(|value| value.to_bits()).collect();
    palette.sort_unstable();
    palette.dedup();
    let bits = 32 * palette.len() + index_bits(palette.len()) as usize * values.len();
    if palette.len() < 1 << PALETTE_BITS && bits < 32 * values.len() { palette } else { Vec::new() }
}

/// The bytes of a row that `codec` has compressed.
pub fn pack(row: &[f32], codec: Codec) -> Vec<u8> {
    let mut writer = BitWriter::endian(Vec::new(), LittleEndian);
    let mut write =
        |bits: u32, code: u32| writer.write_var(bits, code).expect("a code fits its bits");
    let value_bits = codec.rounding.bits() as usize;
    for run in row.chunks(codec.run) {
        let listed = Vec::from_iter((0..run.len()).filter(|&at| run[at] != 0.0));
        let index_bits = index_bits(run.len());
        let is_shorter = listed.len() * (index_bits as usize + value_bits) < run.len() * value_bits;
        let is_sparse = is_shorter || codec.kept(run.len()) < run.len();
        write(1, is_sparse.into());
        let values = if is_sparse {
            write(index_bits + 1, listed.len() as u32);
            listed.iter().for_each(|&at| write(index_bits, at as u32));
            listed.iter().map(|&at| run[at]).collect()
        } else {
            run.to_vec()
        };
        let form = Form::of(&values, codec.rounding);
        write(1, matches!(form, Form::Floats).into());
        form.write_scales(&mut write);
        if matches!(form, Form::Floats) {
            let palette = palette(&values);
            write(PALETTE_BITS, palette.len() as u32);
            palette.iter().for_each(|&bits| write(32, bits));
            if !palette.is_empty() {
                let index =
                    |value: &f32| palette.partition_point(|&it| it < value.to_bits()) as u32;
                values.iter().for_each(|it| write(self::index_bits(palette.len()), index(it)));
                continue;
            }
        }
        values.into_iter().for_each(|value| write(form.bits(), form.encode(value)));
    }
    write(7, 0);
    writer.into_writer()
}

/// The row that [`pack`] was given.
pub fn unpack(packed: &[u8], width: usize, codec: Codec) -> Vec<f32> {
    let mut reader = BitReader::endian(packed, LittleEndian);
    let mut read = |bits: u32| reader.read_var::<u32>(bits).expect("`pack` wrote it");
    let mut row = vec![0.0; width];
    for run in row.chunks_mut(codec.run) {
        let index_bits = index_bits(run.len());
        let positions: Vec<_> = match read(1) {
            1 => (0..read(index_bits + 1)).map(|_| read(index_bits) as usize).collect(),
            _ => (0..run.len()).collect(),
        };
        let form = match (read(1), codec.rounding) {
            (1, _) | (_, Rounding::Exact) => Form::Floats,
            (_, Rounding::F16) => Form::F16,
            (_, Rounding::Bf16) => Form::Bf16,
            (_, Rounding::Levels { bits }) => Form::Levels {
                bits,
                least: f32::from_bits(read(32)),
                step: f32::from_bits(read(32)),
            },
            (_, Rounding::Mini(format)) => Form::Mini { format, top_exponent: read(8) },
            (_, Rounding::Sign) => Form::Signs { magnitude: f32::from_bits(read(32)) },
        };
        let entries = if matches!(form, Form::Floats) { read(PALETTE_BITS) } else { 0 };
        let palette: Vec<_> = (0..entries).map(|_| f32::from_bits(read(32))).collect();
        for at in positions {
            run[at] = if palette.is_empty() {
                form.decode(read(form.bits()))
            } else {
                palette[read(self::index_bits(palette.len())) as usize]
            };
        }
    }
    row
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use manynode_base::Key;
    use manynode_kernels::Rows;

    use super::*;
    use crate::{Compression, Exchange, State};

    /// What a receiver would decode, and the form in which it travels.
    fn compressed(values: &[f32], compression: Compression) -> (Vec<f32>, Codec) {
        let mut rows = Rows::from_values(1, values, &Device::flex()).unwrap();
        let mut state = State::default();
        let exchange =
            compression.apply(&mut rows, &[0], state.scope(""), Exchange::everyone()).unwrap();
        (rows.to_vec().unwrap(), exchange.packing().unwrap())
    }

    #[test]
    fn a_packed_row_keeps_its_values_and_has_about_the_size_that_is_charged() {
        let values: Vec<_> = (0..10_001).map(|at| Key::new(at).normal() as f32).collect();
        let top_k = Compression::top_k(0.03, 4096);
        for compression in [
            Compression::f16(),
            Compression::bf16(),
            Compression::bits(8),
            Compression::bits(2),
            top_k,
            top_k.value_bits(2),
        ] {
            let (row, codec) = compressed(&values, compression);
            let packed = pack(&row, codec);
            let charged = compression.payload_bytes(row.len());
            assert!(
                packed.len().abs_diff(charged) <= 16,
                "{compression:?}: {} for {charged}",
                packed.len()
            );
            assert!(
                unpack(&packed, row.len(), codec)
                    .iter()
                    .zip(&row)
                    .all(|(a, b)| (a - b).abs() < 2e-6)
            );
            // Values that were never compressed survive too.
            assert_eq!(unpack(&pack(&values, codec), values.len(), codec), values);
        }
    }

    #[test]
    fn mini_floats_and_signs_travel_exactly_with_two_flags_for_each_block() {
        let values: Vec<_> = (0..8192).map(|at| Key::new(at).normal() as f32).collect();
        for compression in [Compression::fp8(), Compression::fp4(), Compression::sign()] {
            let (row, codec) = compressed(&values, compression);
            let packed = pack(&row, codec);
            assert_eq!(unpack(&packed, row.len(), codec), row);
            let flag_bytes = row.len() / codec.run / 4;
            assert!(packed.len() <= compression.payload_bytes(row.len()) + flag_bytes);
            assert_eq!(unpack(&pack(&values, codec), values.len(), codec), values);
        }
    }
}
