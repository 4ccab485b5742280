//! Some columns of every row, in one buffer on a device.

use std::collections::BTreeSet;
use std::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::hardware::is_cpu;
use crate::launch::{Buffer, on_host};
use crate::matrices::{Grid, Matrices, Target};
use crate::{Error, Result};

/// Floats that cross between the host and a GPU at a time.
const CROSSING: usize = 1 << 22;

/// Some columns of every row. The padding after them is zero, and every kernel keeps it so.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(crate) buffer: Buffer,
    pub(crate) columns: Range<usize>,
    pub(crate) stride: usize,
}

/// Neighbouring rows that are copied from one buffer to another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Move {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) rows: usize,
}

impl Move {
    /// The fewest moves that take each of `rows` to the same row of another buffer.
    pub(super) fn of_rows(rows: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let rows = Vec::from_iter(BTreeSet::from_iter(rows));
        let runs = rows.chunk_by(|row, next| row + 1 == *next);
        runs.map(|run| Self { from: run[0], to: run[0], rows: run.len() }).collect()
    }

    pub(super) fn sources(self) -> Range<usize> {
        self.from..self.from + self.rows
    }

    pub(super) fn targets(self) -> Range<usize> {
        self.to..self.to + self.rows
    }
}

impl Segment {
    /// One with arbitrary values, also in its padding.
    pub(super) fn scratch(
        rows: usize,
        columns: Range<usize>,
        stride: usize,
        device: &Device,
    ) -> Self {
        Self { buffer: Buffer::scratch(rows * stride, device), columns, stride }
    }

    /// Some rows of one on the CPU, in memory that this thread uses again, and so takes no page faults for.
    pub(super) fn reusable_copy(&self, rows: Range<usize>) -> Self {
        let Self { buffer, columns, stride } = self;
        let mut copy = Self::scratch(rows.len(), columns.clone(), *stride, &buffer.device());
        let places = rows.start * stride..rows.end * stride;
        on_host([&mut copy.buffer], [buffer], |[copy], [all]| copy.copy_from_slice(&all[places]));
        copy
    }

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

    /// Copies the columns that both segments have.
    pub(super) fn copy_from(&mut self, source: &Self, moved: Move) {
        let Some((inside, _)) = self.overlap(&source.columns) else { return };
        let column = self.columns.start + inside.start;
        let shape = [1, inside.len()];
        let from = source.grid(moved.sources(), column, shape);
        let grid = self.grid(moved.targets(), column, shape);
        let mut target = Target { buffer: &mut self.buffer, grid, add: false };
        target.copy(&Matrices::new(source.buffer.clone(), from));
    }

    pub(super) fn zero(&mut self, rows: Range<usize>) {
        let grid = self.grid(rows, self.columns.start, [1, self.columns.len()]);
        Target { buffer: &mut self.buffer, grid, add: false }.start_adding();
    }

    /// Lets `fill` write some rows on the host, a run of values at a time. It is told the run's row, and
    /// its first column in the whole buffer.
    pub(super) fn upload(
        &mut self,
        rows: Range<usize>,
        mut fill: impl FnMut(usize, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let device = self.buffer.device();
        let stride = self.stride;
        for Crossing { rows, columns, places } in self.crossings(rows) {
            let mut fill_all = |values: &mut [f32]| {
                let mut runs = rows.clone().zip(values.chunks_mut(stride));
                runs.try_for_each(|(row, run)| fill(row, columns.start, &mut run[..columns.len()]))
            };
            if is_cpu(&device) {
                let mut filled = Ok(());
                on_host([&mut self.buffer], [], |[all], []| filled = fill_all(&mut all[places]));
                filled?;
            } else {
                let mut values = vec![0.0; places.len()];
                fill_all(&mut values)?;
                let data = TensorData::new(values, [places.len()]);
                let values = Tensor::from_data(data, (&device, DType::F32));
                self.buffer = Buffer::new(self.buffer.take().slice_assign([places], values));
            }
        }
        Ok(())
    }

    /// Shows `visit` some rows on the host, as [`upload`](Self::upload) would.
    pub(super) fn download(
        &self,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        for Crossing { rows, columns, places } in self.crossings(rows) {
            let mut visit_all = |values: &[f32]| {
                let mut runs = rows.clone().zip(values.chunks(self.stride));
                runs.try_for_each(|(row, run)| visit(row, columns.start, &run[..columns.len()]))
            };
            if is_cpu(&self.buffer.device()) {
                let mut visited = Ok(());
                on_host([], [&self.buffer], |[], [all]| visited = visit_all(&all[places]));
                visited?;
            } else {
                let values = self.buffer.tensor().slice([places]).try_into_vec_as();
                visit_all(&values.map_err(Error::execution)?)?;
            }
        }
        Ok(())
    }

    fn crossings(&self, rows: Range<usize>) -> Vec<Crossing> {
        let place = |row: usize, column: usize| row * self.stride + column - self.columns.start;
        let crossing = |rows: Range<usize>, columns: Range<usize>| Crossing {
            places: place(rows.start, columns.start)..place(rows.end - 1, columns.end),
            rows,
            columns,
        };
        let of_rows = |rows: Range<usize>| {
            cut(self.columns.clone(), CROSSING).map(move |columns| crossing(rows.clone(), columns))
        };
        cut(rows, CROSSING / self.stride).flat_map(of_rows).collect()
    }
}

/// Some whole rows of a segment, or a part of one.
struct Crossing {
    rows: Range<usize>,
    columns: Range<usize>,
    /// Where they lie in its buffer, with the padding between them.
    places: Range<usize>,
}

/// Runs that cover `range`, each of at least one and at most `longest`.
pub fn cut(range: Range<usize>, longest: usize) -> impl Iterator<Item = Range<usize>> {
    let longest = longest.max(1);
    let end = range.end;
    range.step_by(longest).map(move |start| start..end.min(start.saturating_add(longest)))
}
