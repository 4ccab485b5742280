//! Compiles a kernel to PTX, or takes it from the disk if this build has compiled it before.
//!
//! CubeCL's own cache is a database that needs a C compiler, and its own calls of NVRTC find only a
//! whole toolkit. So its runtime comes here instead, through the crate in `patches/cubecl-llvm`.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use cubecl::ir::nvidia::SmArch;
use cubecl::prelude::KernelDefinition;
use cubecl_common::hash::StableHasher;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Cuda;
use cubecl_server::compiler::{CompilationError, Compiler, build_id_hash};
use cubecl_server::kernel::BufferIOAttr;
use manynode_base::cache_folder;

use super::Toolkit;

/// Shared memory lets few workgroups of these share a multiprocessor. Unless it is told so, the
/// driver spills their registers to make room for more.
const MAY_NOT_SPILL: [&str; 4] =
    ["fragments_product", "attention_kernel", "query_gradient", "key_gradient"];

/// PTX, the bytes of shared memory that it needs, and what it does with each buffer.
type Compiled = (String, usize, Vec<BufferIOAttr>);

// SAFETY: only the patch uses this name, and it declares the same types.
#[unsafe(no_mangle)]
fn manynode_compile_for_cuda(
    kernel: KernelDefinition,
    card: SmArch,
) -> Result<Compiled, CompilationError> {
    let toolkit = Toolkit::for_card(card.version()).map_err(failure)?;
    let KernelDefinition { body, info, settings } = &kernel;
    let made_by = (build_id_hash(), toolkit.version, &toolkit.options, card.version());
    let key = StableHasher::hash_one(&(made_by, body.to_string(), info, settings));
    let file = cache_folder().map(|folder| folder.join(format!("kernels/{key:032x}.json")));
    if let Some(kept) = file.as_deref().and_then(read) {
        return Ok(kept);
    }

    let may_not_spill = MAY_NOT_SPILL.iter().any(|name| settings.kernel_name.starts_with(name));
    let cpp = CppCompiler::<Cuda>::default().compile(kernel, &options(card.version()))?;
    let mut ptx = toolkit.nvrtc.compile(&cpp.source, &toolkit.options).map_err(failure)?;
    if may_not_spill {
        ptx = ptx.replacen(".maxntid", ".minnctapersm 1\n.maxntid", 1);
    }
    let compiled = (ptx, cpp.shared_memory_size, cpp.io);
    // If it cannot be kept, it is only compiled again.
    let _ = file.map(|file| write(&file, &compiled));
    Ok(compiled)
}

/// As CubeCL's runtime has them when it is built for CUDA 12.0. It passes arguments to match.
fn options(capability: u32) -> CompilationOptions {
    let supports_features = CppSupportedFeatures {
        fast_math: true,
        dp4a: capability >= 61,
        grid_constants: capability >= 70,
        clusters: capability >= 90,
        elect_sync: capability >= 90,
        fast_tanh: false,
    };
    CompilationOptions { supports_features, ..Default::default() }
}

fn failure(reason: String) -> CompilationError {
    CompilationError::Generic { reason, backtrace: Default::default() }
}

/// A file has the kernel and its hash, so that a damaged one is never run.
fn read(file: &Path) -> Option<Compiled> {
    let (compiled, hash): (Compiled, u128) = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    (StableHasher::hash_one(&compiled) == hash).then_some(compiled)
}

fn write(file: &Path, compiled: &Compiled) -> io::Result<()> {
    let folder = file.parent().expect("it lies in the cache");
    fs::create_dir_all(folder)?;
    let mut unfinished = tempfile::NamedTempFile::new_in(folder)?;
    unfinished.write_all(&serde_json::to_vec(&(compiled, StableHasher::hash_one(compiled)))?)?;
    unfinished.persist(file)?;
    Ok(())
}
