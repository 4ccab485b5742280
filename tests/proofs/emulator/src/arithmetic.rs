//! The instructions in which each thread computes one value from its own registers.

use std::cmp::Ordering;

use crate::number::{Rounding, Type};
use crate::opcode::Opcode;

/// From up to four operands.
pub(crate) type Function = Box<dyn Fn([u64; 4]) -> u64>;

/// None if the instruction is of another kind.
pub(crate) fn function(opcode: &Opcode) -> Option<Function> {
    let ty = *opcode.types.first()?;
    match opcode.name() {
        "selp" => Some(Box::new(|[a, b, holds, _]| if holds & 1 == 1 { a } else { b })),
        "setp" => comparison(opcode, ty),
        "cvt" => Some(conversion(opcode, ty, opcode.types[1])),
        _ if ty.is_float() && opcode.is_on_pairs() => {
            let of_half = on_floats(opcode, ty)?;
            Some(Box::new(move |pairs| of_half(pairs) | of_half(pairs.map(|it| it >> 16)) << 16))
        }
        _ if ty.is_float() => on_floats(opcode, ty),
        _ => on_integers(opcode, ty),
    }
}

fn on_floats(opcode: &Opcode, ty: Type) -> Option<Function> {
    let compute: fn(f64, f64, f64) -> f64 = match opcode.name() {
        "add" => |a, b, _| a + b,
        "sub" => |a, b, _| a - b,
        "mul" => |a, b, _| a * b,
        "div" => |a, b, _| a / b,
        "fma" => |a, b, c| a * b + c,
        "min" => |a, b, _| a.min(b),
        "max" => |a, b, _| a.max(b),
        "copysign" => |a, b, _| b.copysign(a),
        "neg" => |a, _, _| -a,
        "abs" => |a, _, _| a.abs(),
        "rcp" => |a, _, _| a.recip(),
        "sqrt" => |a, _, _| a.sqrt(),
        "rsqrt" => |a, _, _| a.sqrt().recip(),
        "ex2" => |a, _, _| a.exp2(),
        "lg2" => |a, _, _| a.log2(),
        "sin" => |a, _, _| a.sin(),
        "cos" => |a, _, _| a.cos(),
        "tanh" => |a, _, _| a.tanh(),
        _ => return None,
    };
    let rounding = opcode.find(Rounding::named).unwrap_or(Rounding::Nearest);
    Some(Box::new(move |[a, b, c, _]| {
        ty.round(compute(ty.float(a), ty.float(b), ty.float(c)), rounding)
    }))
}

