//! How fast a device can multiply and add when it does nothing else.

use std::time::{Duration, Instant};

use burn::tensor::Device;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::throughput::compute_throughput_key;
use pulp::Simd;

use super::{is_cpu, synchronise};
use crate::fragments::Cores;
use crate::launch::Buffer;
use crate::matrices::{Grid, Matrices};
use crate::ops::product::Product;
use crate::{KernelFamily, Precision};

/// The operations in a second, with two for a multiply-add. On a GPU it is the rate of the tensor
/// cores that this precision uses, if it uses any. On the CPU it is that of `f32` on all threads.
pub fn peak_operations(device: &Device, precision: Precision) -> Option<f64> {
    if is_cpu(device) {
        return Some(of_cpu());
    }
    if KernelFamily::for_products(device, precision) == Some(KernelFamily::Hopper) {
        // CubeCL's loop has no `wgmma`, and so would be slower than a real product.
        return of_large_product(device, precision);
    }
    let cores = Cores::find(device, precision);
    let factors = cores.map_or(precision.factors(), |it| it.factors);
    let shape = cores.map(|it| it.fragment).map(|it| (it.m as u32, it.n as u32, it.k as u32));
    let key = compute_throughput_key(shape, factors, ElemType::Float(FloatKind::F32));
    device.performance_stats(&[key]).pop()?.value.ok().map(|value| value.ops_per_s())
}

fn of_large_product(device: &Device, precision: Precision) -> Option<f64> {
    const SIDE: usize = 8192;
    const REPEATS: usize = 8;
    let grid = Grid::dense(1, SIDE, SIDE);
    let zeros = Matrices::new(Buffer::zeros(grid.len(), device), grid).cast(precision.dtype());
    let mut result = Matrices::scratch(grid, precision.dtype(), device);
    let mut seconds = || {
        let start = Instant::now();
        for _ in 0..REPEATS {
            Product::new(zeros.factor(), zeros.factor().transposed(), precision)
                .write(result.target());
        }
        synchronise(device).ok().map(|()| start.elapsed().as_secs_f64())
    };
    // The first turn compiles the kernel.
    seconds()?;
    Some(2.0 * (SIDE as f64).powi(3) * REPEATS as f64 / seconds()?)
}

/// All threads work without a pause, and the best of many short spans of time counts. Other work on the
/// machine can only slow a span down, and after an idle spell the system may take most of a second to spread
/// the threads over the cores.
fn of_cpu() -> f64 {
    const SPAN: Duration = Duration::from_millis(20);
    const SPANS: usize = 60;
    let start = Instant::now();
    let of_threads = rayon::broadcast(|_| {
        let mut operations = [0.0; SPANS];
        loop {
            let done = crate::cpu::instructions::best().dispatch(MultiplyAdds);
            let span = start.elapsed().div_duration_f64(SPAN) as usize;
            let Some(of_span) = operations.get_mut(span) else { return operations };
            *of_span += done;
        }
    });
    let of_span = |span: usize| of_threads.iter().map(|operations| operations[span]).sum();
    (0..SPANS).map(of_span).fold(0.0, f64::max) / SPAN.as_secs_f64()
}

/// Independent chains of multiply-adds, enough to hide each one's latency. Gives their operations.
struct MultiplyAdds;

impl pulp::WithSimd for MultiplyAdds {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        const CHAINS: usize = 12;
        const TURNS: usize = 20_000;
        let half = simd.splat_f32s(std::hint::black_box(0.5));
        let mut chains = std::hint::black_box([half; CHAINS]);
        for _ in 0..TURNS {
            for chain in &mut chains {
                *chain = simd.mul_add_f32s(*chain, half, half);
            }
        }
        std::hint::black_box(chains.map(|chain| simd.reduce_sum_f32s(chain)));
        2.0 * (TURNS * CHAINS * S::F32_LANES) as f64
    }
}
