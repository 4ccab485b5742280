use std::collections::BTreeMap;

use manynode_base::settings::{Either, Quantity, Section, Setting, Settings, Time, check, no_key};
use manynode_base::{Key, Result, require, settings};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::Cluster;
use super::spot::Spot;

/// Keeps the clock finite where no step ever succeeds.
const MOST_REPEATS: f64 = 1e9;

/// A node that is down from one step until another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    node: usize,
    step: u64,
    rejoin: u64,
}

impl Failure {
    /// `node` fails before it takes `step`, which counts from 1, and never returns.
    pub fn new(node: usize, step: u64) -> Self {
        Self { node, step, rejoin: u64::MAX }
    }

    /// It returns before `step`.
    #[must_use]
    pub fn rejoin(self, step: u64) -> Self {
        Self { rejoin: step, ..self }
    }
}

impl Setting for Failure {
    fn expected() -> String {
        "a table such as { node = 1, step = 100, rejoin = 200 }, in which `rejoin` may be left out"
            .into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        let table = value.as_table().filter(|table| {
            table.keys().all(|key| ["node", "step", "rejoin"].contains(&key.as_str()))
        })?;
        Some(Self {
            node: usize::from_toml(table.get("node")?)?,
            step: u64::from_toml(table.get("step")?)?,
            rejoin: table.get("rejoin").map_or(Some(u64::MAX), u64::from_toml)?,
        })
    }

    fn to_toml(&self) -> Value {
        let entries = [("node", self.node as u64), ("step", self.step), ("rejoin", self.rejoin)];
        let given = entries.into_iter().filter(|&(_, value)| value != u64::MAX);
        Table::from_iter(given.map(|(key, value)| (key.to_owned(), value.to_toml()))).into()
    }
}

/// What a faulty node sends in place of its contribution.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Corruption {
    /// Gaussian noise, whose norm is so many times that of the contribution.
    Noise(f64),
    /// The contribution times this factor, which may be negative.
    Scaled(f64),
}

settings! {
    #[open]
    /// What makes nodes slower than planned, takes them down, or spoils what they send.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    pub(super) struct Faults {
        jitter: f64 = 0.0, check |key, it| require((0.0..=3.0).contains(&it), key, "from 0 to 3", it);
        straggler_probability: f64 = 0.0, key "straggler_rate", check check::share;
        straggler_slowdown: Option<f64> = None, check check::if_set(|key, it| {
            require((1.0..=1e6).contains(&it), key, "from 1 to a million", it)
        });
        script: Vec<Failure> = Vec::new(), read no_key;
        failure_rate: f64 = 0.0, check check::share;
        downtime: u64 = 0, read no_key;
        #[serde(default, skip_serializing_if = "Spot::is_unset")]
        pub(super) spot: Spot = Spot::default(), read no_key;
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        faulty: BTreeMap<usize, Corruption> = BTreeMap::new(), read no_key;
    }
}

impl Cluster {
    /// Multiplies each step's time by a log-normal factor with a mean of 1, whose logarithm has this
    /// deviation.
    #[must_use]
    pub fn jitter(mut self, deviation: f64) -> Self {
        self.faults.jitter = deviation;
        self
    }

    /// Makes each step of each node take `slowdown` times as long, with this probability.
    #[must_use]
    pub fn stragglers(mut self, probability: f64, slowdown: f64) -> Self {
        self.faults.straggler_probability = probability;
        self.faults.straggler_slowdown = Some(slowdown);
        self
    }

    /// Adds a failure to the script.
    #[must_use]
    pub fn failure(mut self, failure: Failure) -> Self {
        self.faults.script.push(failure);
        self
    }

    /// Lets each node fail before each step with this probability, and return `downtime` steps later;
    /// with 0, never.
    #[must_use]
    pub fn failure_rate(mut self, probability: f64, downtime: u64) -> Self {
        self.faults.failure_rate = probability;
        self.faults.downtime = downtime;
        self.faults.spot = Spot::noticed_after(self.faults.spot.timeout);
        self
    }

