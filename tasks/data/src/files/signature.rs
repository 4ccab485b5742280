//! Names a kind of file by its first bytes.

use crate::Problem;

/// So many bytes hold every signature.
pub(crate) const HEAD: u64 = 512;
pub(crate) const GZIP: &[u8] = b"\x1f\x8b";
pub(crate) const ZIP: &[u8] = b"PK\x03\x04";
/// With the first byte of a page's header, since a column of a CSV file may be named `PAR1`.
pub(crate) const PARQUET: &[u8] = b"PAR1\x15";
pub(crate) const NPY: &[u8] = b"\x93NUMPY";
pub(crate) const MEGATRON_INDEX: &[u8] = b"MMIDIDX\0\0";

/// Each signature's offset and bytes, and what it shows.
const KINDS: [(usize, &[u8], &str); 14] = [
    (0, ZIP, "a zip archive, such as a .npz or PyTorch file"),
    (0, b"\xfd7zXZ\0", "packed by xz"),
    (4, b"1AY&SY", "packed by bzip2"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive"),
    (257, b"ustar\0", "a tar archive"),
    (257, b"ustar  \0", "a tar archive"),
    (0, PARQUET, "a Parquet file"),
    (0, b"ARROW1\0\0", "an Arrow file"),
    (0, b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
    (0, NPY, "a .npy file"),
    (0, MEGATRON_INDEX, "a Megatron index"),
    (0, b"TNTIDX\0\0", "a fairseq index"),
    (0, b"GGUF\x03\0\0\0", "a GGUF file"),
    (0, b"%PDF-", "a PDF document"),
];

/// What a file that starts with `head` is, to follow "is", if it is of a well-known binary kind.
pub(crate) fn describe(head: &[u8]) -> Option<&'static str> {
    let has = |offset, bytes| head.get(offset..).is_some_and(|rest: &[u8]| rest.starts_with(bytes));
    match head {
        [0x80, 4 | 5, 0x95, _, _, _, _, 0, 0, 0, 0, ..] => Some("a Python pickle"),
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', b' '..=b'~', b' '..=b'~', ..] => {
            Some("a safetensors file")
        }
        [0xff, 0xff, 0xff, 0xff, _, _, 0, 0, 0x10, 0, 0, 0, ..] => Some("an Arrow file"),
        _ => KINDS.iter().find(|(offset, bytes, _)| has(*offset, bytes)).map(|(.., kind)| *kind),
    }
}

/// A frame of data, or one that is to be skipped, as `pzstd` writes first.
pub(crate) fn is_zstd(head: &[u8]) -> bool {
    matches!(head, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Refuses a file that a clone has left in the place of the data.
pub(crate) fn refuse_pointer(head: &[u8]) -> Result<(), Problem> {
    if head.starts_with(b"version https://git-lfs") {
        Err("only points to a file in Git LFS; fetch that with `git lfs pull`".into())
    } else if head.starts_with(b"/annex/objects/") {
        Err("only points to a file in git-annex; fetch that with `git annex get`".into())
    } else {
        Ok(())
    }
}
