use burn::tensor::{DType, Device, Tensor};

use crate::{Result, require};

/// The type that forward and backward passes compute in. Weights, gradients, optimizer state and
/// evaluation always have `f32`; the half types bring dynamic loss scaling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision.
    #[default]
    F32,
    /// IEEE half precision.
    F16,
    /// Half precision with the range of `f32`.
    Bf16,
}

impl Precision {
    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    pub(crate) fn cast<const D: usize>(self, tensor: Tensor<D>) -> Tensor<D> {
        if tensor.dtype() == self.dtype() { tensor } else { tensor.cast(self.dtype()) }
    }

    pub(crate) fn check(self, device: &Device) -> Result<()> {
        let has = |precision: &Self| device.supports_dtype(precision.dtype());
        let present: Vec<_> = [Self::F32, Self::F16, Self::Bf16]
            .into_iter()
            .filter(has)
            .map(|it| it.dtype().name())
            .collect();
        let allowed = format!("a type that the device has ({})", present.join(", "));
        require(has(&self), "precision", allowed, self.dtype().name())
    }
}
