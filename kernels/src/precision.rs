use burn::tensor::{DType, Device, Tensor};
use cubecl::ir::{ElemType, FloatKind};
use manynode_base::settings::{Description, Field, Section};

use crate::cpu::matmul::Factors;
use crate::hardware::{Fragment, lacks_bf16_arithmetic};

/// The type that matrix products are computed in.
///
/// Weights, gradients, optimizer state and evaluation always have `f32`. So do the sums inside
/// every layer, and the residual stream of the built-in transformers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision.
    #[default]
    F32,
    /// IEEE half precision. Its range is small, so it brings dynamic loss scaling.
    F16,
    /// Half precision with the range of `f32`.
    Bf16,
    /// `f32` whose factors are rounded to 11 bits, for the tensor cores of a CUDA device.
    Tf32,
}

impl Field for Precision {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        let options: Vec<_> = Self::ALL.iter().map(|&it| (it.name(), it)).collect();
        section.choice_or(key, self, &options)
    }

    fn describe(&self) -> Description {
        Description::value(self.name())
    }
}

impl From<Precision> for Factors {
    fn from(precision: Precision) -> Self {
        if precision == Precision::Bf16 { Self::Bf16 } else { Self::Exact }
    }
}

impl Precision {
    /// All of them.
    pub const ALL: &[Self] = &[Self::F32, Self::F16, Self::Bf16, Self::Tf32];

    /// What a configuration calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Tf32 => "tf32",
        }
    }

    /// Whether `device` can compute in it.
    pub fn is_on(self, device: &Device) -> bool {
        if self == Self::Tf32 || self.stored_on(device) != self {
            return Fragment::find(device, self.factors()).is_some();
        }
        device.supports_dtype(self.dtype())
    }

    /// That of the activations on `device`. Where Burn's operations cannot compute in `bf16`, they
    /// keep `f32`, and only the factors of products are rounded.
    pub fn stored_on(self, device: &Device) -> Self {
        if self == Self::Bf16 && lacks_bf16_arithmetic(device) { Self::F32 } else { self }
    }

    pub(crate) fn dtype_on(self, device: &Device) -> DType {
        self.stored_on(device).dtype()
    }

    /// The precision of a product that is asked to have this one, and whose factors come in `dtype`.
    pub(crate) fn with_factors_in(self, dtype: DType) -> Self {
        match (dtype, self) {
            (DType::F16, _) => Self::F16,
            (DType::BF16, _) => Self::Bf16,
            (_, Self::F16) => Self::F32,
            _ => self,
        }
    }

    /// By how much a kernel may differ from the CPU's `f32`, as a share of the largest value. That of
    /// `f32` is far below what TF32 would reach, so a device that rounds its factors misses it.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::F32 => 2e-5,
            Self::Bf16 => 6e-2,
            Self::F16 | Self::Tf32 => 8e-3,
        }
    }

    /// The type that tensor cores take.
    pub(crate) fn factors(self) -> ElemType {
        ElemType::Float(match self {
            Self::F32 => FloatKind::F32,
            Self::F16 => FloatKind::F16,
            Self::Bf16 => FloatKind::BF16,
            Self::Tf32 => FloatKind::TF32,
        })
    }

    /// The type that activations are stored in.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Tf32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    /// The tensor in the type that activations have on its device.
    pub fn cast<const D: usize>(self, tensor: Tensor<D>) -> Tensor<D> {
        if self.dtype() == tensor.dtype() {
            return tensor;
        }
        let dtype = self.dtype_on(&tensor.device());
        tensor.cast(dtype)
    }
}
