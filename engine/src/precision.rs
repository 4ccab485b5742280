use burn::tensor::Device;

use crate::{Precision, Result, require};

/// Refuses a precision that the device lacks.
pub(crate) fn check(precision: Precision, device: &Device) -> Result<()> {
    let present: Vec<_> =
        Precision::ALL.iter().filter(|it| it.is_on(device)).map(|it| it.name()).collect();
    let allowed = format!("a type that the device has ({})", present.join(", "));
    require(precision.is_on(device), "precision", allowed, precision.name())
}
