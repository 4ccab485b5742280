use std::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::cpu::ALIGNMENT;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices};
use crate::tally::Claim;
use crate::{Error, Result, hardware};

/// Segments start at a multiple of this where they can, so that no run of a codec crosses two.
const SEGMENT_ALIGNMENT: usize = 4096;
/// Floats that cross to or from the device at a time.
const TRANSFER: usize = 1 << 20;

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

/// Some columns of every row. The padding after them is zero, and every kernel keeps it so.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(crate) buffer: Buffer,
    pub(crate) columns: Range<usize>,
    pub(crate) stride: usize,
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

    /// The same values on the device of `like`, cut into the same segments.
    pub fn beside(&self, like: &Self) -> Result<Self> {
        if !like.has_values() {
            return like.zeros_shaped(self.rows, self.width);
        }
        self.require_values("move")?;
        if (&self.device, self.segment_width) == (&like.device, like.segment_width) {
            return Ok(self.clone());
        }
        let mut moved = like.zeros_shaped(self.rows, self.width)?;
        moved.write(&self.to_vec()?).map(|()| moved)
    }

    /// A copy of some columns of every row.
    pub fn columns(&self, columns: Range<usize>) -> Result<Self> {
        let mut part = self.zeros_shaped(self.rows, columns.len())?;
        for piece in part.segments.iter().map(|segment| segment.columns.clone()).collect::<Vec<_>>()
        {
            let values =
                self.view(0..self.rows, columns.start + piece.start..columns.start + piece.end)?;
            part.assign(0, piece.start, values)?;
        }
        Ok(part)
    }

    /// Overwrites the columns from `column` on with `part`.
    pub fn set_columns(&mut self, column: usize, part: &Self) -> Result<()> {
        if self.has_values() {
            part.require_values("set columns")?;
        }
        for Segment { columns, .. } in &part.segments {
            self.assign(0, column + columns.start, part.view(0..part.rows, columns.clone())?)?;
        }
        Ok(())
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

    /// A rectangle of the buffer. It shares the buffer's memory where it can, and a write to the
    /// buffer while the view lives costs a copy.
    pub fn view(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Tensor<2>> {
        self.require_values("view")?;
        self.check_inside("view", &rows, &columns)?;
        let mut parts: Vec<_> = (self.segments.iter())
            .filter_map(|segment| {
                let (inside, _) = segment.overlap(&columns)?;
                let matrix = segment.buffer.tensor().reshape([self.rows, segment.stride]);
                Some(matrix.slice([rows.clone(), inside]))
            })
            .collect();
        Ok(if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 1) })
    }

    /// For each of `rows`, the matrix of this shape that starts at `column`. Nothing is copied
    /// unless it crosses from one segment into the next.
    pub(crate) fn matrices(
        &self,
        rows: Range<usize>,
        column: usize,
        shape: [usize; 2],
    ) -> Matrices {
        let columns = column..column + shape[0] * shape[1];
        if let Some(segment) = self.segments.iter().find(|segment| segment.holds(&columns)) {
            return Matrices::new(segment.buffer.clone(), segment.grid(rows, column, shape));
        }
        let dense = Grid::dense(rows.len(), shape[0], shape[1]);
        let joined = self.view(rows, columns).expect("a weight lies inside the rows");
        Matrices::new(Buffer::flat(joined), dense)
    }

    /// Overwrites the rectangle that starts at `row` and `column` with `values`.
    pub fn assign(&mut self, row: usize, column: usize, values: Tensor<2>) -> Result<()> {
        let [height, width] = values.dims();
        let rows = row..row + height;
        let columns = column..column + width;
        self.check_inside("assign", &rows, &columns)?;
        let values = values.without_autodiff().cast(DType::F32).to_device(&self.device);
        for segment in &mut self.segments {
            let Some((inside, part)) = segment.overlap(&columns) else { continue };
            let part = if part.len() == width {
                values.clone()
            } else {
                values.clone().slice([0..height, part])
            };
            let matrix = segment.buffer.take().reshape([self.rows, segment.stride]);
            let matrix = matrix.slice_assign([rows.clone(), inside], part);
            segment.buffer = Buffer::new(matrix.flatten(0, 1));
        }
        Ok(())
    }

    /// Replaces the values by `change` of them. It is given `[rows, columns]` and returns the same
    /// shape; a buffer too large for the device to bind comes in several runs of columns.
    pub fn map(&mut self, mut change: impl FnMut(Tensor<2>) -> Tensor<2>) -> Result<()> {
        // Passing over `change` would be wrong, because it may count bytes as it goes.
        self.require_values("map")?;
        for index in 0..self.segments.len() {
            let columns = self.segments[index].columns.clone();
            let changed = change(self.view(0..self.rows, columns.clone())?);
            let expected = [self.rows, columns.len()];
            let got = changed.dims();
            if got != expected {
                return Err(Error::mismatch("map", format!("{expected:?}"), format!("{got:?}")));
            }
            self.assign(0, columns.start, changed)?;
        }
        Ok(())
    }

    /// Copies `values`, row after row, from the host.
    pub fn write(&mut self, values: &[f32]) -> Result<()> {
        if values.len() != self.rows.saturating_mul(self.width) {
            let expected = format!("{} rows of {} values", self.rows, self.width);
            return Err(Error::mismatch("write", expected, values.len()));
        }
        for (rows, columns) in self.transfers(0..self.rows) {
            let part = rows.clone().flat_map(|row| &values[row * self.width..][columns.clone()]);
            let data = TensorData::new(part.copied().collect(), [rows.len(), columns.len()]);
            let part = Tensor::from_data(data, (&self.device, DType::F32));
            self.assign(rows.start, columns.start, part)?;
        }
        Ok(())
    }

    /// Copies some rows to the host, row after row, and waits for the device to do so.
    pub fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.require_values("read")?;
        let mut values = vec![0.0; rows.len() * self.width];
        for (part, columns) in self.transfers(rows.clone()) {
            let view = self.view(part.clone(), columns.clone())?;
            let read: Vec<f32> = view.try_into_vec_as().map_err(Error::execution)?;
            for (row, read) in part.zip(read.chunks_exact(columns.len())) {
                values[(row - rows.start) * self.width..][columns.clone()].copy_from_slice(read);
            }
        }
        Ok(values)
    }

    /// Shows all rows to `visit` in order, a few whole rows at a time, so that the host never holds
    /// a second copy of a large buffer.
    pub fn read_in_blocks<E: From<Error>>(
        &self,
        mut visit: impl FnMut(&[f32]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let height = (TRANSFER / self.width.max(1)).max(1);
        (0..self.rows)
            .step_by(height)
            .try_for_each(|top| visit(&self.read(top..self.rows.min(top + height))?))
    }

    /// Copies all rows to the host.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.read(0..self.rows)
    }

    /// Rectangles that cover `rows`, each within one segment and of moderate size.
    fn transfers(&self, rows: Range<usize>) -> Vec<(Range<usize>, Range<usize>)> {
        let mut rectangles = Vec::new();
        for segment in &self.segments {
            let height = (TRANSFER / segment.stride).max(1);
            for top in rows.clone().step_by(height) {
                rectangles.push((top..rows.end.min(top + height), segment.columns.clone()));
            }
        }
        rectangles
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

impl Segment {
    pub(crate) fn holds(&self, columns: &Range<usize>) -> bool {
        self.columns.start <= columns.start && columns.end <= self.columns.end
    }

    /// Where `rows` have the matrices of this shape that start at `column` of the whole buffer.
    pub(crate) fn grid(&self, rows: Range<usize>, column: usize, shape: [usize; 2]) -> Grid {
        Grid {
            start: rows.start * self.stride + column - self.columns.start,
            node_stride: self.stride,
            ..Grid::dense(rows.len(), shape[0], shape[1])
        }
    }

    /// The part of `columns` that lies here, counted from this segment's start and from theirs.
    pub(crate) fn overlap(&self, columns: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
        let start = columns.start.max(self.columns.start);
        let end = columns.end.min(self.columns.end);
        let from = |origin: usize| start - origin..end - origin;
        (start < end).then(|| (from(self.columns.start), from(columns.start)))
    }
}
