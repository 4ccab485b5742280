//! Runs that are compared take their steps on one device, so that a larger one takes longer.

use manynode_base::Result;
use manynode_cluster::longest_step;
use manynode_train::ModelSize;

use crate::{Config, Source};

/// The key of the time that a step takes.
pub const STEP_TIME: &str = "cluster.step_time";

/// The device that is assumed for the first of some runs, if their settings name none.
#[derive(Clone, Copy)]
pub struct AssumedDevice {
    flops_per_second: f64,
}

impl AssumedDevice {
    /// `None` if the settings say how long a step takes, or which model's step is charged.
    pub fn of(config: &Config, size: &ModelSize) -> Option<Self> {
        if config.trainer.real.is_some() {
            return None;
        }
        let flops_per_second = config.trainer.assumed_speed(step_flops(config, size))?;
        Some(Self { flops_per_second })
    }

    /// The `cluster.step_time` of a run on this device, unless the run has that time anyway.
    pub fn step_time(self, config: &Config, size: &ModelSize) -> Result<Option<String>> {
        let seconds = step_flops(config, size) / self.flops_per_second;
        let own = longest_step(&config.cluster_for(size)?);
        Ok(((seconds - own).abs() > 1e-9 * own).then(|| format!("{seconds} s")))
    }
}

impl Source {
    /// The same with this step time, if there is one.
    pub fn with_step_time(self, time: Option<&str>) -> Self {
        time.into_iter().fold(self, |source, time| source.with_text(STEP_TIME, time))
    }
}

/// A model that does not count its operations is taken to use each weight once.
fn step_flops(config: &Config, size: &ModelSize) -> f64 {
    let per_example = size.flops_per_example.unwrap_or(6.0 * size.layout.width() as f64);
    per_example * config.trainer.batch_size.largest() as f64
}
