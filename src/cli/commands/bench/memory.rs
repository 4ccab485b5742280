//! The most memory that a piece of work takes.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use burn::tensor::Device;
use manynode_train::device::{is_cpu, reserved_memory};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Short beside a step that needs much memory, and long beside the cost of asking.
const INTERVAL: Duration = Duration::from_millis(20);

/// Runs `work`, and gives what it returns with the most bytes that the process held meanwhile: on a
/// GPU what it had reserved there, and on the CPU its resident memory.
pub(super) fn with_peak<T>(device: &Device, work: impl FnOnce() -> T) -> (T, Option<u64>) {
    if !is_cpu(device) {
        device.memory_cleanup();
        return (work(), reserved_memory(device));
    }
    std::thread::scope(|scope| {
        let (working, ended) = mpsc::channel::<()>();
        let watcher = scope.spawn(move || {
            let mut system = System::new();
            let mut peak = resident_bytes(&mut system);
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(resident_bytes(&mut system));
            }
            peak
        });
        let result = work();
        drop(working);
        (result, watcher.join().ok().flatten())
    })
}

fn resident_bytes(system: &mut System) -> Option<u64> {
    let process = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process]), false, memory);
    Some(system.process(process)?.memory())
}
