//! Finding and opening devices.

use std::sync::{Mutex, PoisonError};

use burn::tensor::wgpu::{WgpuBackend, wgpu};
use burn::tensor::{Device, DeviceKind};

use crate::family::VARIABLE;
use crate::note::note;
use crate::{Error, KernelFamily, Precision, Result};

const NAMES: &str = "auto, cpu, wgpu, vulkan, metal or cuda, with `:N` for an index";
/// Of Mesa.
const OLDEST_LAVAPIPE: u32 = 25;

/// wgpu's runtime refuses to be started twice for one adapter.
static OPENED: Mutex<Vec<(Source, Device)>> = Mutex::new(Vec::new());

/// Has every GPU that was opened give back the memory that it keeps for reuse, which only the thread that
/// freed it could take again. The host does so too.
pub fn release_memory() {
    super::release_host_memory();
    let opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    for (_, device) in opened.iter().filter(|(source, _)| *source != Source::Cpu) {
        device.memory_cleanup();
    }
}

/// A device that is present on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that selects it: `cpu`, `wgpu:0`, `cuda:1`.
    pub name: String,
    /// What its maker calls it.
    pub model: String,
    /// The interface and driver that run it.
    pub driver: String,
    /// Whether it only imitates a GPU on the processor.
    pub is_software: bool,
    /// Why it cannot be opened, and what would help.
    pub problem: Option<String>,
    source: Source,
}

#[derive(Clone, Debug, PartialEq)]
enum Source {
    Cpu,
    Wgpu(WgpuBackend, DeviceKind),
    #[cfg(feature = "cuda")]
    Cuda(usize),
}

impl DeviceInfo {
    /// Every device present: the CPU, then CUDA devices, then wgpu adapters. Among those, discrete
    /// cards come first and software adapters last, and a card is listed for one interface only.
    pub fn all() -> Vec<Self> {
        [vec![Self::cpu()], cuda_devices().unwrap_or_default(), wgpu_adapters()].concat()
    }

    /// Why no CUDA device is listed, if none is.
    pub fn why_no_cuda() -> Option<String> {
        cuda_devices().err()
    }

    /// The device with this name: `auto`, `cpu`, `wgpu`, `vulkan`, `metal` or `cuda`, with `:N` for
    /// an index. `auto` is a hardware GPU if there is one, and otherwise the CPU.
    pub fn find(name: &str) -> Result<Self> {
        Self::find_in_turn(name, 0)
    }

    /// As [`find`](Self::find), for process number `turn` of this machine: unless the name has an
    /// index, processes take the GPUs of that kind in turn.
    pub fn find_in_turn(name: &str, turn: usize) -> Result<Self> {
        let unavailable = |reason| Error::unavailable(name, reason);
        let unknown = || unavailable(format!("is unknown; use {NAMES}"));
        let (family, index) = name.split_once(':').unwrap_or((name, "0"));
        let index: usize = index.parse().map_err(|_| unknown())?;
        let adapters_on = |api| {
            let uses_api = |it: &Self| matches!(it.source, Source::Wgpu(used, _) if used == api);
            wgpu_adapters().into_iter().filter(uses_api).collect()
        };
        let candidates: Vec<Self> = match family.to_lowercase().as_str() {
            "auto" => Self::best_of(Self::all()),
            "cpu" => vec![Self::cpu()],
            "wgpu" => wgpu_adapters(),
            "vulkan" => adapters_on(WgpuBackend::Vulkan),
            "metal" => adapters_on(WgpuBackend::Metal),
            "cuda" if !cfg!(feature = "cuda") => {
                return Err(unavailable("needs a build with `--features cuda`".into()));
            }
            "cuda" => {
                cuda_devices().map_err(|why| unavailable(format!("is not present: {why}")))?
            }
            _ => return Err(unknown()),
        };
        // Processes do not spill over from discrete cards to an integrated one.
        let kind = |it: &Self| match &it.source {
            Source::Wgpu(_, kind) => Some(std::mem::discriminant(kind)),
            _ => None,
        };
        let alike = candidates.iter().take_while(|it| kind(it) == kind(&candidates[0])).count();
        let index = if name.contains(':') { index } else { turn % alike.max(1) };
        candidates.into_iter().nth(index).ok_or_else(|| {
            let present: Vec<_> = Self::all().into_iter().map(|device| device.name).collect();
            unavailable(format!("is not present; this machine has {}", present.join(", ")))
        })
    }