    /// Makes a node corrupt whatever it contributes to an exchange. Asynchronous strategies refuse that.
    #[must_use]
    pub fn faulty_node(mut self, node: usize, corruption: Corruption) -> Self {
        self.faults.faulty.insert(node, corruption);
        self
    }

    /// The nodes that corrupt what they send.
    pub fn faulty_nodes(&self) -> &BTreeMap<usize, Corruption> {
        &self.faults.faulty
    }

    /// Refuses faulty nodes, which `what` cannot have.
    pub fn require_honest(&self, what: &str) -> Result<()> {
        let count = self.faults.faulty.len();
        require(count == 0, "cluster.faulty_nodes", format!("none for {what}"), count)
    }

    /// Refuses failures, faulty nodes, a deadline and a quorum, which `what` cannot follow.
    pub fn require_steady(&self, what: &str) -> Result<()> {
        self.require_honest(what)?;
        let found = if has_failures(self) { "failures" } else { "a deadline or quorum" };
        let is_steady = !has_failures(self) && !self.closes_rounds();
        let allowed = format!("one in which every node always takes part, for {what}");
        require(is_steady, "cluster", allowed, format!("one with {found}"))
    }

    /// The time that a node takes for its step number `count`.
    pub(crate) fn step_seconds(&self, node: usize, count: u64, key: Key) -> f64 {
        let Faults { jitter, straggler_probability, .. } = &self.faults;
        let planned = self.whole_step(node);
        if !has_random_step_times(self) {
            return planned;
        }
        let key = key.at(node as u64).at(count);
        let slowdown =
            self.faults.straggler_slowdown.filter(|_| key.at(1).uniform() < *straggler_probability);
        planned * (jitter * key.normal() - jitter * jitter / 2.0).exp() * slowdown.unwrap_or(1.0)
    }

    /// How often so many nodes take a step again after a failure, since each further one spoils it anew.
    /// Those take no node down: the share of nodes that are down is the same however long steps take.
    pub(crate) fn repeats_of_step(&self, nodes: usize, key: Key) -> f64 {
        let Faults { failure_rate, spot, .. } = &self.faults;
        if !spot.can_repeats_fail || !self.faults.strike_at_random() {
            return 1.0;
        }
        let seconds = spot.timeout.unwrap_or(0.0) + spot.mean_step.unwrap_or(0.0);
        let of_node = spot.probability(seconds).unwrap_or(*failure_rate);
        let success = (1.0 - of_node).powi(nodes as i32);
        let further = (-key.uniform()).ln_1p() / (-success).ln_1p();
        1.0 + further.floor().min(MOST_REPEATS)
    }

    pub(super) fn fails_like(&self, other: &Self) -> bool {
        let plan = |faults: &Faults| {
            let Faults { script, failure_rate, downtime, spot, .. } = faults;
            let random = (*failure_rate, *downtime, spot.failures_per_day, spot.downtime);
            (script.clone(), faults.strike_at_random().then_some(random))
        };
        plan(&self.faults) == plan(&other.faults) && self.faults.faulty == other.faults.faulty
    }
}

/// The time that a node takes for a step, on average.
pub fn mean_step_seconds(cluster: &Cluster, node: usize) -> f64 {
    let Faults { straggler_probability, straggler_slowdown, .. } = cluster.faults;
    cluster.whole_step(node)
        * (1.0 + straggler_probability * (straggler_slowdown.unwrap_or(1.0) - 1.0))
}

/// Whether a step's time is drawn anew each time.
pub fn has_random_step_times(cluster: &Cluster) -> bool {
    cluster.faults.jitter != 0.0 || cluster.faults.straggler_probability != 0.0
}

/// Whether any node can fail.
pub fn has_failures(cluster: &Cluster) -> bool {
    cluster.faults.strike_at_random() || !cluster.faults.script.is_empty()
}

