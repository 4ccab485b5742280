//! Runs an operation over its buffers a piece at a time, wherever they lie.
//!
//! A piece is some columns of all rows. Of buffers on the device, it is a segment as it lies. Of those that
//! wait, it is copied to the device and back, and so a kernel never learns of the difference.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::ops::Range;

use burn::tensor::Device;

use super::segment::{Move, Segment, cut};
use super::storage::{Storage, sets_by};
use super::values::Values;
use super::{Rows, stride_of};
use crate::cpu::ALIGNMENT;
use crate::launch::Buffer;
use crate::{Result, hardware};

/// The values that are handled at a time on the CPU.
pub const CPU_PIECE: usize = 1 << 20;
/// A GPU needs more to be busy.
const GPU_PIECE: usize = 1 << 24;
/// The most pieces on the device at one time: an optimizer's four, and one on its way.
const PIECES_AT_ONCE: u64 = 5;

/// The columns that an operation has at hand, and the distance between rows in its buffers.
pub(crate) struct Piece {
    pub(crate) columns: Range<usize>,
    pub(crate) stride: usize,
}

/// The rows that an operation needs and those that it changes. Of rows that wait, only these cross.
/// A buffer with a single row always does.
pub(crate) struct Reach {
    read: BTreeSet<usize>,
    /// All rows of a set get the same values, which are stored once.
    written: Vec<Vec<usize>>,
    /// Pieces start at multiples of this.
    grain: usize,
}

impl Reach {
    /// Of an operation across rows. One that is written and not read must be overwritten as a whole.
    pub(crate) fn new(read: impl IntoIterator<Item = usize>, written: Vec<Vec<usize>>) -> Self {
        Self { read: read.into_iter().collect(), written, grain: ALIGNMENT }
    }

    /// Of one that takes each row by itself, and leaves those without a `treatment` alone. Rows that have
    /// the same treatment, and are stored once in all operands, are worked on once and stay so.
    pub(crate) fn by_row<T: Hash + Eq>(
        operands: &[&Rows],
        treatment: impl Fn(usize) -> Option<T>,
    ) -> Self {
        let tall = Vec::from_iter(operands.iter().filter(|operand| operand.rows > 1));
        let addresses = |row| Vec::from_iter(tall.iter().map(|it| it.values.address(row)));
        let written = sets_by(operands[0].rows, |row| Some((treatment(row)?, addresses(row))));
        Self::new(Vec::from_iter(written.iter().map(|set| set[0])), written)
    }

    /// Of one that treats each row alike.
    pub(crate) fn alike(operands: &[&Rows]) -> Self {
        Self::by_row(operands, |_| Some(()))
    }

    /// The same for an operation on runs of `len` columns, which no piece may cut.
    pub(crate) fn in_runs_of(self, len: usize) -> Self {
        let shared_factor = 1 << len.trailing_zeros().min(ALIGNMENT.ilog2());
        Self { grain: len * (ALIGNMENT / shared_factor), ..self }
    }

    /// The part of it that concerns a buffer of so many rows.
    fn within(&self, rows: usize) -> Self {
        if rows == 1 {
            return Self::new([0], vec![vec![0]]);
        }
        Self::new(self.read.iter().copied().filter(|&row| row < rows), self.written.clone())
    }
}

/// The most values in a temporary tensor on `device`, unless one node's share of it is larger.
pub fn piece_len(device: &Device) -> usize {
    if hardware::is_cpu(device) {
        return CPU_PIECE;
    }
    // A kernel's scratch memory may be a few times as large as its operand.
    GPU_PIECE.min(hardware::binding_limit(device) / size_of::<f32>() / 4)
}

/// The same for a part of `buffer`, which is less if that waits and has little room on the device.
pub fn piece_len_of(buffer: &Rows) -> usize {
    let room = buffer.waiting().map_or(u64::MAX, |waiting| waiting.stream_bytes());
    let fitting = room / PIECES_AT_ONCE / size_of::<f32>() as u64;
    fitting.min(piece_len(&buffer.device) as u64) as usize
}

/// The columns of the pieces in which `operands`, which are equally wide, pass through the device.
pub(super) fn streamed_columns(operands: &[&Rows], grain: usize) -> Vec<Range<usize>> {
    let fitting = operands.iter().map(|operand| piece_len_of(operand) / operand.rows).min();
    cut(0..operands[0].width, (fitting.unwrap_or(0) / grain).max(1) * grain).collect()
}

