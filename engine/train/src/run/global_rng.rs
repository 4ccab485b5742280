//! Burn has one random generator for the whole process. A model that draws from it repeats only if
//! nothing else does at the same time.

use std::sync::Mutex;

use burn::tensor::{Device, Distribution, Tensor};
use manynode_base::{Key, Result};

/// Runs `work` while no other run uses the generator.
pub(super) fn exclusively<T: Send>(device: &Device, work: impl FnOnce() -> T + Send) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    crate::locking::with_lock(&TURN, device, |()| work())
}

/// Whether `work` draws from the generator, which shows in the numbers that come after it.
pub(super) fn is_used_by(
    device: &Device,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<bool> {
    let seed = Key::new(0).bits();
    let draw =
        || Tensor::<1>::random([4], Distribution::Default, device).try_into_vec_as::<f32>().ok();
    exclusively(device, || {
        device.seed(seed);
        let undisturbed = draw();
        device.seed(seed);
        work()?;
        Ok(draw() != undisturbed)
    })
}
