//! Finds NVRTC and its headers, in a CUDA toolkit or among Python's packages.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::{env, fs};

use manynode_base::cache_folder;

use super::nvrtc::Nvrtc;
use super::{OLDEST, Version};

/// What kernels include. The last comes through `mma.h`, and in a package of its own.
const HEADERS: [&str; 4] = ["cuda_fp16.h", "cuda_bf16.h", "mma.h", "crt/mma.h"];

/// Below a toolkit's folder, a Conda environment, or the folder of Python's packages. PyTorch brings
/// NVRTC and most headers in NVIDIA's packages, and the rest with Triton.
const LIBRARY_FOLDERS: [&str; 9] = [
    "",
    "lib64",
    "lib",
    "lib/*-linux-gnu",
    "bin",
    "bin/x64",
    "nvidia/*/lib",
    "nvidia/*/bin/**",
    "torch/lib",
];
const HEADER_FOLDERS: [&str; 4] =
    ["include", "targets/*/include", "nvidia/*/include", "triton/backends/nvidia/include"];
const NVRTC_FILE: &str = if cfg!(windows) { "nvrtc64_1??_0.dll" } else { "libnvrtc.so.1?" };
const BUILTINS_FILE: &str =
    if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.1?.*" };

/// What compiles kernels for one kind of card.
pub(in super::super) struct Toolkit {
    pub(super) nvrtc: Nvrtc,
    pub(in super::super) version: Version,
    /// NVRTC's, which name the card and the headers' folders.
    pub(super) options: Vec<String>,
}

impl Toolkit {
    /// The first that suits the driver and a card of this capability, or else what to install.
    pub(in super::super) fn for_card(capability: u32) -> Result<Arc<Self>, String> {
        type Found = Result<Arc<Toolkit>, String>;
        static FOUND: Mutex<BTreeMap<u32, Found>> = Mutex::new(BTreeMap::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        found.entry(capability).or_insert_with(|| Self::find(capability).map(Arc::new)).clone()
    }

    fn find(capability: u32) -> Result<Self, String> {
        let driver = super::driver_version()?;
        let roots = roots();
        let folders: Vec<_> = roots.iter().flat_map(|root| header_folders(root)).collect();
        let mut refusal = None;
        for root in &roots {
            for file in below(root, &LIBRARY_FOLDERS.map(|it| Path::new(it).join(NVRTC_FILE))) {
                match Self::load(&file, folders.clone(), capability, driver) {
                    Ok(toolkit) => return Ok(toolkit),
                    Err(reason) => refusal = refusal.or(Some(reason)),
                }
            }
        }
        let reason = refusal.unwrap_or_else(|| "NVRTC, CUDA's compiler, was not found".into());
        Err(format!("{reason}; {}", advice(capability, driver)))
    }

    fn load(
        file: &Path,
        mut folders: Vec<PathBuf>,
        capability: u32,
        driver: Version,
    ) -> Result<Self, String> {
        let builtins = file.parent().and_then(|folder| below(folder, &[BUILTINS_FILE]).pop());
        let nvrtc = Nvrtc::load(file, builtins.as_deref())?;
        let version = nvrtc.version()?;
        let name = format!("NVRTC {version} ({})", file.display());
        if version < OLDEST {
            return Err(format!("{name} is too old"));
        }
        if version > driver {
            return Err(format!("the driver offers CUDA {driver}, and so is too old for {name}"));
        }
        // A driver translates PTX for an earlier card to any later one.
        let target = nvrtc.capabilities()?.into_iter().filter(|&it| it <= capability).max();
        let target = target.ok_or(format!("{name} no longer knows this card"))?;
        let is_missing = |header: &&str| !folders.iter().any(|it| it.join(header).is_file());
        if let Some(header) = HEADERS.into_iter().find(is_missing) {
            return Err(format!("CUDA's header {header} was not found"));
        }
        // Where there are several CUDAs, the headers of the nearest come first.
        folders.sort_by_cached_key(|folder| match header_version(folder) {
            Some(of) => (of.major != version.major, of.minor.abs_diff(version.minor)),
            None => (false, u32::MAX),
        });
        // From Hopper on, the instructions that only one generation has need a letter.
        let letter = if target == capability && target >= 90 { "a" } else { "" };
        let mut options = vec![format!("--gpu-architecture=compute_{target}{letter}")];
        options.extend(folders.iter().map(|it| format!("--include-path={}", it.display())));
        Ok(Self { nvrtc, version, options })
    }
}

fn advice(capability: u32, driver: Version) -> String {
    // CUDA 13 starts with Turing.
    let newest = if capability < 75 { driver.min(Version { major: 12, minor: 9 }) } else { driver };
    let packages = match newest.major {
        12 => ["nvrtc-cu12", "runtime-cu12", "nvcc-cu12"],
        _ => ["nvrtc", "runtime", "crt"],
    };
    let after = format!("{}.{}", newest.major, newest.minor + 1);
    let packages = packages.map(|name| format!("\"nvidia-cuda-{name}<{after}\"")).join(" ");
    // In a folder of their own, they leave alone those that PyTorch has.
    let target = own_packages().unwrap_or_default();
    format!(
        "run `pip install --upgrade --target \"{}\" {packages}`, or set CUDA_PATH to a toolkit of CUDA {OLDEST} to {newest}",
        target.display()
    )
}

fn own_packages() -> Option<PathBuf> {
    Some(cache_folder()?.join("cuda"))
}

/// Where to look, with what the user has named first.
fn roots() -> Vec<PathBuf> {
    let variables = ["CUDA_PATH", "CUDA_HOME", "LD_LIBRARY_PATH", "CONDA_PREFIX"];
    let lists =
        variables.into_iter().chain(cfg!(windows).then_some("PATH")).filter_map(env::var_os);
    let mut roots: Vec<_> = lists.flat_map(|it| Vec::from_iter(env::split_paths(&it))).collect();
    roots.extend(below(Path::new("/"), &["usr/local/cuda*", "opt/cuda", "usr"]));
    roots.extend(python_paths());
    roots.extend(own_packages());
    // No library is loaded from wherever the command happens to run.
    roots.retain(|root| root.is_absolute());
    roots
}

fn python_paths() -> Vec<PathBuf> {
    let mut python = Command::new(if cfg!(windows) { "python" } else { "python3" });
    python
        .args(["-X", "utf8", "-c", "import sys; print(*sys.path, sep='\\n')"])
        .stdin(Stdio::null());
    let printed = python.output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).lines().map(PathBuf::from).collect()
}

fn header_folders(root: &Path) -> Vec<PathBuf> {
    let mut folders = below(root, &HEADER_FOLDERS);
    folders.retain(|folder| HEADERS.iter().any(|header| folder.join(header).is_file()));
    folders
}

fn header_version(folder: &Path) -> Option<Version> {
    let text = fs::read_to_string(folder.join("cuda_runtime_api.h")).ok()?;
    let number = text.lines().find_map(|line| line.strip_prefix("#define CUDART_VERSION"))?;
    number.trim().parse().ok().map(Version::numbered)
}

/// The paths that match any of the patterns.
fn below(root: &Path, patterns: &[impl AsRef<Path>]) -> Vec<PathBuf> {
    let root = PathBuf::from(glob::Pattern::escape(&root.to_string_lossy()));
    let matches = patterns.iter().filter_map(|it| glob::glob(root.join(it).to_str()?).ok());
    matches.flatten().flatten().collect()
}
