//! Makes a stand-in send as little for each parameter as the real model does.
//!
//! A count such as a rank compresses a small matrix far less than a large one, and so would cost it less loss.

use manynode_base::Result;
use manynode_base::settings::SearchValues;
use manynode_base::settings::table::merge;
use manynode_experiment::Planned;
use toml::Table;

use super::candidate::Candidate;
use super::real_run::{RealRun, plan, set};
use super::rungs::Rung;

/// A stand-in may send this many times as much for each parameter as the real model.
const MOST_EXCESS: f64 = 3.0;

#[derive(Default)]
pub(super) struct Thrift {
    /// The count that was lowered, if the candidate has one, under its dotted key.
    pub(super) settings: Table,
    /// How many times as much as the real model it still sends for each parameter.
    excess: f64,
}

impl Thrift {
    pub(super) fn of(candidate: &Candidate, real: &RealRun, rung: &Rung) -> Result<Self> {
        let ranges = candidate.kind.config.ranges.iter();
        let amounts = ranges
            .filter(|(_, it)| it.sets_traffic && matches!(it.values, SearchValues::Log { .. }));
        let mut counts =
            amounts.filter_map(|(key, _)| Some((key, candidate.value(key)?.as_integer()?)));
        let Some((key, count)) = counts.next() else { return Ok(Self::default()) };

        let own = candidate.settings();
        let mut small = rung.settings();
        merge(&mut small, own.clone());
        set(&mut small, "data.vocab", rung.vocab as i64);
        let share = |it: Planned| it.estimate.bytes_sent / (it.steps as f64 * it.params as f64);
        let excess = share(plan(&real.request, small)?) / share(real.without_cluster().plan(&own)?);
        let lowered = (count as f64 / excess).round().clamp(1.0, count as f64);
        let settings = Table::from_iter([(key.clone(), (lowered as i64).into())]);
        Ok(Self { settings, excess: excess * lowered / count as f64 })
    }

    /// Why the stand-in would not show what its candidate loses.
    pub(super) fn flaw(&self) -> Option<String> {
        let excess = self.excess;
        (excess > MOST_EXCESS).then(|| {
            format!(
                "has no stand-in: a small model sends {excess:.0} times as much for each parameter"
            )
        })
    }
}
