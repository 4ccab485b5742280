//! A strategy's exchanges, described without their values.

use std::fmt;
use std::sync::Arc;

use crate::{Exchange, Key};

/// The exchanges that a strategy repeats, without their values.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub(super) items: Vec<Item>,
    working: Option<ByStep<Vec<usize>>>,
}

/// One exchange of a [`Traffic`].
#[derive(Clone, Debug)]
pub struct Transfer {
    pub(super) values: usize,
    pub(super) exchange: Exchange,
    /// Whom each node hears, if it is gossip.
    pub(super) hears: Option<Vec<Vec<usize>>>,
}

/// An exchange, and when it is due.
#[derive(Clone, Debug)]
pub(super) struct Item {
    every: u64,
    /// The steps after which it is first due, and after which it never is.
    first: u64,
    last: u64,
    pub(super) overlap: Option<u64>,
    pub(super) averages_buffers: bool,
    transfer: ByStep<Transfer>,
}

/// A function of a step's number and the strategy's key.
#[derive(Clone)]
struct ByStep<T>(Arc<dyn Fn(u64, Key) -> T + Send + Sync>);

impl<T> fmt::Debug for ByStep<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("ByStep")
    }
}

impl Transfer {
    /// A reduction of `values` values.
    pub fn reduction(values: usize, exchange: Exchange) -> Self {
        Self { values, exchange, hears: None }
    }

    /// The same for [`gossip`](crate::Collectives::gossip).
    pub fn gossip(values: usize, exchange: Exchange, hears: Vec<Vec<usize>>) -> Self {
        Self { values, exchange, hears: Some(hears) }
    }
}

impl Traffic {
    /// A reduction of `values` values after every `every` steps.
    pub fn reduction(every: u64, values: usize, exchange: Exchange) -> Self {
        Self::varying(every, move |_, _| Transfer::reduction(values, exchange.clone()))
    }

    /// The same for [`gossip`](crate::Collectives::gossip).
    pub fn gossip(every: u64, values: usize, exchange: Exchange, hears: Vec<Vec<usize>>) -> Self {
        Self::varying(every, move |_, _| Transfer::gossip(values, exchange.clone(), hears.clone()))
    }

    /// An exchange after every `every` steps whose members or size change. `transfer` is given the step's
    /// number and a key, of which `key.with(purpose)` is what [`Fleet::key`](crate::Fleet::key) gives.
    pub fn varying(
        every: u64,
        transfer: impl Fn(u64, Key) -> Transfer + Send + Sync + 'static,
    ) -> Self {
        let every = every.max(1);
        let item = Item {
            every,
            first: every,
            last: u64::MAX,
            overlap: None,
            averages_buffers: false,
            transfer: ByStep(Arc::new(transfer)),
        };
        Self { items: vec![item], working: None }
    }

    /// Starts each exchange this many steps early, in the background.
    #[must_use]
    pub fn overlapping(mut self, steps: u64) -> Self {
        self.items.iter_mut().for_each(|item| item.overlap = Some(steps));
        self
    }

    /// Has each exchange due after step number `step` for the first time, and at its period from there.
    #[must_use]
    pub fn first_after(mut self, step: u64) -> Self {
        self.items.iter_mut().for_each(|item| item.first = step);
        self
    }

    /// Has no exchange due later than after step number `step`.
    #[must_use]
    pub fn until(mut self, step: u64) -> Self {
        self.items.iter_mut().for_each(|item| item.last = step);
        self
    }

    /// Follows the last exchange by [`Fleet::average_buffers`](crate::Fleet::average_buffers) among its members.
    #[must_use]
    pub fn with_buffers(mut self) -> Self {
        if let Some(item) = self.items.last_mut() {
            item.averages_buffers = true;
        }
        self
    }

    /// Only the first `nodes` nodes take steps.
    #[must_use]
    pub fn working(self, nodes: usize) -> Self {
        let count = nodes.clamp(1, crate::Rows::MAX_ROWS);
        self.sampled(move |_, _| (0..count).collect())
    }

    /// Only the nodes that `sample` lists take a step. It is given what [`varying`](Self::varying) gives,
    /// and its answer may change only after an exchange.
    #[must_use]
    pub fn sampled(self, sample: impl Fn(u64, Key) -> Vec<usize> + Send + Sync + 'static) -> Self {
        Self { working: Some(ByStep(Arc::new(sample))), ..self }
    }

    /// These exchanges, followed by those of `next`.
    #[must_use]
    pub fn and(mut self, next: Self) -> Self {
        self.items.extend(next.items);
        Self { working: self.working.or(next.working), ..self }
    }

    /// The nodes, out of `nodes`, that take step number `step`.
    pub(super) fn working_nodes(&self, nodes: usize, step: u64, key: Key) -> Vec<usize> {
        let mut working = self.working.as_ref().map_or_else(Vec::new, |it| it.0(step, key));
        working.retain(|&node| node < nodes);
        if working.is_empty() { (0..nodes).collect() } else { working }
    }

    /// The longest time between two of the same exchange.
    pub(super) fn period(&self) -> u64 {
        self.items.iter().map(|item| item.every).max().unwrap_or(1)
    }

    /// About the least steps that there are for each exchange.
    pub(super) fn spacing(&self) -> u64 {
        let shortest = self.items.iter().map(|item| item.every).min();
        shortest.map_or(1, |every| every / self.items.len() as u64).max(1)
    }

    /// The first step from `step` on after which an exchange starts or ends.
    pub(super) fn next_exchange(&self, step: u64) -> u64 {
        let next = |item: &Item| {
            let overlap = item.overlap.unwrap_or(0);
            let start = item.next_due(step.saturating_add(overlap)).map(|due| due - overlap);
            start.into_iter().chain(item.next_due(step)).min()
        };
        self.items.iter().filter_map(next).min().unwrap_or(u64::MAX)
    }

    /// The last steps of the parts of a run within which the exchanges repeat.
    pub(super) fn phase_ends(&self, steps: u64) -> Vec<u64> {
        let edges = self.items.iter().flat_map(|it| [it.first.saturating_sub(it.every), it.last]);
        let mut ends: Vec<_> = edges.filter(|edge| (1..steps).contains(edge)).collect();
        ends.push(steps);
        ends.sort_unstable();
        ends.dedup();
        ends
    }
}

impl Item {
    pub(super) fn is_due(&self, step: u64) -> bool {
        self.next_due(step) == Some(step)
    }

    /// The exchange that is due after `step`.
    pub(super) fn transfer(&self, step: u64, key: Key) -> Transfer {
        self.transfer.0(step, key)
    }

    /// The first step from `step` on after which it is due.
    fn next_due(&self, step: u64) -> Option<u64> {
        let since_first = step.saturating_sub(self.first).checked_next_multiple_of(self.every)?;
        self.first.checked_add(since_first).filter(|&due| due <= self.last)
    }
}
