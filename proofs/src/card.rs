//! A CUDA card that has no memory and runs nothing. It compiles each kernel to C++.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::future::DynFut;
use cubecl::ir::features::{Plane, TypeUsage};
use cubecl::ir::{
    DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties,
    MemoryDeviceProperties, PhysicalDevice, TargetProperties, VectorSize,
};
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl::wgpu::{WgpuResource, WgpuStorage};
use cubecl_common::device::{DeviceId, DeviceService, ServiceId};
use cubecl_cpp::cuda::{arch::CudaArchitecture, mma::CudaCmmaCompiler};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, register_wmma_features};
use cubecl_cpp::target::Cuda;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::compiler::Compiler;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::id::KernelId;
use cubecl_server::kernel::CubeKernel;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_server::server::{
    BufferBinding, CopyDescriptor, CubeCount, KernelArguments, ProfileError, ProfilingToken,
    Server, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl_server::storage::ManagedResource;

/// What the cards have compiled since it was last taken.
pub(crate) static SOURCES: Mutex<Vec<Source>> = Mutex::new(Vec::new());

pub(crate) struct Source {
    pub(crate) kernel: String,
    pub(crate) text: String,
}

/// An A100 for version 80, and an H100 for 90.
pub(crate) fn open(version: u16) -> Client {
    Client::load::<Card>(DeviceId { type_id: 0, index_id: version })
}

#[derive(Debug)]
struct Card {
    utilities: Arc<ServerUtilities>,
    compiled: HashSet<KernelId>,
}

fn properties(version: u32) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: if version < 90 { 163 << 10 } else { 227 << 10 },
        max_cube_count: (i32::MAX as u32, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: Some(if version < 90 { 108 } else { 132 }),
        num_tensor_cores: Some(4),
        min_tensor_cores_dim: Some(8),
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity {
        name: format!("sm_{version}"),
        fingerprint: format!("ptx_sm{version}"),
        physical: Some(PhysicalDevice::default()),
    };
    let memory = MemoryDeviceProperties::new(20 << 30, 512).with_max_memory(80 << 30);
    let mut properties =
        DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System, identity);
    cubecl_cpp::register_supported_types(&mut properties);
    properties.register_type_usage(ElemType::Float(FloatKind::TF32), TypeUsage::Conversion);
    properties.features.plane = Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
    properties.features.memory_reinterpret = true;
    properties.features.alignment = true;
    let architecture = CudaArchitecture { version, tensor_cores: true };
    register_wmma_features(
        CudaCmmaCompiler::Cpp.supported_cmma_combinations(&architecture),
        &mut properties,
    );
    properties
}

impl Card {
    fn compile(&self, kernel: &dyn CubeKernel) {
        let mut options = CompilationOptions { warp_size: 32, ..Default::default() };
        options.supports_features.fast_math = true;
        options.supports_features.grid_constants = true;
        let definition = kernel.define();
        let name = definition.settings.kernel_name.clone();
        let compiled = CppCompiler::<Cuda>::default().compile(definition, &options);
        let compiled = compiled.unwrap_or_else(|error| panic!("{name}: {error}"));
        let limit = self.utilities.properties.hardware.max_shared_memory_size;
        assert!(compiled.shared_memory_size <= limit, "{name} needs too much shared memory");
        SOURCES.lock().unwrap().push(Source { kernel: name, text: compiled.to_string() });
    }
}

impl DeviceService for Card {
    fn init(id: DeviceId) -> Self {
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "cuda",
            properties(id.index_id.into()),
            TargetProperties::default(),
            Arc::default(),
            ContiguousMemoryLayoutPolicy::new(512),
        );
        Self { utilities: Arc::new(utilities), compiled: HashSet::new() }
    }

    fn utilities(&self) -> Arc<dyn Any + Send + Sync> {
        self.utilities.clone()
    }
}

impl ServerCommunication for Card {}

impl ServerStorage for Card {
    // Any kind would do, since none is ever made.
    type Storage = WgpuStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<WgpuResource>, ServerError> {
        unreachable!("the card has no memory")
    }
}

impl Server for Card {
    #[expect(unsafe_code, reason = "the trait asks for it; nothing is run")]
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        _: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        if self.compiled.insert(kernel.id()) {
            self.compile(&*kernel);
        }
    }

    fn read(
        &mut self,
        _: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        unreachable!("no kernel reads back")
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn initialize_memory(
        &mut self,
        _: ManagedMemoryHandle,
        _: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        Ok(())
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(async { Ok(()) })
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("nothing is timed")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("nothing is timed")
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}
