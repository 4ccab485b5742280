//! Groups of nodes that leave the fleet to work alone, and come back.
//!
//! A group is a fleet that holds only some nodes, as that of an MPI rank is.

use std::collections::BTreeMap;
use std::ops::Range;

use manynode_base::Result;
use manynode_comm::{State, StateKind};
use manynode_kernels::{Guard, Rows, Storage, Waiting};

use super::{Fleet, INNER, Order};

/// A fleet while its groups are away. Each finds the state as it was when the first one left.
pub(crate) struct Outing<'a> {
    fleet: &'a mut Fleet,
    /// The buffers that groups have made, and those that all nodes share.
    new_state: BTreeMap<String, Rows>,
    /// Each group's guard, after its first row.
    guards: Vec<(usize, Guard)>,
}

/// All that groups change of a fleet. Waiting rows are not copied for it.
pub(crate) struct Backup {
    params: Rows,
    buffers: Rows,
    state: State,
    guard: Guard,
}

impl<'a> Outing<'a> {
    pub(crate) fn of(fleet: &'a mut Fleet) -> Self {
        Self { fleet, new_state: BTreeMap::new(), guards: Vec::new() }
    }

    /// The group of these rows. Those that wait still do, until it is [`brought`](Fleet::brought).
    pub(crate) fn group(&self, rows: Range<usize>) -> Result<Fleet> {
        let fleet = &*self.fleet;
        let first_node = fleet.first_node + rows.start;
        let mut state = fleet.state.emptied_for(first_node..first_node + rows.len());
        // Gradients follow from the weights alone.
        for (name, buffer) in fleet.state.iter().filter(|_| fleet.order != Order::Steps) {
            let is_own = fleet.has_row_for_each(name, buffer);
            state.put(name, if is_own { buffer.part(rows.clone())? } else { buffer.clone() });
        }
        let gradients = match fleet.params.waiting() {
            Some(_) => Rows::without_values(rows.len(), fleet.params.width())?,
            None => fleet.gradients.part(rows.clone())?,
        };
        Ok(Fleet {
            params: fleet.params.part(rows.clone())?,
            gradients,
            state,
            buffers: fleet.buffers.part(rows.clone())?,
            losses: fleet.losses.part(rows.clone())?,
            guard: fleet.guard.part(rows)?,
            first_node,
            layout: fleet.layout.clone(),
            timed_layout: fleet.timed_layout.clone(),
            inner: fleet.inner.clone(),
            shard_sizes: fleet.shard_sizes.clone(),
            batch_weights: fleet.batch_weights.clone(),
            terms: fleet.terms.clone(),
            roster: fleet.roster.clone(),
            outer_updates: Vec::new(),
            backlog: Vec::new(),
            ..*fleet
        })
    }

    /// Takes back a group, whose rows wait again if the fleet's do.
    pub(crate) fn welcome(&mut self, mut group: Fleet) -> Result<()> {
        let nodes = group.local_nodes();
        let first_row = nodes.start - self.fleet.first_node;
        let fleet = &mut *self.fleet;
        fleet.terms[nodes.clone()].copy_from_slice(&group.terms[nodes]);
        fleet.losses.store(first_row, &group.losses)?;
        fleet.buffers.store(first_row, &group.buffers)?;
        if fleet.gradients.has_values() {
            fleet.gradients.store(first_row, &group.gradients)?;
        }
        if fleet.order == Order::Steps {
            return Ok(());
        }
        self.welcome_model(&mut group, first_row)?;
        self.guards.push((first_row, group.guard));
        Ok(())
    }

    /// Gives all nodes the weights and optimizer of a group of one.
    pub(crate) fn welcome_as_all(&mut self, mut replica: Fleet, waiting: &Waiting) -> Result<()> {
        let rows = self.fleet.params.rows();
        replica.move_model(|row| row.repeated(rows, waiting))?;
        self.welcome_model(&mut replica, 0)
    }

