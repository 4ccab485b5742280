//! Which kernels a GPU runs for attention.

use std::hash::{Hash, Hasher};

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Device};
use manynode_base::Key;

use super::limits::Limits;
use super::passes::Passes;
use super::portable::Tiles;
use super::{Sizes, ptx, usual_scale};
use crate::cpu::matmul::Factors;
use crate::family::{KernelFamily, Work};
use crate::fragments::Cores;
use crate::launch::Buffer;
use crate::ptx::Generation;
use crate::{Precision, Result, hardware};

#[derive(Clone, Copy, Hash)]
pub(super) enum Plan {
    Portable { forward: Tiles, backward: Tiles },
    Ptx(Generation),
}

impl Plan {
    /// None if the device is the CPU, or no tile fits it.
    pub(super) fn new(
        sizes: Sizes,
        dtype: DType,
        precision: Precision,
        device: &Device,
    ) -> Option<Self> {
        let case = Case { sizes, dtype, precision: precision.with_factors_in(dtype) };
        case.choose(device).map(|(_, plan)| plan)
    }
}

/// What attention's kernels are compiled for.
struct Case {
    sizes: Sizes,
    dtype: DType,
    precision: Precision,
}

impl Hash for Case {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.sizes.head_width, self.sizes.is_limited, self.dtype, self.precision).hash(hasher);
    }
}

impl Case {
    fn portable(&self, cores: Option<Cores>, device: &Device) -> Option<Plan> {
        let hardware = &hardware::properties(device)?.hardware;
        let dtype = dtype_to_storage_type(self.dtype);
        let forward = Tiles::largest(self.sizes, dtype, cores, 1, hardware)?;
        let backward = Tiles::largest(self.sizes, dtype, cores, 2, hardware)?;
        // A software adapter would end the loops early, with no error.
        let is_too_long = hardware::is_software(device) && backward.loop_turns(self.sizes) > 60_000;
        (!is_too_long).then_some(Plan::Portable { forward, backward })
    }

    /// The result and the gradient for two heads that share their keys, over more tiles than a
    /// kernel has stages. Late positions have larger values, so the largest score keeps rising.
    /// If the sizes are limited, some tiles lie outside its window, and others partly.
    fn small_case(
        &self,
        plan: Option<Plan>,
        dtype: DType,
        device: &Device,
    ) -> Result<[Vec<f32>; 2]> {
        let sizes = Sizes {
            sequences: 1,
            length: 150,
            heads: 2,
            kv_heads: 1,
            scale: usual_scale(self.sizes.head_width),
            ..self.sizes
        };
        let exact_in_any_type = |seed, columns: usize| {
            let value = |at: usize| {
                let sign = (Key::new(seed).at(at as u64).bits() % 3) as f32 - 1.0;
                sign * (1 + at / columns / 50) as f32
            };
            let values: Vec<_> = (0..sizes.length * columns).map(value).collect();
            Buffer::from_values(&values, device).cast(dtype)
        };
        let passes = Passes { sizes, factors: Factors::Exact, plan };
        let qkv = exact_in_any_type(0, sizes.columns());
        let attended = passes.forward(&qkv, &Limits { window: Some(50), packing: None });
        let gradient = passes.backward(&qkv, &attended, &exact_in_any_type(1, sizes.width()));
        Ok([attended.output.read()?, gradient.read()?])
    }
}

impl Work for Case {
    const NAME: &str = "attention";
    type Plan = Plan;

    fn precision(&self) -> Precision {
        self.precision
    }

    fn plan(&self, family: KernelFamily, device: &Device) -> Option<Plan> {
        let on_ptx = |generation| {
            let takes = ptx::takes(generation, self.sizes.head_width, self.dtype, device);
            takes.then_some(Plan::Ptx(generation))
        };
        match family {
            KernelFamily::Hopper => on_ptx(Generation::Hopper),
            KernelFamily::Mma => on_ptx(Generation::Ampere),
            KernelFamily::Fragments => {
                self.portable(Some(Cores::find(device, self.precision)?), device)
            }
            KernelFamily::Plain => self.portable(None, device),
        }
    }

    fn is_right(&self, plan: Plan, device: &Device) -> Result<bool> {
        let expected = self.small_case(None, DType::F32, &Device::flex())?;
        let actual = self.small_case(Some(plan), self.dtype, device)?;
        let is_close = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
            let largest = expected.iter().fold(0.0f32, |largest, it| largest.max(it.abs()));
            let allowed = self.precision.tolerance() as f32 * largest;
            actual
                .iter()
                .zip(expected)
                .all(|(actual, expected)| (actual - expected).abs() <= allowed)
        };
        Ok(actual.iter().zip(&expected).all(is_close))
    }
}
