//! The header of NumPy's .npy files, such as `{'descr': '<u2', 'fortran_order': False, 'shape': (640,), }`.
//! `npyz` and `ndarray-npy` parse it with `pest`, which needs a C compiler.

use super::Header;
use crate::Problem;
use crate::files::shard::Integer;

const LARGEST_HEADER: usize = 64 << 10;

/// The rows of a matrix are taken one after another.
pub(super) fn header(file: &[u8]) -> Result<Header, Problem> {
    let damaged = || "is a .npy file whose header is cut short or damaged".to_owned();
    let (text_start, length) = match *file.get(6..12).ok_or_else(damaged)? {
        [1, _, low, high, ..] => (10, usize::from(u16::from_le_bytes([low, high]))),
        [2 | 3, _, a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(damaged()),
    };
    if length > LARGEST_HEADER {
        return Err(format!("has a header of {length} bytes; at most 64 KiB are read"));
    }
    let start = text_start + length;
    let text = file.get(text_start..start).and_then(|bytes| str::from_utf8(bytes).ok());
    let text = text.ok_or_else(damaged)?.replace('"', "'").replace(' ', "");

    let integer = match between(&text, "'descr':'", '\'') {
        Some(name) => integer(name)?,
        None if text.contains("'descr':[") => return Err("holds records, not tokens".into()),
        None => return Err(damaged()),
    };
    let shape = between(&text, "'shape':(", ')').ok_or_else(damaged)?.split_terminator(',');
    let shape: Vec<u64> = shape.map(str::parse).collect::<Result<_, _>>().map_err(|_| damaged())?;
    let is_matrix = shape.iter().filter(|&&size| size > 1).count() > 1;
    if is_matrix && !text.contains("'fortran_order':False") {
        return Err("is stored column by column; save `numpy.ascontiguousarray` of it".into());
    }
    Ok(Header { start, count: shape.into_iter().fold(1, u64::saturating_mul), integer })
}

fn between<'a>(text: &'a str, opening: &str, closing: char) -> Option<&'a str> {
    let (_, rest) = text.split_once(opening)?;
    Some(rest.split_once(closing)?.0)
}

fn integer(name: &str) -> Result<Integer, Problem> {
    let bytes = |digit: u8| usize::from(digit - b'0');
    match *name.as_bytes() {
        [b'<' | b'|', b'u', size @ (b'1' | b'2' | b'4' | b'8')] => {
            Ok(Integer::unsigned(bytes(size)))
        }
        [b'<' | b'|', b'i', size @ (b'1' | b'2' | b'4' | b'8')] => Ok(Integer::signed(bytes(size))),
        [b'>', b'u' | b'i', ..] => {
            Err(format!("holds big-endian integers (`{name}`); save them as little-endian"))
        }
        [_, b'f', ..] => Err(format!("holds floats (`{name}`), and tokens are integers")),
        [_, b'O', ..] => Err("holds Python objects; save one flat array of integers".into()),
        _ => Err(format!("holds values of the type `{name}`, and tokens are integers")),
    }
}
