//! Products in which each group of rows meets a matrix of its own, as tokens meet their experts.
//!
//! The groups cut the stored rows of the left factor. Their matrices are stacked, as the stored rows
//! of one. That is the right factor, or the result if the left factor is transposed: each group's
//! rows are then summed apart, as for the gradient of those matrices.

use std::ops::Range;

use burn::tensor::Device;
use rayon::prelude::*;

use super::Multiply;
use crate::Precision;
use crate::cpu::TASK;
use crate::cpu::lookahead::{self, Region};
use crate::cpu::matmul::{self, Onto};
use crate::hardware::is_gpu;
use crate::launch::Buffer;
use crate::matrices::Grid;

/// The rows of the smallest and of the largest tile of any kernel. Tensor cores take the largest.
const SMALLEST_TILE: usize = 32;
pub(super) const LARGEST_TILE: usize = 128;
/// The mean rows of a group from which tensor cores are worth filling it up to their tile.
const LEAST_FOR_TENSOR_CORES: usize = 16;

/// Groups whose sizes only the device knows.
#[derive(Clone, Debug)]
pub(crate) struct Groups {
    /// For each node, the first row of each group and the end of the last, as `u32`. A product
    /// neither reads nor writes the rows after that.
    pub(crate) starts: Buffer,
    pub(crate) bounds: GroupBounds,
}

/// What the host knows of each node's groups.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupBounds {
    pub(crate) count: usize,
    /// Rows of zeros fill each group up to a multiple of this, so that no tile lies in two.
    pub(crate) multiple: usize,
    /// The most rows that one group can have, with those zeros.
    pub(crate) longest: usize,
    /// The same for all together.
    pub(crate) rows: usize,
}

impl GroupBounds {
    /// For `count` groups that share `rows` rows, and of which none has more than `longest`.
    pub(crate) fn new(
        count: usize,
        rows: usize,
        longest: usize,
        precision: Precision,
        device: &Device,
    ) -> Self {
        let mean = rows / count;
        let multiple = if !is_gpu(device) {
            1
        } else if precision != Precision::F32 && mean >= LEAST_FOR_TENSOR_CORES {
            LARGEST_TILE
        } else {
            (mean / 2).next_power_of_two().clamp(SMALLEST_TILE, LARGEST_TILE)
        };
        let most_zeros = count.min(rows) * (multiple - 1);
        Self {
            count,
            multiple,
            longest: longest.next_multiple_of(multiple),
            rows: (rows + most_zeros) / multiple * multiple,
        }
    }
}

/// What has a matrix for each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stacked {
    /// There are no groups.
    Nothing,
    /// The right factor, whose stored rows are the inner index.
    Right,
    TransposedRight,
    Result,
}

/// One group of one node.
struct Task<'a> {
    node: usize,
    group: usize,
    /// Of the left factor, as it is stored.
    rows: Range<usize>,
    out: &'a mut [f32],
}

impl Multiply {
    pub(super) fn stacked(&self) -> Stacked {
        match self.groups {
            None => Stacked::Nothing,
            Some(_) if self.left.is_transposed => Stacked::Result,
            Some(_) if self.right.is_transposed => Stacked::TransposedRight,
            Some(_) => Stacked::Right,
        }
    }

    pub(super) fn group_count(&self) -> usize {
        self.groups.map_or(1, |groups| groups.count)
    }

    /// The stored rows of one group's matrix.
    pub(super) fn rows_of_matrix(&self) -> usize {
        let stack = if self.stacked() == Stacked::Result { self.out } else { self.right.grid };
        stack.rows / self.group_count()
    }

    /// The groups run in parallel, each as an ordinary product.
    pub(super) fn groups_on_host(&self, out: &mut [f32], factors: [&[f32]; 2], starts: &[u32]) {
        let values_of_matrix = self.rows_of_matrix() * self.right.grid.columns;
        let tasks = self.tasks(out, starts).into_par_iter().with_min_len(TASK / values_of_matrix);
        tasks.for_each(|task| self.run(task, factors));
    }

    fn matrix_of(&self, group: usize) -> Range<usize> {
        group * self.rows_of_matrix()..(group + 1) * self.rows_of_matrix()
    }

    /// Those that have something to write.
    fn tasks<'a>(&self, mut out: &'a mut [f32], starts: &[u32]) -> Vec<Task<'a>> {
        let mut tasks = Vec::new();
        let mut passed = 0;
        for (node, starts) in starts.chunks(self.group_count() + 1).enumerate() {
            for (group, ends) in starts.windows(2).enumerate() {
                let rows = ends[0] as usize..ends[1] as usize;
                let written = match self.stacked() {
                    Stacked::Result => self.matrix_of(group),
                    _ if rows.is_empty() => continue,
                    _ => rows.clone(),
                };
                let start = self.out.row_start(node, written.start);
                let end = self.out.row(node, written.end - 1).end;
                let (own, rest) = out[start - passed..].split_at_mut(end - start);
                tasks.push(Task { node, group, rows, out: own });
                out = rest;
                passed = end;
            }
        }
        tasks
    }

    fn run(&self, Task { node, group, rows, out }: Task, [left, right]: [&[f32]; 2]) {
        let Grid { columns, row_stride: stride, .. } = self.out;
        if rows.is_empty() {
            if !self.add {
                out.chunks_mut(stride).for_each(|row| row[..columns].fill(0.0));
            }
            return;
        }
        let right_rows =
            if self.stacked() == Stacked::Result { rows.clone() } else { self.matrix_of(group) };
        let own_right = self.right.narrow(right_rows);
        lookahead::expect(&[match self.stacked() {
            Stacked::Result => Region::run(out, out.len(), out.len()),
            _ => {
                let Grid { rows, row_stride, .. } = own_right.grid;
                Region::run(right, own_right.grid.row_start(node, rows), rows * row_stride)
            }
        }]);
        self.factors.multiply(matmul::Product {
            out,
            stride,
            left: self.left.narrow(rows).on_host(left, node),
            right: own_right.on_host(right, node),
            onto: Onto::itself_if(self.add),
            triangle: None,
        });
    }
}
