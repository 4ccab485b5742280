//! The rate of `wgmma` when nothing is loaded or stored.

use std::time::Instant;

use burn::backend::{DispatchDevice, cubecl::dtype_to_storage_type};
use burn::tensor::{DType, Device};
use cubecl::prelude::*;

use super::*;

const WIDTH: usize = 256;
const WARPGROUPS: usize = 2;
/// These take about ten milliseconds.
const TURNS: usize = 20_000;

/// The operations in a second, with two for a multiply-add.
pub(crate) fn peak_operations(device: &Device, dtype: DType) -> Option<f64> {
    let device = device.clone().without_autodiff();
    let DispatchDevice::Cube(cube) = device.as_dispatch() else { return None };
    let client = cube.client();
    let processors = client.properties().hardware.num_streaming_multiprocessors?;
    let seconds = || {
        let start = Instant::now();
        // SAFETY: the kernel touches only its own shared memory.
        unsafe {
            hopper_peak_kernel::launch_unchecked(
                &client,
                CubeCount::new_1d(processors),
                CubeDim::new_1d((WARPGROUPS * WARPGROUP) as u32),
                TURNS,
                dtype_to_storage_type(dtype),
            );
        }
        device.sync().ok().map(|()| start.elapsed().as_secs_f64())
    };
    // The first launch also compiles the kernel.
    let fastest = [seconds()?, seconds()?, seconds()?].into_iter().fold(f64::MAX, f64::min);
    let multiply_adds = processors as usize * WARPGROUPS * TURNS * PANEL * PANEL * WIDTH;
    Some(2.0 * multiply_adds as f64 / fastest)
}

#[cube(launch_unchecked)]
fn hopper_peak_kernel(turns: usize, #[comptime] dtype: ElemType) {
    let sums = Sums::declare("sums", WIDTH, comptime!(type_name(dtype)));
    let memory = shared_memory(comptime!(WIDTH / PANEL * PANEL_BYTES));
    let factor = Factor::new(memory, true);
    for turn in 0..turns {
        start_products();
        sums.multiply(&factor, &factor, turn > 0, PANEL);
        finish_products();
        wait_for_products(1usize);
    }
    wait_for_products(0usize);
    // The compiler would drop products whose sums are never used.
    gpu_asm!("st.volatile.shared.f32 [{}], sums0;", in(_) memory);
}
