//! Filling a buffer a few rows at a time, on several threads.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::Flex;
use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

use crate::cpu::{borrowed_tensor, unshared};
use crate::hardware::is_cpu;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices, Target};
use crate::rows::Segment;
use crate::{Error, Rows, Storage};

/// Some rows that one job fills by adding up runs of columns. Runs that it never names become zero.
#[derive(Clone, Debug)]
pub struct Block {
    rows: Range<usize>,
    memory: Arc<Mutex<Memory>>,
}

/// The buffer's memory, for as long as the job lasts.
#[derive(Debug, Default)]
struct Memory {
    segments: Vec<Segment>,
    /// The block's rows within those segments.
    rows: Range<usize>,
    /// The runs of columns that hold something to add to, in rising order.
    written: Vec<Range<usize>>,
}

impl Block {
    /// The rows of the buffer that this block covers.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// Adds `values` from `column` on.
    ///
    /// # Shapes
    /// - `values`: `[rows of the block, columns]`
    pub fn add(&self, column: usize, values: Tensor<2>) {
        let [rows, columns] = values.dims();
        assert_eq!(rows, self.rows.len(), "a block takes values for each of its rows");
        let values = Matrices::new(Buffer::flat(values), Grid::dense(rows, 1, columns));
        self.write(column, [1, columns], |mut target| target.copy(&values));
    }

    /// Lends each row's matrix of this shape, which starts at `column`, to `write`.
    pub(crate) fn write(&self, column: usize, shape: [usize; 2], write: impl FnOnce(Target)) {
        let columns = column..column + shape[0] * shape[1];
        let mut memory = self.lock();
        let width = memory.segments.last().map_or(0, |segment| segment.columns.end);
        assert!(columns.end <= width, "gradients are written inside the rows, during their step");
        let add = memory.claim(columns.clone());
        let rows = memory.rows.clone();
        if let Some(segment) = memory.segments.iter_mut().find(|it| it.holds(&columns)) {
            let grid = segment.grid(rows, column, shape);
            return write(Target { buffer: &mut segment.buffer, grid, add });
        }
        let grid = Grid::dense(rows.len(), shape[0], shape[1]);
        let mut whole = Matrices::scratch(grid, DType::F32, &memory.segments[0].buffer.device());
        write(whole.target());
        memory.for_each_part(columns, |target, part| {
            let from = Grid { start: part.start, rows: 1, columns: part.len(), ..grid };
            target.adding(add).copy(&Matrices::new(whole.buffer.clone(), from));
        });
    }

    /// Runs `job` on `rows` of `segments`, which the block calls `block_rows`. The segments are back
    /// in their place afterwards, unless the job panics; then their memory is dropped.
    fn fill<T>(
        block_rows: Range<usize>,
        segments: &mut [Segment],
        rows: Range<usize>,
        job: impl FnOnce(&Self) -> T,
    ) -> T {
        /// Empties a block when its job ends, so that no clone keeps the memory.
        struct Open(Block);

        impl Drop for Open {
            fn drop(&mut self) {
                *self.0.lock() = Memory::default();
            }
        }

        let width = segments.last().map_or(0, |segment| segment.columns.end);
        let lend = |Segment { buffer, columns, stride }: &mut Segment| Segment {
            buffer: Buffer::new(buffer.take()),
            columns: columns.clone(),
            stride: *stride,
        };
        let lent = segments.iter_mut().map(lend).collect();
        let memory = Memory { segments: lent, rows, written: Vec::new() };
        let open = Open(Self { rows: block_rows, memory: Arc::new(Mutex::new(memory)) });
        let result = job(&open.0);
        let mut memory = std::mem::take(&mut *open.0.lock());
        memory.zero_unwritten(0..width);
        segments.swap_with_slice(&mut memory.segments);
        result
    }

