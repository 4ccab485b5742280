//! What the drivers of some real cards say of them.

use cubecl::WgpuCompilationOptions;
use cubecl::ir::features::{MmaConfig, Plane, TypeUsage};
use cubecl::ir::{
    DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties,
    MemoryDeviceProperties, PhysicalDevice,
};
use cubecl::prelude::KernelDefinition;
use cubecl::profile::TimingMethod;
use cubecl::wgpu::vulkan::VkSpirvCompiler;
use cubecl_cpp::MslCompiler;
use cubecl_cpp::metal::{arch::MetalArchitecture, supported_cmma_combinations_metal};
use cubecl_cpp::shared::register_wmma_features;
use cubecl_server::compiler::{CompilationError, Compiler};

#[derive(Debug)]
pub(crate) struct Model {
    pub(crate) name: &'static str,
    pub(crate) shared_bytes: usize,
    /// The smallest and the largest.
    subgroups: [u32; 2],
    /// The rows of its fragments under Vulkan. Without them it runs Metal.
    fragment_rows: Option<u32>,
}

pub(crate) static MODELS: [Model; 4] = [
    Model { name: "apple", shared_bytes: 32 << 10, subgroups: [32, 32], fragment_rows: None },
    Model { name: "nvidia", shared_bytes: 48 << 10, subgroups: [32, 32], fragment_rows: Some(16) },
    Model { name: "amd", shared_bytes: 64 << 10, subgroups: [32, 64], fragment_rows: Some(16) },
    Model { name: "intel", shared_bytes: 48 << 10, subgroups: [16, 32], fragment_rows: Some(8) },
];

impl Model {
    pub(crate) fn extension(&self) -> &'static str {
        if self.fragment_rows.is_some() { "spv" } else { "metal" }
    }

    pub(crate) fn properties(&self) -> DeviceProperties {
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: self.subgroups[0],
            plane_size_max: self.subgroups[1],
            max_bindings: 30,
            max_shared_memory_size: self.shared_bytes,
            max_cube_count: (65_535, 65_535, 65_535),
            max_units_per_cube: 1024,
            max_cube_dim: (1024, 1024, 64),
            num_streaming_multiprocessors: None,
            num_tensor_cores: None,
            min_tensor_cores_dim: Some(8),
            num_cpu_cores: None,
            last_level_cache_size: None,
            max_vector_size: 4,
            cube_mma_reserved_shared_memory: 0,
        };
        let identity = DeviceIdentity {
            name: self.name.into(),
            fingerprint: self.name.into(),
            physical: Some(PhysicalDevice::default()),
        };
        let memory = MemoryDeviceProperties::new(2 << 30, 256).with_max_memory(16 << 30);
        let mut properties = DeviceProperties::new(
            Default::default(),
            memory,
            hardware,
            TimingMethod::System,
            identity,
        );
        cubecl_cpp::register_supported_types(&mut properties);
        properties.features.plane = Plane::Ops | Plane::Sync;
        let Some(m) = self.fragment_rows else {
            properties.features.alignment = true;
            let fragments = supported_cmma_combinations_metal(&MetalArchitecture::Metal3);
            register_wmma_features(fragments, &mut properties);
            return properties;
        };
        let [f16, bf16, f32] =
            [FloatKind::F16, FloatKind::BF16, FloatKind::F32].map(ElemType::Float);
        // Vulkan has no arithmetic in `bf16`.
        properties.features.types.elem.insert(bf16, TypeUsage::Conversion | TypeUsage::Buffer);
        let fragment = |a_type| MmaConfig { a_type, b_type: a_type, cd_type: f32, m, n: 16, k: 16 };
        register_wmma_features(vec![fragment(f16), fragment(bf16)], &mut properties);
        properties
    }

    /// The code, and the bytes of shared memory that it needs. The compilers are set up as under wgpu.
    pub(crate) fn compile(
        &self,
        kernel: KernelDefinition,
    ) -> Result<(Vec<u8>, usize), CompilationError> {
        if self.fragment_rows.is_none() {
            let compiled = MslCompiler::default().compile(kernel, &Default::default())?;
            return Ok((compiled.to_string().into(), compiled.shared_memory_size));
        }
        let mut options = WgpuCompilationOptions {
            supports_vulkan_compiler: true,
            supports_u64: true,
            ..Default::default()
        };
        options.vulkan.max_spirv_version = (1, 6);
        options.vulkan.max_vector_size = 4;
        options.vulkan.push_constant_size = 256;
        options.vulkan.supports_uniform_standard_layout = true;
        options.vulkan.supports_explicit_smem = true;
        let compiled = VkSpirvCompiler::default().compile(kernel, &options)?;
        let bytes = compiled.assembled_module.iter().flat_map(|word| word.to_le_bytes()).collect();
        Ok((bytes, compiled.shared_size))
    }
}
