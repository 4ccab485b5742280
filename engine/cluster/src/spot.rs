//! Failures that are given in time. They are scheduled by step, so they need the time of a mean step.

use manynode_base::settings::{Quantity, Section, Time};
use manynode_base::{Result, require};
use serde::{Deserialize, Serialize};

use crate::Cluster;
use crate::checks::check_duration;

const DAY: f64 = 86_400.0;
/// That of torchft's published runs.
const USUAL_TIMEOUT: &str = "5 s";

/// In seconds, unless a name says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spot {
    /// Of each node.
    pub(crate) failures_per_day: Option<f64>,
    pub(crate) downtime: Option<f64>,
    /// Until a failure is noticed. Without it, failures are announced and hold nobody up.
    pub(crate) timeout: Option<f64>,
    /// With its share of the exchanges, and without failures.
    pub(crate) mean_step: Option<f64>,
    /// False without a timeout, and for a run that began when a step that was taken again could not fail.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) can_repeats_fail: bool,
}

impl Spot {
    /// Reads all but `downtime`, which may also be a number of steps.
    pub(crate) fn read(section: &mut Section, downtime: Option<f64>) -> Self {
        section.displaces("failures_per_day", &["failure_rate"]);
        section.displaces("failure_rate", &["failures_per_day"]);
        let failures_per_day = section.optional("failures_per_day");
        let timeout = if failures_per_day.is_some() {
            Some(section.get("failure_timeout", Quantity::<Time>::literal(USUAL_TIMEOUT)))
        } else {
            section.optional("failure_timeout")
        };
        Self { failures_per_day, downtime, ..Self::noticed_after(timeout.map(|it| it.value)) }
    }

    /// With no failures of its own.
    pub(crate) fn noticed_after(timeout: Option<f64>) -> Self {
        Self { timeout, can_repeats_fail: timeout.is_some(), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let rate = self.failures_per_day.unwrap_or(0.0);
        let key = "cluster.failures_per_day";
        require(rate.is_finite() && rate >= 0.0, key, "finite and 0 or more", rate)?;
        check_duration("cluster.downtime", self.downtime.unwrap_or(0.0))?;
        check_duration("cluster.failure_timeout", self.timeout.unwrap_or(0.0))
    }

    pub(crate) fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn has_failures(&self) -> bool {
        self.failures_per_day.is_some_and(|rate| rate > 0.0)
    }

    /// That a node fails within a step of so many seconds.
    pub(crate) fn probability(&self, step: f64) -> Option<f64> {
        let rate = self.failures_per_day.filter(|_| self.has_failures())?;
        Some(-(-rate * step / DAY).exp_m1())
    }

    /// A node that fails misses at least one step.
    pub(crate) fn downtime_steps(&self, step: f64) -> Option<u64> {
        self.downtime.map(|seconds| ((seconds / step).round() as u64).max(1))
    }
}

impl Cluster {
    /// Lets each node fail so often in a day of being up, and return after `downtime` seconds. A failure is
    /// noticed after 5 s, unless there is a [`failure_timeout`](Self::failure_timeout).
    #[must_use]
    pub fn spot_machines(self, failures_per_day: f64, downtime: f64) -> Self {
        let usual = Quantity::<Time>::literal(USUAL_TIMEOUT).value;
        let timeout = self.faults.spot.timeout.unwrap_or(usual);
        let mut cluster = self.failure_rate(0.0, 0).failure_timeout(timeout);
        cluster.faults.spot.failures_per_day = Some(failures_per_day);
        cluster.faults.spot.downtime = Some(downtime);
        cluster
    }

    /// Makes the first exchange after a failure wait so many seconds. If it is of gradients, all nodes also
    /// take that step again.
    #[must_use]
    pub fn failure_timeout(mut self, seconds: f64) -> Self {
        self.faults.spot.timeout = Some(seconds);
        self.faults.spot.can_repeats_fail = true;
        self
    }
}

/// Whether its failures are given in time, so that the clock decides at which steps they strike.
pub fn fails_in_time(cluster: &Cluster) -> bool {
    let spot = &cluster.faults.spot;
    (spot.has_failures() || spot.downtime.is_some()) && cluster.faults.strike_at_random()
}

/// Whether they are, and have yet to get their [mean step](with_mean_step).
pub fn needs_mean_step(cluster: &Cluster) -> bool {
    fails_in_time(cluster) && cluster.faults.spot.mean_step.is_none()
}

/// The same cluster, on which a step with its share of the exchanges takes these seconds if no node fails.
#[must_use]
pub fn with_mean_step(mut cluster: Cluster, seconds: f64) -> Cluster {
    cluster.faults.spot.mean_step = Some(seconds);
    cluster
}

/// The same machines, none of which fails.
#[must_use]
pub fn without_failures(cluster: Cluster) -> Cluster {
    Cluster { faults: cluster.faults.without_failures(), ..cluster }
}