    fn welcome_model(&mut self, group: &mut Fleet, first_row: usize) -> Result<()> {
        let Self { fleet, new_state, .. } = self;
        fleet.params.store(first_row, &group.params)?;
        for (name, buffer) in group.state.clear() {
            let is_own = match fleet.state.get(&name) {
                Ok(whole) => fleet.has_row_for_each(&name, whole),
                Err(_) => group.has_row_for_each(&name, &buffer),
            };
            if !is_own {
                new_state.insert(name, buffer);
            } else if let Ok(whole) = fleet.state.get_mut(&name) {
                whole.store(first_row, &buffer)?;
            } else if let Some(whole) = new_state.get_mut(&name) {
                whole.store(first_row, &buffer)?;
            } else {
                let mut whole = fleet.params.zeros_shaped(fleet.params.rows(), buffer.width())?;
                whole.store(first_row, &buffer)?;
                new_state.insert(name, whole);
            }
        }
        Ok(())
    }

    /// The fleet, for what is no group's own.
    pub(crate) fn fleet(&mut self) -> &mut Fleet {
        self.fleet
    }

    /// Once all groups are back.
    pub(crate) fn end(self) -> Result<()> {
        for (name, buffer) in self.new_state {
            self.fleet.state.put(&name, buffer);
        }
        Ok(self.fleet.guard.join(&self.guards)?)
    }
}

impl Fleet {
    /// The group with its weights and optimizer on the device. A strategy's own state stays where
    /// it is, since local steps seldom use it.
    pub(crate) fn brought(mut self) -> Result<Self> {
        let rows = self.params.rows();
        self.move_model(|buffer| buffer.fetch(0..rows))?;
        Ok(self)
    }

    /// Gives a group that has been brought its gradient rows, which only one at work needs.
    pub(crate) fn make_gradients(&mut self) -> Result<()> {
        self.gradients = self.params.zeros_like(self.params.rows())?;
        Ok(())
    }

    /// The group with what it has changed `waiting`, and nothing large on the device.
    pub(crate) fn sent_to(mut self, waiting: &Waiting) -> Result<Self> {
        let nothing = Rows::without_values(self.params.rows(), self.params.width())?;
        let gradients = std::mem::replace(&mut self.gradients, nothing.clone());
        if self.order == Order::Steps {
            self.params = nothing;
            self.gradients = waiting.admit(&gradients)?;
        } else {
            drop(gradients);
            self.move_model(|rows| waiting.admit(&rows))?;
        }
        Ok(self)
    }

    fn move_model(
        &mut self,
        mut moved: impl FnMut(Rows) -> manynode_kernels::Result<Rows>,
    ) -> Result<()> {
        for (name, mut buffer) in self.state.clear() {
            if name.starts_with(INNER) && self.has_row_for_each(&name, &buffer) {
                buffer = moved(buffer)?;
            }
            self.state.put(&name, buffer);
        }
        let nothing = Rows::without_values(1, 0)?;
        self.params = moved(std::mem::replace(&mut self.params, nothing))?;
        Ok(())
    }

    /// Lets a group of one row stand for another node.
    pub(crate) fn stand_for(&mut self, node: usize) {
        self.first_node = node;
    }

    pub(crate) fn backup(&self) -> Backup {
        Backup {
            params: self.params.clone(),
            buffers: self.buffers.clone(),
            state: self.state.clone(),
            guard: self.guard.clone(),
        }
    }

    pub(crate) fn go_back_to(&mut self, backup: Backup) {
        Backup {
            params: self.params,
            buffers: self.buffers,
            state: self.state,
            guard: self.guard,
        } = backup;
    }

    fn has_row_for_each(&self, name: &str, buffer: &Rows) -> bool {
        self.state.kind(name) != Some(StateKind::Shared) && buffer.rows() == self.params.rows()
    }
}
