//! Takes the place of `cubecl-llvm`, with just the names that `cubecl-cuda` imports from it.
//!
//! The real crate downloads LLVM and needs a C++ compiler. This one hands each kernel to manynode,
//! which compiles it with NVRTC and keeps the result. An edit here compiles all of Burn again.

use std::ffi::c_char;

use cubecl_core::ir::nvidia::SmArch;
use cubecl_core::prelude::KernelDefinition;
use cubecl_server::compiler::CompilationError;
use cubecl_server::kernel::BufferIOAttr;

use crate::nvptx::ptx_version::PtxVersion;

/// PTX, the bytes of shared memory that it needs, and what it does with each buffer.
type Compiled = (String, usize, Vec<BufferIOAttr>);

// `manynode-kernels` depends on this crate through Burn, so only the linker can join them this way round.
unsafe extern "Rust" {
    /// Defined, with the same types, in `kernels/src/device/cuda/compiler.rs`.
    safe fn manynode_compile_for_cuda(
        kernel: KernelDefinition,
        card: SmArch,
    ) -> Result<Compiled, CompilationError>;
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

impl PlironCompiler {
    pub fn compile(
        &mut self,
        kernel: KernelDefinition,
        options: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        let card = options.sm_arch.expect("CubeCL's runtime names its card");
        let (text, shared_memory_size, io) = manynode_compile_for_cuda(kernel, card)?;
        let ptx = text.bytes().chain([0]).map(|byte| byte as c_char).collect();
        Ok(PlironArtifact::NvptxCode(NvptxModule { ptx, ir: text, shared_memory_size, io }))
    }

    pub fn lang_tag(&self) -> &'static str {
        "ptx"
    }
}

#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}

#[derive(Debug)]
pub struct NvptxModule {
    /// It ends with a zero.
    pub ptx: Vec<c_char>,
    /// What CubeCL's log shows.
    pub ir: String,
    pub shared_memory_size: usize,
    pub io: Vec<BufferIOAttr>,
}

#[derive(Clone, Debug)]
pub enum LlvmTarget {
    Nvptx,
}

#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<()>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<PtxVersion>,
    pub grid_constants: bool,
}

pub mod nvptx {
    pub mod ptx_version {
        /// There is none to choose: NVRTC writes its own.
        #[derive(Clone, Copy, Debug)]
        pub enum PtxVersion {}

        impl PtxVersion {
            pub fn for_driver(_version: i32) -> Option<Self> {
                None
            }
        }

        impl std::fmt::Display for PtxVersion {
            fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {}
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        pub enum GpuTarget {
            Nvptx,
        }

        /// NVRTC lacks nothing.
        pub fn restrict_features<Properties>(_: &mut Properties, _: GpuTarget) {}
    }
}
