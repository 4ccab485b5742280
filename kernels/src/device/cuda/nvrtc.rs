//! NVRTC, NVIDIA's compiler as a library, loaded from a file of our choice. cudarc looks only on the
//! system's search path, where Python's packages are not.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::Library;

use super::Version;

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;

pub(super) struct Nvrtc {
    library: Library,
    /// NVRTC opens this part of itself by name, and finds it only if it is loaded already.
    _builtins: Option<Library>,
}

impl Nvrtc {
    pub(super) fn load(file: &Path, builtins: Option<&Path>) -> Result<Self, String> {
        // SAFETY: these are NVIDIA's libraries, whose initialisers need nothing of us.
        let load = |file: &Path| unsafe { Library::new(file) }.map_err(|error| error.to_string());
        Ok(Self { _builtins: builtins.map(load).transpose()?, library: load(file)? })
    }

    /// # Safety
    /// `F` must be the function's type in `nvrtc.h`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol.map(|function| *function).map_err(|error| error.to_string())
    }

    pub(super) fn version(&self) -> Result<Version, String> {
        let mut version = Version { major: 0, minor: 0 };
        // SAFETY: the type is the header's, and the call writes two integers.
        unsafe {
            let get: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int =
                self.function("nvrtcVersion")?;
            get(&mut version.major, &mut version.minor);
        }
        Ok(version)
    }

    /// The compute capabilities that it compiles for.
    pub(super) fn capabilities(&self) -> Result<Vec<u32>, String> {
        type Get = unsafe extern "C" fn(*mut u32) -> c_int;
        let mut count = 0;
        // SAFETY: the types are the header's, and the list has room for as many as it has counted.
        unsafe {
            self.function::<Get>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut all = vec![0; count as usize];
            self.function::<Get>("nvrtcGetSupportedArchs")?(all.as_mut_ptr());
            Ok(all)
        }
    }

    /// From CUDA C++ to PTX. The error is the compiler's log.
    pub(super) fn compile(&self, source: &str, options: &[String]) -> Result<String, String> {
        let for_c = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = for_c(source)?;
        let options: Vec<_> = options.iter().map(|it| for_c(it)).collect::<Result<_, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the types are the header's, and the strings outlive the program.
        unsafe {
            let create: Create = self.function("nvrtcCreateProgram")?;
            let compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int =
                self.function("nvrtcCompileProgram")?;
            let destroy: unsafe extern "C" fn(*mut Program) -> c_int =
                self.function("nvrtcDestroyProgram")?;
            create(&mut program, source.as_ptr(), null(), 0, null(), null());
            let result = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => self.text(program, "PTX"),
                _ => self.text(program, "ProgramLog").and_then(Err),
            };
            destroy(&mut program);
            result
        }
    }

    /// # Safety
    /// `program` must have come from this library.
    unsafe fn text(&self, program: Program, part: &str) -> Result<String, String> {
        // SAFETY: the types are the header's, and the text has the room that was asked for.
        unsafe {
            let measure: unsafe extern "C" fn(Program, *mut usize) -> c_int =
                self.function(&format!("nvrtcGet{part}Size"))?;
            let get: unsafe extern "C" fn(Program, *mut u8) -> c_int =
                self.function(&format!("nvrtcGet{part}"))?;
            let mut len = 1;
            measure(program, &mut len);
            let mut text = vec![0; len];
            get(program, text.as_mut_ptr());
            Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').into())
        }
    }
}
