use std::time::{Duration, Instant};

use burn::tensor::Device;
use manynode_base::Result;
use manynode_kernels::device;

/// Times training steps, leaving out the first few and whatever happens during a pause.
pub(super) struct Stopwatch {
    /// Steps that are still to be left out: they compile kernels and fill caches.
    warm_up: u64,
    steps: u64,
    elapsed: Duration,
    since: Option<Instant>,
    device: Device,
}

impl Stopwatch {
    pub(super) fn new(steps: u64, device: &Device) -> Self {
        let warm_up = (steps / 4).clamp(1, 10).min(steps.saturating_sub(1));
        Self { warm_up, steps: 0, elapsed: Duration::ZERO, since: None, device: device.clone() }
    }

    /// Whether the next step starts the watch.
    pub(super) fn is_about_to_start(&self) -> bool {
        self.warm_up == 0 && self.since.is_none()
    }

    /// Call it before each step.
    pub(super) fn start_step(&mut self) -> Result<()> {
        if self.warm_up > 0 {
            self.warm_up -= 1;
            return Ok(());
        }
        if self.since.is_none() {
            device::synchronise(&self.device)?;
            self.since = Some(Instant::now());
        }
        self.steps += 1;
        Ok(())
    }

    /// Waits for the device, and stops the watch until the next step.
    pub(super) fn pause(&mut self) -> Result<()> {
        if let Some(since) = self.since.take() {
            device::synchronise(&self.device)?;
            self.elapsed += since.elapsed();
        }
        Ok(())
    }

    /// Zero if no step was timed.
    pub(super) fn steps_per_second(&self) -> f64 {
        if self.elapsed.is_zero() { 0.0 } else { self.steps as f64 / self.elapsed.as_secs_f64() }
    }
}