/// Calls `work` on each piece of buffers that have been [checked](Rows::check_like) to fit each other.
/// The first of `writes` must be there; for another that is not, it gets a buffer that it must not touch.
pub(crate) fn for_pieces<'a, const WRITES: usize, const READS: usize>(
    writes: [impl Into<Option<&'a mut Rows>>; WRITES],
    reads: [&Rows; READS],
    reach: impl FnOnce(&[&Rows]) -> Reach,
    work: impl FnMut(Piece, [&mut Buffer; WRITES], [&Buffer; READS]),
) -> Result<()> {
    let writes = writes.map(Into::into);
    let operands = Vec::from_iter(writes.iter().flatten().map(|rows| &**rows).chain(reads));
    let device = operands[0].device.clone();
    if operands.iter().all(|it| it.waiting().is_none() && it.is_cut_like(operands[0])) {
        in_place(writes, reads, &device, work);
        return Ok(());
    }
    let reach = reach(&operands);
    let columns = streamed_columns(&operands, reach.grain);
    streamed(writes, reads, &reach, columns, &device, work)
}

fn in_place<const WRITES: usize, const READS: usize>(
    writes: [Option<&mut Rows>; WRITES],
    reads: [&Rows; READS],
    device: &Device,
    mut work: impl FnMut(Piece, [&mut Buffer; WRITES], [&Buffer; READS]),
) {
    let mut unused = writes.each_ref().map(|rows| rows.is_none().then(|| Buffer::unused(device)));
    let mut writes = writes.map(|rows| rows.map(Rows::segments_mut).unwrap_or_default());
    let pieces = Vec::from_iter(writes[0].iter().map(Segment::piece));
    for (index, piece) in pieces.into_iter().enumerate() {
        let mut unused = unused.iter_mut().map(Option::as_mut);
        let written = writes
            .each_mut()
            .map(|segments| unused.next().flatten().unwrap_or_else(|| &mut segments[index].buffer));
        work(piece, written, reads.map(|rows| &rows.segments()[index].buffer));
    }
}

fn streamed<const WRITES: usize, const READS: usize>(
    writes: [Option<&mut Rows>; WRITES],
    reads: [&Rows; READS],
    reach: &Reach,
    pieces: Vec<Range<usize>>,
    device: &Device,
    mut work: impl FnMut(Piece, [&mut Buffer; WRITES], [&Buffer; READS]),
) -> Result<()> {
    let read_moves = reads.map(|rows| Move::of_rows(reach.within(rows.rows).read));
    let target = |(place, rows): (usize, Option<_>)| Some((place, Target::new(rows?, reach)));
    let mut targets = Vec::from_iter(writes.into_iter().enumerate().filter_map(target));
    for columns in pieces {
        let stride = stride_of(columns.len(), device);
        let load = |rows: &Rows, moves: &[Move]| {
            let mut segment = Segment::scratch(rows.rows, columns.clone(), stride, device);
            moves.iter().try_for_each(|&moved| rows.values.copy_to(&mut segment, moved))?;
            Result::Ok(segment.buffer)
        };
        let mut written = [(); WRITES].map(|()| Buffer::unused(device));
        let mut read = [(); READS].map(|()| Buffer::unused(device));
        for (place, target) in &targets {
            written[*place] = load(target.rows, &target.loaded)?;
        }
        for (place, rows) in reads.iter().enumerate() {
            read[place] = load(rows, &read_moves[place])?;
        }
        work(Piece { columns: columns.clone(), stride }, written.each_mut(), read.each_ref());
        for (place, target) in &mut targets {
            let buffer = written[*place].clone();
            target.store(&Segment { buffer, columns: columns.clone(), stride })?;
        }
        // A GPU would otherwise hold all the pieces that are in its queue.
        hardware::synchronise(device)?;
    }
    targets.into_iter().for_each(|(_, target)| target.finish());
    Ok(())
}

/// A buffer that is written piece by piece.
struct Target<'a> {
    rows: &'a mut Rows,
    loaded: Vec<Move>,
    stored: Vec<Move>,
    /// The rows that get the values of the first of their set.
    sets: Vec<Vec<usize>>,
}

impl<'a> Target<'a> {
    fn new(rows: &'a mut Rows, reach: &Reach) -> Self {
        let Reach { read, written: mut sets, .. } = reach.within(rows.rows);
        sets.retain(|set| !set.is_empty());
        if rows.waiting().is_none() {
            // On the device, each row has memory of its own.
            sets = sets.concat().into_iter().map(|row| vec![row]).collect();
        }
        let written = sets.concat();
        rows.discard(written.iter().copied().filter(|row| !read.contains(row)));
        let loaded = Move::of_rows(read.into_iter().chain(written));
        let stored = Move::of_rows(sets.iter().map(|set| set[0]));
        Self { rows, loaded, stored, sets }
    }

    fn store(&mut self, segment: &Segment) -> Result<()> {
        self.stored.iter().try_for_each(|&moved| self.rows.values.copy_from(segment, moved))
    }

    fn finish(self) {
        if let Values::Waiting(slots) = &mut self.rows.values {
            for set in self.sets {
                set[1..].iter().for_each(|&row| slots.share(set[0], row));
            }
        }
    }
}

impl Segment {
    fn piece(&self) -> Piece {
        Piece { columns: self.columns.clone(), stride: self.stride }
    }
}
