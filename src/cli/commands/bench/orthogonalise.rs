//! Muon's Newton-Schulz iteration, against the device's peak.

use std::time::Duration;

use burn::tensor::{Device, Distribution, Tensor};
use manynode::{Precision, Result};
use manynode_base::listener;
use manynode_kernels::newton_schulz;
use manynode_train::device::peak_operations;
use serde::Serialize;

use super::timing::{Spread, Timer};

pub(super) const NAME: &str = "newton-schulz";

/// The first layer of `mlp` on its eight nodes.
const MATRICES: usize = 8;
const LONG: usize = 784;
const SHORT: usize = 256;
const ITERATIONS: [[f32; 3]; 5] = [[3.4445, -4.7750, 2.0315]; 5];
const SAMPLES: u32 = 15;

#[derive(Serialize)]
pub(super) struct NewtonSchulzResult {
    /// Of the operations that are needed, so with half of each symmetric product.
    pub(super) gflop_per_second: Spread,
    pub(super) share_of_peak: Option<f64>,
}

pub(super) fn measure(device: &Device, budget: Duration) -> Result<NewtonSchulzResult> {
    listener::status(format!("measuring {NAME} on {MATRICES} x {LONG} x {SHORT}"));
    // The norm of each matrix is about 1, as Muon makes it.
    let deviation = ((LONG * SHORT) as f64).sqrt().recip();
    let matrices =
        Tensor::random([MATRICES, LONG, SHORT], Distribution::Normal(0.0, deviation), device);
    let work = || {
        newton_schulz(matrices.clone(), &ITERATIONS);
        Ok(())
    };
    let operations = (MATRICES * ITERATIONS.len() * SHORT * SHORT * (3 * LONG + SHORT)) as f64;
    let timer = Timer::new(device, budget / SAMPLES, work)?;
    let rates = (0..SAMPLES).map(|_| Ok(operations / 1e9 / timer.seconds(work)?));
    let gflop_per_second = Spread::of(rates.collect::<Result<Vec<_>>>()?);
    let peak = peak_operations(device, Precision::F32);
    let share_of_peak = peak.map(|peak| gflop_per_second.median * 1e9 / peak);
    Ok(NewtonSchulzResult { gflop_per_second, share_of_peak })
}