    fn lock(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Memory {
    /// Marks `columns` as written, and says whether they must be added to. If so, those among them
    /// that held nothing yet are zeroed.
    fn claim(&mut self, columns: Range<usize>) -> bool {
        let overlaps = |run: &Range<usize>| run.start < columns.end && columns.start < run.end;
        let add = self.written.iter().any(overlaps);
        if add {
            self.zero_unwritten(columns.clone());
        }
        let at = self.written.partition_point(|run| run.start < columns.start);
        self.written.insert(at, columns);
        add
    }

    fn zero_unwritten(&mut self, columns: Range<usize>) {
        let mut gaps = Vec::new();
        let mut covered = columns.start;
        for run in &self.written {
            gaps.push(covered..run.start.min(columns.end));
            covered = covered.max(run.end);
        }
        gaps.push(covered..columns.end);
        for gap in gaps.into_iter().filter(|gap| !gap.is_empty()) {
            self.for_each_part(gap, |mut target, _| target.start_adding());
        }
    }

    /// Lends out each segment's part of `columns`, and says which of them it is.
    fn for_each_part(
        &mut self,
        columns: Range<usize>,
        mut visit: impl FnMut(Target, Range<usize>),
    ) {
        for segment in &mut self.segments {
            let Some((_, part)) = segment.overlap(&columns) else { continue };
            let grid = segment.grid(self.rows.clone(), columns.start + part.start, [1, part.len()]);
            visit(Target { buffer: &mut segment.buffer, grid, add: false }, part);
        }
    }
}

impl Block {
    /// Calls `job` on each of `blocks` of `buffer`, which must rise and not overlap, and returns its results in
    /// order. Other rows stay as they are. On the CPU the jobs run at the same time if `parallel` is set.
    pub fn fill_each<T: Send, E: From<Error> + Send>(
        buffer: &mut Rows,
        blocks: &[Range<usize>],
        parallel: bool,
        job: impl Fn(&Block) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        assert!(blocks.iter().all(|rows| rows.end <= buffer.rows()), "blocks lie inside the rows");
        if buffer.waiting().is_some() {
            let fill = |rows: &Range<usize>| {
                let mut fetched = buffer.zeros_like(rows.len())?.fetch(0..rows.len())?;
                let result = Block::fill(rows.clone(), fetched.segments_mut(), 0..rows.len(), &job);
                buffer.store(rows.start, &fetched)?;
                result
            };
            return blocks.iter().map(fill).collect();
        }
        if parallel
            && is_cpu(buffer.device())
            && let [segment] = buffer.segments_mut()
        {
            return Self::fill_in_parallel(segment, blocks, job);
        }
        let fill = |rows: &Range<usize>| {
            Block::fill(rows.clone(), buffer.segments_mut(), rows.clone(), &job)
        };
        blocks.iter().map(fill).collect()
    }

    /// Gives each job a buffer of its own that is a part of the segment's memory.
    fn fill_in_parallel<T: Send, E: Send>(
        Segment { buffer, columns, stride }: &mut Segment,
        blocks: &[Range<usize>],
        job: impl Fn(&Block) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let stride = *stride;
        let mut tensor = unshared(buffer.take().try_into_primitive::<Flex>().expect("on the CPU"));
        let mut parts = Vec::new();
        let mut rest: &mut [f32] = tensor.storage_mut();
        let mut rows_passed = 0;
        for rows in blocks {
            let skipped = (rows.start - rows_passed) * stride;
            let (part, after) = rest[skipped..].split_at_mut(rows.len() * stride);
            parts.push(part);
            rest = after;
            rows_passed = rows.end;
        }
        let fill = |(rows, part): (&Range<usize>, &mut [f32])| {
            // SAFETY: a block shows its buffer only to kernels, which keep no clone of what they
            // write, and `Block::fill` takes it back or drops it before it returns.
            let part = unsafe { borrowed_tensor(part) };
            let buffer = Buffer::new(Tensor::from_primitive::<Flex>(part));
            let mut segments = [Segment { buffer, columns: columns.clone(), stride }];
            Block::fill(rows.clone(), &mut segments, 0..rows.len(), &job)
        };
        let results: Vec<_> = blocks.par_iter().zip(parts).map(fill).collect();
        *buffer = Buffer::new(Tensor::from_primitive::<Flex>(tensor));
        results.into_iter().collect()
    }
}
