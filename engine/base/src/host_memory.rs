//! How much of the host's memory this process can still take.

use std::path::Path;

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::{Error, Result};

/// What the program takes beside its buffers once it is at work: code, stacks and the allocator's slack.
const PROGRAM_BYTES: u64 = 24_000_000;
/// glibc reserves address space for a thread's heap in steps of 64 MiB, and threads start later.
const HEAP_RESERVATIONS: u64 = 3 << 26;
/// Less than this is part of [`PROGRAM_BYTES`], and not worth asking the system about.
const SMALL_BYTES: u64 = 1 << 20;

/// The bytes that the machine has free, within any cap on this process.
pub fn free() -> u64 {
    let mut system = system();
    // Zero means that the system does not say.
    let on_machine = Some(system.available_memory()).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
    on_machine.min(left_under_caps(&mut system))
}

/// Refuses a run that needs more than `limit` bytes, or without one, more than are free.
pub fn require_for_run(needed: u64, limit: Option<u64>, advice: &str) -> Result<()> {
    let room = limit.map_or_else(free, |limit| limit.min(below_caps()));
    if needed <= room {
        return Ok(());
    }
    let [needed, room] = [needed, room].map(format_bytes);
    let problem = format!("of {room} is too little: the run needs {needed}; {advice}");
    Err(Error::setting("memory", problem))
}

/// Refuses a file whose content will take more bytes than are free.
pub fn require_for_file(path: &Path, needed: u64) -> Result<()> {
    let room = if needed < SMALL_BYTES { u64::MAX } else { free() };
    if needed <= room {
        return Ok(());
    }
    let [needed, room] = [needed, room].map(format_bytes);
    Err(Error::input(path, format!("needs at least {needed} of memory, and only {room} is free")))
}

/// The bytes left under the caps that end a process, whatever the machine has or could swap.
pub fn below_caps() -> u64 {
    left_under_caps(&mut system())
}

/// The bytes left under `ulimit -v`, against which mapped files count too.
pub fn address_space() -> u64 {
    left_under_ulimit("Max address space", "VmSize:").saturating_sub(HEAP_RESERVATIONS)
}

fn system() -> System {
    System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()))
}

fn left_under_caps(system: &mut System) -> u64 {
    let ulimits = address_space().min(left_under_ulimit("Max data size", "VmData:"));
    ulimits.min(left_in_cgroup(system)).saturating_sub(PROGRAM_BYTES)
}

/// A container's cap is on the root group, and that of a Slurm job or systemd unit on the process's own.
fn left_in_cgroup(system: &mut System) -> u64 {
    let of_process = sysinfo::get_current_pid().ok().and_then(|pid| {
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
        system.process(pid)?.cgroup_limits()
    });
    let groups = of_process.into_iter().chain(system.cgroup_limits());
    let capped = groups.filter(|group| group.total_memory < system.total_memory());
    // Cached files count as used, but give way.
    capped.map(|group| group.total_memory.saturating_sub(group.rss)).min().unwrap_or(u64::MAX)
}

/// Only Linux has these files. A cap of `unlimited` is no number, and so no cap.
fn left_under_ulimit(cap: &str, usage: &str) -> u64 {
    let Some(bytes) = number_after(cap, "/proc/self/limits") else { return u64::MAX };
    let used_kibibytes = number_after(usage, "/proc/self/status").unwrap_or(0);
    bytes.saturating_sub(1024 * used_kibibytes)
}

fn number_after(label: &str, file: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// A size in decimal units, to three digits: `1.25 MB`.
pub fn format_bytes(bytes: u64) -> String {
    let mut size = bytes as f64;
    for unit in ["B", "kB", "MB", "GB", "TB", "PB"] {
        if size < 999.5 {
            let decimals =
                if unit == "B" { 0 } else { usize::from(size < 9.995) + usize::from(size < 99.95) };
            return format!("{size:.decimals$} {unit}");
        }
        size /= 1000.0;
    }
    format!("{size:.2} EB")
}
