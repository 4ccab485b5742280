//! Which kernel multiplies two matrices.

use burn::tensor::{DType, Device};
use manynode_base::Key;

use super::{Product, fragments};
use crate::family::{KernelFamily, Work};
use crate::fragments::Cores;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices, Target};
use crate::{Precision, Result, hardware, ptx};

/// A product with a shorter side than this would leave tensor cores mostly idle.
const SHORTEST_FOR_TENSOR_CORES: usize = 16;

/// How a GPU multiplies.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum Method {
    Plain,
    Fragments(Cores),
    Mma,
    Hopper,
}

impl Product<'_> {
    pub(super) fn method(self, target: &Target) -> Method {
        let left = &self.left.matrices.buffer;
        let device = left.device();
        let sides = [target.grid.rows, self.left.placed().columns(), target.grid.columns];
        if !hardware::is_gpu(&device) || sides.iter().any(|&it| it < SHORTEST_FOR_TENSOR_CORES) {
            return Method::Plain;
        }
        let kind = Kind {
            precision: self.precision.with_factors_in(left.dtype()),
            factors: left.dtype(),
            out: target.buffer.dtype(),
            are_transposed: [self.left.is_transposed, self.right.is_transposed],
            has_bias: self.bias.is_some(),
            add: target.add,
            is_large: fragments::is_large(target.grid),
        };
        kind.choose(&device).map_or(Method::Plain, |(_, method)| method)
    }
}

impl KernelFamily {
    /// Those that multiply on `device` at this precision, fastest first. The CPU has none.
    pub fn on(device: &Device, precision: Precision) -> Vec<Self> {
        let large = Kind::large(device, precision);
        Self::ALL.into_iter().filter(|&family| large.plan(family, device).is_some()).collect()
    }

    /// The one that multiplies large matrices on `device`. The CPU has none.
    pub fn for_products(device: &Device, precision: Precision) -> Option<Self> {
        Kind::large(device, precision).choose(device).map(|(family, _)| family)
    }
}

/// What a product's kernel is compiled for.
#[derive(Hash)]
struct Kind {
    precision: Precision,
    factors: DType,
    out: DType,
    are_transposed: [bool; 2],
    has_bias: bool,
    add: bool,
    is_large: bool,
}

impl Kind {
    fn large(device: &Device, precision: Precision) -> Self {
        let dtype = precision.dtype_on(device);
        Self {
            precision,
            factors: dtype,
            out: dtype,
            are_transposed: [false, true],
            has_bias: false,
            add: false,
            is_large: true,
        }
    }

    /// Of two nodes, with a part of a tile at each edge, and more steps than a kernel has stages.
    fn small_product(&self, method: Method, out: DType, device: &Device) -> Result<Vec<f32>> {
        let [rows, inner, columns] = if self.is_large { [136, 168, 200] } else { [40, 168, 56] };
        let signs = |seed, [rows, columns]: [usize; 2], is_transposed, dtype| {
            let [rows, columns] = if is_transposed { [columns, rows] } else { [rows, columns] };
            let grid = Grid::dense(2, rows, columns);
            let sign = |at| (Key::new(seed).at(at as u64).bits() % 3) as f32 - 1.0;
            let values: Vec<_> = (0..grid.len()).map(sign).collect();
            Matrices::new(Buffer::from_values(&values, device), grid).cast(dtype)
        };
        let [left_is_transposed, right_is_transposed] = self.are_transposed;
        let left = signs(0, [rows, inner], left_is_transposed, self.factors);
        let right = signs(1, [inner, columns], right_is_transposed, self.factors);
        let bias = signs(2, [1, columns], false, DType::F32);
        let mut out = signs(3, [rows, columns], false, out);
        let product = Product {
            left: left.factor().transposed_if(left_is_transposed),
            right: right.factor().transposed_if(right_is_transposed),
            bias: self.has_bias.then_some(&bias),
            precision: self.precision,
        };
        product.launch(out.target().adding(self.add), method);
        out.buffer.read()
    }
}

impl Work for Kind {
    const NAME: &str = "a product";
    type Plan = Method;

    fn precision(&self) -> Precision {
        self.precision
    }

    fn plan(&self, family: KernelFamily, device: &Device) -> Option<Method> {
        let has = |generation: ptx::Generation| generation.multiplies(device, self.factors);
        match family {
            KernelFamily::Hopper => has(ptx::Generation::Hopper).then_some(Method::Hopper),
            KernelFamily::Mma => has(ptx::Generation::Ampere).then_some(Method::Mma),
            KernelFamily::Fragments => {
                fragments::cores(device, self.precision).map(Method::Fragments)
            }
            KernelFamily::Plain => hardware::is_gpu(device).then_some(Method::Plain),
        }
    }

    /// All values are -1, 0 or 1, so every type holds the sums exactly.
    fn is_right(&self, method: Method, device: &Device) -> Result<bool> {
        let expected = self.small_product(Method::Plain, DType::F32, &Device::flex())?;
        let is_right = |out| Ok(self.small_product(method, out, device)? == expected);
        // A result that is not aligned, or whose sums are cut into pieces, is first written in `f32`.
        Ok(is_right(self.out)? && (self.out == DType::F32 || is_right(DType::F32)?))
    }
}
