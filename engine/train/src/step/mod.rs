//! One step of all nodes. Training takes it with a model, and a plan on rows without values.
//!
//! Steps are always counted and charged in order. Depending on the fleet's [`Order`], the nodes' own work
//! may go into a backlog until their values are needed.

mod arrivals;
mod failures;
mod present;
mod syncer;
mod turns;

use manynode_base::Result;
use manynode_cluster::{Event, Nodes};
use manynode_comm::{Faulty, Network};

use self::arrivals::Arrivals;
use self::present::Forecast;
pub(crate) use self::present::{counted_steps, nodes_in_time, sim_seconds};
use self::syncer::Schedule;
pub(crate) use self::syncer::real_round;
use self::turns::Turns;
use crate::strategy::is_due_now;
use crate::{Fleet, Order, Strategy};

/// A strategy at work on a fleet, which is the weights, gradients and state of all nodes.
pub(crate) struct Simulation<'a> {
    pub(crate) fleet: &'a mut Fleet,
    pub(crate) network: &'a mut Network,
    pub(crate) strategy: &'a dyn Strategy,
    pub(crate) timetable: &'a mut Timetable,
}

impl Simulation<'_> {
    /// Takes one step on every working node; under an asynchronous strategy, one for each node on
    /// average, and under local epochs a whole round.
    pub(crate) fn take_step(&mut self, passes: &mut impl Passes) -> Result<()> {
        self.fleet.step += 1;
        self.fail_and_rejoin(passes)?;
        if self.fleet.starts_round_of_clients() {
            self.catch_up(passes)?;
            passes.seat_clients(self.fleet);
            self.fleet.reset_optimizers()?;
        }
        let turns = self.turns(passes);
        self.take_turns(turns, passes)?;
        self.settle_work();
        self.advance_present()?;
        self.network.timing.ledger.end_step();
        Ok(())
    }

    /// In a turn, some nodes each train on one batch. Most steps are one turn of all nodes.
    fn take_turns(&mut self, mut turns: Turns, passes: &mut impl Passes) -> Result<()> {
        while let Some(nodes) = self.next_turn(&mut turns, passes)? {
            self.fleet.begin_turn(&nodes)?;
            self.network.timing.charge(Event::Compute(Nodes::of(&nodes)))?;
            self.take_turn(&nodes, passes)?;
            if self.fleet.is_backlog_full() {
                self.catch_up(passes)?;
            }
        }
        Ok(())
    }

    fn take_turn(&mut self, nodes: &[usize], passes: &mut impl Passes) -> Result<()> {
        let strategy = self.strategy;
        match (self.fleet.order, strategy.communication()) {
            (Order::Rounds, Some(module)) => {
                if !is_due_now(module, self.fleet) {
                    return Ok(());
                }
                self.catch_up(passes)?;
                return self.with_network(|fleet, network| module.communicate(fleet, network));
            }
            (Order::OneReplica, _) => passes.count_terms(self.fleet, nodes),
            _ => {
                // If the guard finds the gradients not finite, it undoes what the passes do to BatchNorm.
                let statistics = self.fleet.statistics_to_revert_to();
                passes.fill_gradients(self.fleet, nodes)?;
                self.fleet.inspect(statistics, None)?;
            }
        }
        if passes.runs_strategy() {
            self.with_network(|fleet, network| strategy.step(fleet, network))?;
        }
        Ok(())
    }

    /// Lets the nodes compute the turns in the backlog. It must come before any use of their values.
    pub(crate) fn catch_up(&mut self, passes: &mut impl Passes) -> Result<()> {
        if self.fleet.backlog.is_empty() {
            return Ok(());
        }
        passes.work_off_backlog(self.fleet, self.network, self.strategy)
    }

    fn with_network(
        &mut self,
        work: impl FnOnce(&mut Fleet, &mut Network) -> Result<()>,
    ) -> Result<()> {
        let Self { fleet, network, .. } = self;
        // The network spoils what the nodes of `cluster.faulty_nodes` send.
        let is_corrupted = fleet.has_faulty_nodes() && fleet.params.has_values();
        network.faulty = is_corrupted.then(|| Faulty::new(fleet.key, fleet.step));
        let result = work(fleet, network);
        network.faulty = None;
        result
    }

    /// Counts the steps that an exchange has brought to the model, and drops those of nodes that were late.
    /// Under an asynchronous strategy, they are counted as they reach the server.
    fn settle_work(&mut self) {
        if self.strategy.is_asynchronous() {
            return;
        }
        let work = &mut self.fleet.roster.work;
        self.network.timing.left_out.drain(..).for_each(|node| work.lose(node));
        if self.strategy.exchanges_after(self.fleet.step) {
            work.keep_all();
        }
    }

    /// After the last step, brings the work that is under way to the model.
    pub(crate) fn finish(&mut self, passes: &mut impl Passes) -> Result<()> {
        self.catch_up(passes)?;
        if let Some(turns) = self.last_turns() {
            self.take_turns(turns, passes)?;
        } else {
            self.strategy.finish(self.fleet, self.network)?;
            for name in self.network.timing.clock.names_in_flight() {
                self.network.timing.charge(Event::Wait(name))?;
            }
        }
        self.advance_present()?;
        self.network.timing.ledger.end_run();
        Ok(())
    }
}

/// Where gradients come from: the forward and backward passes of a model, or nowhere in a plan.
pub(crate) trait Passes {
    /// Points the nodes at the shards of the clients that work in the fleet's step.
    fn seat_clients(&mut self, fleet: &mut Fleet);

    /// Each node's batches in step number `step`, unless all have one.
    fn local_steps(&self, step: u64) -> Option<Vec<u64>>;

    /// Fills the gradients and losses of `nodes`, which are in rising order.
    fn fill_gradients(&mut self, fleet: &mut Fleet, nodes: &[usize]) -> Result<()>;

    /// Counts the terms of the losses of `nodes`, without their passes.
    fn count_terms(&self, _: &mut Fleet, _nodes: &[usize]) {}

    /// Takes the turns in the fleet's backlog, and empties it. A plan has none.
    fn work_off_backlog(&mut self, _: &mut Fleet, _: &Network, _: &dyn Strategy) -> Result<()> {
        Ok(())
    }

    /// False in a plan that only times an asynchronous strategy: the engine charges its messages itself.
    fn runs_strategy(&self) -> bool {
        true
    }
}

/// What follows from the cluster, the strategy and the seed. It is worked out when it is first needed,
/// so a checkpoint need not hold it.
#[derive(Default)]
pub(crate) struct Timetable {
    /// Who goes down before the next exchange.
    failures: Forecast,
    /// When each node reaches the server, under an asynchronous strategy.
    arrivals: Option<Arrivals>,
    /// When each fragment is merged, under a [`Syncer`](crate::Syncer).
    syncer: Option<Schedule>,
}
