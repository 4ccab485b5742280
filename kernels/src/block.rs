//! Filling a buffer a few rows at a time, on several threads.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::Flex;
use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

use crate::cpu::vectorised;
use crate::device::is_cpu;
use crate::launch::Buffer;
use crate::{Error, Rows};

/// Some rows that one job fills by adding up runs of columns. Runs that it never names become zero.
#[derive(Clone, Debug)]
pub struct Block {
    rows: Range<usize>,
    target: Arc<Mutex<Target>>,
}

#[derive(Debug)]
enum Target {
    /// Straight into the buffer's memory.
    Host { memory: Memory, stride: usize, written: Vec<Range<usize>> },
    /// Into tensors that are copied to the buffer when the job is over.
    Device(Vec<(Range<usize>, Tensor<2>)>),
    /// The job is over.
    Closed,
}

#[derive(Debug)]
struct Memory(*mut [f32]);

// SAFETY: it stands for a `&mut [f32]`, which is `Send`.
unsafe impl Send for Memory {}

/// Closes a block when its job ends, even by a panic, so that no clone outlives the borrow.
struct Open(Block);

impl Open {
    fn new(rows: Range<usize>, target: Target) -> Self {
        Self(Block { rows, target: Arc::new(Mutex::new(target)) })
    }

    fn close(&self) -> Target {
        std::mem::replace(&mut *self.0.lock(), Target::Closed)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.close();
    }
}

impl Block {
    /// The rows of the buffer that this block covers.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// Adds `values` from `column` on. Two runs of columns must be the same or not overlap.
    ///
    /// # Shapes
    /// - `values`: `[rows of the block, columns]`
    pub fn add(&self, column: usize, values: Tensor<2>) {
        let values = values.without_autodiff().cast(DType::F32);
        let columns = column..column + values.dims()[1];
        if let Target::Device(parts) = &mut *self.lock() {
            match parts.iter().position(|(other, _)| *other == columns) {
                Some(at) => parts[at].1 = parts[at].1.clone() + values,
                None => parts.push((columns, values)),
            }
            return;
        }
        let values = values.try_into_primitive::<Flex>().expect("a host block takes CPU tensors");
        let (values, len) = (values.to_contiguous(), columns.len());
        self.write_on_host(columns, |row, out, add| {
            let values = &values.storage()[row * len..][..len];
            match add {
                true => {
                    vectorised!({ out.iter_mut().zip(values).for_each(|(out, it)| *out += it) })
                }
                false => out.copy_from_slice(values),
            }
        });
    }

    /// Lends `columns` of each row in turn to `write`, and tells it whether they hold something to
    /// add to. Returns false, and does nothing, if the block is not in host memory.
    pub(crate) fn write_on_host(
        &self,
        columns: Range<usize>,
        mut write: impl FnMut(usize, &mut [f32], bool),
    ) -> bool {
        let Target::Host { memory, stride, written } = &mut *self.lock() else { return false };
        let add = written.contains(&columns);
        // SAFETY: the target is `Host` only while `fill_blocks` holds the exclusive borrow that the
        // pointer came from and does not use it; the lock admits one writer at a time.
        let memory = unsafe { &mut *memory.0 };
        for (row, values) in memory.chunks_exact_mut(*stride).enumerate() {
            write(row, &mut values[columns.clone()], add);
        }
        if !add {
            written.push(columns);
        }
        true
    }

    fn lock(&self) -> MutexGuard<'_, Target> {
        self.target.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Rows {
    /// Calls `job` on each of `blocks`, which must rise and not overlap, and returns its results in
    /// order. Other rows stay as they are. On the CPU the jobs run at the same time if `parallel` is set.
    #[doc(hidden)]
    pub fn fill_blocks<T: Send, E: From<Error> + Send>(
        &mut self,
        blocks: &[Range<usize>],
        parallel: bool,
        job: impl Fn(&Block) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        if is_cpu(self.device()) && self.segments.len() == 1 {
            return self.fill_on_host(blocks, parallel, job);
        }
        let mut results = Vec::new();
        for rows in blocks {
            let top = rows.start;
            let open = Open::new(rows.clone(), Target::Device(Vec::new()));
            results.push(job(&open.0)?);
            let Target::Device(parts) = open.close() else { continue };
            for gap in gaps(parts.iter().map(|(columns, _)| columns.clone()), self.width()) {
                let zeros = Tensor::zeros([rows.len(), gap.len()], self.device());
                self.assign(top, gap.start, zeros)?;
            }
            for (columns, values) in parts {
                self.assign(top, columns.start, values)?;
            }
        }
        Ok(results)
    }

    fn fill_on_host<T: Send, E: Send>(
        &mut self,
        blocks: &[Range<usize>],
        parallel: bool,
        job: impl Fn(&Block) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let (width, segment) = (self.width(), &mut self.segments[0]);
        let stride = segment.stride;
        let mut tensor = segment.buffer.take().try_into_primitive::<Flex>().expect("on the CPU");
        let fill = |(rows, memory): (Range<usize>, &mut [f32])| {
            let target = Target::Host { memory: Memory(memory), stride, written: Vec::new() };
            let open = Open::new(rows, target);
            let result = job(&open.0);
            if let Target::Host { written, .. } = open.close() {
                for gap in gaps(written.into_iter(), width) {
                    memory.chunks_exact_mut(stride).for_each(|row| row[gap.clone()].fill(0.0));
                }
            }
            result
        };
        let (mut rest, mut passed) = (tensor.storage_mut(), 0);
        let lend = |rows: &Range<usize>| {
            let skipped = rows.start - std::mem::replace(&mut passed, rows.end);
            let (block, after) =
                std::mem::take(&mut rest)[skipped * stride..].split_at_mut(rows.len() * stride);
            rest = after;
            (rows.clone(), block)
        };
        let blocks: Vec<_> = blocks.iter().map(lend).collect();
        let results: Vec<_> = match parallel {
            true => blocks.into_par_iter().map(fill).collect(),
            false => blocks.into_iter().map(fill).collect(),
        };
        segment.buffer = Buffer::new(Tensor::from_primitive::<Flex>(tensor));
        results.into_iter().collect()
    }
}

/// The runs of `0..width` that none of `runs` covers.
fn gaps(runs: impl Iterator<Item = Range<usize>>, width: usize) -> Vec<Range<usize>> {
    let mut runs: Vec<_> = runs.chain(std::iter::once(width..width)).collect();
    runs.sort_unstable_by_key(|run| run.start);
    let mut covered = 0;
    let gap_before = |run: Range<usize>| std::mem::replace(&mut covered, run.end)..run.start;
    runs.into_iter().map(gap_before).filter(|gap| !gap.is_empty()).collect()
}
