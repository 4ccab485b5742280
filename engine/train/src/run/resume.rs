//! What a run puts into a checkpoint, and how it takes it out again.

use std::collections::BTreeMap;

use manynode_base::{Error, Result, listener, require};
use manynode_comm::StateKind;
use manynode_kernels::Rows;
use manynode_store::{Checkpoints, History, Resumed, Snapshot, Stored};

use super::Run;
use super::resized_rows::ResizedRows;
use crate::fleet::INNER;
use crate::roster::Roster;
use crate::step::{Passes, Timetable};
use crate::{Model, Record, workflow};

const STATE_PREFIX: &str = "state.";
const LR_FACTOR: &str = "lr_factor";
const DISTANCE: &str = "distance_before_exchange";

impl<M: Model> Run<M> {
    /// Saves checkpoints to a folder that has none yet.
    pub fn checkpoint_to(&mut self, checkpoints: Checkpoints) -> Result<()> {
        if !checkpoints.steps().is_empty() {
            return Err(Error::input(
                checkpoints.folder(),
                "holds checkpoints already; resume from them, or clear it",
            ));
        }
        self.resume_from(checkpoints).map(drop)
    }

    /// Goes on from the newest whole checkpoint in the folder, if it has any, and saves there.
    ///
    /// The run must have been set up as the first one was, on any device. On the same device it
    /// then gives the same bits as if it had never stopped. Only under
    /// [`Checkpoints::resizable`] may it have other nodes.
    pub fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed> {
        let (checkpoints, resumed) = workflow::resume(self, checkpoints)?;
        self.checkpoints = Some(checkpoints);
        self.saved_step = self.fleet.step;
        Ok(resumed)
    }

    /// A run that is made longer forgets the record of an ending that it now does not have.
    pub(super) fn restore_history(&mut self, mut history: History) {
        let is_of_ending = history.last("step") == Some(self.fleet.step as f64)
            && history.last("sim_seconds").is_some_and(|time| time > self.sim_seconds());
        if is_of_ending && self.fleet.step < self.steps && self.fleet.roster.work.is_counted() {
            history.pop();
        }
        self.history = (0..history.len()).map(|row| Record::from_history(&history, row)).collect();
        self.history_table = history;
    }

    /// Refuses a length that leaves no step to take, and warns of one that changes the schedule's past.
    pub(super) fn check_new_length(&self, stored: &Stored) -> Result<Option<String>> {
        let steps = self.quota.steps;
        let taken = stored.step();
        if let Some(from) = self.other_nodes_of(stored) {
            if self.steps <= taken {
                let problem = format!(
                    "cannot change after the run's last step, {taken}; make it longer too, as with `--steps`"
                );
                return Err(Error::setting("nodes", problem));
            }
            let to = self.population().sizes.len();
            listener::note(format!("going from {from} nodes to {to} after step {taken}"));
            // Other nodes need other steps for the same work, which the schedule follows.
            if self.quota.work.is_some() {
                return Ok(None);
            }
        }
        let Some(planned) = stored.planned_steps().filter(|&planned| planned != steps) else {
            return Ok(None);
        };
        require(self.steps > taken, "steps", format!("above the {taken} already taken"), steps)?;
        // No decay has a level stretch, so the last step shows whether any differs.
        let factor = |total| self.settings.schedule.factor(taken.saturating_sub(1), total);
        let was = factor(planned);
        let would_be = factor(steps);
        Ok((was != would_be).then(|| {
            format!(
                "going from {planned} steps to {steps} changes the schedule's past: step {taken} had {was:.3} times the learning rate, and would have had {would_be:.3}. The run goes on with the new schedule, so it will differ from one that had {steps} steps from the start"
            )
        }))
    }