    /// The hardware GPUs that can be opened, or else the CPU, which comes first in `all`.
    fn best_of(mut all: Vec<Self>) -> Vec<Self> {
        all.retain(|device| !device.is_software);
        for device in all.iter().skip(1) {
            let Some(problem) = &device.problem else { break };
            note(format!("{} is passed over: {problem}", device.name));
        }
        all.retain(|device| device.problem.is_none());
        all.split_off(usize::from(all.len() > 1))
    }

    /// Starts the device, or returns it if it has been started before.
    pub fn open(&self) -> Result<Device> {
        let device = self.start()?;
        match refusal(&device).filter(|_| self.source != Source::Cpu) {
            Some(reason) => Err(Error::unavailable(&self.name, reason)),
            None => Ok(device),
        }
    }

    fn start(&self) -> Result<Device> {
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, device)) = opened.iter().find(|(source, _)| *source == self.source) {
            return Ok(device.clone());
        }
        if let Some(problem) = &self.problem {
            let reason = format!("cannot be used: {problem}");
            return Err(Error::unavailable(&self.name, reason));
        }
        let device = match &self.source {
            Source::Cpu => Device::flex(),
            Source::Wgpu(api, kind) => {
                // Naming Metal would insist on the MSL compiler, which macOS 14 and earlier lack.
                let api = if *api == WgpuBackend::Metal { WgpuBackend::Auto } else { *api };
                let options = Device::wgpu_options().graphics_api(api).device_kind(kind.clone());
                options.init().map_err(|error| {
                    Error::unavailable(&self.name, format!("did not start: {error}"))
                })?
            }
            #[cfg(feature = "cuda")]
            Source::Cuda(index) => Device::cuda(*index),
        };
        opened.push((self.source.clone(), device.clone()));
        Ok(device)
    }

    fn cpu() -> Self {
        let vectors = match pulp::Arch::new() {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon(_) => "NEON",
            _ => "no vector instructions",
        };
        Self {
            name: "cpu".into(),
            model: format!("{}, {vectors}", std::env::consts::ARCH),
            driver: format!("Flex, {} threads", rayon::current_num_threads()),
            is_software: false,
            problem: None,
            source: Source::Cpu,
        }
    }
}

/// Why a GPU cannot do as `MANYNODE_KERNELS` says, if it cannot.
fn refusal(device: &Device) -> Option<String> {
    let named = KernelFamily::named_by_variable().transpose()?;
    let mut present: Vec<_> =
        Precision::ALL.iter().flat_map(|&precision| KernelFamily::on(device, precision)).collect();
    present.sort();
    present.dedup();
    let asked = match named {
        Ok(family) if present.contains(&family) => return None,
        Ok(family) => family.name().into(),
        Err(unknown) => unknown,
    };
    let names = present.iter().map(|family| family.name()).collect::<Vec<_>>().join(", ");
    Some(format!("has no kernels `{asked}`, which {VARIABLE} names; it has {names}"))
}

fn wgpu_adapters() -> Vec<DeviceInfo> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::PRIMARY,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapters = cubecl::future::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    describe_adapters(&Vec::from_iter(adapters.iter().map(wgpu::Adapter::get_info)))
}

fn describe_adapters(adapters: &[wgpu::AdapterInfo]) -> Vec<DeviceInfo> {
    let mut found = Vec::new();
    for (at, info) in adapters.iter().enumerate() {
        let index = (adapters[..at].iter())
            .filter(|other| (other.backend, other.device_type) == (info.backend, info.device_type))
            .count();
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => DeviceKind::DiscreteGpu(index),
            wgpu::DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu(index),
            wgpu::DeviceType::VirtualGpu => DeviceKind::VirtualGpu(index),
            wgpu::DeviceType::Cpu if index == 0 => DeviceKind::Cpu,
            _ => continue,
        };
        // Windows offers a card through both interfaces, and only Vulkan reaches its tensor cores.
        let is_on_vulkan = adapters.iter().any(|other| {
            other.backend == wgpu::Backend::Vulkan
                && (other.vendor, other.device) == (info.vendor, info.device)
        });
        let api = match info.backend {
            wgpu::Backend::Vulkan => WgpuBackend::Vulkan,
            wgpu::Backend::Metal => WgpuBackend::Metal,
            wgpu::Backend::Dx12 if !is_on_vulkan => WgpuBackend::Dx12,
            _ => continue,
        };
        found.push(DeviceInfo {
            name: String::new(),
            model: info.name.clone(),
            driver: format!("{:?}, {} {}", info.backend, info.driver, info.driver_info)
                .trim()
                .into(),
            is_software: info.device_type == wgpu::DeviceType::Cpu,
            problem: is_old_lavapipe(info).then(|| {
                format!(
                    "the software adapter of {} crashes on SPIR-V; install Mesa {OLDEST_LAVAPIPE} or later, such as conda-forge's mesa-lavapipe",
                    info.driver_info
                )
            }),
            source: Source::Wgpu(api, kind),
        });
    }
    found.sort_by_key(|device| match device.source {
        Source::Wgpu(_, DeviceKind::DiscreteGpu(_)) => 0,
        Source::Wgpu(_, DeviceKind::IntegratedGpu(_)) => 1,
        Source::Wgpu(_, DeviceKind::VirtualGpu(_)) => 2,
        _ => 3,
    });
    for (index, device) in found.iter_mut().enumerate() {
        device.name = format!("wgpu:{index}");
    }
    found
}

