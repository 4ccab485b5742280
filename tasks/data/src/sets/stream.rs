//! One run of tokens, in memory or in files.

use std::ops::Range;
use std::sync::Arc;

use manynode_base::Result;

use crate::files::shard::Shard;
use crate::rules::held_out;

#[derive(Debug)]
pub(crate) enum Tokens {
    Memory(Vec<u32>),
    Mapped {
        shards: Vec<Shard>,
        /// The position in the stream at which each shard ends.
        ends: Vec<usize>,
    },
    /// Pieces of other tokens, in another order.
    Rearranged {
        source: Arc<Tokens>,
        pieces: Vec<Range<usize>>,
        /// The position in this stream at which each piece ends.
        ends: Vec<usize>,
    },
}

/// Some of the tokens.
pub(crate) type Part = (Arc<Tokens>, Range<usize>);

impl Tokens {
    /// The shards, one after another.
    pub(crate) fn mapped(shards: Vec<Shard>) -> Self {
        Self::Mapped { ends: ends_of(shards.iter().map(Shard::len)), shards }
    }

    /// These pieces of `source`, one after another.
    pub(crate) fn rearranged(source: Arc<Self>, pieces: Vec<Range<usize>>) -> Self {
        Self::Rearranged { source, ends: ends_of(pieces.iter().map(Range::len)), pieces }
    }

    pub(crate) fn copy_to(&self, range: Range<usize>, copy: &mut Vec<i32>) {
        match self {
            Self::Memory(tokens) => copy.extend(tokens[range].iter().map(|&token| token as i32)),
            Self::Mapped { shards, ends } => {
                overlaps(shards, ends, range).for_each(|(shard, part)| shard.copy_to(part, copy));
            }
            Self::Rearranged { source, pieces, ends } => {
                in_source(pieces, ends, range).for_each(|part| source.copy_to(part, copy));
            }
        }
    }

    pub(crate) fn add_to_checksum(&self, range: Range<usize>, checksum: &mut crc32fast::Hasher) {
        match self {
            Self::Memory(tokens) => checksum.update(bytemuck::cast_slice(&tokens[range])),
            Self::Mapped { shards, ends } => {
                for (shard, part) in overlaps(shards, ends, range) {
                    shard.add_to_checksum(part, checksum);
                }
            }
            Self::Rearranged { source, pieces, ends } => {
                in_source(pieces, ends, range).for_each(|it| source.add_to_checksum(it, checksum));
            }
        }
    }

    pub(crate) fn whole(self) -> Part {
        let len = match &self {
            Self::Memory(tokens) => tokens.len(),
            Self::Mapped { ends, .. } | Self::Rearranged { ends, .. } => {
                ends.last().copied().unwrap_or(0)
            }
        };
        (Arc::new(self), 0..len)
    }

    /// The training part, and the last `fraction` for validation.
    pub(crate) fn hold_out(self, fraction: f64) -> Result<(Part, Option<Part>)> {
        let (tokens, Range { end, .. }) = self.whole();
        let cut = end - held_out(fraction, end)?;
        Ok(((tokens.clone(), 0..cut), (cut < end).then_some((tokens, cut..end))))
    }
}

fn ends_of(lens: impl Iterator<Item = usize>) -> Vec<usize> {
    let add = |end: &mut usize, len| {
        *end += len;
        Some(*end)
    };
    lens.scan(0, add).collect()
}

/// Each shard or piece that holds some of `range`, with the positions of those tokens in it.
fn overlaps<'a, T>(
    parts: &'a [T],
    ends: &'a [usize],
    range: Range<usize>,
) -> impl Iterator<Item = (&'a T, Range<usize>)> {
    let first = ends.partition_point(|&end| end <= range.start);
    (first..parts.len()).map_while(move |at| {
        let start = at.checked_sub(1).map_or(0, |before| ends[before]);
        let inside = || range.start.saturating_sub(start)..range.end.min(ends[at]) - start;
        (start < range.end).then(|| (&parts[at], inside()))
    })
}

/// Where a `range` of rearranged tokens lies in their source.
fn in_source<'a>(
    pieces: &'a [Range<usize>],
    ends: &'a [usize],
    range: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let place = |(piece, inside): (&Range<usize>, Range<usize>)| {
        piece.start + inside.start..piece.start + inside.end
    };
    overlaps(pieces, ends, range).map(place)
}
