//! The real peak of a GPU's memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use burn::cubecl::logging::{LaunchObservation, LaunchObserver};
use burn::tensor::Device;

struct Watch {
    device: Device,
    peak: AtomicU64,
}

impl LaunchObserver for Watch {
    fn launched(&self, _: &'static str) {
        self.peak.fetch_max(bytes_in_use(&self.device), Relaxed);
    }
}

/// The most bytes of buffers that `work` had on the GPU `device` at any launch, on all threads together.
/// Its allocator is asked, which counts for the whole process, so the test must run alone.
pub fn peak_device_bytes(device: &Device, work: impl FnOnce()) -> u64 {
    let before = bytes_in_use(device);
    let watch = Arc::new(Watch { device: device.clone(), peak: before.into() });
    let observation = LaunchObservation::new(watch.clone());
    work();
    drop(observation);
    watch.peak.load(Relaxed) - before
}

/// It waits first, since work in the queue keeps buffers that its owner has dropped.
fn bytes_in_use(device: &Device) -> u64 {
    device.sync().expect("the device works");
    device.memory_pool_usage().expect("a GPU reports its memory").bytes_in_use
}
