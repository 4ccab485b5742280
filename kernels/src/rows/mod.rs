//! A buffer with a row for each node.

mod file;
mod pieces;
mod porter;
mod rectangles;
mod segment;
mod slots;
mod storage;
mod stretch;
mod tally;
mod values;
mod waiting;

use std::ops::Range;

use burn::tensor::Device;

pub use self::pieces::{CPU_PIECE, piece_len, piece_len_of};
pub(crate) use self::pieces::{Piece, Reach, for_pieces};
pub use self::porter::{Porter, Trip};
pub(crate) use self::segment::Segment;
pub use self::segment::cut;
use self::slots::Slots;
pub use self::storage::Storage;
pub use self::stretch::Stretch;
use self::tally::Claim;
use self::values::Values;
pub use self::waiting::{Usage, Waiting};
use crate::cpu::ALIGNMENT;
use crate::launch::Buffer;
use crate::{Error, Result, hardware};

/// Segments start at a multiple of this where they can, so that no run of a codec crosses two.
const SEGMENT_ALIGNMENT: usize = 4096;

/// A `[rows, width]` buffer of `f32` for a device, usually with one row for each node.
///
/// A buffer larger than the device can bind is cut into segments of columns, so that an operation
/// across rows never leaves a segment. In a run that is larger than the device, the rows wait elsewhere,
/// and pass through it in such pieces. Cloning is cheap: memory is copied on the first write.
///
/// In a plan, a buffer has a shape and [no values](Self::has_values).
#[derive(Clone, Debug)]
pub struct Rows {
    rows: usize,
    width: usize,
    segment_width: usize,
    /// The rows of the buffer that these were taken from, or else their own number.
    peers: usize,
    device: Device,
    values: Values,
}

impl Rows {
    /// The most rows that a buffer can have. Kernels loop over rows, and some drivers end a thread
    /// after 65,535 turns.
    pub const MAX_ROWS: usize = 1 << 14;
    /// The widest that a row can be; kernels count positions in 32 bits.
    pub const MAX_WIDTH: usize = u32::MAX as usize - ALIGNMENT;

    /// A buffer of zeros.
    pub fn zeros(rows: usize, width: usize, device: &Device) -> Result<Self> {
        Self::zeros_within(rows, width, hardware::binding_limit(device) / size_of::<f32>(), device)
    }

    /// A buffer of zeros whose segments hold at most `limit` floats, as on a smaller device.
    pub fn zeros_within(rows: usize, width: usize, limit: usize, device: &Device) -> Result<Self> {
        let columns = limit / rows.max(1);
        let multiple = if columns >= SEGMENT_ALIGNMENT { SEGMENT_ALIGNMENT } else { ALIGNMENT };
        let segment_width = (columns / multiple).max(1) * multiple;
        Self::blank(segment_width, device).on_device(rows, width)
    }

    /// A buffer that has a shape, of any width, and [no values](Self::has_values).
    pub fn without_values(rows: usize, width: usize) -> Result<Self> {
        let claim = Claim::first(rows, width);
        Self::blank(usize::MAX, &Device::flex()).holding(rows, width, Values::Absent(claim))
    }

    /// Zeros of this width on this device, cut into the same segments, so that the two buffers can
    /// meet in one operation. `rows` may not exceed this buffer's if it is near the binding limit.
    pub fn zeros_like(&self, rows: usize) -> Result<Self> {
        self.zeros_shaped(rows, self.width)
    }

    /// As [`zeros_like`](Self::zeros_like), with another width.
    pub fn zeros_shaped(&self, rows: usize, width: usize) -> Result<Self> {
        if let Values::Absent(claim) = &self.values {
            return self.holding(rows, width, Values::Absent(claim.another(rows, width)));
        }
        // Kernels read a single figure for each row, such as its norm, beside every piece.
        match self.waiting().filter(|_| width > 1) {
            Some(waiting) => self.in_room(rows, width, waiting),
            None => self.on_device(rows, width),
        }
    }

    /// A buffer that holds `values`, cut into `rows` rows.
    pub fn from_values(rows: usize, values: &[f32], device: &Device) -> Result<Self> {
        let mut buffer = Self::zeros(rows, values.len() / rows.max(1), device)?;
        buffer.write(values).map(|()| buffer)
    }

    /// One without rows, for others to take after.
    fn blank(segment_width: usize, device: &Device) -> Self {
        Self {
            rows: 0,
            width: 0,
            segment_width,
            peers: 0,
            device: device.clone().without_autodiff(),
            values: Values::OnDevice(Vec::new()),
        }
    }

    /// A buffer like this one, with another shape and other values.
    fn holding(&self, rows: usize, width: usize, values: Values) -> Result<Self> {
        check_shape(rows, if matches!(values, Values::Absent(_)) { 0 } else { width })?;
        let peers = if rows == self.rows { self.peers } else { rows };
        Ok(Self { rows, width, peers, values, ..Self::blank(self.segment_width, &self.device) })
    }

