//! Token numbers in a file that is mapped into memory.

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::Mmap;
use rayon::prelude::*;

/// A pass over a file holds about so many bytes of it in memory, on each thread.
const BLOCK: usize = 1 << 20;
/// The most that the system maps around a page that is touched.
#[cfg(unix)]
const HUGE_PAGE: usize = 2 << 20;

/// A little-endian integer type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Integer {
    /// 1, 2, 4 or 8.
    pub(crate) bytes: usize,
    pub(crate) is_signed: bool,
}

impl Integer {
    pub(crate) const fn unsigned(bytes: usize) -> Self {
        Self { bytes, is_signed: false }
    }

    pub(crate) const fn signed(bytes: usize) -> Self {
        Self { bytes, is_signed: true }
    }

    /// Calls `visit` on each number in `bytes`, taken as unsigned.
    pub(crate) fn for_each(self, bytes: &[u8], visit: impl FnMut(u64)) {
        match self.bytes {
            1 => widened::<1>(bytes).for_each(visit),
            2 => widened::<2>(bytes).for_each(visit),
            4 => widened::<4>(bytes).for_each(visit),
            _ => widened::<8>(bytes).for_each(visit),
        }
    }

    /// Whether a number from [`for_each`](Self::for_each) stands for a negative one.
    pub(crate) fn is_negative(self, number: u64) -> bool {
        self.is_signed && number >> (8 * self.bytes - 1) == 1
    }
}

/// Each `BYTES` bytes as a little-endian number.
pub(crate) fn widened<const BYTES: usize>(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks::<BYTES>().0.iter().map(|number| {
        let mut wide = [0; 8];
        wide[..BYTES].copy_from_slice(number);
        u64::from_le_bytes(wide)
    })
}

#[expect(unsafe_code, reason = "memory mapping")]
pub(crate) fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the mapping is only read, as plain bytes. That nobody changes the file during a run
    // cannot be enforced, and is stated in the manual.
    unsafe { Mmap::map(file) }
}

/// The tokens of one file.
#[derive(Debug)]
pub(crate) struct Shard {
    /// Always from [`map`], and so backed by a file.
    file: Mmap,
    /// Where in it the tokens are.
    content: Range<usize>,
    integer: Integer,
}

impl Shard {
    pub(crate) fn new(file: Mmap, content: Range<usize>, integer: Integer) -> Self {
        Self { file, content, integer }
    }

    pub(crate) fn len(&self) -> usize {
        self.content.len() / self.integer.bytes
    }

    pub(crate) fn integer(&self) -> Integer {
        self.integer
    }

    pub(crate) fn copy_to(&self, tokens: Range<usize>, copy: &mut Vec<i32>) {
        self.integer.for_each(&self.file[self.bytes_of(tokens)], |token| copy.push(token as i32));
    }

    /// The largest token, taken as unsigned.
    pub(crate) fn largest(&self) -> u64 {
        let largest_in = |block| {
            let mut largest = 0;
            self.read_once(block, |bytes| {
                self.integer.for_each(bytes, |token| largest = largest.max(token));
            });
            largest
        };
        let blocks = Vec::from_iter(blocks(self.content.clone()));
        blocks.into_par_iter().map(largest_in).max().unwrap_or(0)
    }

    /// Adds the bytes of `tokens`, as they are stored.
    pub(crate) fn add_to_checksum(&self, tokens: Range<usize>, checksum: &mut crc32fast::Hasher) {
        for block in blocks(self.bytes_of(tokens)) {
            self.read_once(block, |bytes| checksum.update(bytes));
        }
    }

    fn bytes_of(&self, tokens: Range<usize>) -> Range<usize> {
        let start = self.content.start + tokens.start * self.integer.bytes;
        start..start + tokens.len() * self.integer.bytes
    }

    /// Gives the pages back afterwards, or a pass would leave the whole file in the process's memory.
    #[cfg_attr(unix, expect(unsafe_code, reason = "memory mapping"))]
    fn read_once(&self, block: Range<usize>, read: impl FnOnce(&[u8])) {
        read(&self.file[block.clone()]);
        #[cfg(unix)]
        {
            let start = block.start.saturating_sub(HUGE_PAGE);
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is read-only and backed by a file, so the next read of a page
            // brings back the same bytes.
            let _ = unsafe { self.file.unchecked_advise_range(advice, start, block.end - start) };
        }
    }
}

fn blocks(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = bytes.end;
    bytes.step_by(BLOCK).map(move |start| start..end.min(start + BLOCK))
}