    pub(super) fn pinned_settings(&self) -> BTreeMap<String, String> {
        let checksum = |words: Vec<usize>| {
            let words: Vec<_> = words.into_iter().map(|word| word as u64).collect();
            format!("{:08x}", crc32fast::hash(bytemuck::cast_slice(&words)))
        };
        let spans = self.fleet.layout.spans().iter().chain(self.workers.blueprint.buffers.spans());
        let shapes = spans.flat_map(|span| span.dims.iter().copied().chain([0]));
        let own = [
            ("nodes", self.population().sizes.len().to_string()),
            ("steps", self.quota.steps.to_string()),
            ("seed", self.settings.seed.to_string()),
            ("data.batch_size", self.population().batches.to_string()),
            ("checksum of the model's shapes", checksum(shapes.collect())),
            ("checksum of the data's shard sizes", checksum(self.population().sizes.clone())),
        ];
        own.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub(super) fn require_same_on_all_ranks(&self) -> Result<()> {
        if self.network.world.is_alone() {
            return Ok(());
        }
        let mut identity = self.pinned_settings();
        let weights = self.fleet.params.read(0..1)?;
        let cluster = serde_json::to_vec(&self.settings.cluster).unwrap_or_default();
        for (name, bytes) in
            [("initial weights", bytemuck::cast_slice(&weights)), ("cluster", &cluster[..])]
        {
            identity.insert(
                format!("checksum of the {name}"),
                format!("{:08x}", crc32fast::hash(bytes)),
            );
        }
        let intervals =
            [("log.every", self.settings.log_every), ("eval.every", self.settings.eval_every)];
        identity.extend(intervals.map(|(key, steps)| (key.into(), steps.to_string())));
        self.network.world.require_same(&identity)
    }

    /// Writes a checkpoint, unless this step has one, or the run has no folder for it.
    pub(super) fn save(&mut self, checkpoints: Option<&Checkpoints>, is_last: bool) -> Result<()> {
        if let Some(checkpoints) = checkpoints.filter(|_| self.saved_step != self.fleet.step) {
            let mut snapshot = self.before_ending.take().map_or_else(|| self.snapshot(), Ok)?;
            snapshot.history(&self.history_table);
            if is_last {
                snapshot.save(checkpoints, self.fleet.step)?;
            } else {
                snapshot.save_in_passing(checkpoints, self.fleet.step)?;
            }
            self.saved_step = self.fleet.step;
        }
        Ok(())
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        let fleet = &self.fleet;
        let mut snapshot = Snapshot::default();
        self.status()?;
        self.require_finite_weights()?;

        let (status, norms) = fleet.guard.save()?;
        snapshot.doubles("guard", status.into_iter().map(f64::from).collect());
        snapshot.doubles(
            "norms",
            self.network.world.gather(&norms)?.concat().into_iter().map(f64::from).collect(),
        );
        let own =
            [("params", &fleet.params), ("buffers", &fleet.buffers), ("losses", &fleet.losses)];
        for (name, rows) in own {
            snapshot.rows_of_nodes(name, rows, fleet.nodes())?;
        }
        for (name, rows) in fleet.state.iter() {
            let rows = self.network.settled(name, rows)?;
            snapshot.rows_of_nodes(&format!("{STATE_PREFIX}{name}"), &rows, fleet.nodes())?;
        }
        snapshot.value("fleet_step", &fleet.step);
        snapshot.value(LR_FACTOR, &fleet.lr_factor);
        snapshot.value("roster", &fleet.roster);
        snapshot.value(DISTANCE, &self.distance_before_exchange);
        self.save_cohort(&mut snapshot);
        self.save_resizes(&mut snapshot);
        snapshot.network(&self.network);
        Ok(snapshot)
    }

    pub(super) fn restore(&mut self, stored: &Stored) -> Result<()> {
        self.require_saved_cohort(stored)?;
        let roster: Roster = stored.value("roster")?;
        let step: u64 = stored.value("fleet_step")?;
        let is_resized = self.other_nodes_of(stored).is_some();
        if !is_resized {
            stored.restore_network(&mut self.network)?;
        }
        self.timetable = Timetable::default();
        // Older checkpoints have none.
        self.distance_before_exchange = stored.value(DISTANCE).ok();
        self.restore_rows(stored, roster.nodes.len())?;
        self.fleet.step = step;
        self.fleet.roster = roster;
        self.restore_resizes(stored)?;
        let fleet = &mut self.fleet;
        let scheduled = self.settings.schedule.factor(step.saturating_sub(1), self.quota.steps);
        fleet.lr_factor = stored.value(LR_FACTOR).unwrap_or(scheduled);
        self.network.timing.is_live =
            fleet.roster.nodes.iter().map(|node| node.down_until.is_none()).collect();
        self.workers.seat_clients(&mut self.fleet);
        self.has_ended = false;
        self.steps = self.last_step()?;
        Ok(())
    }

    /// Takes the buffers of a checkpoint that holds so many nodes.
    fn restore_rows(&mut self, stored: &Stored, stored_nodes: usize) -> Result<()> {
        let fleet = &mut self.fleet;
        let nodes = fleet.nodes();
        let local = fleet.local_nodes();
        let floats = |name| {
            Ok::<_, Error>(Vec::from_iter(stored.doubles(name)?.into_iter().map(|it| it as f32)))
        };
        let mut norms = floats("norms")?;
        norms.resize(nodes, 0.0);
        fleet.guard.restore(&floats("guard")?, &norms[local.clone()])?;

        let resized = ResizedRows { stored, stored_nodes, nodes, local, world: fleet.world };
        let resized = (stored_nodes != nodes).then_some(&resized);
        let read = |name: &str, kind, fresh, like: &Rows| match resized {
            Some(resized) => resized.read(name, kind, fresh, like),
            None => stored.rows_of_nodes(name, nodes, fresh, like),
        };
        for (name, rows) in [
            ("params", &mut fleet.params),
            ("buffers", &mut fleet.buffers),
            ("losses", &mut fleet.losses),
        ] {
            let like = rows.zeros_like(1)?;
            // Lending the buffer out lets it be written in place.
            let lent = std::mem::replace(rows, like.clone());
            *rows = read(name, Some(StateKind::PerNode), Some(lent), &like)?;
        }

        let mut fresh = fleet.state.clear();
        let host = fleet.inner.host(&fleet.params)?;
        for name in stored.names(STATE_PREFIX)? {
            let like = host.as_ref().filter(|_| name.starts_with(INNER)).unwrap_or(&fleet.params);
            let started = fresh.remove(&name);
            let is_from_start = started.is_some();
            let stored_name = format!("{STATE_PREFIX}{name}");
            let rows = match resized.zip(fleet.inner.sharded_columns(&name)) {
                Some((resized, columns)) => resized.read_shards(&stored_name, columns, like)?,
                None => read(&stored_name, fleet.state.kind(&name), started, like)?,
            };
            if is_from_start {
                fleet.state.put(&name, rows);
            } else {
                fleet.put_saved_state(&name, rows)?;
            }
        }
        Ok(())
    }
}
