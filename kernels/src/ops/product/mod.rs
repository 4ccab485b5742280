//! The product of each node's two matrices.

mod activated;
mod choice;
mod fragments;
mod groups;
mod hopper;
mod jobs;
mod mma;
mod one_row;
mod plain;
mod results;
mod tensor_cores;

use std::ops::Range;

use cubecl::prelude::*;

use self::activated::Finish;
use self::choice::Method;
pub(crate) use self::groups::{GroupBounds, Groups};
pub(crate) use self::tensor_cores::ALIGNED;
pub use self::tensor_cores::product_scratch;
use crate::Precision;
use crate::cpu::lookahead::{self, Region};
use crate::cpu::matmul::{self, Factors, Matrix, Onto};
use crate::launch::{Buffer, Gpu, Kernel, launch};
use crate::matrices::{Grid, Matrices, Target};

/// Matrices as they enter a product.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
    matrices: &'a Matrices,
    is_transposed: bool,
}

impl Matrices {
    /// As they are stored.
    pub(crate) fn factor(&self) -> Factor<'_> {
        Factor { matrices: self, is_transposed: false }
    }
}

impl Factor<'_> {
    pub(crate) fn transposed(self) -> Self {
        self.transposed_if(true)
    }

    pub(crate) fn transposed_if(self, condition: bool) -> Self {
        Self { is_transposed: self.is_transposed != condition, ..self }
    }

    fn placed(self) -> Placed {
        Placed { grid: self.matrices.grid, is_transposed: self.is_transposed }
    }
}

/// `left · right + bias`. Both factors have one type, and their products are summed in `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub(crate) left: Factor<'a>,
    pub(crate) right: Factor<'a>,
    /// One row of `f32` for each node. A product that has one cannot be added to its target.
    pub(crate) bias: Option<&'a Matrices>,
    /// Of the left factor's stored rows. A product that has them has no bias.
    pub(crate) groups: Option<&'a Groups>,
    /// What the factors may be rounded to, if their type is wider.
    pub(crate) precision: Precision,
}

impl<'a> Product<'a> {
    /// Without a bias or groups.
    pub(crate) fn new(left: Factor<'a>, right: Factor<'a>, precision: Precision) -> Self {
        Self { left, right, bias: None, groups: None, precision }
    }

    pub(crate) fn write(self, target: Target) {
        assert!(self.bias.is_none() || (!target.add && self.groups.is_none()));
        if self.is_one_row_on_cpu(&target) {
            return self.write_one_row(target);
        }
        match self.method(&target, Finish::Nothing) {
            Method::Plain => self.launch(target, Method::Plain),
            method => self.with_aligned_factors(|product| product.write_aligned(target, method)),
        }
    }

    fn launch(self, target: Target, method: Method) {
        let mut unused = Buffer::unused(&target.buffer.device());
        self.launch_finishing(target, method, Finish::Nothing, &mut unused);
    }

    fn launch_finishing(self, target: Target, method: Method, finish: Finish, slopes: &mut Buffer) {
        let [left, right] = [self.left, self.right].map(|factor| &factor.matrices.buffer);
        let bias = self.bias.map_or_else(|| Buffer::unused(&left.device()), |it| it.buffer.clone());
        let starts = self.groups.map_or(&bias, |groups| &groups.starts);
        let multiply = Multiply {
            left: self.left.placed(),
            right: self.right.placed(),
            bias: self.bias.map(|bias| bias.grid),
            groups: self.groups.map(|groups| groups.bounds),
            out: target.grid,
            add: target.add,
            method,
            finish,
            factors: self.precision.into(),
        };
        launch(multiply, [target.buffer, slopes], [left, right, &bias, starts]);
    }
}

/// A [`Factor`] without its buffer.
#[derive(Clone, Copy)]
struct Placed {
    grid: Grid,
    is_transposed: bool,
}

impl Placed {
    fn columns(self) -> usize {
        if self.is_transposed { self.grid.rows } else { self.grid.columns }
    }

    /// Some of its stored rows.
    fn narrow(self, rows: Range<usize>) -> Self {
        Self { grid: self.grid.narrow(rows), ..self }
    }

    fn on_host(self, values: &[f32], node: usize) -> Matrix<'_> {
        let Grid { rows, columns, row_stride, .. } = self.grid;
        let values = &values[self.grid.row_start(node, 0)..];
        let stored = Matrix::strided(values, rows, columns, row_stride);
        if self.is_transposed { stored.transpose() } else { stored }
    }
}

/// A node's matrix, if it lies apart from the other nodes', as weights and their gradients do. Dense
/// activations are in the cache already.
fn region_in_rows(grid: Grid, values: &[f32], node: usize) -> Region {
    let len = grid.rows * grid.row_stride;
    Region::run(values, grid.row_start(node, 0), if grid.node_stride > len { len } else { 0 })
}

struct Multiply {
    left: Placed,
    right: Placed,
    bias: Option<Grid>,
    groups: Option<GroupBounds>,
    /// Where the sums are cut into pieces, it has a matrix for each piece of each node.
    out: Grid,
    add: bool,
    method: Method,
    /// On tensor cores. The slopes have the grid of the result.
    finish: Finish,
    /// On the CPU.
    factors: Factors,
}

impl Multiply {
    /// Into which each sum is cut.
    fn pieces(&self) -> usize {
        self.out.nodes / self.left.grid.nodes
    }
}

impl Kernel<2, 4> for Multiply {
    fn cpu(&self, [out, _]: [&mut [f32]; 2], [left, right, biases, starts]: [&[f32]; 4]) {
        if self.groups.is_some() {
            return self.groups_on_host(out, [left, right], bytemuck::cast_slice(starts));
        }
        for node in 0..self.out.nodes {
            if node + 1 < self.out.nodes {
                let grids = [(self.right.grid, right), (self.left.grid, left), (self.out, &*out)];
                lookahead::expect(
                    &grids.map(|(grid, values)| region_in_rows(grid, values, node + 1)),
                );
            }
            let left = self.left.on_host(left, node);
            let right = self.right.on_host(right, node);
            let out = &mut out[self.out.row_start(node, 0)..];
            let onto = match self.bias {
                Some(grid) => Onto::Row(&biases[grid.row(node, 0)]),
                None => Onto::itself_if(self.add),
            };
            let stride = self.out.row_stride;
            self.factors.multiply(matmul::Product {
                out,
                stride,
                left,
                right,
                onto,
                triangle: None,
            });
        }
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [out, slopes]: [BufferArg; 2],
        [left, right, bias, starts]: [BufferArg; 4],
    ) {
        let buffers = [&out, &slopes, &left, &right, &bias, &starts];
        match self.method {
            Method::Plain => self.launch_plain(gpu, buffers),
            Method::Fragments(cores) => self.launch_on_fragments(gpu, cores, buffers),
            Method::Mma => self.launch_on_mma(gpu, buffers),
            Method::Hopper => self.launch_on_hopper(gpu, buffers),
        }
    }
}
