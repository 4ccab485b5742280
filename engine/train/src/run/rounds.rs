//! Works off the backlog a group of nodes at a time, so that the others can wait off the device or out of
//! the cache.

use std::ops::Range;
use std::slice;
use std::sync::{Mutex, PoisonError};

use manynode_base::Result;
use manynode_kernels::{Porter, Storage, Waiting};
use rayon::prelude::*;

use super::gradients::Workers;
use crate::fleet::{Outing, Trouble, Turn};
use crate::{Communication, Fleet, Model};

/// Groups are copied one at a time, in about the time of a turn. With fewer turns than this for each
/// thread, the cache does not repay that.
const TURNS_FOR_EACH_THREAD: usize = 4;

/// The steps that nodes take by themselves, between two exchanges.
pub(super) struct LocalSteps<'a, M: Model> {
    pub(super) workers: &'a Workers<M>,
    pub(super) communication: &'a dyn Communication,
}

impl<M: Model> LocalSteps<'_, M> {
    /// Lets all nodes take `turns`.
    pub(super) fn take(&self, fleet: &mut Fleet, turns: &[Turn]) -> Result<()> {
        let is_short = turns.len() < TURNS_FOR_EACH_THREAD * rayon::current_num_threads().max(2);
        if is_short && fleet.params.waiting().is_none() {
            let present = fleet.now();
            self.take_together(fleet, turns, None)?;
            return fleet.go_to(&present);
        }
        if fleet.guard.policy().may_skip() {
            return self.take_or_skip(fleet, turns);
        }
        self.take_in_groups(fleet, turns, None)
    }

    /// A step is skipped on all nodes or on none, but a group knows only its own gradients. So the groups
    /// count on the others, and where that proves wrong, take the turns again one by one.
    fn take_or_skip(&self, fleet: &mut Fleet, turns: &[Turn]) -> Result<()> {
        let backup = fleet.backup();
        let before = fleet.guard.status()?;
        self.take_in_groups(fleet, turns, None)?;
        let after = fleet.guard.status()?;
        if after.skipped == before.skipped || before.fault.is_some() {
            return Ok(());
        }
        if turns.len() > 1 {
            fleet.go_back_to(backup);
            return turns.iter().try_for_each(|it| self.take_or_skip(fleet, slice::from_ref(it)));
        }
        if after.fault.is_some() {
            return Ok(());
        }
        let are_losses_finite = fleet.losses()?.iter().all(|loss| loss.is_finite());
        let trouble = if are_losses_finite { Trouble::Gradient } else { Trouble::Loss };
        fleet.go_back_to(backup);
        self.take_in_groups(fleet, turns, Some(trouble))
    }

    fn take_in_groups(
        &self,
        fleet: &mut Fleet,
        turns: &[Turn],
        trouble: Option<Trouble>,
    ) -> Result<()> {
        let has_work = |node| turns.iter().any(|turn| turn.concerns(node));
        self.workers.in_groups(fleet, has_work, |group| self.take_together(group, turns, trouble))
    }

    /// `trouble` is what other groups have found in these turns.
    fn take_together(
        &self,
        group: &mut Fleet,
        turns: &[Turn],
        trouble: Option<Trouble>,
    ) -> Result<()> {
        for turn in turns {
            group.go_to(turn)?;
            let statistics = group.statistics_to_revert_to();
            self.workers.compute_gradients(group, &group.local_stepping_nodes())?;
            group.inspect(statistics, trouble)?;
            self.communication.before_local_step(group)?;
            group.require_workers_of(turn)?;
            group.local_step()?;
        }
        Ok(())
    }
}

impl<M: Model> Workers<M> {
    /// Does `work` on each group in which a node `has_work`.
    pub(super) fn in_groups(
        &self,
        fleet: &mut Fleet,
        has_work: impl Fn(usize) -> bool,
        work: impl Fn(&mut Fleet) -> Result<()> + Sync,
    ) -> Result<()> {
        let first_node = fleet.local_nodes().start;
        let rows = fleet.params.rows();
        let size = self.arrangement.group_nodes;
        let groups = (0..rows).step_by(size).map(|start| start..rows.min(start + size));
        let has_work = |rows: &Range<usize>| rows.clone().any(|row| has_work(first_node + row));
        let groups = Vec::from_iter(groups.filter(has_work));

        let waiting = fleet.params.waiting().cloned();
        let buffers = fleet.state.iter().count();
        let mut outing = Outing::of(fleet);
        match (waiting, &self.porter) {
            (None, _) => side_by_side(&mut outing, &groups, self.lanes(), work)?,
            (Some(waiting), None) => one_by_one(&mut outing, &groups, &waiting, work)?,
            (Some(waiting), Some(porter)) => {
                overlapped(&mut outing, &groups, &waiting, porter, work)?;
            }
        }
        outing.end()?;
        if self.porter.is_some() && fleet.state.iter().count() > buffers {
            // Each thread has a pool of memory, and from now on the new buffers come from the porter's.
            self.device.memory_cleanup();
        }
        Ok(())
    }

    /// The groups that work at one time on the CPU.
    fn lanes(&self) -> usize {
        if self.uses_global_rng { 1 } else { rayon::current_num_threads() }
    }
}

/// Gives each core a group of its own.
fn side_by_side(
    outing: &mut Outing,
    groups: &[Range<usize>],
    lanes: usize,
    work: impl Fn(&mut Fleet) -> Result<()> + Sync,
) -> Result<()> {
    // No other job can run on a thread that holds this lock, since copies hand none to the pool.
    let shared = Mutex::new((outing, groups.iter()));
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let next_group = || {
        let (outing, groups) = &mut *lock();
        groups.next().map(|rows| outing.group(rows.clone())).transpose()
    };
    (0..lanes).into_par_iter().try_for_each(|_| {
        while let Some(mut group) = next_group()? {
            work(&mut group)?;
            lock().0.welcome(group)?;
        }
        Ok(())
    })
}

fn one_by_one(
    outing: &mut Outing,
    groups: &[Range<usize>],
    waiting: &Waiting,
    work: impl Fn(&mut Fleet) -> Result<()>,
) -> Result<()> {
    for rows in groups {
        let mut group = outing.group(rows.clone())?.brought()?;
        group.make_gradients()?;
        work(&mut group)?;
        outing.welcome(group.sent_to(waiting)?)?;
    }
    Ok(())
}

/// While one group works, the porter takes the last one away and then brings the next.
fn overlapped(
    outing: &mut Outing,
    groups: &[Range<usize>],
    waiting: &Waiting,
    porter: &Porter,
    work: impl Fn(&mut Fleet) -> Result<()>,
) -> Result<()> {
    let mut groups = groups.iter().cloned();
    let mut send_for_next = |outing: &Outing| -> Result<_> {
        let group = groups.next().map(|rows| outing.group(rows)).transpose()?;
        Ok(group.map(|group| porter.run(move || group.brought())))
    };
    let mut coming = send_for_next(outing)?;
    let mut leaving = None;
    while let Some(trip) = coming {
        let mut group = trip.wait()??;
        coming = send_for_next(outing)?;
        group.make_gradients()?;
        work(&mut group)?;
        let waiting = waiting.clone();
        if let Some(trip) = leaving.replace(porter.run(move || group.sent_to(&waiting))) {
            outing.welcome(trip.wait()??)?;
        }
    }
    leaving.map_or(Ok(()), |trip| outing.welcome(trip.wait()??))
}
