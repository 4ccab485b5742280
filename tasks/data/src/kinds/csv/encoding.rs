//! The text of a table. Excel saves one in the system's own encoding, which the file does not name.

use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use manynode_base::text::{Encoding, TextReader};
use manynode_base::{Error, Result};

use crate::files::signature;

/// The detector is slow past the first byte that is not ASCII, so it gets so many bytes from there.
const SAMPLE: usize = 64 << 10;
/// A table has too few words to tell Latin alphabets apart, so the detector is told to expect a Western one.
const WESTERN_DOMAIN: &[u8] = b"fr";

/// Unless the encoding is `given`, any but Unicode and Windows-1252 is refused, and the latter is noted.
pub(super) fn decode(
    bytes: &[u8],
    path: &Path,
    given: Option<Encoding>,
    notes: &mut Vec<String>,
) -> Result<String> {
    signature::refuse_pointer(bytes).map_err(|problem| Error::input(path, problem))?;
    if let Some(kind) = signature::describe(bytes) {
        return Err(Error::input(path, format!("is {kind}; save the table as CSV")));
    }
    let encoding = given.unwrap_or_else(|| detect(bytes));
    if given.is_none() && encoding.0 == WINDOWS_1252 {
        let note = "is not UTF-8, and was read as Windows-1252; `data.encoding` can name another";
        notes.push(format!("{} {note}", path.display()));
    } else if given.is_none() && ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding.0) {
        let name = encoding.0.name();
        let advice = "save the file as UTF-8, or name its encoding in `data.encoding`";
        return Err(Error::input(path, format!("is not UTF-8, and looks like {name}; {advice}")));
    }
    TextReader::of_data(bytes, path, encoding).into_string(bytes.len())
}

fn detect(bytes: &[u8]) -> Encoding {
    let end = bytes.len().min(encoding_rs::Encoding::ascii_valid_up_to(bytes) + SAMPLE);
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes[..end], end == bytes.len());
    let marked = encoding_rs::Encoding::for_bom(bytes).map(|(encoding, _)| encoding);
    Encoding(marked.unwrap_or(detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Allow)))
}