    fn in_room(&self, rows: usize, width: usize, waiting: &Waiting) -> Result<Self> {
        check_shape(rows, width)?;
        self.holding(rows, width, Values::Waiting(Slots::zeros(rows, width, waiting)))
    }

    fn on_device(&self, rows: usize, width: usize) -> Result<Self> {
        check_shape(rows, width)?;
        let device = &self.device;
        let segment = |columns: Range<usize>| {
            let stride = stride_of(columns.len(), device);
            let bytes = rows * stride * size_of::<f32>();
            let limit = hardware::binding_limit(device);
            if bytes > limit {
                return Err(Error::mismatch("allocate", format!("at most {limit} bytes"), bytes));
            }
            Ok(Segment { buffer: Buffer::zeros(rows * stride, device), columns, stride })
        };
        let segments = cut(0..width, self.segment_width).map(segment).collect::<Result<_>>()?;
        self.holding(rows, width, Values::OnDevice(segments))
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The device that works on the buffer.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// False in a plan, which runs a strategy on buffers that have only a shape. Whatever would change
    /// such a buffer does nothing, and whatever would show its values is an error:
    /// [`view`](Self::view), [`map`](Self::map), [`read`](Self::read) and their like.
    pub fn has_values(&self) -> bool {
        !matches!(self.values, Values::Absent(_))
    }

    /// Without values: the most columns that it, and the buffers with as many rows that were made from it,
    /// have had at one time.
    pub fn most_columns_held(&self) -> Option<usize> {
        let Values::Absent(claim) = &self.values else { return None };
        Some(claim.most_columns())
    }

    /// Refuses a buffer that has only a shape.
    pub fn require_values(&self, operation: &'static str) -> Result<()> {
        if self.has_values() { Ok(()) } else { Err(Error::no_values(operation)) }
    }

    pub(crate) fn peers(&self) -> usize {
        self.peers
    }

    /// There are none if it waits or has no values. Operations go through [`for_pieces`], which covers both.
    pub(crate) fn segments(&self) -> &[Segment] {
        if let Values::OnDevice(segments) = &self.values { segments } else { &[] }
    }

    /// As [`segments`](Self::segments), to be written.
    pub(crate) fn segments_mut(&mut self) -> &mut [Segment] {
        if let Values::OnDevice(segments) = &mut self.values { segments } else { &mut [] }
    }

    /// The one segment of a narrow buffer, for an `operation` that needs it on the device as a whole.
    pub(crate) fn only_segment(&self, operation: &'static str) -> Result<&Segment> {
        self.require_values(operation)?;
        let [segment] = self.segments() else {
            let got = format!("{} segments", self.segments().len());
            return Err(Error::mismatch(operation, "one segment on the device", got));
        };
        Ok(segment)
    }

    fn is_cut_like(&self, other: &Self) -> bool {
        self.segment_width.min(self.width) == other.segment_width.min(other.width)
    }

    pub(crate) fn check_inside(
        &self,
        operation: &'static str,
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> Result<()> {
        if rows.is_empty() || columns.is_empty() || rows.end > self.rows || columns.end > self.width
        {
            let expected = format!("a rectangle inside [{}, {}]", self.rows, self.width);
            return Err(Error::mismatch(operation, expected, format!("[{rows:?}, {columns:?}]")));
        }
        Ok(())
    }

    /// Checks that `other` has `rows` rows, and this buffer's width and device.
    pub(crate) fn check_like(
        &self,
        operation: &'static str,
        other: &Self,
        rows: usize,
    ) -> Result<()> {
        if self.has_values() != other.has_values() {
            return Err(Error::no_values(operation));
        }
        if (other.rows, other.width) != (rows, self.width) || other.device != self.device {
            let describe = |it: &Self, rows| format!("[{rows}, {}] on {:?}", it.width, it.device);
            let got = describe(other, other.rows);
            return Err(Error::mismatch(operation, describe(self, rows), got));
        }
        Ok(())
    }
}

impl Waiting {
    /// The values of `rows`, waiting here. Rows that wait already are not copied.
    pub fn admit(&self, rows: &Rows) -> Result<Rows> {
        if !rows.has_values() {
            return Ok(rows.clone());
        }
        let mut admitted = rows.in_room(rows.rows, rows.width, self)?;
        admitted.store(0, rows).map(|()| admitted)
    }
}

fn check_shape(rows: usize, width: usize) -> Result<()> {
    if (1..=Rows::MAX_ROWS).contains(&rows) && width <= Rows::MAX_WIDTH {
        return Ok(());
    }
    let expected = format!("1 to {} rows of at most {}", Rows::MAX_ROWS, Rows::MAX_WIDTH);
    Err(Error::mismatch("allocate", expected, format!("{rows} rows of {width}")))
}

/// The distance between rows of so many columns.
fn stride_of(columns: usize, device: &Device) -> usize {
    columns.next_multiple_of(ALIGNMENT.max(hardware::alignment(device) / size_of::<f32>()))
}
