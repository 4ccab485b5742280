//! What can be asked of CUDA without opening a context, which would take memory from whoever uses the card.

use cudarc::driver::result::device;

/// What each card is called, in the order of their indices.
pub(super) fn card_names() -> Vec<String> {
    // Counting them also loads and starts the driver, if there is one.
    let count = burn::tensor::Device::enumerate(burn::tensor::DeviceType::Cuda).len();
    let name = |index| device::get(index).and_then(device::get_name);
    (0..count as i32).map(|index| name(index).unwrap_or_else(|_| "CUDA device".into())).collect()
}

/// The version of CUDA that the driver offers, such as `13.0`. There must be a card.
pub(super) fn driver_version() -> String {
    let mut version = 0;
    // SAFETY: the call writes one integer, and the driver is loaded since there is a card.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) };
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// What must be installed before CubeCL can compile kernels. Without it CubeCL would panic.
pub(super) fn missing_toolkit() -> Option<&'static str> {
    let toolkit = cubecl::cuda::install::cuda_path();
    if !toolkit.is_some_and(|folder| folder.join("include/cuda_runtime.h").is_file()) {
        return Some("needs the headers of the CUDA toolkit; set CUDA_PATH to its folder");
    }
    // SAFETY: the call only tries to load the library.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Some(
            "needs NVRTC of the CUDA toolkit; add its folder to the libraries' search path",
        );
    }
    None
}
