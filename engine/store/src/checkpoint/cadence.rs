//! When a run that goes on saves.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use manynode_base::Result;
use manynode_comm::World;

/// MPI ranks agree on the time only every so many steps, because all must wait for each other to do so.
const STEPS_BETWEEN_VOTES: u64 = 10;
/// Beside a step this long, that wait does not matter, and they agree after each.
const LONG_STEP: Duration = Duration::from_secs(2);

/// The steps or the real time between checkpoints. With both, whichever comes first holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cadence {
    /// With 0, no step is due by its number.
    pub every: Option<u64>,
    /// Counted from the end of the last save.
    pub interval: Option<Duration>,
}

impl Cadence {
    /// Itself, or if nothing was chosen, the device's default: every minute, and on the CPU every hundred
    /// steps too. A GPU's steps can be so short that saving after every hundred would take most of the
    /// time.
    #[must_use]
    pub fn or_default(self, is_on_gpu: bool) -> Self {
        if self != Self::default() {
            return self;
        }
        Self { every: (!is_on_gpu).then_some(100), interval: Some(Duration::from_secs(60)) }
    }

    /// What all MPI ranks must have alike.
    pub(super) fn settings(self) -> BTreeMap<String, String> {
        let every = self.every.map(|steps| ("checkpoint.every".into(), steps.to_string()));
        let interval =
            self.interval.map(|time| ("checkpoint.interval".into(), format!("{time:?}")));
        every.into_iter().chain(interval).collect()
    }

    /// All MPI ranks must ask after the same steps, and get the same answer.
    pub(super) fn is_due(
        self,
        step: u64,
        since_save: Duration,
        votes: &Votes,
        world: World,
    ) -> Result<bool> {
        if self.every.is_some_and(|every| step.is_multiple_of(every)) {
            return Ok(true);
        }
        let Some(interval) = self.interval else { return Ok(false) };
        if world.is_alone() {
            return Ok(since_save >= interval);
        }
        Ok(votes.is_due(step, world)? && world.any(since_save >= interval)?)
    }
}

/// Decides after which steps MPI ranks compare their clocks.
#[derive(Debug, Default)]
pub(super) struct Votes(Mutex<Option<Vote>>);

#[derive(Clone, Copy, Debug)]
struct Vote {
    step: u64,
    time: Instant,
    /// Whether the steps are long, or have not been timed yet.
    is_followed_at_once: bool,
}

impl Votes {
    /// All ranks must ask after the same steps.
    fn is_due(&self, step: u64, world: World) -> Result<bool> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_usual = step.is_multiple_of(STEPS_BETWEEN_VOTES);
        if !is_usual && last.is_some_and(|vote| !vote.is_followed_at_once) {
            return Ok(false);
        }
        let are_long = |vote: Vote| {
            let steps = step.saturating_sub(vote.step) as f64;
            world.any(vote.time.elapsed().as_secs_f64() >= steps * LONG_STEP.as_secs_f64())
        };
        let are_long = last.map(are_long).transpose()?;
        *last =
            Some(Vote { step, time: Instant::now(), is_followed_at_once: are_long != Some(false) });
        Ok(is_usual || are_long == Some(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_device_saves_by_the_time_unless_steps_are_given() {
        let due = |cadence: Cadence| {
            let moments = [(100, 59), (7, 60), (50, 1)];
            moments.map(|(step, seconds)| {
                cadence
                    .is_due(step, Duration::from_secs(seconds), &Votes::default(), World::ALONE)
                    .unwrap()
            })
        };
        let every = |steps| Cadence { every: Some(steps), interval: None };
        assert_eq!(due(Cadence::default().or_default(false)), [true, true, false]);
        assert_eq!(due(Cadence::default().or_default(true)), [false, true, false]);
        assert_eq!(due(every(50).or_default(true)), [true, false, true]);
        assert_eq!(due(every(0).or_default(true)), [false; 3]);
        let both = Cadence { interval: Some(Duration::from_secs(60)), ..every(100) };
        assert_eq!(due(both), [true, true, false]);
    }

    #[test]
    fn ranks_compare_their_clocks_after_every_long_step() {
        let voted = |step_time: Duration| {
            let votes = Votes::default();
            let is_due = |&step: &u64| {
                votes.0.lock().unwrap().iter_mut().for_each(|vote| vote.time -= step_time);
                votes.is_due(step, World::ALONE).unwrap()
            };
            Vec::from_iter((7..=12).filter(is_due))
        };
        assert_eq!(voted(Duration::ZERO), [10]);
        assert_eq!(voted(LONG_STEP), [8, 9, 10, 11, 12]);
    }
}
