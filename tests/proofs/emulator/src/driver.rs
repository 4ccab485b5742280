//! The part of the driver's interface that CubeCL calls. All work is done before a call returns, so
//! streams and events are empty.
//!
//! Callers keep the contracts of NVIDIA's functions of the same names, which makes every pointer valid.

#![expect(unsafe_op_in_unsafe_fn, reason = "every pointer is the caller's")]

use std::ffi::{CStr, c_char, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, process, ptr, slice};

use crate::memory;
use crate::program::Program;
use crate::workgroup::Launch;

const SUCCESS: i32 = 0;
const UNSUPPORTED: i32 = 801;

fn setting(name: &str, default: i32) -> i32 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

fn card() -> i32 {
    setting("EMULATED_CARD", 80)
}

/// Functions that take no notice of their arguments. In C, the caller removes those.
macro_rules! returning {
    ($status:expr => $($name:ident),+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            $status
        }
    )+};
}

/// Functions that write one value through their first argument.
macro_rules! answering {
    ($($name:ident: $type:ty = $value:expr;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(answer: *mut $type) -> i32 {
            *answer = $value;
            SUCCESS
        }
    )+};
}

returning!(SUCCESS => cuInit, cuCtxSetCurrent, cuCtxGetStreamPriorityRange, cuFuncSetAttribute);
returning!(SUCCESS => cuStreamSynchronize, cuStreamWaitEvent, cuTensorMapEncodeTiled);
returning!(SUCCESS => cuEventRecord, cuEventQuery, cuEventSynchronize, cuEventDestroy_v2);
returning!(UNSUPPORTED => cuDeviceGetPCIBusId, cuEventElapsedTime, cuGetErrorName, cuGetErrorString);

answering! {
    cuDriverGetVersion: i32 = setting("EMULATED_DRIVER", 13_050);
    cuDeviceGetCount: i32 = 1;
    cuDeviceGet: i32 = 0;
    cuDeviceTotalMem_v2: usize = 16 << 30;
    cuDevicePrimaryCtxRetain: usize = 1;
    cuStreamCreate: usize = 1;
    cuStreamCreateWithPriority: usize = 1;
    cuEventCreate: usize = 1;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8) -> i32 {
    let text = format!("Emulated sm_{}\0", card());
    ptr::copy(text.as_ptr(), name, text.len());
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetAttribute(value: *mut i32, attribute: i32) -> i32 {
    let shared_kibibytes = match card() {
        ..80 => 64,
        80 => 163,
        90..120 => 227,
        _ => 99,
    };
    *value = match attribute {
        1..=3 => 1024, // Threads in a workgroup, and along x and y.
        4 => 64,       // Along z.
        5 => i32::MAX, // Workgroups along x.
        6 | 7 => 65_535,
        10 => crate::WARP as i32,
        16 => 132, // Multiprocessors.
        75 => card() / 10,
        76 => card() % 10,
        97 => shared_kibibytes << 10,
        _ => return UNSUPPORTED,
    };
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> i32 {
    *address = memory::allocate(bytes);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> i32 {
    memory::free(address);
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync(address: *mut u64, bytes: usize) -> i32 {
    cuMemAlloc_v2(address, bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocHost_v2(address: *mut u64, bytes: usize) -> i32 {
    cuMemAlloc_v2(address, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64) -> i32 {
    cuMemFree_v2(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> i32 {
    cuMemFree_v2(address)
}

macro_rules! copying {
    ($($name:ident),+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(to: *mut u8, from: *const u8, bytes: usize) -> i32 {
            ptr::copy(from, to, bytes);
            SUCCESS
        }
    )+};
}

copying!(cuMemcpyHtoDAsync_v2, cuMemcpyDtoHAsync_v2, cuMemcpyDtoDAsync_v2);

/// One half of `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rectangle {
    x: usize,
    y: usize,
    memory_type: u32,
    host: *mut u8,
    device: *mut u8,
    array: *mut c_void,
    pitch: usize,
}

impl Rectangle {
    fn row(&self, row: usize) -> *mut u8 {
        let start = if self.memory_type == 1 { self.host } else { self.device };
        start.wrapping_add((self.y + row) * self.pitch + self.x)
    }
}

#[repr(C)]
struct Copy2d {
    from: Rectangle,
    to: Rectangle,
    row_bytes: usize,
    rows: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: &Copy2d) -> i32 {
    (0..copy.rows).for_each(|row| ptr::copy(copy.from.row(row), copy.to.row(row), copy.row_bytes));
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: *mut *const Program, text: *const c_char) -> i32 {
    let text = CStr::from_ptr(text).to_string_lossy();
    let program = Program::parse(&text);
    if let Some(folder) = env::var_os("EMULATED_PTX") {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        let name = format!("{}-{:016x}.ptx", program.name, hasher.finish());
        fs::write(Path::new(&folder).join(name), &*text).expect("the folder for PTX exists");
    }
    *module = Box::leak(Box::new(program));
    SUCCESS
}

/// Each module has one function.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: *mut usize, module: usize) -> i32 {
    *function = module;
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    program: &Program,
    groups_x: u32,
    groups_y: u32,
    groups_z: u32,
    threads_x: u32,
    threads_y: u32,
    threads_z: u32,
    shared_bytes: u32,
    _stream: usize,
    arguments: *const *const u8,
) -> i32 {
    if env::var_os("EMULATED_IDLE").is_some() {
        return SUCCESS;
    }
    let mut parameters = Vec::new();
    for (index, bytes) in program.parameters.iter().enumerate() {
        parameters.resize(bytes.start, 0);
        parameters.extend(slice::from_raw_parts(*arguments.add(index), bytes.len()));
    }
    let launch = Launch {
        program,
        groups: [groups_x, groups_y, groups_z].map(u64::from),
        threads: [threads_x, threads_y, threads_z].map(u64::from),
        shared_bytes: shared_bytes as usize,
        parameters,
    };
    if let Err(fault) = launch.run() {
        // An error of the driver would only make manynode take another kernel.
        eprintln!("emulated card: {}: {fault}", program.name);
        process::abort();
    }
    SUCCESS
}
