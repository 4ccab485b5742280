//! When a run that goes on saves.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::world;

/// MPI ranks agree on the time only every so many steps, because all must wait for each other to do so.
const STEPS_BETWEEN_VOTES: u64 = 10;

/// The steps or the real time between checkpoints. With both, whichever comes first holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cadence {
    /// With 0, no step is due by its number.
    pub every: Option<u64>,
    /// Counted from the end of the last save.
    pub interval: Option<Duration>,
}

impl Cadence {
    /// Itself, or if nothing was chosen, the device's default. A GPU's steps can be so short that saving
    /// after every hundred would take most of the time. All MPI ranks must ask, and get one answer.
    #[must_use]
    pub fn or_default(self, is_on_gpu: bool) -> Self {
        let is_on_gpu = world::any(is_on_gpu);
        if self != Self::default() {
            self
        } else if is_on_gpu {
            Self { interval: Some(Duration::from_secs(60)), ..self }
        } else {
            Self { every: Some(100), ..self }
        }
    }

    /// What all MPI ranks must have alike.
    pub(super) fn settings(self) -> BTreeMap<String, String> {
        let every = self.every.map(|steps| ("checkpoint.every".into(), steps.to_string()));
        let interval =
            self.interval.map(|time| ("checkpoint.interval".into(), format!("{time:?}")));
        every.into_iter().chain(interval).collect()
    }

    /// All MPI ranks must ask after the same steps, and get the same answer.
    pub(super) fn is_due(self, step: u64, since_save: Duration) -> bool {
        if self.every.is_some_and(|every| step.is_multiple_of(every)) {
            return true;
        }
        let Some(interval) = self.interval else { return false };
        if world::count() == 1 {
            return since_save >= interval;
        }
        step.is_multiple_of(STEPS_BETWEEN_VOTES) && world::any(since_save >= interval)
    }
}

/// When the last save ended.
#[derive(Debug)]
pub(super) struct LastSave(Mutex<Instant>);

impl LastSave {
    pub(super) fn now() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    pub(super) fn reset(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_saves_by_the_time_unless_steps_are_given() {
        let due = |cadence: Cadence| {
            let moments = [(100, 59), (7, 60), (50, 1)];
            moments.map(|(step, seconds)| cadence.is_due(step, Duration::from_secs(seconds)))
        };
        let every = |steps| Cadence { every: Some(steps), interval: None };
        assert_eq!(due(Cadence::default().or_default(false)), [true, false, false]);
        assert_eq!(due(Cadence::default().or_default(true)), [false, true, false]);
        assert_eq!(due(every(50).or_default(true)), [true, false, true]);
        assert_eq!(due(every(0).or_default(true)), [false; 3]);
        let both = Cadence { interval: Some(Duration::from_secs(60)), ..every(100) };
        assert_eq!(due(both), [true, true, false]);
    }
}
