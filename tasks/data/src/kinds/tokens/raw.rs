//! Files of nothing but token numbers, as nanoGPT writes them. Any bytes could be read as such, so
//! these checks look for what else a file may be.

use encoding_rs::UTF_8;

use super::Header;
use crate::Problem;
use crate::files::shard::{Integer, widened};
use crate::files::signature;

/// The bytes at the start of a file that are looked at.
const SAMPLE: usize = 8192;
/// Fewer bytes show no pattern.
const SMALLEST_SAMPLE: usize = 128;

/// Takes the whole file for tokens of this type, unless it looks like something else.
pub(super) fn header(file: &[u8], integer: Integer) -> Result<Header, Problem> {
    let sample = &file[..file.len().min(SAMPLE)];
    if file.is_empty() {
        return Err("is empty".into());
    }
    signature::refuse_pointer(file)?;
    if let [0x1f, 0x8b, 8, ..] = file {
        return Err("is gzipped; unpack it, so that it can be mapped into memory".into());
    }
    if signature::is_zstd(file) {
        return Err(
            "is packed by Zstandard; unpack it, so that it can be mapped into memory".into()
        );
    }
    if let Some(kind) = signature::describe(sample) {
        return Err(format!(
            "is {kind}; tokens are read from raw numbers, .npy files, and llm.c and Megatron shards"
        ));
    }
    if is_text(sample) {
        return Err("is text, not tokens; to tokenize it, set `data.kind = \"text\"`".into());
    }
    if let Some(advice) = other_width(sample, integer.bytes) {
        return Err(advice.into());
    }
    if !file.len().is_multiple_of(integer.bytes) {
        return Err(format!(
            "has {} bytes, which is no whole number of {}-byte tokens{}",
            file.len(),
            integer.bytes,
            narrower_types(integer)
        ));
    }
    Ok(Header { start: 0, count: (file.len() / integer.bytes) as u64, integer })
}

/// The end of a sentence that offers the types which are narrower than `integer`.
pub(super) fn narrower_types(integer: Integer) -> &'static str {
    match integer.bytes {
        8 => "; if its tokens have two or four bytes, set `data.token_type = \"u16\"` or `\"u32\"`",
        4 => "; if its tokens have two bytes, set `data.token_type = \"u16\"`",
        _ => "",
    }
}

/// Among the bytes of tokens, many are control characters.
fn is_text(sample: &[u8]) -> bool {
    let (text, ..) = UTF_8.decode(sample);
    let is_control = |letter: char| letter.is_ascii_control() && !letter.is_ascii_whitespace();
    let undecoded = text.matches(char::REPLACEMENT_CHARACTER).count();
    sample.len() >= 32 && !text.contains(is_control) && 8 * undecoded < sample.len()
}

/// What to set, if the tokens seem not to have `width` bytes.
fn other_width(sample: &[u8], width: usize) -> Option<&'static str> {
    if sample.len() < SMALLEST_SAMPLE {
        return None;
    }
    let of_eight = Halves::of(widened::<8>(sample), 32);
    let of_four = Halves::of(widened::<4>(sample), 16);
    // The high halves of four-byte tokens are nearly always 0 or 1, and the low halves are not.
    let has_small_high_halves = of_four.high <= 3 && of_four.low > 3;
    // Two small tokens that are read as one have halves of like size.
    let has_like_halves = of_four.high > 0 && of_four.low <= 4 * of_four.high;
    if width < 8 && of_eight.high == 0 && of_eight.low > 0 {
        Some("looks like eight-byte tokens; set `data.token_type = \"i64\"`")
    } else if width == 2 && (has_small_high_halves || (of_four.high == 0 && of_four.low > 0)) {
        Some("looks like four-byte tokens; set `data.token_type = \"u32\"`")
    } else if width == 4 && has_like_halves && of_four.high < 256 {
        Some("looks like two-byte tokens; set `data.token_type = \"u16\"`")
    } else {
        None
    }
}

/// The largest low half and the largest high half of some numbers.
#[derive(Default)]
struct Halves {
    low: u64,
    high: u64,
}

impl Halves {
    fn of(numbers: impl Iterator<Item = u64>, bits_in_half: u32) -> Self {
        let mut largest = Self::default();
        for number in numbers {
            largest.low = largest.low.max(number % (1 << bits_in_half));
            largest.high = largest.high.max(number >> bits_in_half);
        }
        largest
    }
}
