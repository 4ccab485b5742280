//! A strategy's own account of its exchanges, and the strategy that a plan makes of that.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use manynode_base::settings::Description;
use manynode_base::{Result, require};

use crate::collectives::{Call, Tap};
use crate::{Collectives, Exchange, Fleet, Placement, Rows, Strategy};

const IN_FLIGHT: &str = "planned";

/// The exchanges that a strategy repeats, without their values.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    parts: Vec<Part>,
    working: Option<usize>,
}

/// Something that exchanges on a timing of its own.
#[derive(Clone)]
struct Part {
    strategy: Arc<dyn Strategy>,
    /// The steps by which its exchanges start early.
    overlap: Option<u64>,
}

impl Traffic {
    /// A reduction of `values` values after every `every` steps.
    pub fn reduction(every: u64, values: usize, exchange: Exchange) -> Self {
        Self::of(Repeated::new(every, values, exchange))
    }

    /// The same for [`gossip`](crate::Collectives::gossip).
    pub fn gossip(every: u64, values: usize, exchange: Exchange, hears: Vec<Vec<usize>>) -> Self {
        Self::of(Repeated { hears: Some(hears), ..Repeated::new(every, values, exchange) })
    }

    /// Whatever `strategy` exchanges when a plan runs it.
    pub fn of(strategy: impl Strategy + 'static) -> Self {
        Self { parts: vec![Part { strategy: Arc::new(strategy), overlap: None }], working: None }
    }

    /// Starts each exchange this many steps early, in the background.
    #[must_use]
    pub fn overlapping(mut self, steps: u64) -> Self {
        self.parts.iter_mut().for_each(|part| part.overlap = Some(steps));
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
        self.parts.extend(next.parts);
        Self { working: self.working.or(next.working), ..self }
    }
}

/// The strategy that does what a [`Traffic`] says.
pub(super) struct Described(pub(super) Traffic);

impl Described {
    fn rest_other_nodes(&self, fleet: &mut Fleet) {
        if let Some(count) = self.0.working {
            fleet.set_working_nodes(&Vec::from_iter(0..count.clamp(1, fleet.nodes())));
        }
    }
}

impl Strategy for Described {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.parts.iter().try_for_each(|part| part.strategy.start(fleet))?;
        self.rest_other_nodes(fleet);
        Ok(())
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.parts.iter().try_for_each(|part| part.step(fleet, network))?;
        self.rest_other_nodes(fleet);
        Ok(())
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.parts.iter().try_for_each(|part| part.strategy.finish(fleet, network))
    }

    fn exchanges_after(&self, step: u64) -> bool {
        self.0
            .parts
            .iter()
            .any(|part| part.starts_after(step) || part.strategy.exchanges_after(step))
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        self.0.parts.iter().filter_map(|part| part.strategy.all_exchanged_by(steps.clone())).max()
    }
}

impl Part {
    fn starts_after(&self, step: u64) -> bool {
        self.strategy.exchanges_after(step.saturating_add(self.overlap.unwrap_or(0)))
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let step = fleet.step;
        let Some(overlap) = self.overlap else { return self.strategy.step(fleet, network) };
        if self.starts_after(step) {
            let mut in_background = |call: &mut Call| {
                call.exchange.background.get_or_insert_with(|| IN_FLIGHT.into());
            };
            fleet.step = step.saturating_add(overlap);
            let started =
                self.strategy.step(fleet, &mut Tap { network, on_call: &mut in_background });
            fleet.step = step;
            started?;
        }
        if self.strategy.exchanges_after(step) {
            // This fails only if nothing is in flight, as when another part has just waited.
            let _ = network.wait(IN_FLIGHT);
        }
        Ok(())
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let settings = self.strategy.describe();
        let mut part = formatter.debug_struct("Part");
        part.field("settings", settings.values()).field("overlap", &self.overlap).finish()
    }
}

/// One exchange after every few steps.
struct Repeated {
    every: u64,
    values: usize,
    exchange: Exchange,
    /// Whom each node hears, if it is gossip.
    hears: Option<Vec<Vec<usize>>>,
}

impl Repeated {
    fn new(every: u64, values: usize, mut exchange: Exchange) -> Self {
        exchange.mask_size = Some(values);
        Self { every: every.max(1), values, exchange, hears: None }
    }
}

impl Strategy for Repeated {
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if !self.exchanges_after(fleet.step) {
            return Ok(());
        }
        let nodes = fleet.nodes();
        let mut rows = Rows::without_values(nodes, self.values)?;
        if let Some(hears) = &self.hears {
            let is_valid = hears.len() == nodes && hears.iter().flatten().all(|&node| node < nodes);
            require(is_valid, "strategy", "one whose gossip has a list for each node", "this one")?;
            return network.gossip(&mut rows, hears, &self.exchange);
        }
        if fleet.inner.placement == Placement::Sharded {
            return fleet.step_with_mean(network, &self.exchange);
        }
        if self.exchange.reaches_all() && self.values >= fleet.params.width() {
            fleet.note_equal_weights();
        }
        network.all_reduce(&mut rows, &self.exchange)
    }

    fn describe(&self) -> Description {
        let kind = if self.hears.is_some() { "gossip" } else { "reduction" };
        Description::new(kind).with("every", &self.every).with("values", &self.values)
    }

    fn exchanges_after(&self, step: u64) -> bool {
        step.is_multiple_of(self.every)
    }
}
