//! What a device says of itself.

use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use cubecl::ir::features::TypeUsage;
use cubecl::ir::{DeviceProperties, ElemType, FloatKind, PciVendor};

use crate::{Error, Result};

/// Whether `device` is Burn's CPU backend, Flex.
pub fn is_cpu(device: &Device) -> bool {
    matches!(device.clone().without_autodiff().as_dispatch(), DispatchDevice::Flex(_))
}

/// What a GPU says of itself. The CPU has none.
pub(crate) fn properties(device: &Device) -> Option<Arc<DeviceProperties>> {
    #[cfg(feature = "stand-in")]
    if let Some(client) = crate::stand_in::client() {
        return Some(client.properties_shared());
    }
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(cube) => Some(cube.client().properties_shared()),
        _ => None,
    }
}

/// Whether layers should plan for GPU kernels.
pub(crate) fn is_gpu(device: &Device) -> bool {
    properties(device).is_some()
}

/// Whether `device` only imitates a GPU on the processor.
pub fn is_software(device: &Device) -> bool {
    properties(device).is_some_and(|it| it.identity.physical.is_none())
}

/// The size in bytes of the largest buffer that a kernel on `device` can use.
pub fn binding_limit(device: &Device) -> usize {
    // Byte offsets stay within 31 bits, which every shader compiler handles.
    let limit = properties(device).map(|it| it.memory.max_page_size.min(1 << 31));
    limit.map_or(isize::MAX as usize, |bytes| bytes as usize)
}

/// The multiple of bytes at which a view of a buffer must start.
pub(crate) fn alignment(device: &Device) -> usize {
    properties(device).map_or(1, |it| it.memory.alignment as usize)
}

/// Such as 89, for a card of compute capability 8.9 under CUDA.
pub(crate) fn cuda_capability(device: &Device) -> Option<u32> {
    properties(device)?.identity.fingerprint.strip_prefix("ptx_sm")?.parse().ok()
}

/// Whether it is a GPU that can at most hold `bf16` and multiply it on tensor cores, as under Vulkan.
pub(crate) fn lacks_bf16_arithmetic(device: &Device) -> bool {
    let bf16 = ElemType::Float(FloatKind::BF16);
    properties(device).is_some_and(|it| !it.type_usage(bf16).contains(TypeUsage::Arithmetic))
}

/// Waits until `device` has done all its work.
pub fn synchronise(device: &Device) -> Result<()> {
    device.sync().map_err(Error::execution)
}

/// The bytes of memory that a GPU has, if its driver says.
pub fn gpu_memory(device: &Device) -> Option<u64> {
    properties(device)?.memory.max_memory()
}

/// What tells a GPU from the others of its machine, whichever of them a process is allowed to see.
pub fn card_name(device: &Device) -> Option<String> {
    let identity = &properties(device)?.identity;
    Some(format!("{} {:?}", identity.name, identity.physical))
}

/// The bytes that this process has taken from a GPU, with those that wait to be used again.
/// They are rarely given back, so this is close to the most that was ever needed at once.
pub fn reserved_memory(device: &Device) -> Option<u64> {
    device.memory_pool_usage().map(|usage| usage.bytes_reserved).filter(|_| !is_cpu(device))
}

/// A product of `[m, k]` and `[k, n]` that tensor cores take in one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fragment {
    pub(crate) m: usize,
    pub(crate) n: usize,
    pub(crate) k: usize,
}

impl Fragment {
    /// The largest whose sides are 8 or 16, with factors of this type and sums in `f32`.
    pub(crate) fn find(device: &Device, factors: ElemType) -> Option<Self> {
        let properties = properties(device)?;
        let sums = ElemType::Float(FloatKind::F32);
        let vendor = properties.identity.physical.as_ref().and_then(|card| card.vendor);
        // Intel's cards before Xe2 have subgroups of 8, and are reported to be slower with fragments.
        if vendor == Some(PciVendor::Intel) && properties.hardware.plane_size_min < 16 {
            return None;
        }
        (properties.features.matmul.cmma.iter())
            .filter(|it| [it.a_type, it.b_type, it.cd_type] == [factors, factors, sums])
            .filter(|it| [it.m, it.n, it.k].iter().all(|side| [8, 16].contains(side)))
            .map(|it| Self { m: it.m as usize, n: it.n as usize, k: it.k as usize })
            .max_by_key(|it| (it.m * it.n * it.k, it.m, it.n))
    }
}
