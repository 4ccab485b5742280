//! Products on tensor cores, through CubeCL's own kernels.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Device};
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::multi_level::Strategy;
use cubek::matmul::multi_level::components::tile::TileMatmulKind;
use cubek::matmul::multi_level::routines::batch::ordered_double_buffering::OrderedSelectionArgs;
use cubek::matmul::{launch::launch_ref, routine::BlueprintStrategy};
use cubek::std::InputBinding;

use super::{Factor, Multiply, Placed, Product, ProductKernel};
use crate::device;
use crate::launch::{Buffer, Gpu};
use crate::matrices::{Grid, Matrices, Target};

/// Sizes are padded to a multiple of this, so that half-precision values load 16 bytes at a time.
pub(crate) const ALIGNED: usize = 8;

const TF32: ElemType = ElemType::Float(FloatKind::TF32);

pub(crate) fn has_tf32(device: &Device) -> bool {
    !device::fragments(device, TF32).is_empty()
}

/// Whether the device has tensor cores for this type. CubeCL turns `f32` into TF32 wherever the
/// device has that, so there they count only if TF32 is allowed.
pub(super) fn multiply(device: &Device, dtype: DType, allows_tf32: bool) -> bool {
    if dtype == DType::F32 && has_tf32(device) {
        return allows_tf32;
    }
    !device::fragments(device, dtype_to_storage_type(dtype)).is_empty()
}

/// Whether CubeCL's kernels can take these matrices where they lie, at full speed.
fn is_aligned(buffer: &Buffer, grid: Grid) -> bool {
    let offset = grid.start * buffer.dtype().size();
    offset.is_multiple_of(device::alignment(&buffer.device()))
        && [grid.rows].into_iter().chain(grid.sizes()).all(|size| size.is_multiple_of(ALIGNED))
}

fn padded_shape(grid: Grid) -> [usize; 2] {
    [grid.rows, grid.columns].map(|size| size.next_multiple_of(ALIGNED))
}

fn aligned(matrices: &Matrices) -> Matrices {
    if is_aligned(&matrices.buffer, matrices.grid) {
        return matrices.clone();
    }
    matrices.dense_copy(padded_shape(matrices.grid), matrices.buffer.dtype())
}

impl Product<'_> {
    /// CubeCL's kernels want aligned matrices, and only overwrite. Copies make up for both.
    pub(super) fn write_padded(self, mut target: Target, kernel: ProductKernel) {
        let left = aligned(self.left.matrices);
        let right = aligned(self.right.matrices);
        let product = Product {
            left: Factor { matrices: &left, ..self.left },
            right: Factor { matrices: &right, ..self.right },
            bias: None,
            allows_tf32: self.allows_tf32,
        };
        if !target.add && is_aligned(target.buffer, target.grid) {
            product.launch(Target { buffer: target.buffer, grid: target.grid, add: false }, kernel);
        } else {
            let [rows, columns] = padded_shape(target.grid);
            let grid = Grid::dense(target.grid.nodes, rows, columns);
            let mut whole = Matrices::scratch(grid, target.buffer.dtype(), &left.buffer.device());
            product.launch(whole.target(), kernel);
            target.copy(&whole);
        }
        if let Some(bias) = self.bias {
            let rows = target.grid.rows;
            target.adding(true).copy(&bias.repeated(rows));
        }
    }
}

impl Multiply {
    /// Returns the kernel that ran. It does nothing if the product is not for tensor cores or CubeCL finds that
    /// none of its kernels fits the device's limits.
    pub(super) fn launch_on_tensor_cores(
        &self,
        gpu: &Gpu,
        [out, left, right]: [&BufferArg; 3],
    ) -> Option<ProductKernel> {
        let candidates: &[_] = match self.kernel {
            ProductKernel::Cpu | ProductKernel::Plain => return None,
            ProductKernel::TensorCores => &[ProductKernel::TensorCores],
            ProductKernel::DoubleBuffered => {
                &[ProductKernel::DoubleBuffered, ProductKernel::TensorCores]
            }
        };
        let [out_type, factor_type] = gpu.types();
        let types = MatmulGlobalElems { lhs: factor_type, rhs: factor_type, out: out_type };
        let factor =
            |buffer, placed| InputBinding::new(bind(buffer, placed, factor_type), factor_type);
        candidates.iter().copied().find(|&kernel| {
            launch_ref(
                &strategy(kernel).into(),
                &gpu.client,
                factor(left, self.left),
                factor(right, self.right),
                bind(out, Placed { grid: self.out, is_transposed: false }, out_type),
                &mut MatmulElems::from_globals(&types),
            )
            .is_ok()
        })
    }
}

fn strategy(kernel: ProductKernel) -> Strategy {
    if kernel != ProductKernel::DoubleBuffered {
        return Strategy::SimpleCyclicCmma(BlueprintStrategy::default());
    }
    Strategy::OrderedDoubleCmma(BlueprintStrategy::Inferred(OrderedSelectionArgs {
        partition_k: Some(2),
        row_count: Some(4),
        rows_per_plane: Some(2),
        tile_matmul: TileMatmulKind::Cmma,
    }))
}

/// The matrices as a tensor of `[nodes, rows, columns]`.
fn bind(buffer: &BufferArg, placed: Placed, dtype: ElemType) -> TensorBinding {
    let BufferArg::Handle { handle } = buffer else { unreachable!("no buffer is an alias") };
    let Grid { nodes, rows, columns, start, node_stride, row_stride } = placed.grid;
    let mut memory = handle.handle.clone();
    memory.offset_start = Some(memory.offset_start.unwrap_or(0) + (start * dtype.size()) as u64);
    let (mut shape, mut strides) = if node_stride == 0 {
        ([1, rows, columns], [rows * row_stride, row_stride, 1])
    } else {
        ([nodes, rows, columns], [node_stride, row_stride, 1])
    };
    if placed.is_transposed {
        shape.swap(1, 2);
        strides.swap(1, 2);
    }
    // SAFETY: the shape and strides are those of a grid, which lies inside its buffer.
    unsafe { TensorBinding::from_raw_parts_binding(memory, strides.into(), shape.into()) }
}
