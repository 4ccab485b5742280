use crate::cluster::{Event, Nodes, Timing};
use crate::{Exchange, Result};

const IN_FLIGHT: &str = "planned";

/// The exchanges that a strategy repeats, without their values. Where it draws members or positions
/// at random, one typical draw stands for all.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    items: Vec<Item>,
    working: Option<usize>,
}

#[derive(Clone, Debug)]
struct Item {
    every: u64,
    /// The steps after which it is first due, and after which it never is.
    first: u64,
    last: u64,
    values: usize,
    exchange: Exchange,
    overlap: Option<u64>,
    /// Whom each node hears, if it is gossip.
    hears: Option<Vec<Vec<usize>>>,
}

impl Traffic {
    /// A reduction of `values` values after every `every` steps.
    pub fn reduction(every: u64, values: usize, exchange: Exchange) -> Self {
        let every = every.max(1);
        let item = Item {
            every,
            first: every,
            last: u64::MAX,
            values,
            exchange,
            overlap: None,
            hears: None,
        };
        Self { items: vec![item], working: None }
    }

    /// The same for [`gossip`](crate::Collectives::gossip).
    pub fn gossip(every: u64, values: usize, exchange: Exchange, hears: Vec<Vec<usize>>) -> Self {
        let mut traffic = Self::reduction(every, values, exchange);
        traffic.items[0].hears = Some(hears);
        traffic
    }

    /// Starts each exchange this many steps early, in the background.
    #[must_use]
    pub fn overlapping(mut self, steps: u64) -> Self {
        for item in &mut self.items {
            (item.overlap, item.exchange) =
                (Some(steps), item.exchange.clone().in_background(IN_FLIGHT));
        }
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

    /// Only the first `nodes` nodes take steps.
    #[must_use]
    pub fn working(self, nodes: usize) -> Self {
        Self { working: Some(nodes), ..self }
    }

    /// These exchanges, followed by those of `next`.
    #[must_use]
    pub fn and(mut self, next: Self) -> Self {
        self.items.extend(next.items);
        Self { working: self.working.or(next.working), ..self }
    }

    /// The longest time between two of the same exchange.
    pub(super) fn period(&self) -> u64 {
        self.items.iter().map(|item| item.every).max().unwrap_or(1)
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

    /// Charges step number `step`.
    pub(super) fn charge(&self, step: u64, timing: &mut Timing) -> Result<()> {
        let nodes = timing.is_live.len();
        timing.charge(Event::Compute(Nodes::of(&Vec::from_iter(
            0..self.working.unwrap_or(nodes).clamp(1, nodes),
        ))))?;
        for Item { every, first, last, values, exchange, overlap, hears } in &self.items {
            let is_due = |step| {
                (*first..=*last).contains(&step) && u64::is_multiple_of(step - first, *every)
            };
            if is_due(step + overlap.unwrap_or(0)) {
                match hears {
                    Some(hears) => {
                        let is_valid = hears.len() == nodes
                            && hears.iter().flatten().all(|&node| node < nodes);
                        crate::require(
                            is_valid,
                            "strategy",
                            "one whose gossip has a list for each node",
                            "this one",
                        )?;
                        timing.charge_gossip(timing.audible(hears), *values, exchange)?
                    }
                    None => timing.charge_round(&timing.round(exchange)?, *values, exchange)?,
                }
            }
            if overlap.is_some() && is_due(step) {
                timing.charge(Event::Wait(IN_FLIGHT.into()))?;
            }
        }
        Ok(())
    }
}