/// Whether one long stretch of a run has about the failures of any other.
pub fn fails_steadily(cluster: &Cluster) -> bool {
    let Faults { script, downtime, spot, .. } = &cluster.faults;
    script.is_empty() && (*downtime > 0 || spot.downtime.is_some())
}

/// If `node` fails before `step`, the step before which it returns.
pub fn fails_until(cluster: &Cluster, node: usize, step: u64, key: Key) -> Option<u64> {
    let Faults { script, failure_rate, downtime, spot, .. } = &cluster.faults;
    let step_seconds = spot.mean_step.unwrap_or_else(|| cluster.whole_step(node));
    let failure_rate = spot.probability(step_seconds).unwrap_or(*failure_rate);
    let downtime = spot.downtime_steps(step_seconds).unwrap_or(*downtime);
    let scripted =
        script.iter().filter(|it| it.node == node && (it.step..it.rejoin).contains(&step));
    let is_unlucky = key.at(node as u64).at(step).uniform() < failure_rate;
    let random =
        is_unlucky.then(|| if downtime == 0 { u64::MAX } else { step.saturating_add(downtime) });
    scripted.map(|failure| failure.rejoin).chain(random).max()
}

impl Faults {
    /// Reads the keys of the faults that strike at random.
    pub(super) fn read_rates(section: &mut Section) -> Self {
        let mut faults =
            Self { straggler_slowdown: Some(5.0), ..Self::default() }.read_settings(section);
        let mut downtime = None;
        match section.get("downtime", Either::<u64, Quantity<Time>>::First(50)) {
            Either::First(steps) => faults.downtime = steps,
            Either::Second(time) => downtime = Some(time.value),
        }
        faults.spot = Spot::read(section, downtime);
        faults
    }

    pub(super) fn strike_at_random(&self) -> bool {
        self.failure_rate > 0.0 || self.spot.has_failures()
    }

    pub(super) fn without_failures(self) -> Self {
        Self { script: Vec::new(), failure_rate: 0.0, spot: Spot::default(), ..self }
    }

    /// Reads the keys of those that strike the nodes which they name.
    pub(super) fn read_script(mut self, section: &mut Section) -> Self {
        self.script = section.get("failures", self.script);
        let Some(nodes) = section.optional::<Vec<usize>>("faulty_nodes") else { return self };
        let is_noise =
            section.choice("faulty_sends", "noise", &[("noise", true), ("scaled", false)]);
        let corruption = if is_noise {
            Corruption::Noise(section.get("faulty_scale", 100.0))
        } else {
            Corruption::Scaled(section.get("faulty_scale", -10.0))
        };
        self.faulty.extend(nodes.into_iter().map(|node| (node, corruption)));
        self
    }

    pub(super) fn is_scripted(&self) -> bool {
        !self.script.is_empty()
    }

    pub(super) fn check(&self, nodes: usize) -> Result<()> {
        self.check_settings("cluster")?;
        self.spot.check()?;
        let is_given_twice = self.failure_rate > 0.0 && self.spot.failures_per_day.is_some();
        let allowed = "0 beside `cluster.failures_per_day`";
        require(!is_given_twice, "cluster.failure_rate", allowed, self.failure_rate)?;
        for (&node, &corruption) in &self.faulty {
            let allowed = format!("from 0 to {}", nodes - 1);
            require(node < nodes, "cluster.faulty_nodes", allowed, node)?;
            let (Corruption::Noise(scale) | Corruption::Scaled(scale)) = corruption;
            require(scale.abs() <= 1e9, "cluster.faulty_scale", "from -1e9 to 1e9", scale)?;
        }
        for &Failure { node, step, rejoin } in &self.script {
            let allowed = format!("of nodes from 0 to {}", nodes - 1);
            require(node < nodes, "cluster.failures", allowed, node)?;
            let got = format!("step {step} and rejoin {rejoin}");
            let allowed = "at a step of 1 or more, and rejoin at a later one";
            require(step > 0 && rejoin > step, "cluster.failures", allowed, got)?;
        }
        Ok(())
    }
}
