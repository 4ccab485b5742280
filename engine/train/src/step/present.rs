//! The simulated present.
//!
//! If nodes wait for each other, all are at the same step, but a slow one is far ahead in time. If it will
//! be late for the round or fail before it, that work is given up, and so must not move the present.

use manynode_base::Result;
use manynode_cluster::{Event, Nodes, Timing, has_failures};

use super::{Simulation, arrivals};
use crate::{Fleet, Strategy};

/// The most steps that are searched for the next exchange.
const LOOKAHEAD: u64 = 1 << 16;

/// What becomes of the nodes until the next exchange. Failures are known in advance.
#[derive(Default)]
pub(super) struct Forecast {
    /// The step after which that exchange is.
    last_step: u64,
    nodes: Vec<NodeForecast>,
}

struct NodeForecast {
    /// The last step before which it goes down; 0 if there is none.
    last_failure: u64,
    is_up_at_exchange: bool,
}

impl Simulation<'_> {
    /// Moves the present to the end of the step that was just taken.
    pub(super) fn advance_present(&mut self) -> Result<()> {
        if self.strategy.is_asynchronous() {
            let present = arrivals::present(&self.fleet.roster, &self.network.timing);
            self.network.timing.clock.reach(present);
            return Ok(());
        }
        let cluster = &self.network.timing.cluster;
        if !has_failures(cluster) && !cluster.closes_rounds() {
            return Ok(());
        }
        let step = self.fleet.step;
        if has_failures(cluster) && step > self.timetable.failures.last_step {
            self.timetable.failures = self.make_forecast();
        }
        let forecasts = &self.timetable.failures.nodes;
        let will_fail = |node: usize| forecasts.get(node).is_some_and(|it| it.last_failure > step);
        let roster = &self.fleet.roster;
        let will_return = |&node: &usize| {
            let status = &roster.nodes[node];
            let goes_down = status.down_until.is_some() || will_fail(node);
            goes_down && forecasts[node].is_up_at_exchange && !status.is_resting
        };
        let returning = (0..forecasts.len()).filter(will_return).count();
        let mut lasting = roster.working();
        // If all fail in turn, they hand their work on to those that return.
        if !lasting.iter().all(|&node| will_fail(node)) {
            lasting.retain(|&node| !will_fail(node));
        }
        self.network.timing.charge(Event::Progress { lasting: Nodes::of(&lasting), returning })
    }

    fn make_forecast(&self) -> Forecast {
        let step = self.fleet.step;
        let horizon = step.saturating_add(LOOKAHEAD);
        let last_step =
            (step..horizon).find(|&step| self.strategy.exchanges_after(step)).unwrap_or(horizon);
        let key = self.failure_key();
        let of_node = |node: usize| {
            let mut down_until = self.fleet.roster.nodes[node].down_until;
            let mut last_failure = 0;
            for step in step + 1..=last_step {
                if down_until.is_some_and(|until| until > step) {
                    continue;
                }
                let was_up = down_until.is_none();
                down_until = self.fails_until(node, step, key);
                if was_up && down_until.is_some() {
                    last_failure = step;
                }
            }
            NodeForecast { last_failure, is_up_at_exchange: down_until.is_none() }
        };
        Forecast { last_step, nodes: (0..self.fleet.nodes()).map(of_node).collect() }
    }
}

/// The live nodes whose weights hold no work from after the present.
pub(crate) fn nodes_in_time(fleet: &Fleet, timing: &Timing, strategy: &dyn Strategy) -> Vec<usize> {
    let mut nodes = fleet.live_nodes();
    if !strategy.is_asynchronous() {
        let present = timing.present();
        nodes.retain(|&node| timing.clock.now(node) <= present);
    }
    nodes
}

/// The work in the model that would be scored now, in steps of the whole fleet.
pub(crate) fn counted_steps(fleet: &Fleet, timing: &Timing, strategy: &dyn Strategy) -> f64 {
    fleet.roster.work.steps_with(&nodes_in_time(fleet, timing, strategy))
}

/// The time that the run has reached.
pub(crate) fn sim_seconds(fleet: &Fleet, timing: &Timing, strategy: &dyn Strategy) -> f64 {
    if strategy.is_asynchronous() {
        arrivals::present(&fleet.roster, timing)
    } else {
        timing.present()
    }
}
