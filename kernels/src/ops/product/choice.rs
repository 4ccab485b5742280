//! Which kernel multiplies two matrices.

use burn::tensor::{DType, Device, Int, Tensor};
use manynode_base::Key;

use super::groups::LARGEST_TILE;
use super::{Finish, GroupBounds, Groups, Product, fragments};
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
    pub(super) fn method(self, target: &Target, finish: Finish) -> Method {
        let left = &self.left.matrices.buffer;
        let device = left.device();
        let sides = [target.grid.rows, self.left.placed().columns(), target.grid.columns];
        if !hardware::is_gpu(&device) || sides.iter().any(|&it| it < SHORTEST_FOR_TENSOR_CORES) {
            return Method::Plain;
        }
        if self.groups.is_some_and(|groups| !self.suits_tensor_cores(groups.bounds, target)) {
            return Method::Plain;
        }
        let kind = Kind {
            precision: self.precision.with_factors_in(left.dtype()),
            factors: left.dtype(),
            out: target.buffer.dtype(),
            are_transposed: [self.left.is_transposed, self.right.is_transposed],
            has_bias: self.bias.is_some(),
            has_groups: self.groups.is_some(),
            add: target.add,
            finish,
            is_large: fragments::is_large(target.grid),
        };
        kind.choose(&device).map_or(Method::Plain, |(_, method)| method)
    }

    /// Their tiles must lie in one group, and Hopper writes a warp's rows whole or not at all.
    fn suits_tensor_cores(self, groups: GroupBounds, target: &Target) -> bool {
        let stack = if self.left.is_transposed { target.grid } else { self.right.matrices.grid };
        groups.multiple == LARGEST_TILE && stack.rows.is_multiple_of(groups.count * ptx::WARP_ROWS)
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
    has_groups: bool,
    add: bool,
    finish: Finish,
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
            has_groups: false,
            add: false,
            finish: Finish::Nothing,
            is_large: true,
        }
    }

    /// Of two nodes, with a part of a tile at each edge, and more steps than a kernel has stages.
    fn small_product(&self, method: Method, out: DType, device: &Device) -> Result<Vec<f32>> {
        let [left_is_transposed, right_is_transposed] = self.are_transposed;
        let groups = self.has_groups.then(|| small_groups(device));
        let [rows, inner, columns] = match &groups {
            None if self.is_large => [136, 168, 200],
            None => [40, 168, 56],
            Some(groups) => {
                let side = if self.is_large { 144 } else { 48 };
                let rows = groups.bounds.rows;
                if left_is_transposed { [side, rows, side] } else { [rows, 176, side] }
            }
        };
        let matrices = groups.as_ref().map_or(1, |groups| groups.bounds.count);
        let [of_right, of_out] = if left_is_transposed { [1, matrices] } else { [matrices, 1] };
        let signs = |seed, matrices: usize, [rows, columns]: [usize; 2], is_transposed, dtype| {
            let [rows, columns] = if is_transposed { [columns, rows] } else { [rows, columns] };
            let grid = Grid::dense(2, matrices * rows, columns);
            let sign = |at| (Key::new(seed).at(at as u64).bits() % 3) as f32 - 1.0;
            let values: Vec<_> = (0..grid.len()).map(sign).collect();
            Matrices::new(Buffer::from_values(&values, device), grid).cast(dtype)
        };
        let left = signs(0, 1, [rows, inner], left_is_transposed, self.factors);
        let right = signs(1, of_right, [inner, columns], right_is_transposed, self.factors);
        let bias = signs(2, 1, [1, columns], false, DType::F32);
        let mut slopes = signs(4, of_out, [rows, columns], false, out).buffer;
        let mut out = signs(3, of_out, [rows, columns], false, out);
        let product = Product {
            left: left.factor().transposed_if(left_is_transposed),
            right: right.factor().transposed_if(right_is_transposed),
            bias: self.has_bias.then_some(&bias),
            groups: groups.as_ref(),
            precision: self.precision,
        };
        match (method, self.finish) {
            (Method::Plain, Finish::Activate(function)) => {
                slopes = product.write_activated(&mut out, function)
            }
            (Method::Plain, Finish::TimesSlopes) => product.write_times(&mut out, slopes.clone()),
            _ => product.launch_finishing(
                out.target().adding(self.add),
                method,
                self.finish,
                &mut slopes,
            ),
        }
        Ok([out.buffer.read()?, slopes.read()?].concat())
    }
}

/// Of two nodes, each with an empty group and with rows that no group has.
fn small_groups(device: &Device) -> Groups {
    let starts = [0, 1, 1, 3, 0, 0, 2, 3].map(|tiles| tiles * LARGEST_TILE as i32);
    let bounds = GroupBounds {
        count: 3,
        multiple: LARGEST_TILE,
        longest: 2 * LARGEST_TILE,
        rows: 4 * LARGEST_TILE,
    };
    Groups { starts: Buffer::indices(Tensor::<1, Int>::from_data(starts, device)), bounds }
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

    /// All values are -1, 0 or 1, so every type holds the sums exactly. Only an activation rounds.
    fn is_right(&self, method: Method, device: &Device) -> Result<bool> {
        let expected = self.small_product(Method::Plain, DType::F32, &Device::flex())?;
        let rounding = if self.finish.function().is_some() { 1.0 / 128.0 } else { 0.0 };
        let is_close = |(got, expected): (f32, &f32)| {
            (got - expected).abs() <= rounding * expected.abs().max(0.01)
        };
        let is_right = |out| {
            Ok(self.small_product(method, out, device)?.into_iter().zip(&expected).all(is_close))
        };
        // A result that is not aligned, or whose sums are cut into pieces, is first written in `f32`.
        Ok(is_right(self.out)?
            && (self.out == DType::F32 || self.finish != Finish::Nothing || is_right(DType::F32)?))
    }
}
