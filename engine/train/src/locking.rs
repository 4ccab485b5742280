use std::sync::{LazyLock, Mutex, PoisonError};

use burn::tensor::Device;
use manynode_kernels::device;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Runs `work`, which may use rayon, while it holds a lock.
pub fn with_lock<V: Send, T: Send>(
    mutex: &Mutex<V>,
    device: &Device,
    work: impl FnOnce(&mut V) -> T + Send,
) -> T {
    static POOL: LazyLock<Option<ThreadPool>> =
        LazyLock::new(|| ThreadPoolBuilder::new().build().ok());

    let lock = || mutex.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(pool) = device::is_cpu(device).then(|| POOL.as_ref()).flatten() else {
        return work(&mut lock());
    };
    // The work gets a pool of its own, because all workers of the usual one may be waiting for the lock.
    let in_pool = || {
        let value = &mut *lock();
        pool.install(|| work(value))
    };
    if rayon::current_thread_index().is_none() {
        return in_pool();
    }
    // A worker that held the lock could pick up another task while it waits, and then wait for itself.
    std::thread::scope(|scope| scope.spawn(in_pool).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
