use burn::tensor::Device;
use manynode_base::{Result, require};
use manynode_kernels::{Precision, device};

/// What a pass multiplies in, and what it keeps the results in.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Precisions {
    pub(crate) products: Precision,
    pub(crate) stored: Precision,
}

impl Precisions {
    pub(crate) fn both(precision: Precision) -> Self {
        Self { products: precision, stored: precision }
    }

    /// A CPU computes everything but products in `f32`, so storing `bf16` would only add conversions. That
    /// can be spared if the model takes all its weights from the pass, whose products then round them.
    pub(crate) fn of(precision: Precision, has_stacked_form: bool, device: &Device) -> Self {
        if precision == Precision::Bf16 && has_stacked_form && device::is_cpu(device) {
            return Self { products: precision, stored: Precision::F32 };
        }
        Self { products: precision, stored: precision.stored_on(device) }
    }
}

/// Refuses a precision that the device lacks.
pub(crate) fn check(precision: Precision, device: &Device) -> Result<()> {
    let present: Vec<_> =
        Precision::ALL.iter().filter(|it| it.is_on(device)).map(|it| it.name()).collect();
    let allowed = format!("a type that the device has ({})", present.join(", "));
    require(precision.is_on(device), "precision", allowed, precision.name())
}

/// Refuses `bf16` for a model that multiplies with Burn's operations, where those cannot compute in it.
pub(crate) fn check_unstacked(precision: Precision, device: &Device) -> Result<()> {
    let allowed =
        "f16 or f32 for this model, since this device has bf16 only in manynode's own products";
    require(precision.stored_on(device) == precision, "precision", allowed, precision.name())
}
