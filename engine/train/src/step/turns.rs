//! Which nodes train next within a step.

use manynode_base::Result;
use manynode_cluster::Cluster;

use super::{Arrivals, Passes, Schedule, Simulation, Timetable};
use crate::Fleet;
use crate::strategy::Server;

/// What is left of a step.
pub(super) enum Turns<'a> {
    /// The nodes wait for each other. Each has its own clock, so those with fewer `local_steps` can join
    /// later. The last turn, whose losses are logged, then has all of them.
    Together { working: Vec<usize>, local_steps: Option<Vec<u64>>, left: u64 },
    /// Each node goes on as soon as this server has replied.
    Apart(Server<'a>),
}

impl<'a> Simulation<'a> {
    /// Those of the step at hand.
    pub(super) fn turns(&mut self, passes: &impl Passes) -> Turns<'a> {
        if let Some(server) = Server::of(self.strategy) {
            return Turns::Apart(server);
        }
        let working = self.fleet.roster.working();
        self.fleet.roster.work.add(&working, 1);
        let local_steps = passes.local_steps(self.fleet.step);
        let most = |steps: &Vec<u64>| working.iter().map(|&node| steps[node]).max().unwrap_or(0);
        let left = local_steps.as_ref().map_or(1, most);
        Turns::Together { working, local_steps, left }
    }

    /// Those that follow the last step, until a server has all its work.
    pub(super) fn last_turns(&mut self) -> Option<Turns<'a>> {
        let server = Server::of(self.strategy)?;
        let arrivals = self.timetable.arrivals(server, &self.network.timing.cluster, self.fleet);
        arrivals.begin_ending(&self.fleet.roster);
        Some(Turns::Apart(server))
    }

    /// The nodes of the next turn, in rising order.
    pub(super) fn next_turn(
        &mut self,
        turns: &mut Turns,
        passes: &impl Passes,
    ) -> Result<Option<Vec<usize>>> {
        match turns {
            Turns::Apart(server) => self.serve(*server, passes.runs_strategy()),
            Turns::Together { left: 0, .. } => Ok(None),
            Turns::Together { working, local_steps, left } => {
                let mut nodes = working.clone();
                if let Some(steps) = local_steps {
                    nodes.retain(|&node| steps[node] >= *left);
                }
                *left -= 1;
                self.fleet.has_local_steps_left = *left > 0;
                Ok(Some(nodes))
            }
        }
    }

    /// Charges the messages that are due, lets the server move their values, and returns who steps next.
    fn serve(&mut self, server: Server, moves_values: bool) -> Result<Option<Vec<usize>>> {
        let Self { fleet, network, timetable, .. } = self;
        let timing = &mut network.timing;
        let arrivals = timetable.arrivals(server, &timing.cluster, fleet);
        match server {
            Server::Asynchronous(server) => {
                let messages = arrivals.deliver(&mut fleet.roster, timing);
                if moves_values {
                    messages.into_iter().try_for_each(|it| it.carry_out(server, fleet))?;
                }
            }
            Server::Syncer(syncer) => {
                let is_ending = arrivals.is_ending();
                let new =
                    || Schedule::new(syncer, &timing.cluster, fleet.nodes(), &fleet.timed_layout);
                let schedule = timetable.syncer.get_or_insert_with(new);
                let actions = if is_ending {
                    schedule.finish(&mut fleet.roster, timing)
                } else {
                    schedule.advance(&mut fleet.roster, timing)
                };
                if moves_values {
                    actions.into_iter().try_for_each(|it| it.carry_out(syncer, fleet))?;
                }
            }
        }
        let arrivals = timetable.arrivals(server, &timing.cluster, fleet);
        Ok(arrivals.next_to_step(fleet.step, &mut fleet.roster, timing))
    }
}

impl Timetable {
    fn arrivals(&mut self, server: Server, cluster: &Cluster, fleet: &Fleet) -> &mut Arrivals {
        let new = || Arrivals::new(server, cluster, fleet.nodes(), fleet.timed_layout.width());
        self.arrivals.get_or_insert_with(new)
    }
}