fn on_integers(opcode: &Opcode, ty: Type) -> Option<Function> {
    let bits = ty.bits();
    let int = move |register| ty.integer(register);
    let shift = move |register: u64| (register as u32).min(bits);
    let product_shift = if opcode.has("hi") { bits } else { 0 };
    let product = move |a, b| (int(a).wrapping_mul(int(b)) >> product_shift) as u64;
    let field = |len: u64| ((1u128 << (len & 0xff).min(64)) - 1) as u64;
    Some(match opcode.name() {
        _ if opcode.has("cc") || opcode.has("sat") => return None,
        "add" => Box::new(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => Box::new(|[a, b, ..]| a.wrapping_sub(b)),
        "mul" => Box::new(move |[a, b, ..]| product(a, b)),
        "mad" => Box::new(move |[a, b, c, _]| product(a, b).wrapping_add(c)),
        "div" => Box::new(move |[a, b, ..]| int(a).checked_div(int(b)).unwrap_or(-1) as u64),
        "rem" => Box::new(move |[a, b, ..]| int(a).checked_rem(int(b)).unwrap_or(-1) as u64),
        "min" => Box::new(move |[a, b, ..]| int(a).min(int(b)) as u64),
        "max" => Box::new(move |[a, b, ..]| int(a).max(int(b)) as u64),
        "neg" => Box::new(|[a, ..]| a.wrapping_neg()),
        "abs" => Box::new(move |[a, ..]| int(a).unsigned_abs() as u64),
        "and" => Box::new(|[a, b, ..]| a & b),
        "or" => Box::new(|[a, b, ..]| a | b),
        "xor" => Box::new(|[a, b, ..]| a ^ b),
        "not" => Box::new(|[a, ..]| !a),
        "shl" => Box::new(move |[a, by, ..]| (int(a) << shift(by)) as u64),
        "shr" => Box::new(move |[a, by, ..]| (int(a) >> shift(by)) as u64),
        "popc" => Box::new(move |[a, ..]| int(a).count_ones().into()),
        "clz" => Box::new(move |[a, ..]| (int(a).leading_zeros() - (128 - bits)).into()),
        "brev" => Box::new(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        "bfe" if matches!(ty, Type::Unsigned(_)) => {
            Box::new(move |[a, start, len, _]| (int(a) >> shift(start)) as u64 & field(len))
        }
        "bfi" => Box::new(move |[a, b, start, len]| {
            b & !(field(len) << start) | (a & field(len)) << start
        }),
        "shf" if opcode.has("wrap") && opcode.has("l") => {
            Box::new(|[low, high, by, _]| joined(low, high) << (by % 32) >> 32)
        }
        "shf" if opcode.has("wrap") => {
            Box::new(|[low, high, by, _]| joined(low, high) >> (by % 32))
        }
        "prmt" => Box::new(|[low, high, picks, _]| {
            let byte = |at: u64| joined(low, high) >> (8 * (picks >> (4 * at) & 7)) & 0xff;
            (0..4).map(|at| byte(at) << (8 * at)).sum()
        }),
        _ => return None,
    })
}

fn joined(low: u64, high: u64) -> u64 {
    high << 32 | low & 0xffff_ffff
}

fn comparison(opcode: &Opcode, ty: Type) -> Option<Function> {
    let name = opcode.parts[1].as_str();
    let holds_for_nan = name.ends_with('u') || name == "nan";
    let holds: fn(Ordering) -> bool = match name {
        _ if opcode.parts.len() > 3 && !opcode.has("ftz") => return None,
        "eq" | "equ" => Ordering::is_eq,
        "ne" | "neu" => Ordering::is_ne,
        "lt" | "ltu" | "lo" => Ordering::is_lt,
        "le" | "leu" | "ls" => Ordering::is_le,
        "gt" | "gtu" | "hi" => Ordering::is_gt,
        "ge" | "geu" | "hs" => Ordering::is_ge,
        "num" => |_| true,
        "nan" => |_| false,
        _ => return None,
    };
    Some(if ty.is_float() {
        let order = move |a, b| ty.float(a).partial_cmp(&ty.float(b));
        Box::new(move |[a, b, ..]| order(a, b).map_or(holds_for_nan, holds).into())
    } else {
        Box::new(move |[a, b, ..]| holds(ty.integer(a).cmp(&ty.integer(b))).into())
    })
}

fn conversion(opcode: &Opcode, to: Type, from: Type) -> Function {
    if !to.is_float() && !from.is_float() {
        return Box::new(move |[a, ..]| to.integer(from.integer(a) as u64) as u64);
    }
    let rounding = opcode.find(Rounding::named).unwrap_or(Rounding::Nearest);
    let to_whole = opcode.find(|part| Rounding::named(part.strip_suffix('i')?));
    let saturates = opcode.has("sat");
    let convert = move |register| {
        let value = from.float(register);
        let value = to_whole.map_or(value, |rounding| rounding.to_whole(value));
        match to {
            Type::Unsigned(bits) => (value as i128).clamp(0, (1 << bits) - 1) as u64,
            Type::Signed(bits) => {
                (value as i128).clamp(-1 << (bits - 1), (1 << (bits - 1)) - 1) as u64
            }
            _ if saturates && value.is_nan() => 0,
            _ if saturates => to.round(value.clamp(0.0, 1.0), rounding),
            _ => to.round(value, rounding),
        }
    };
    if opcode.is_on_pairs() {
        return Box::new(move |[upper, lower, ..]| convert(upper) << 16 | convert(lower));
    }
    Box::new(move |[a, ..]| convert(a))
}
