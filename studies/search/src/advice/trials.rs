//! Which run a stand-in makes at each size, and how its settings are found.
//!
//! Nothing is kept here. The lab remembers each loss, so a search is simply made again.

use toml::Table;

use super::lab::{Attempt, Lab, Mode};
use super::rungs::Rung;
use super::stand_in::{Place, StandIn, is_rate, with_rates_times};

/// A rung has the settings that were tuned this many rungs below it, where that costs a tenth.
const TUNING_LAG: usize = 2;
/// The baseline's search starts this far up in the range of a rate, since small models like high ones.
const FIRST_RATE: f64 = 0.8;
/// Those whose nodes step alone start lower, since their gradients are noisier.
const SHARE_OF_BASELINE_S_RATE: f64 = 0.5;
/// The most strides that a setting takes at one size.
const MOST_STRIDES: usize = 4;
/// A smaller gain is taken for noise.
const LEAST_GAIN: f64 = 0.003;

/// Runs of stand-ins, which are either trained or only recalled.
#[derive(Clone, Copy)]
pub(super) struct Trials<'a> {
    pub(super) lab: &'a Lab<'a>,
    pub(super) rungs: &'a [Rung],
    pub(super) baseline: &'a StandIn<'a>,
    pub(super) mode: Mode,
}

/// The rung whose tuned settings this one has.
pub(super) fn tuned_on(rung: usize) -> usize {
    rung.saturating_sub(TUNING_LAG)
}

impl Trials<'_> {
    /// The loss that it ends with there, with the settings that were tuned for that rung and length.
    pub(super) fn loss(self, stand_in: &StandIn, place: Place) -> Attempt<f64> {
        let tuned = self.tuned_below(stand_in, place, tuned_on(place.rung))?;
        self.loss_with(stand_in, place, &tuned)
    }

    /// That of the first trial of its search, on the smallest rung.
    pub(super) fn untuned_loss(self, stand_in: &StandIn) -> Attempt<f64> {
        let place = Place::of_trials(0);
        self.loss_with(stand_in, place, &self.start(stand_in, place)?)
    }

    /// Its best settings there. Each in turn takes strides for as long as the loss falls, which gets further
    /// in eight trials than a search of the whole ranges would.
    pub(super) fn tuned(self, stand_in: &StandIn, place: Place) -> Attempt<Table> {
        let mut best = self.start(stand_in, place)?;
        let mut least = self.loss_with(stand_in, place, &best)?;
        // The strategy's own settings are furthest from their best, and come last in the list.
        for dimension in stand_in.dimensions.iter().rev() {
            let first = best.get(&dimension.key).and_then(|value| dimension.position_of(value));
            for stride in [-dimension.stride(), dimension.stride()] {
                let before = least;
                for count in 1..=MOST_STRIDES {
                    let position = first.unwrap_or(0.5) + stride * count as f64;
                    let mut settings = best.clone();
                    settings.insert(
                        dimension.key.clone(),
                        dimension.value_at(position.clamp(0.0, 1.0)),
                    );
                    let loss = self.loss_with(stand_in, place, &settings)?;
                    if loss < least * (1.0 - LEAST_GAIN) {
                        (best, least) = (settings, loss);
                    } else if least.is_finite() {
                        break;
                    }
                }
                if least < before {
                    break;
                }
            }
        }
        Ok(best)
    }

    /// The settings that its search starts from.
    pub(super) fn start(self, stand_in: &StandIn, place: Place) -> Attempt<Table> {
        if let Some(below) = place.rung.checked_sub(1) {
            return self.tuned_below(stand_in, place, below);
        }
        let rates = if std::ptr::eq(stand_in, self.baseline) {
            let rates = stand_in.dimensions.iter().filter(|it| is_rate(&it.key));
            rates.map(|it| (it.key.clone(), it.value_at(FIRST_RATE))).collect()
        } else {
            let share = if stand_in.steps_as_ddp() { 1.0 } else { SHARE_OF_BASELINE_S_RATE };
            with_rates_times(&self.tuned(self.baseline, place)?, share)
        };
        Ok(stand_in.untuned(&rates))
    }

    /// The settings that were tuned on the rung `from`, carried to `place`.
    fn tuned_below(self, stand_in: &StandIn, place: Place, from: usize) -> Attempt<Table> {
        let of_trials = Place { shortened_by: place.shortened_by, ..Place::of_trials(from) };
        let tuned = self.tuned(stand_in, of_trials)?;
        Ok(stand_in.carried(&tuned, self.rungs[from].width, self.rungs[place.rung].width))
    }

    fn loss_with(self, stand_in: &StandIn, place: Place, tuned: &Table) -> Attempt<f64> {
        self.lab.loss(&stand_in.specimen(place, tuned)?, self.mode)
    }
}

impl Place {
    pub(super) fn of_trials(rung: usize) -> Self {
        Self { rung, seed: 0, shortened_by: 1 }
    }
}
