//! The room that text takes. The reader's browser chooses the font, so widths are those of a wide one.

use crate::format::printable;

/// The library divides a font's size by this.
const SIZE_PER_EM: f64 = 1.24;

/// At least the width of `text` in the usual sans-serif fonts of that size.
pub(super) fn width(text: &str, size: u32) -> u32 {
    let ems = |letter: char| match letter {
        'i' | 'j' | 'l' | ' ' | '.' | ',' | ':' | '/' | '\'' => 0.34,
        'f' | 'r' | 't' | '-' | '(' | ')' | '[' | ']' => 0.42,
        'm' | 'w' | 'M' | 'W' | '%' | '@' => 1.0,
        'a'..='z' | '0'..='9' | '_' => 0.64,
        _ if letter.is_ascii() => 0.84,
        _ => 1.1,
    };
    (text.chars().map(ems).sum::<f64>() * f64::from(size) / SIZE_PER_EM).ceil() as u32
}

/// `text` within `room`, with its middle left out if need be.
pub(super) fn shortened(text: &str, room: u32, size: u32) -> String {
    let text = printable(text);
    if width(&text, size) <= room {
        return text;
    }
    let letters: Vec<_> = text.chars().collect();
    let with_ends = |kept: usize| -> String {
        letters[..kept].iter().chain(&['…']).chain(&letters[letters.len() - kept..]).collect()
    };
    let fitting = (1..letters.len().div_ceil(2)).map(with_ends);
    fitting.take_while(|it| width(it, size) <= room).last().unwrap_or_else(|| "…".into())
}

/// `text` in at most `most` lines within `room`, which break at spaces where they can.
pub(super) fn wrapped(text: &str, room: u32, size: u32, most: usize) -> Vec<String> {
    let text = printable(text);
    let mut rest = text.as_str();
    let mut lines = Vec::new();
    while lines.len() + 1 < most && width(rest, size) > room {
        let starts = rest.char_indices().skip(1).map(|(at, _)| at);
        let Some(end) = starts.take_while(|&at| width(&rest[..at], size) <= room).last() else {
            break;
        };
        let end = rest[..end].rfind(' ').filter(|&space| space > end / 3).unwrap_or(end);
        lines.push(rest[..end].to_owned());
        rest = rest[end..].trim_start();
    }
    lines.push(shortened(rest, room, size));
    lines
}
