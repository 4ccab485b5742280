//! A buffer with a row for each node.

mod rectangles;
mod segment;
mod tally;

use std::ops::Range;

use burn::tensor::Device;

pub(crate) use self::segment::Segment;
use self::tally::Claim;
use crate::cpu::ALIGNMENT;
use crate::launch::Buffer;
use crate::{Error, Result, hardware};

/// Segments start at a multiple of this where they can, so that no run of a codec crosses two.
const SEGMENT_ALIGNMENT: usize = 4096;

/// A `[rows, width]` buffer of `f32` on a device, usually with one row for each node.
///
/// A buffer larger than the device can bind is cut into segments of columns, so that an operation
/// across rows never leaves a segment. Cloning is cheap: memory is copied on the first write.
///
/// In a plan, a buffer has a shape and [no values](Self::has_values).
#[derive(Clone, Debug)]
pub struct Rows {
    rows: usize,
    width: usize,
    segment_width: usize,
    device: Device,
    /// Only a buffer without values has one.
    claim: Option<Claim>,
    /// Without values there are none, so that no kernel is launched.
    pub(crate) segments: Vec<Segment>,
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
        Self::allocate(rows, width, segment_width, &device.clone().without_autodiff())
    }

    /// A buffer that has a shape, of any width, and [no values](Self::has_values).
    pub fn without_values(rows: usize, width: usize) -> Result<Self> {
        if !(1..=Self::MAX_ROWS).contains(&rows) {
            let expected = format!("1 to {} rows", Self::MAX_ROWS);
            return Err(Error::mismatch("allocate", expected, format!("{rows} rows")));
        }
        Ok(Self {
            rows,
            width,
            segment_width: usize::MAX,
            device: Device::flex(),
            claim: Some(Claim::first(rows, width)),
            segments: Vec::new(),
        })
    }

    /// Zeros of this width on this device, cut into the same segments, so that the two buffers can
    /// meet in one operation. `rows` may not exceed this buffer's if it is near the binding limit.
    pub fn zeros_like(&self, rows: usize) -> Result<Self> {
        self.zeros_shaped(rows, self.width)
    }

    /// As [`zeros_like`](Self::zeros_like), with another width.
    pub fn zeros_shaped(&self, rows: usize, width: usize) -> Result<Self> {
        if let Some(claim) = &self.claim {
            let claim = Some(claim.another(rows, width));
            return Ok(Self { claim, ..Self::without_values(rows, width)? });
        }
        Self::allocate(rows, width, self.segment_width, &self.device)
    }

    /// A buffer that holds `values`, cut into `rows` rows.
    pub fn from_values(rows: usize, values: &[f32], device: &Device) -> Result<Self> {
        let mut buffer = Self::zeros(rows, values.len() / rows.max(1), device)?;
        buffer.write(values).map(|()| buffer)
    }

    fn allocate(rows: usize, width: usize, segment_width: usize, device: &Device) -> Result<Self> {
        if !(1..=Self::MAX_ROWS).contains(&rows) || width > Self::MAX_WIDTH {
            let expected = format!("1 to {} rows of at most {}", Self::MAX_ROWS, Self::MAX_WIDTH);
            return Err(Error::mismatch("allocate", expected, format!("{rows} rows of {width}")));
        }
        let alignment = ALIGNMENT.max(hardware::alignment(device) / size_of::<f32>());
        let segment = |start: usize| {
            let columns = start..width.min(start.saturating_add(segment_width));
            let stride = columns.len().next_multiple_of(alignment);
            let bytes = rows * stride * size_of::<f32>();
            let limit = hardware::binding_limit(device);
            if bytes > limit {
                return Err(Error::mismatch("allocate", format!("at most {limit} bytes"), bytes));
            }
            Ok(Segment { buffer: Buffer::zeros(rows * stride, device), columns, stride })
        };
        let segments = (0..width).step_by(segment_width).map(segment).collect::<Result<_>>()?;
        Ok(Self { rows, width, segment_width, device: device.clone(), claim: None, segments })
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The device that holds the buffer.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// False in a plan, which runs a strategy on buffers that have only a shape. Whatever would change
    /// such a buffer does nothing, and whatever would show its values is an error:
    /// [`view`](Self::view), [`map`](Self::map), [`read`](Self::read) and their like.
    pub fn has_values(&self) -> bool {
        self.claim.is_none()
    }

    /// Without values: the most columns that it, and the buffers with as many rows that were made from it,
    /// have had at one time.
    pub fn most_columns_held(&self) -> Option<usize> {
        self.claim.as_ref().map(Claim::peak)
    }

    /// Refuses a buffer that has only a shape.
    pub fn require_values(&self, operation: &'static str) -> Result<()> {
        if self.has_values() { Ok(()) } else { Err(Error::no_values(operation)) }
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

    /// Checks that `other` has `rows` rows and otherwise this buffer's form.
    pub(crate) fn check_like(
        &self,
        operation: &'static str,
        other: &Self,
        rows: usize,
    ) -> Result<()> {
        if self.has_values() != other.has_values() {
            return Err(Error::no_values(operation));
        }
        let first = |it: &Self| it.segment_width.min(it.width);
        let describe = |it: &Self, rows| {
            format!("[{rows}, {}] in segments of {} on {:?}", it.width, first(it), it.device)
        };
        if (other.rows, other.width, first(other)) != (rows, self.width, first(self))
            || other.device != self.device
        {
            return Err(Error::mismatch(
                operation,
                describe(self, rows),
                describe(other, other.rows),
            ));
        }
        Ok(())
    }
}
