use crate::Result;
use crate::settings::{Description, Field, Section, check};

/// How the learning rate changes over a run: a linear warm-up from 0, then a decay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    shape: Shape,
    warmup_steps: u64,
    min_factor: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Shape {
    #[default]
    Constant,
    Linear,
    Cosine,
}

crate::choices!(Shape { "constant" => Constant, "linear" => Linear, "cosine" => Cosine });

impl Field for Schedule {
    fn read(mut self, section: &mut Section, key: &'static str) -> Self {
        section.section(key, |section| {
            self.shape = section.field("kind", self.shape);
            if self.shape != Shape::Constant {
                self.min_factor = section.get("min_factor", self.min_factor);
            }
            self.warmup_steps(section.get("warmup_steps", self.warmup_steps))
        })
    }

    fn describe(&self) -> Description {
        let Self { shape, warmup_steps, min_factor } = self;
        Description::default()
            .with("kind", shape)
            .with("min_factor", min_factor)
            .with("warmup_steps", warmup_steps)
    }

    fn check(&self, key: &str) -> Result<()> {
        check::share(&format!("{key}.min_factor"), self.min_factor)
    }
}

impl Schedule {
    /// No decay.
    pub fn constant() -> Self {
        Self::default()
    }

    /// A straight line down to `min_factor` times the learning rate.
    pub fn linear(min_factor: f64) -> Self {
        Self { shape: Shape::Linear, warmup_steps: 0, min_factor }
    }

    /// Half a cosine down to `min_factor` times the learning rate.
    pub fn cosine(min_factor: f64) -> Self {
        Self { shape: Shape::Cosine, warmup_steps: 0, min_factor }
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
        let span = total.saturating_sub(self.warmup_steps).max(1);
        let progress = ((done - self.warmup_steps) as f64 / span as f64).min(1.0);
        let remaining = match self.shape {
            Shape::Constant => return 1.0,
            Shape::Linear => 1.0 - progress,
            Shape::Cosine => (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0,
        };
        self.min_factor + (1.0 - self.min_factor) * remaining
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
}
