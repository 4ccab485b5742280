//! Finding and opening devices.

use std::sync::{Mutex, PoisonError};

use burn::backend::DispatchDevice;
use burn::tensor::wgpu::{WgpuBackend, wgpu};
use burn::tensor::{Device, DeviceKind};

use crate::{Error, Result};

const NAMES: &str = "auto, cpu, wgpu, vulkan, metal or cuda, with `:N` for an index";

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
    /// Every device present: the CPU, then CUDA devices, then wgpu adapters, hardware first.
    pub fn all() -> Vec<Self> {
        [vec![Self::cpu()], cuda_devices(), wgpu_adapters()].concat()
    }

    /// The device with this name: `auto`, `cpu`, `wgpu`, `vulkan`, `metal` or `cuda`, with `:N` for
    /// an index. `auto` is a hardware GPU if there is one, and otherwise the CPU.
    pub fn find(name: &str) -> Result<Self> {
        Self::find_in_turn(name, 0)
    }

    /// As [`find`](Self::find), for process number `turn` of this machine: unless the name has an
    /// index, processes take the GPUs of that kind in turn.
    pub fn find_in_turn(name: &str, turn: usize) -> Result<Self> {
        let unavailable = |reason| Error::Unavailable { name: name.to_owned(), reason };
        let unknown = || unavailable(format!("is unknown; use {NAMES}"));
        let (family, index) = name.split_once(':').unwrap_or((name, "0"));
        let index: usize = index.parse().map_err(|_| unknown())?;
        let adapters_on = |api| {
            let uses_api = |it: &Self| matches!(it.source, Source::Wgpu(used, _) if used == api);
            wgpu_adapters().into_iter().filter(uses_api).collect()
        };
        let candidates: Vec<Self> = match family.to_lowercase().as_str() {
            "auto" => {
                let mut devices = Self::all();
                devices.retain(|device| !device.is_software);
                devices.split_off(usize::from(devices.len() > 1))
            }
            "cpu" => vec![Self::cpu()],
            "wgpu" => wgpu_adapters(),
            "vulkan" => adapters_on(WgpuBackend::Vulkan),
            "metal" => adapters_on(WgpuBackend::Metal),
            "cuda" if cfg!(feature = "cuda") => cuda_devices(),
            "cuda" => return Err(unavailable("needs a build with `--features cuda`".into())),
            _ => return Err(unknown()),
        };
        let kind = |it: &Self| (std::mem::discriminant(&it.source), it.is_software);
        let alike = candidates.iter().take_while(|it| kind(it) == kind(&candidates[0])).count();
        let index = if name.contains(':') { index } else { turn % alike.max(1) };
        candidates.into_iter().nth(index).ok_or_else(|| {
            let present: Vec<_> = Self::all().into_iter().map(|device| device.name).collect();
            unavailable(format!("is not present; this machine has {}", present.join(", ")))
        })
    }

    /// Starts the device, or returns it if it has been started before.
    pub fn open(&self) -> Result<Device> {
        // wgpu's runtime refuses to be started twice for one adapter.
        static OPENED: Mutex<Vec<(Source, Device)>> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, device)) = opened.iter().find(|(source, _)| *source == self.source) {
            return Ok(device.clone());
        }
        let device = match &self.source {
            Source::Cpu => Device::flex(),
            Source::Wgpu(api, kind) => {
                let options = Device::wgpu_options().graphics_api(*api).device_kind(kind.clone());
                options.init().map_err(|error| Error::Unavailable {
                    name: self.name.clone(),
                    reason: format!("did not start: {error}"),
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
            source: Source::Cpu,
        }
    }
}

fn wgpu_adapters() -> Vec<DeviceInfo> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::PRIMARY,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapters = cubecl::future::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    let adapters: Vec<_> = adapters.iter().map(wgpu::Adapter::get_info).collect();
    let mut found = Vec::new();
    for (at, info) in adapters.iter().enumerate() {
        let index = (adapters[..at].iter())
            .filter(|other| (other.backend, other.device_type) == (info.backend, info.device_type))
            .count();
        let (rank, kind) = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => (0, DeviceKind::DiscreteGpu(index)),
            wgpu::DeviceType::IntegratedGpu => (1, DeviceKind::IntegratedGpu(index)),
            wgpu::DeviceType::VirtualGpu => (2, DeviceKind::VirtualGpu(index)),
            wgpu::DeviceType::Cpu if index == 0 => (3, DeviceKind::Cpu),
            _ => continue,
        };
        let api = match info.backend {
            wgpu::Backend::Vulkan => WgpuBackend::Vulkan,
            wgpu::Backend::Metal => WgpuBackend::Metal,
            wgpu::Backend::Dx12 => WgpuBackend::Dx12,
            _ => continue,
        };
        found.push((rank, info, Source::Wgpu(api, kind)));
    }
    found.sort_by_key(|(rank, ..)| *rank);
    let describe = |(index, (_, info, source)): (usize, (_, &wgpu::AdapterInfo, _))| DeviceInfo {
        name: format!("wgpu:{index}"),
        model: info.name.clone(),
        driver: format!("{:?}, {} {}", info.backend, info.driver, info.driver_info).trim().into(),
        is_software: info.device_type == wgpu::DeviceType::Cpu,
        source,
    };
    found.into_iter().enumerate().map(describe).collect()
}

#[cfg(feature = "cuda")]
fn cuda_devices() -> Vec<DeviceInfo> {
    let describe = |(index, device): (usize, Device)| DeviceInfo {
        name: format!("cuda:{index}"),
        model: device.identity().map_or_else(|| "CUDA device".into(), |it| it.name),
        driver: "CUDA".into(),
        is_software: false,
        source: Source::Cuda(index),
    };
    let devices = Device::enumerate(burn::tensor::DeviceType::Cuda);
    devices.into_iter().enumerate().map(describe).collect()
}

#[cfg(not(feature = "cuda"))]
fn cuda_devices() -> Vec<DeviceInfo> {
    Vec::new()
}

/// Whether `device` is Burn's CPU backend, Flex.
pub fn is_cpu(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Flex(_))
}

/// The size in bytes of the largest buffer that a kernel on `device` can use.
pub fn binding_limit(device: &Device) -> usize {
    match device.clone().without_autodiff().as_dispatch() {
        // Byte offsets stay within 31 bits, which every shader compiler handles.
        DispatchDevice::Cube(cube) => {
            cube.client().properties().memory.max_page_size.min(1 << 31) as usize
        }
        _ => isize::MAX as usize,
    }
}

/// Waits until `device` has done all its work.
pub fn synchronise(device: &Device) -> Result<()> {
    device.sync().map_err(Error::execution)
}

/// The bytes of memory that a GPU has, if its driver says.
pub fn gpu_memory(device: &Device) -> Option<u64> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(cube) => cube.client().properties().memory.max_memory(),
        _ => None,
    }
}
