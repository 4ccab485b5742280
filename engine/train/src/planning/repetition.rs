//! Shortens a long rehearsal, by skipping rounds that repeat those that it has played.
//!
//! It plays a sample, and finds the period with which its rounds repeat. It then times a stretch of whole
//! periods, and looks ahead for the last period that is still the same. The stretch stands for all up to
//! that one. If the strategy does something else from there, a new sample is taken.

use manynode_base::{Error, Result};

use super::meter::Totals;
use super::rounds::{LONGEST_ROUND, Round, Rounds};

/// The effort of a sample. One that leads to no long skip is followed by one of twice the effort.
const FIRST_SAMPLE: u64 = 1 << 19;
const LARGEST_SAMPLE: u64 = 1 << 25;
const MOST_SAMPLES: usize = 32;
/// In a sample, each part of the strategy exchanges at least this often, if it exchanges at all.
const LEAST_EXCHANGES: usize = 3;

/// Takes a rehearsal to the end of its plan, and returns what all steps cost.
pub(super) fn play_to_end(player: &mut Rounds) -> Result<Totals> {
    let last = player.rehearsal.plan.quota.steps;
    let mut skipped = Totals::default();
    let mut effort = FIRST_SAMPLE;
    for _ in 0..MOST_SAMPLES {
        let start = player.steps_done();
        let sample = play_sample(player, effort)?;
        let sample_steps = player.steps_done() - start;
        if (last - player.steps_done()) / 2 <= sample_steps {
            player.play_until(last)?;
            player.rehearsal.finish()?;
            return Ok(player.rehearsal.totals().plus(1.0, skipped));
        }
        if let Some(period) = last_period(&sample) {
            let periods = (sample.len() / period.len()) as u64;
            skipped = skipped.plus(1.0, skip_repetitions(player, period, periods)?);
        }
        // A sample and a stretch have been played.
        if (player.steps_done() - start) / 3 < sample_steps {
            effort *= 2;
        }
        if effort > LARGEST_SAMPLE {
            break;
        }
    }
    let problem = format!(
        "has exchanges that do not repeat within {} steps, and {last} are too many to play; plan fewer `steps`",
        player.steps_done()
    );
    Err(Error::setting("strategy", problem))
}

/// Plays whole rounds, for about this much effort.
fn play_sample(player: &mut Rounds, effort: u64) -> Result<Vec<Round>> {
    let last = player.rehearsal.plan.quota.steps;
    let mut least_end = player.steps_done();
    for _ in 0..LEAST_EXCHANGES {
        let horizon = last.min(least_end.saturating_add(LONGEST_ROUND));
        let ahead = least_end.saturating_add(1)..horizon.saturating_add(1);
        let Some(end) = player.rehearsal.strategy.all_exchanged_by(ahead) else { break };
        least_end = end;
    }
    let enough = player.effort + effort;
    let mut sample = Vec::new();
    while player.steps_done() < last && (player.steps_done() < least_end || player.effort < enough)
    {
        sample.push(player.play_round(last)?);
        least_end = least_end.max(player.rehearsal.strategy.least_planned_steps());
    }
    Ok(sample)
}

/// The rounds that end a sample, if they repeat at least twice and fill all but its first quarter.
fn last_period(sample: &[Round]) -> Option<&[Round]> {
    let settled = &sample[sample.len() / 4..];
    let period = shortest_period(settled);
    (period > 0 && 2 * period <= settled.len()).then(|| &sample[sample.len() - period..])
}

/// By Knuth, Morris and Pratt: the length less the longest proper prefix that is also a suffix.
fn shortest_period<T: PartialEq>(items: &[T]) -> usize {
    let mut borders = vec![0; items.len()];
    for at in 1..items.len() {
        let mut border = borders[at - 1];
        while border > 0 && items[at] != items[border] {
            border = borders[border - 1];
        }
        borders[at] = border + usize::from(items[at] == items[border]);
    }
    items.len() - borders.last().unwrap_or(&0)
}

/// Plays `period` so many more times, skips its further repetitions, and returns what those cost.
fn skip_repetitions(player: &mut Rounds, period: &[Round], times: u64) -> Result<Totals> {
    let period_steps: u64 = period.iter().map(|round| round.steps).sum();
    let last = player.rehearsal.plan.quota.steps;
    let times = times.min((last - player.steps_done()) / period_steps);
    let before = player.rehearsal.totals();
    let stretch = player.play_until(player.steps_done() + times * period_steps)?;
    if !stretch.chunks(period.len()).all(|rounds| rounds == period) {
        return Ok(Totals::default());
    }
    let one_period = player.rehearsal.totals().plus(-1.0, before).divided_by(times as f64);

    // The last round is played, since it shows how the run ends.
    let most = (last - player.steps_done()).saturating_sub(1) / period_steps;
    let repetitions = last_true(most, |count| player.has_ahead((count - 1) * period_steps, period));
    player.skip(repetitions * period_steps);
    Ok(Totals::default().plus(repetitions as f64, one_period))
}

/// The last number from 1 to `most` for which `holds` does, or 0. It is taken to hold for all before that.
fn last_true(most: u64, mut holds: impl FnMut(u64) -> bool) -> u64 {
    if most == 0 || holds(most) {
        return most;
    }
    let mut known_true = 0;
    let mut known_false = most;
    while known_false - known_true > 1 {
        let middle = known_true.midpoint(known_false);
        if holds(middle) {
            known_true = middle;
        } else {
            known_false = middle;
        }
    }
    known_true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_period_need_not_divide_the_length() {
        let periods = ["", "aaaa", "aabaabaa", "abcabd"].map(|it| shortest_period(it.as_bytes()));
        assert_eq!(periods, [0, 1, 3, 6]);
    }
}
