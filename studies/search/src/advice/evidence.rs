//! What the runs so far say of a candidate: how many times the baseline's tokens it needs for a loss.

use manynode_base::Result;
use toml::Table;

use super::lab::{Attempt, if_done};
use super::rungs::Rung;
use super::stand_in::{Place, StandIn};
use super::trials::Trials;
use crate::forecast::{Interval, Observation, TokenFactor};

/// The seeds on which tuned settings are judged.
pub(super) const SEEDS: std::ops::RangeInclusive<u64> = 1..=3;
/// The baseline is tuned and trained for a rung's steps, and for these parts of them.
pub(super) const SHORTENINGS: [u64; 3] = [1, 3, 9];
/// Beyond these, a factor says only that a run is far ahead or far behind.
const FACTORS: [f64; 2] = [0.25, 50.0];

/// One run beside the baseline's.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) place: Place,
    pub(super) loss: f64,
    /// Its tokens over those after which the baseline has that loss.
    pub(super) factor: f64,
}

/// All that is known of one candidate.
pub(super) struct Evidence<'a> {
    pub(super) stand_in: &'a StandIn<'a>,
    /// By rung. Until it is tuned, it has at most that of its first trial. It has none where the baseline
    /// gains nothing from more tokens.
    pub(super) readings: Vec<Reading>,
    /// The rungs on which it and the baseline have run with tuned settings, from the smallest.
    pub(super) height: usize,
    /// `None` for the baseline, and where a run has diverged or there is none.
    pub(super) curve: Option<TokenFactor>,
    /// The factor on the real run's tokens. `None` where a run has diverged or there is none.
    pub(super) factor: Option<Interval>,
}

/// The losses of the baseline on one rung, in the order of [`SHORTENINGS`].
struct Yardstick([f64; 3]);

impl Yardstick {
    /// `None` if the baseline gains nothing from more tokens.
    fn of(trials: Trials, place: Place) -> Attempt<Option<Self>> {
        let mut losses = [0.0_f64; 3];
        for (loss, shortened_by) in losses.iter_mut().zip(SHORTENINGS) {
            *loss = trials.loss(trials.baseline, Place { shortened_by, ..place })?;
        }
        Ok((losses[0] < losses[1] && losses[1].is_finite()).then_some(Self(losses)))
    }

    /// By the power law with a floor that goes through the three losses, and below the last by its tangent.
    fn factor(&self, loss: f64) -> f64 {
        let [whole, third, ninth] = self.0;
        // Each shortening costs this many times as much as the one before it.
        let growth = ((ninth - third) / (third - whole)).clamp(1.05, 4.0);
        let excess = (growth - 1.0) * (loss - whole) / (third - whole);
        let shortenings = if excess > 0.0 { excess.ln_1p() } else { excess } / growth.ln();
        (SHORTENINGS[1] as f64).powf(shortenings).clamp(FACTORS[0], FACTORS[1])
    }
}

impl<'a> Evidence<'a> {
    /// `trials` only recalls.
    pub(super) fn of(stand_in: &'a StandIn<'a>, trials: Trials) -> Result<Self> {
        let reading = |place: Place, loss: Attempt<f64>| {
            let loss = loss?;
            Ok(Yardstick::of(trials, place)?.map(|it| Reading {
                place,
                loss,
                factor: it.factor(loss),
            }))
        };
        let mut readings = Vec::new();
        let mut height = 0;
        while height < trials.rungs.len() {
            let places = SEEDS.map(|seed| Place { rung: height, seed, shortened_by: 1 });
            let done = places.map(|place| if_done(reading(place, trials.loss(stand_in, place))));
            let done = Vec::from_iter(done.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            if done.is_empty() {
                break;
            }
            readings.extend(done.into_iter().flatten());
            height += 1;
        }
        if height == 0 {
            let untuned = reading(Place::of_trials(0), trials.untuned_loss(stand_in));
            readings.extend(if_done(untuned)?.flatten());
        }

        let mut evidence = Self { stand_in, readings, height, curve: None, factor: None };
        if std::ptr::eq(stand_in, trials.baseline) {
            evidence.factor = Some(Interval::ONE);
        } else if evidence.diverged_at().is_none() {
            evidence.curve = TokenFactor::fit(&evidence.observations(trials.rungs, |it| it.factor));
            let params = stand_in.candidate.plan.params as f64;
            evidence.factor = evidence.curve.as_ref().map(|curve| curve.at(params));
        }
        Ok(evidence)
    }

    /// The rungs on which it has readings with tuned settings, from the smallest.
    pub(super) fn sizes(&self) -> Vec<usize> {
        let is_read = |rung: &usize| self.readings.iter().any(|it| it.place.rung == *rung);
        (0..self.height).filter(is_read).collect()
    }

    /// The first rung on which it did.
    pub(super) fn diverged_at(&self) -> Option<usize> {
        self.readings.iter().find(|it| !it.loss.is_finite()).map(|it| it.place.rung)
    }

    /// What the real run is expected to take.
    pub(super) fn hours(&self) -> f64 {
        self.factor.map_or(f64::INFINITY, |it| it.middle * self.stand_in.candidate.plan.hours)
    }

    /// Each has a reading's `value` as its loss.
    pub(super) fn observations(
        &self,
        rungs: &[Rung],
        value: fn(&Reading) -> f64,
    ) -> Vec<Observation> {
        let observation = |reading: &Reading| {
            let rung = &rungs[reading.place.rung];
            Observation::new(&self.stand_in.label, rung.params as f64, value(reading))
                .tokens(rung.tokens())
                .seed(reading.place.seed)
        };
        self.readings.iter().map(observation).collect()
    }

    /// The highest rung on which both it and the baseline were tuned, with the settings of both. If it was
    /// not tuned, it has those of its first trial.
    pub(super) fn last_tuned(&self, trials: Trials) -> Result<Option<Tuned>> {
        let on = |rung| {
            let place = Place::of_trials(rung);
            let own = match self.height {
                0 => trials.start(self.stand_in, place)?,
                _ => trials.tuned(self.stand_in, place)?,
            };
            Ok(Tuned { rung, own, of_baseline: trials.tuned(trials.baseline, place)? })
        };
        let mut last = None;
        for rung in 0..self.height.max(1) {
            let Some(tuned) = if_done(on(rung))? else { break };
            last = Some(tuned);
        }
        Ok(last)
    }
}

/// Settings by dotted key.
pub(super) struct Tuned {
    pub(super) rung: usize,
    pub(super) own: Table,
    pub(super) of_baseline: Table,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_on_the_baseline_s_law_gives_the_tokens_that_it_took() {
        let loss = |tokens: f64| 1.7 + 0.9 * tokens.powf(-0.35);
        let yardstick = Yardstick(SHORTENINGS.map(|part| loss(1.0 / part as f64)));
        for factor in [1.0, 1.2, 2.0, 7.0, 20.0] {
            assert!((yardstick.factor(loss(1.0 / factor)) / factor - 1.0).abs() < 1e-9);
        }
        // A run that is ahead gets less credit than the law would give it.
        assert!((0.5..0.55).contains(&yardstick.factor(loss(2.0))));
    }
}
