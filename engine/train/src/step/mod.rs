//! One step of all nodes. Training takes it with a model, and a plan on rows without values.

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
use crate::{Fleet, Strategy};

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
        self.fail_and_rejoin()?;
        if self.fleet.starts_round_of_clients() {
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
            // If the guard finds the gradients not finite, it undoes what the passes do to BatchNorm.
            let statistics = self.fleet.statistics_to_revert_to();
            passes.fill_gradients(self.fleet, &nodes)?;
            self.fleet.inspect(statistics)?;
            self.network.timing.charge(Event::Compute(Nodes::of(&nodes)))?;
            if passes.runs_strategy() {
                self.update_and_exchange()?;
            }
        }
        Ok(())
    }

    fn update_and_exchange(&mut self) -> Result<()> {
        let Self { fleet, network, strategy, .. } = self;
        // The network spoils what the nodes of `cluster.faulty_nodes` send.
        let is_corrupted = fleet.has_faulty_nodes() && fleet.params.has_values();
        network.faulty = is_corrupted.then(|| Faulty::new(fleet.key, fleet.step));
        let result = strategy.step(fleet, *network);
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
