//! CUDA's cards, and the compiler for them. Both the driver and the compiler are loaded at run time.

mod compiler;
mod nvrtc;
mod toolkit;

use std::fmt;

use cudarc::driver::result::{self, device};
use cudarc::driver::sys::{self, CUdevice_attribute};

pub(super) use self::toolkit::Toolkit;

/// The oldest driver and NVRTC that have Hopper's instructions.
const OLDEST: Version = Version { major: 12, minor: 0 };

/// Of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Version {
    major: i32,
    minor: i32,
}

impl Version {
    /// From a number such as 12040.
    fn numbered(number: i32) -> Self {
        Self { major: number / 1000, minor: number % 1000 / 10 }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

pub(super) struct Card {
    pub(super) name: String,
    /// Such as 89 for compute capability 8.9.
    pub(super) capability: u32,
}

/// In the order of their indices, or why there is none. No context is opened, which would take
/// memory from whoever uses a card.
pub(super) fn cards() -> Result<Vec<Card>, String> {
    let driver = driver_version()?;
    if driver < OLDEST {
        return Err(format!(
            "NVIDIA's driver offers CUDA {driver}; install one for CUDA {OLDEST} or later"
        ));
    }
    let all = result::init().and_then(|()| (0..device::get_count()?).map(card).collect());
    all.map_err(|error| format!("NVIDIA's driver finds no card ({:?})", error.0))
}

fn card(index: i32) -> Result<Card, result::DriverError> {
    let card = device::get(index)?;
    // SAFETY: the driver has just given this handle.
    let attribute = |attribute| unsafe { device::get_attribute(card, attribute) };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Card { name: device::get_name(card)?, capability: (10 * major + minor) as u32 })
}

/// The newest CUDA that the driver can run.
pub(super) fn driver_version() -> Result<Version, String> {
    // SAFETY: the call only tries to load the library.
    if !unsafe { sys::is_culib_present() } {
        return Err("NVIDIA's driver is not installed".into());
    }
    let mut version = 0;
    // SAFETY: the library is there, and the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) };
    Ok(Version::numbered(version))
}
