//! The types of PTX. A register holds any of them in its lowest bits.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Type {
    Unsigned(u32),
    Signed(u32),
    F16,
    Bf16,
    Tf32,
    F32,
    F64,
}

impl Type {
    /// For a pair such as `f16x2`, it is the type of each half.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches("x2") {
            "pred" => Self::Unsigned(1),
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "tf32" => Self::Tf32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            name => match name.split_at_checked(1)? {
                ("b" | "u", bits) => Self::Unsigned(bits.parse().ok()?),
                ("s", bits) => Self::Signed(bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 => 16,
            Self::Tf32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub(crate) fn is_float(self) -> bool {
        !matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }

    /// The register's value as an integer, or the bits of a float.
    pub(crate) fn integer(self, register: u64) -> i128 {
        let unused = 64 - self.bits();
        match self {
            Self::Signed(_) => ((register << unused) as i64 >> unused).into(),
            _ => (register << unused >> unused).into(),
        }
    }

    pub(crate) fn float(self, register: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(register as u16).into(),
            Self::Bf16 => bf16::from_bits(register as u16).into(),
            Self::Tf32 => f32::from_bits(register as u32 & !0x1fff).into(),
            Self::F32 => f32::from_bits(register as u32).into(),
            Self::F64 => f64::from_bits(register),
            _ => self.integer(register) as f64,
        }
    }

    /// The register that holds `value` in this float type. Only `f32` has other roundings than the nearest.
    pub(crate) fn round(self, value: f64, rounding: Rounding) -> u64 {
        match self {
            Self::F16 => f16::from_f64(value).to_bits().into(),
            Self::Bf16 => bf16::from_f64(value).to_bits().into(),
            Self::Tf32 => ((value as f32).to_bits().saturating_add(0x1000) & !0x1fff).into(),
            Self::F32 => rounding.to_f32(value).to_bits().into(),
            _ => value.to_bits(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    Nearest,
    Down,
    Up,
    ToZero,
}

impl Rounding {
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "rn" => Some(Self::Nearest),
            "rm" => Some(Self::Down),
            "rp" => Some(Self::Up),
            "rz" => Some(Self::ToZero),
            _ => None,
        }
    }

    pub(crate) fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
            Self::ToZero => value.trunc(),
        }
    }

    fn to_f32(self, value: f64) -> f32 {
        let nearest = value as f32;
        let goes_down = match self {
            Self::Nearest => return nearest,
            Self::ToZero => value > 0.0,
            other => other == Self::Down,
        };
        match goes_down {
            true if f64::from(nearest) > value => nearest.next_down(),
            false if f64::from(nearest) < value => nearest.next_up(),
            _ => nearest,
        }
    }
}
