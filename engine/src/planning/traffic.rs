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
    values: usize,
    exchange: Exchange,
    overlap: Option<u64>,
    /// Whom each node hears, if it is gossip.
    hears: Option<Vec<Vec<usize>>>,
}

impl Traffic {
    /// A reduction of `values` values after every `every` steps.
    pub fn reduction(every: u64, values: usize, exchange: Exchange) -> Self {
        Self {
            items: vec![Item { every: every.max(1), values, exchange, overlap: None, hears: None }],
            working: None,
        }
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

    /// Charges step number `step`.
    pub(super) fn charge(&self, step: u64, timing: &mut Timing) -> Result<()> {
        let nodes = timing.is_live.len();
        timing.charge(Event::Compute(Nodes::of(&Vec::from_iter(
            0..self.working.unwrap_or(nodes).clamp(1, nodes),
        ))))?;
        for Item { every, values, exchange, overlap, hears } in &self.items {
            if (step + overlap.unwrap_or(0)).is_multiple_of(*every) {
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
            if overlap.is_some() && step.is_multiple_of(*every) {
                timing.charge(Event::Wait(IN_FLIGHT.into()))?;
            }
        }
        Ok(())
    }
}
