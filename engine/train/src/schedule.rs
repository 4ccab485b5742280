use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section, check};

/// How the learning rate changes over a run: a linear warm-up from 0, then a decay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    shape: Shape,
    warmup_steps: u64,
    min_factor: f64,
    /// Of `wsd`. Without it, a share of the run.
    decay_steps: Option<u64>,
}

/// Unless told otherwise, `wsd` decays over one of this many parts of a run (arXiv 2405.18392).
const DECAY_PARTS: u64 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Shape {
    #[default]
    Constant,
    Linear,
    Cosine,
    Wsd,
}

manynode_base::choices!(Shape {
    "constant" => Constant, "linear" => Linear, "cosine" => Cosine, "wsd" => Wsd
});

impl Field for Schedule {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        section.section(key, |section| self.read_keys(section))
    }

    fn describe(&self) -> Description {
        let Self { shape, warmup_steps, min_factor, decay_steps } = self;
        Description::default()
            .with("kind", shape)
            .with("min_factor", min_factor)
            .with("warmup_steps", warmup_steps)
            .with("decay_steps", decay_steps)
    }

    fn check(&self, key: &str) -> Result<()> {
        check::share(&format!("{key}.min_factor"), self.min_factor)
    }
}

impl Schedule {
    /// Reads the keys of its table.
    pub(crate) fn read_keys(mut self, section: &mut Section) -> Self {
        self.shape = section.field("kind", self.shape);
        if self.shape != Shape::Constant {
            self.min_factor = section.get("min_factor", self.min_factor);
        }
        if self.shape == Shape::Wsd {
            self.decay_steps = section.field("decay_steps", self.decay_steps);
        }
        self.warmup_steps(section.get("warmup_steps", self.warmup_steps))
    }

    /// No decay.
    pub fn constant() -> Self {
        Self::default()
    }

    /// A straight line down to `min_factor` times the learning rate.
    pub fn linear(min_factor: f64) -> Self {
        Self { shape: Shape::Linear, min_factor, ..Self::default() }
    }

    /// Half a cosine down to `min_factor` times the learning rate.
    pub fn cosine(min_factor: f64) -> Self {
        Self { shape: Shape::Cosine, min_factor, ..Self::default() }
    }

    /// Warm-up, stable, decay: holds the learning rate, and over the last `decay_steps` lowers it in a
    /// straight line to `min_factor` times that.
    pub fn wsd(decay_steps: u64, min_factor: f64) -> Self {
        Self { shape: Shape::Wsd, warmup_steps: 0, min_factor, decay_steps: Some(decay_steps) }
    }

    /// Rises from 0 over this many steps before the decay starts.
    #[must_use]
    pub fn warmup_steps(self, warmup_steps: u64) -> Self {
        Self { warmup_steps, ..self }
    }

    /// The factor on the learning rate after `done` of `total` steps.
    pub(crate) fn factor(&self, done: u64, total: u64) -> f64 {
        if done < self.warmup_steps {
            return done as f64 / self.warmup_steps as f64;
        }
        let start = self.decay_start(total);
        if done < start {
            return 1.0;
        }
        let span = total.saturating_sub(start).max(1);
        let progress = ((done - start) as f64 / span as f64).min(1.0);
        let remaining = match self.shape {
            Shape::Constant => return 1.0,
            Shape::Linear | Shape::Wsd => 1.0 - progress,
            Shape::Cosine => (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0,
        };
        self.min_factor + (1.0 - self.min_factor) * remaining
    }

    /// The same for a run whose work differs from its steps. The warm-up goes by the `done` steps, and the
    /// decay by those that have `counted`.
    pub(crate) fn factor_by_work(&self, done: u64, counted: u64, total: u64) -> f64 {
        let warmup = self.warmup_steps;
        self.factor(if done < warmup { done } else { counted.max(warmup) }, total)
    }

    /// What is probably a mistake in a run of `total` steps.
    pub fn warning(&self, total: u64) -> Option<String> {
        let warmup = self.warmup_steps;
        if warmup >= total {
            return Some(format!(
                "`schedule.warmup_steps` is {warmup} and the run has {total} steps, so the warm-up outlasts it and the rate never reaches `optimizer.lr`"
            ));
        }
        let left = total - warmup;
        let decay = self.decay_steps.filter(|&decay| decay > left)?;
        Some(format!(
            "`schedule.decay_steps` is {decay}, but only {left} steps follow the warm-up, so the rate decays over those"
        ))
    }

    /// The steps before the decay, in a run of `total`.
    fn decay_start(&self, total: u64) -> u64 {
        if self.shape != Shape::Wsd {
            return self.warmup_steps;
        }
        let decay_steps = self.decay_steps.unwrap_or(total / DECAY_PARTS);
        total.saturating_sub(decay_steps).max(self.warmup_steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linear_schedule_rises_from_zero_and_falls_towards_its_floor() {
        let schedule = Schedule::linear(0.5).warmup_steps(2);
        let factors = [0, 1, 2, 3, 4, 5].map(|done| schedule.factor(done, 6));
        assert_eq!(factors, [0.0, 0.5, 1.0, 0.875, 0.75, 0.625]);
    }

    #[test]
    fn wsd_holds_the_rate_between_its_warm_up_and_its_decay() {
        let schedule = Schedule::wsd(4, 0.5).warmup_steps(2);
        let factors = [0, 1, 2, 5, 6, 7, 8, 9].map(|done| schedule.factor(done, 10));
        assert_eq!(factors, [0.0, 0.5, 1.0, 1.0, 1.0, 0.875, 0.75, 0.625]);
    }
}
