//! The time to the target loss, had the links been slower or faster.

use manynode_base::Result;
use manynode_cluster::with_uniform_bandwidth;
use manynode_figures::plots::Line;
use manynode_train::{Cluster, Ledger};
use rayon::prelude::*;

use super::saved::{Mean, Point};
use super::{Group, Report, Saved};

/// From 100 kbit/s to 100 Gbit/s, with four to a decade, in bytes per second.
pub(super) fn bandwidths() -> Vec<f64> {
    (0..=24).map(|at| 1e5 / 8.0 * 10f64.powf(f64::from(at) / 4.0)).collect()
}

impl Report {
    /// A line for each of `groups` that can be timed again, whose style is its index, and for the others why they cannot.
    pub(super) fn against_bandwidth<'a>(
        &self,
        groups: impl IntoIterator<Item = &'a Group>,
    ) -> (Vec<Line>, Vec<String>) {
        let mut lines = Vec::new();
        let mut reasons = Vec::new();
        for (style, group) in groups.into_iter().enumerate() {
            let runs: Vec<_> = group.sound().collect();
            match runs
                .par_iter()
                .map(|run| self.times_to_target(run))
                .collect::<std::result::Result<Vec<_>, _>>()
            {
                Ok(runs) if runs.is_empty() => {}
                Ok(runs) => {
                    let point = |(at, bandwidth)| {
                        super::curves::band(runs.iter().map(|times| [bandwidth, times[at]]))
                    };
                    lines.push(Line {
                        label: group.label.clone(),
                        style,
                        points: bandwidths().into_iter().enumerate().map(point).collect(),
                    });
                }
                Err(why) => reasons.push(format!("{} is left out: {why}.", group.label)),
            }
        }
        (lines, reasons)
    }

    /// The first model that reaches the target may need a collection, and so come after one that needs none.
    fn times_to_target(&self, run: &Saved) -> std::result::Result<Vec<f64>, String> {
        let ledger = run.ledger()?;
        let reaching = || self.target.into_iter().flat_map(|it| self.measure.reaching(it, run));
        let first = reaching().next().ok_or("it does not reach the target")?;
        let times_to =
            |point| times_to(point, &ledger, run.cluster(&ledger)).map_err(|it| it.to_string());
        let times = times_to(first)?;
        match reaching().find(|point| point.mean == Mean::Held).filter(|it| it.step > first.step) {
            Some(held) => {
                Ok(times_to(held)?.into_iter().zip(times).map(|(a, b)| a.min(b)).collect())
            }
            None => Ok(times),
        }
    }
}

/// When the cluster would hold the model of `point`, at each of the [`bandwidths`].
fn times_to(point: &Point, ledger: &Ledger, cluster: &Cluster) -> Result<Vec<f64>> {
    let time = |bandwidth: f64| {
        let cluster = with_uniform_bandwidth(cluster.clone(), bandwidth);
        let retimed = ledger.retime(&cluster, &[point.step as u64])?;
        Ok(retimed.totals[0].0 + point.mean.cost(retimed.collections[0]).seconds)
    };
    let bandwidths = bandwidths();
    let mut times = vec![0.0; bandwidths.len()];
    for end in [0, bandwidths.len() - 1] {
        times[end] = time(bandwidths[end])?;
    }
    fill(&bandwidths, &mut times, &time).map(|()| times)
}

/// Another group that would be quicker beyond some bandwidth.
pub(super) struct Crossing<'a> {
    pub(super) rival: &'a Line,
    pub(super) bandwidth: f64,
    /// Whether all its seeds are ahead of all the leader's somewhere.
    pub(super) is_clear: bool,
}

/// The first of `rivals` to overtake `leader` as the bandwidth falls from `present`, or as it rises.
pub(super) fn nearest_crossing<'a>(
    leader: &Line,
    rivals: &[&'a Line],
    present: f64,
    is_rising: bool,
) -> Option<Crossing<'a>> {
    let bandwidths = bandwidths();
    let mut onwards: Vec<_> =
        (0..bandwidths.len()).filter(|&at| (bandwidths[at] > present) == is_rising).collect();
    if !is_rising {
        onwards.reverse();
    }
    let crossing = |&rival: &&'a Line| {
        let lead = |at: usize| leader.points[at][1] - rival.points[at][1];
        // Rounding must not decide between equals.
        let ahead = *onwards.iter().find(|&&at| lead(at) > 1e-6 * leader.points[at][1])?;
        let before = if is_rising { ahead.checked_sub(1) } else { Some(ahead + 1) };
        let before = before.filter(|&at| at < bandwidths.len() && lead(at) <= 0.0);
        // Between two points, both times are about linear in 1 / bandwidth.
        let bandwidth = before.map_or(bandwidths[ahead], |before| {
            let share = lead(before) / (lead(before) - lead(ahead));
            1.0 / ((1.0 - share) / bandwidths[before] + share / bandwidths[ahead])
        });
        let is_clear = onwards.iter().any(|&at| rival.points[at][3] < leader.points[at][2]);
        Some(Crossing { rival, bandwidth, is_clear })
    };
    let distance = |it: &Crossing| if is_rising { it.bandwidth } else { -it.bandwidth };
    rivals.iter().filter_map(crossing).min_by(|a, b| distance(a).total_cmp(&distance(b)))
}

/// Fills in `times` between its ends. The time is convex in 1 / bandwidth, so if one point between two
/// lies on their chord, all do, and most runs need three replays.
fn fill(bandwidths: &[f64], times: &mut [f64], time: &impl Fn(f64) -> Result<f64>) -> Result<()> {
    let last = times.len() - 1;
    let middle = times.len() / 2;
    if last < 2 {
        return Ok(());
    }
    let slope = (times[0] - times[last]) / (1.0 / bandwidths[0] - 1.0 / bandwidths[last]);
    let base = times[last];
    let chord = |at: usize| base + slope * (1.0 / bandwidths[at] - 1.0 / bandwidths[last]);
    times[middle] = time(bandwidths[middle])?;
    if (times[middle] - chord(middle)).abs() <= 1e-7 * times[middle] {
        (1..last).for_each(|at| times[at] = chord(at));
        return Ok(());
    }
    fill(&bandwidths[..=middle], &mut times[..=middle], time)?;
    fill(&bandwidths[middle..], &mut times[middle..], time)
}