/// CubeCL cannot be told to give an adapter WGSL if it claims to take SPIR-V.
fn is_old_lavapipe(info: &wgpu::AdapterInfo) -> bool {
    let version = info.driver_info.strip_prefix("Mesa ").and_then(|it| it.split('.').next());
    let major = version.and_then(|major| major.parse::<u32>().ok());
    info.driver == "llvmpipe" && major.is_some_and(|major| major < OLDEST_LAVAPIPE)
}

#[cfg(feature = "cuda")]
fn cuda_devices() -> std::result::Result<Vec<DeviceInfo>, String> {
    use super::cuda;

    let cards = cuda::cards()?;
    let driver = cuda::driver_version()?;
    let describe = |(index, card): (usize, cuda::Card)| {
        let toolkit = cuda::Toolkit::for_card(card.capability);
        let compiler = toolkit.as_ref().map(|it| format!(", NVRTC {}", it.version));
        DeviceInfo {
            name: format!("cuda:{index}"),
            model: card.name,
            driver: format!("CUDA {driver}{}", compiler.unwrap_or_default()),
            is_software: false,
            problem: toolkit.err(),
            source: Source::Cuda(index),
        }
    };
    Ok(cards.into_iter().enumerate().map(describe).collect())
}

#[cfg(not(feature = "cuda"))]
fn cuda_devices() -> std::result::Result<Vec<DeviceInfo>, String> {
    Err("this build has none; it needs `--features cuda`".into())
}

#[cfg(test)]
mod tests {
    use wgpu::{Backend, DeviceType};

    use super::*;

    #[test]
    fn a_card_is_listed_once_and_a_discrete_one_comes_first() {
        let adapter = |name: &str, device, kind, backend| wgpu::AdapterInfo {
            name: name.into(),
            device,
            ..wgpu::AdapterInfo::new(kind, backend)
        };
        let found = describe_adapters(&[
            adapter("software", 1, DeviceType::Cpu, Backend::Dx12),
            adapter("integrated", 2, DeviceType::IntegratedGpu, Backend::Vulkan),
            adapter("discrete", 3, DeviceType::DiscreteGpu, Backend::Dx12),
            adapter("discrete", 3, DeviceType::DiscreteGpu, Backend::Vulkan),
            adapter("integrated", 2, DeviceType::IntegratedGpu, Backend::Dx12),
        ]);
        let listed: Vec<_> = found.iter().map(|it| format!("{} {}", it.name, it.model)).collect();
        assert_eq!(listed, ["wgpu:0 discrete", "wgpu:1 integrated", "wgpu:2 software"]);
        assert_eq!(found[0].source, Source::Wgpu(WgpuBackend::Vulkan, DeviceKind::DiscreteGpu(0)));
    }

    #[test]
    fn only_an_old_software_adapter_of_mesa_is_refused() {
        let problem = |driver: &str, version: &str, kind| {
            let info = wgpu::AdapterInfo {
                driver: driver.into(),
                driver_info: version.into(),
                ..wgpu::AdapterInfo::new(kind, Backend::Vulkan)
            };
            describe_adapters(&[info]).remove(0).problem
        };
        let old = problem("llvmpipe", "Mesa 22.3.6 (LLVM 15.0.6)", DeviceType::Cpu);
        assert!(old.is_some_and(|problem| problem.contains("Mesa 22.3.6")));
        assert_eq!(problem("llvmpipe", "Mesa 26.2.3 (LLVM 23.1.1)", DeviceType::Cpu), None);
        assert_eq!(problem("radv", "Mesa 22.3.6", DeviceType::DiscreteGpu), None);
    }
}
