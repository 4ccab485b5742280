//! Looks at the header of each page of a Parquet file before the page is unpacked. The crate unpacks a
//! page whole, and does not say beforehand how large it will be.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use manynode_base::{Error, Result, host_memory};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::reader::{ChunkReader, Length};

use super::LARGEST_RECORD;

/// What a page has beside its values: their lengths, and whether they are null.
const PAGE_SLACK: u64 = 1024;
/// Smaller pages are not worth asking the system about.
const SMALL_PAGE: u64 = 16 << 20;

/// A file that refuses a page with a record past the limit, and one that does not fit in memory.
pub(super) struct GuardedFile {
    file: File,
    path: PathBuf,
    /// The crate would pass it on only as text.
    refusal: Mutex<Option<Error>>,
}

impl GuardedFile {
    pub(super) fn new(file: File, path: PathBuf) -> Self {
        Self { file, path, refusal: Mutex::default() }
    }

    /// Why the last page was refused, if it was.
    pub(super) fn take_refusal(&self) -> Option<Error> {
        self.refusal.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn check(&self, page: PageSize) -> Result<()> {
        if page.bytes.saturating_sub(PAGE_SLACK) / page.values.max(1) > LARGEST_RECORD as u64 {
            let limit = LARGEST_RECORD >> 20;
            let problem =
                format!("has a row that is longer than {limit} MiB, the most for a record");
            return Err(Error::input(&self.path, problem));
        }
        if page.bytes < SMALL_PAGE {
            return Ok(());
        }
        // The buffer of some codecs grows by doubling.
        host_memory::require_for_file(&self.path, page.bytes.saturating_mul(2))
    }
}

impl Length for GuardedFile {
    fn len(&self) -> u64 {
        Length::len(&self.file)
    }
}

impl ChunkReader for GuardedFile {
    type T = BufReader<File>;

    /// The reader of pages calls this where a header starts.
    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        let mut reader = self.file.get_read(start)?;
        if let Some(Err(refusal)) = PageSize::of(reader.fill_buf()?).map(|page| self.check(page)) {
            *self.refusal.lock().unwrap_or_else(PoisonError::into_inner) = Some(refusal);
            return Err(ParquetError::General("a page is too large".into()));
        }
        Ok(reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        self.file.get_bytes(start, length)
    }
}

struct PageSize {
    /// Once it is unpacked.
    bytes: u64,
    values: u64,
}

impl PageSize {
    /// A header is in Thrift's compact form. It starts with the page's type, its two sizes and perhaps a
    /// checksum, and then has a struct that starts with the number of values.
    fn of(mut header: &[u8]) -> Option<Self> {
        const STRUCT: u8 = 12;
        let _page_type = take_integer(&mut header)?;
        let bytes = take_integer(&mut header)?;
        while header.first()? & 0xf != STRUCT {
            take_integer(&mut header)?;
        }
        Some(Self { bytes, values: take_integer(&mut &header[1..])? })
    }
}

/// The size of a field of 32 bits, which is stored seven bits to a byte, with its sign in the lowest.
fn take_integer(rest: &mut &[u8]) -> Option<u64> {
    const INTEGER: u8 = 5;
    rest.split_off_first().filter(|&field| field & 0xf == INTEGER)?;
    let len = rest.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
    let digits = rest.split_off(..len)?.iter().rev();
    Some(digits.fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)) >> 1)
}
