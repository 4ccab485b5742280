use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{BatchShares, Cluster, Collection, Event, StageLoad, collection_cost};

/// About the most numbers that a ledger holds.
const LARGEST: usize = 1 << 22;
const FORMAT: u64 = 1;

/// A run's record of steps and collectives, from which it can be timed again on another cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    format: u64,
    /// Why the run cannot be timed again; the record is then empty.
    obstacle: Option<String>,
    pub(super) cluster: Cluster,
    pub(super) nodes: usize,
    pub(super) seed: u64,
    /// Whether the nodes are drawn from a population, so that even a lone one has a server to talk to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_cohort: bool,
    /// What happens in a step, for each kind of step.
    patterns: Vec<Vec<Event>>,
    /// Each a pattern, and how many steps in a row have it.
    steps: Vec<(usize, u64)>,
    /// What happens after the last step of a run that has ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ending: Vec<Event>,
    size: usize,
    /// Whether its events say which exchanges are of gradients, as those of version 0.1.0 do not.
    #[serde(default)]
    pub(super) knows_gradients: bool,
    /// The operations of the largest batch, if they are known.
    #[serde(default)]
    pub step_flops: Option<f64>,
    /// What a pipeline would carry in a step, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage_load: Option<StageLoad>,
    /// How the nodes' batches differ, if they do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_shares: Option<BatchShares>,
    /// The trained values and running statistics of a node. Older records do not say.
    #[serde(default)]
    pub model_values: Option<usize>,
    #[serde(skip)]
    current: Vec<Event>,
    #[serde(skip)]
    index: HashMap<Vec<Event>, usize>,
}

impl Ledger {
    /// The obstacle of a run whose nodes report to a server without waiting for each other.
    pub const ASYNCHRONOUS: &str =
        "it is asynchronous, so the timing decides the order of its updates";

    pub(super) fn new(cluster: &Cluster, nodes: usize, seed: u64) -> Self {
        let obstacle = cluster
            .closes_rounds()
            .then(|| "its deadline or quorum lets the timing decide who takes part".into());
        Self {
            format: FORMAT,
            obstacle,
            cluster: cluster.clone(),
            nodes,
            seed,
            knows_gradients: true,
            ..Self::default()
        }
    }

    /// The cluster that the run had.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Gives a record that does not say how large its model is this many values.
    #[must_use]
    pub fn or_model_values(self, values: usize) -> Self {
        Self { model_values: self.model_values.or(Some(values)), ..self }
    }

    /// What the mean of all its nodes costs, unless a server holds the model or the record is damaged.
    pub fn collection_among_all(&self) -> Collection {
        let is_whole = self.nodes <= crate::MAX_NODES && self.cluster.check(self.nodes).is_ok();
        if !is_whole || self.obstacle.as_deref() == Some(Self::ASYNCHRONOUS) {
            return Collection::default();
        }
        let all = Vec::from_iter(0..self.nodes);
        collection_cost(&self.cluster, &all, self.model_values.unwrap_or(0))
    }

    /// Why the run cannot be timed again, if it cannot.
    pub fn obstacle(&self) -> Option<&str> {
        let mut events = self.patterns.iter().flatten().chain(&self.ending);
        let is_whole = (1..=crate::MAX_NODES).contains(&self.nodes)
            && events.all(|event| event.fits(self.nodes))
            && self.batch_shares.as_ref().is_none_or(|it| it.shares.len() == self.nodes)
            && self.steps.iter().all(|step| step.0 < self.patterns.len());
        let newer =
            (self.format > FORMAT).then_some("its record of collectives has a newer format");
        newer
            .or(self.obstacle.as_deref())
            .or((!is_whole).then_some("its record of collectives is damaged"))
    }

    /// Whether the run computed on during some exchange.
    pub fn has_background_exchanges(&self) -> bool {
        self.patterns.iter().flatten().any(|event| matches!(event, Event::Wait(_)))
    }

    /// Stops recording, since this run cannot be timed again.
    pub fn give_up(&mut self, why: &str) {
        self.patterns = Vec::new();
        self.steps = Vec::new();
        self.index = HashMap::new();
        self.obstacle = Some(why.into());
    }

    pub(super) fn note(&mut self, event: Event) {
        if self.obstacle.is_none() {
            self.current.push(event);
        }
    }

    /// Marks what follows the last step.
    pub fn end_run(&mut self) {
        self.ending = std::mem::take(&mut self.current);
    }

    /// Marks the end of a step.
    pub fn end_step(&mut self) {
        let events = std::mem::take(&mut self.current);
        if self.obstacle.is_some() {
            return;
        }
        // The index is not saved, and catches up after a resume.
        let known = self.index.len().min(self.patterns.len());
        self.index.extend(self.patterns[known..].iter().cloned().zip(known..));
        let pattern = self.index.get(&events).copied().unwrap_or_else(|| {
            self.size += events.iter().map(Event::size).sum::<usize>();
            self.patterns.push(events);
            self.patterns.len() - 1
        });
        match self.steps.last_mut() {
            Some((last, repeats)) if *last == pattern => *repeats += 1,
            _ => self.steps.push((pattern, 1)),
        }
        if self.size + 2 * self.steps.len() > LARGEST {
            self.give_up("its record of collectives grew too long to keep");
        }
    }

    /// The events of each step in turn, and the ending with those of the last.
    pub(super) fn replay(&self) -> impl Iterator<Item = impl Iterator<Item = &Event>> {
        let repeated = |&(pattern, repeats): &(usize, u64)| (0..repeats).map(move |_| pattern);
        let mut patterns = self.steps.iter().flat_map(repeated).peekable();
        std::iter::from_fn(move || {
            let events = &self.patterns[patterns.next()?];
            let ending = if patterns.peek().is_none() { &self.ending[..] } else { &[] };
            Some(events.iter().chain(ending))
        })
    }
}
