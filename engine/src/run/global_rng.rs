//! Burn has one random generator for the whole process. A model that draws from it repeats only if
//! nothing else does at the same time.

use std::sync::{LazyLock, Mutex, PoisonError};

use burn::tensor::{Device, Distribution, Tensor};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Key, Result, device};

/// Runs `work` while no other run uses the generator.
pub(super) fn exclusively<T: Send>(device: &Device, work: impl FnOnce() -> T + Send) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().build().ok());

    let take_turn = || TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if rayon::current_thread_index().is_none() || !device::is_cpu(device) {
        let _turn = take_turn();
        return work();
    }
    // A rayon worker that held the lock could pick up another run while it waits for a join, and
    // then wait for itself. So a thread of its own holds the lock, and works in another pool.
    let in_turn = || {
        let _turn = take_turn();
        match &*POOL {
            Some(pool) => pool.install(work),
            None => work(),
        }
    };
    std::thread::scope(|scope| scope.spawn(in_turn).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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
