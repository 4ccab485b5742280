use std::time::{Duration, Instant};

use crate::Result;

/// Times training steps, leaving out the first few and whatever happens during a pause.
pub(super) struct Stopwatch {
    /// Steps that are still to be left out: they compile kernels and fill caches.
    warm_up: u64,
    steps: u64,
    elapsed: Duration,
    since: Option<Instant>,
}

impl Stopwatch {
    pub(super) fn new(steps: u64) -> Self {
        let warm_up = (steps / 4).clamp(1, 10).min(steps.saturating_sub(1));
        Self { warm_up, steps: 0, elapsed: Duration::ZERO, since: None }
    }

    /// Call it before each step. If the watch must be started, it first calls `wait_for_device`.
    pub(super) fn start_step(
        &mut self,
        wait_for_device: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.warm_up > 0 {
            self.warm_up -= 1;
            return Ok(());
        }
        if self.since.is_none() {
            wait_for_device()?;
            self.since = Some(Instant::now());
        }
        self.steps += 1;
        Ok(())
    }

    /// Stops the watch until the next step. The device must be idle.
    pub(super) fn pause(&mut self) {
        self.elapsed += self.since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    /// Zero if no step was timed.
    pub(super) fn steps_per_second(&self) -> f64 {
        if self.elapsed.is_zero() { 0.0 } else { self.steps as f64 / self.elapsed.as_secs_f64() }
    }
}
