//! A card that has no memory and runs nothing. It compiles each kernel to its interface's language.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use cubecl::bytes::Bytes;
use cubecl::client::Client;
use cubecl::future::DynFut;
use cubecl::ir::TargetProperties;
use cubecl::profile::ProfileDuration;
use cubecl::wgpu::{WgpuResource, WgpuStorage};
use cubecl_common::device::{DeviceId, DeviceService, ServiceId};
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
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

use crate::models::{MODELS, Model};

/// What the cards have compiled since it was last taken.
pub(crate) static SOURCES: Mutex<Vec<Source>> = Mutex::new(Vec::new());

pub(crate) struct Source {
    pub(crate) kernel: String,
    pub(crate) code: Vec<u8>,
}

/// `model` is an index into [`MODELS`].
pub(crate) fn open(model: usize) -> Client {
    Client::load::<Card>(DeviceId { type_id: 0, index_id: model as u16 })
}

#[derive(Debug)]
struct Card {
    model: &'static Model,
    utilities: Arc<ServerUtilities>,
    compiled: HashSet<KernelId>,
}

impl Card {
    fn compile(&self, kernel: &dyn CubeKernel) {
        let definition = kernel.define();
        let name = definition.settings.kernel_name.clone();
        let compiled = self.model.compile(definition);
        let (code, shared_bytes) = compiled.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(shared_bytes <= self.model.shared_bytes, "{name} needs too much shared memory");
        SOURCES.lock().unwrap().push(Source { kernel: name, code });
    }
}

impl DeviceService for Card {
    fn init(id: DeviceId) -> Self {
        let model = &MODELS[usize::from(id.index_id)];
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "wgpu",
            model.properties(),
            TargetProperties::default(),
            Arc::default(),
            ContiguousMemoryLayoutPolicy::new(512),
        );
        Self { model, utilities: Arc::new(utilities), compiled: HashSet::new() }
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
