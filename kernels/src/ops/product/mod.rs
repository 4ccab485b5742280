//! The product of each node's two matrices, and the choice of a kernel for it.

mod plain;
mod tensor_cores;

use std::sync::{Mutex, PoisonError};

use burn::tensor::{DType, Device};
use cubecl::prelude::*;

pub(crate) use self::tensor_cores::{ALIGNED, has_tf32};
use crate::cpu::matmul::{Matrix, matmul};
use crate::cpu::vectorised;
use crate::device::{is_gpu, synchronise};
use crate::launch::{Buffer, Gpu, Kernel, launch};
use crate::matrices::{Grid, Matrices, Target};
use crate::{Precision, Result};

/// The kernel of the last product on a GPU.
static LAST_USED: Mutex<ProductKernel> = Mutex::new(ProductKernel::Plain);

/// Which code multiplies matrices. It follows from the device, the type and the shape, never from
/// timing, so that a run repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProductKernel {
    /// Ours for the CPU.
    Cpu,
    /// Ours for any GPU, in tiles and without tensor cores.
    Plain,
    /// CubeCL's for tensor cores.
    TensorCores,
    /// CubeCL's for tensor cores that loads the next tiles while it multiplies. It needs large matrices.
    DoubleBuffered,
}

impl ProductKernel {
    /// The kernel for `[rows, inner]` times `[inner, columns]`, given as `[rows, inner, columns]`.
    pub fn choose(device: &Device, precision: Precision, sizes: [usize; 3]) -> Self {
        Self::for_type(device, precision.dtype(), precision == Precision::Tf32, sizes)
    }

    /// The kernel that really multiplies two large matrices. It is a simpler one than was chosen if
    /// CubeCL's does not fit the device's limits. No other thread may multiply meanwhile.
    pub fn try_out(device: &Device, precision: Precision) -> Result<Self> {
        if !is_gpu(device) {
            return Ok(Self::Cpu);
        }
        let scratch = || Matrices::scratch(Grid::dense(1, 256, 256), precision.dtype(), device);
        let factors = scratch();
        Product::new(factors.factor(), factors.factor(), precision == Precision::Tf32)
            .write(scratch().target());
        synchronise(device)?;
        Ok(*LAST_USED.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn for_type(device: &Device, dtype: DType, allows_tf32: bool, sizes: [usize; 3]) -> Self {
        let shortest = sizes.into_iter().min().unwrap_or(0);
        if !is_gpu(device) {
            Self::Cpu
        } else if shortest < 16 || !tensor_cores::multiply(device, dtype, allows_tf32) {
            Self::Plain
        } else if shortest < 256 {
            Self::TensorCores
        } else {
            Self::DoubleBuffered
        }
    }

    /// What to call it in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "vectorised, on the CPU",
            Self::Plain => "plain tiles, without tensor cores",
            Self::TensorCores => "tensor cores (SimpleCyclicCmma)",
            Self::DoubleBuffered => "tensor cores (OrderedDoubleCmma)",
        }
    }
}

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
    /// One row of `f32` for each node.
    pub(crate) bias: Option<&'a Matrices>,
    pub(crate) allows_tf32: bool,
}

impl<'a> Product<'a> {
    /// Without a bias.
    pub(crate) fn new(left: Factor<'a>, right: Factor<'a>, allows_tf32: bool) -> Self {
        Self { left, right, bias: None, allows_tf32 }
    }

    pub(crate) fn write(self, target: Target) {
        let left = &self.left.matrices.buffer;
        let sizes = [target.grid.rows, self.left.placed().columns(), target.grid.columns];
        match ProductKernel::for_type(&left.device(), left.dtype(), self.allows_tf32, sizes) {
            kernel @ (ProductKernel::Cpu | ProductKernel::Plain) => self.launch(target, kernel),
            kernel => self.write_padded(target, kernel),
        }
    }

    fn launch(self, target: Target, kernel: ProductKernel) {
        let [left, right] = [self.left, self.right].map(|factor| &factor.matrices.buffer);
        let bias = self.bias.map_or_else(|| Buffer::unused(&left.device()), |it| it.buffer.clone());
        let multiply = Multiply {
            left: self.left.placed(),
            right: self.right.placed(),
            bias: self.bias.map(|bias| bias.grid),
            out: target.grid,
            add: target.add,
            kernel,
        };
        launch(multiply, [target.buffer], [left, right, &bias]);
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

    fn on_host(self, values: &[f32], node: usize) -> Matrix<'_> {
        let Grid { rows, columns, row_stride, .. } = self.grid;
        let values = &values[self.grid.row_start(node, 0)..];
        let stored = Matrix::strided(values, rows, columns, row_stride);
        if self.is_transposed { stored.transpose() } else { stored }
    }
}

struct Multiply {
    left: Placed,
    right: Placed,
    bias: Option<Grid>,
    out: Grid,
    add: bool,
    kernel: ProductKernel,
}

impl Kernel<1, 3> for Multiply {
    #[cfg(feature = "stand-in")]
    fn multiply_adds(&self) -> usize {
        self.out.len() * self.left.columns()
    }

    fn cpu(&self, [out]: [&mut [f32]; 1], [left, right, biases]: [&[f32]; 3]) {
        for node in 0..self.out.nodes {
            let left = self.left.on_host(left, node);
            let right = self.right.on_host(right, node);
            let start = self.out.row_start(node, 0);
            matmul(&mut out[start..], self.out.row_stride, left, right, self.add);
            let Some(grid) = self.bias else { continue };
            let bias = &biases[grid.row(node, 0)];
            vectorised!({
                for row in 0..self.out.rows {
                    let values = &mut out[self.out.row(node, row)];
                    values.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
                }
            });
        }
    }

    fn gpu(&self, gpu: &Gpu, [out]: [BufferArg; 1], [left, right, bias]: [BufferArg; 3]) {
        let used = self.launch_on_tensor_cores(gpu, [&out, &left, &right]).unwrap_or_else(|| {
            self.launch_plain(gpu, [&out, &left, &right, &bias]);
            ProductKernel::Plain
        });
        *LAST_USED.lock().unwrap_or_else(PoisonError::into_inner) = used;
    }
}
