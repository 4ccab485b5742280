use burn::tensor::Device;

use crate::settings::{Description, Field, Section};
use crate::{Precision, Result, require};

impl Field for Precision {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        let options: Vec<_> = Self::ALL.iter().map(|&it| (it.name(), it)).collect();
        section.choice_or(key, self, &options)
    }

    fn describe(&self) -> Description {
        Description::value(self.name())
    }
}

/// Refuses a precision that the device lacks.
pub(crate) fn check(precision: Precision, device: &Device) -> Result<()> {
    let present: Vec<_> =
        Precision::ALL.iter().filter(|it| it.is_on(device)).map(|it| it.name()).collect();
    let allowed = format!("a type that the device has ({})", present.join(", "));
    require(precision.is_on(device), "precision", allowed, precision.name())
}
