//! Runs each test once on the CPU and once on a GPU adapter.
//!
//! Without a usable adapter those tests are reported as ignored, unless `MANYNODE_REQUIRE_GPU` is set, in
//! which case they fail. `MANYNODE_TEST_GPU` names the device, and is `wgpu` by default.

mod memory;

use std::process::ExitCode;
use std::sync::{PoisonError, RwLock};

use burn::tensor::Device;
use libtest_mimic::{Arguments, Trial};
use manynode_base::Key;
use manynode_kernels::device::DeviceInfo;

pub use self::memory::peak_device_bytes;

/// Where a test runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum On {
    /// Only on the CPU.
    Cpu,
    /// Only on the CPU, and reported as ignored if `strace` is not installed.
    Strace,
    /// Only on the GPU adapter.
    Gpu,
    /// Only on the GPU adapter, and reported as ignored if that is not one of wgpu's.
    Wgpu,
    /// On the CPU and on the GPU adapter.
    Both,
}

/// A named test.
pub struct Test {
    /// Its name, without the device.
    pub name: String,
    /// Where it runs.
    pub on: On,
    /// Its body, which fails by panicking.
    pub body: std::sync::Arc<dyn Fn(&Device) + Send + Sync>,
}

/// Lists test functions that take a device: `tests![Both: one, two; Cpu: three]`.
#[macro_export]
macro_rules! tests {
    ($($on:ident: $($test:ident),+ $(,)?);+ $(;)?) => {
        vec![$($($crate::Test {
            name: concat!(module_path!(), "::", stringify!($test)).into(),
            on: $crate::On::$on,
            body: std::sync::Arc::new($test),
        }),+),+]
    };
}

/// The name of the GPU device that tests use.
pub fn gpu_name() -> String {
    std::env::var("MANYNODE_TEST_GPU").unwrap_or_else(|_| "wgpu".into())
}

/// Runs the tests as `cargo test` would, taking the same arguments. Those in `alone` come last, and
/// each has the process to itself.
pub fn run(together: &[Vec<Test>], alone: &[Vec<Test>]) -> ExitCode {
    static PROCESS: RwLock<()> = RwLock::new(());
    let gpu = gpu_name();
    let has_gpu = DeviceInfo::find(&gpu).is_ok_and(|info| info.problem.is_none());
    let skip_gpu = std::env::var_os("MANYNODE_REQUIRE_GPU").is_none() && !has_gpu;
    let has_strace = std::process::Command::new("strace").arg("-V").output().is_ok();
    let mut trials = Vec::new();
    let together = together.iter().flatten().map(|test| (test, false));
    for (test, is_alone) in together.chain(alone.iter().flatten().map(|test| (test, true))) {
        for (on, device) in [(On::Cpu, "cpu".to_owned()), (On::Gpu, gpu.clone())] {
            let runs_there = match test.on {
                On::Cpu | On::Strace => on == On::Cpu,
                On::Gpu | On::Wgpu => on == On::Gpu,
                On::Both => true,
            };
            if !runs_there {
                continue;
            }
            let name = test.name.split_once("::").map_or(&*test.name, |(_crate, rest)| rest);
            let body = test.body.clone();
            let trial = Trial::test(format!("{name}::{device}"), move || {
                // A failed test poisons the lock, which guards no data.
                let _whole =
                    is_alone.then(|| PROCESS.write().unwrap_or_else(PoisonError::into_inner));
                let _share =
                    (!is_alone).then(|| PROCESS.read().unwrap_or_else(PoisonError::into_inner));
                body(&DeviceInfo::find(&device)?.open()?);
                Ok(())
            });
            let lacks_something = (on == On::Gpu && skip_gpu)
                || (test.on == On::Wgpu && gpu.starts_with("cuda"))
                || (test.on == On::Strace && !has_strace);
            trials.push(trial.with_ignored_flag(lacks_something));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A command that starts `program` on this many ranks of this machine, and ends them after two minutes.
pub fn mpirun(ranks: usize, program: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    let mut command = std::process::Command::new("mpirun");
    command
        .args(["--oversubscribe", "--timeout", "120", "--mca", "btl", "self,vader", "-n"])
        .arg(ranks.to_string())
        .arg(program);
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("RAYON_NUM_THREADS", "1"),
    ]);
    command
}

/// `len` numbers in `[-1, 1)` that depend on `seed` alone.
pub fn values(seed: u64, len: usize) -> Vec<f32> {
    let key = Key::new(seed);
    (0..len as u64).map(|index| (key.at(index).uniform() * 2.0 - 1.0) as f32).collect()
}

/// Fails unless both have the same length and no two values differ by more than `tolerance`.
#[track_caller]
pub fn assert_close<A, E>(what: &str, actual: &[A], expected: &[E], tolerance: f64)
where
    A: Copy + Into<f64>,
    E: Copy + Into<f64>,
{
    assert_eq!(actual.len(), expected.len(), "{what}: lengths differ");
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let (actual, expected): (f64, f64) = (actual.into(), expected.into());
        assert!(
            (actual - expected).abs() <= tolerance,
            "{what}[{index}]: {actual}, not {expected}"
        );
    }
}
