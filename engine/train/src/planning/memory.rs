//! Finds the memory that a strategy takes, by letting it exchange on rows without values.

use std::sync::Arc;

use manynode_base::Result;
use manynode_cluster::Cluster;
use manynode_comm::StateKind;
use manynode_kernels::Storage;

use super::Plan;
use super::rehearsal::Rehearsal;
use crate::fleet::INNER;
use crate::memory::StrategyMemory;
use crate::strategy::Server;
use crate::{Fleet, Layout, Optimizer, Placement, Strategy, panics};

/// The most steps that are searched for the next exchange.
pub(super) const HORIZON: u64 = 1 << 20;
/// The most times that every part of a strategy exchanges, should its state keep growing.
const MOST_ROUNDS: usize = 1 << 12;

/// What `strategy` keeps and copies on `nodes` nodes. Of one that fails on rows without values, it is as
/// much as it had until then; whoever runs it next reports the error.
pub fn strategy_memory(
    strategy: &dyn Strategy,
    nodes: usize,
    layout: &Layout,
    optimizer: Arc<dyn Optimizer>,
) -> StrategyMemory {
    let plan = Plan::new(&[], nodes, 1, Cluster::default()).layout(layout);
    let plan = plan.optimizer(optimizer, Placement::Device);
    // A strategy that was only ever meant for training may unwrap the values that it reads.
    panics::catch(|| measure(&plan, strategy)).unwrap_or_default()
}

fn measure(plan: &Plan, strategy: &dyn Strategy) -> Result<StrategyMemory> {
    let mut run = Rehearsal::new(plan, strategy, None)?;
    let mut has_ending = strategy.is_asynchronous();
    drop(match Server::of(strategy) {
        Some(server) => serve_once(&mut run, server),
        None => exchange_until_steady(&mut run, &mut has_ending),
    });
    let fleet = &run.fleet;
    let width = plan.layout.width();
    let mut shared = 0;
    let mut temporaries = fleet.params.most_other_values_held().unwrap_or(0) as usize;
    let mut of_optimizer = 0;
    // The weights and gradients, and shared buffers that happen to have a row for each node.
    let mut counted_elsewhere = 2 * width;
    for (name, kind) in fleet.state_kinds()? {
        let rows = fleet.state.get(&name)?;
        if kind == StateKind::Shared {
            shared += rows.rows() * rows.width();
            if rows.rows() == plan.nodes {
                counted_elsewhere += rows.width();
            } else {
                temporaries = temporaries.saturating_sub(rows.rows() * rows.width());
            }
        } else if name.starts_with(INNER) {
            of_optimizer += rows.width();
        }
    }
    // Moments that the strategy has added to the optimizer are its own.
    let moments =
        of_optimizer.saturating_sub(plan.optimizer.needs(width, Some(&plan.layout)).state);
    counted_elsewhere += of_optimizer - moments;
    let held = fleet.params.most_columns_held().unwrap_or(0);
    Ok(StrategyMemory {
        per_node: held.saturating_sub(counted_elsewhere),
        moments,
        shared,
        temporaries,
        has_ending,
    })
}

/// State is made when it is first used, so this goes on until two rounds have added none.
fn exchange_until_steady(run: &mut Rehearsal, is_ever_under_way: &mut bool) -> Result<()> {
    let buffers = |fleet: &Fleet| fleet.state.iter().count();
    let mut most_buffers = 0;
    let mut steady_rounds = 0;
    for _ in 0..MOST_ROUNDS {
        let mut ahead = run.steps_done() + 1..run.steps_done() + HORIZON;
        let Some(last) = run.strategy.all_exchanged_by(ahead.clone()) else { break };
        let earlier =
            ahead.find(|&step| run.strategy.exchanges_after(step)).filter(|&it| it < last);
        for step in earlier.into_iter().chain([last]) {
            run.fleet.step = step - 1;
            run.try_step()?;
            *is_ever_under_way |= !run.network.timing.clock.names_in_flight().is_empty();
        }
        steady_rounds = if buffers(&run.fleet) > most_buffers { 0 } else { steady_rounds + 1 };
        most_buffers = most_buffers.max(buffers(&run.fleet));
        if steady_rounds == 2 {
            break;
        }
    }
    Ok(())
}

/// Takes a step, and lets the first node bring all of the model to the server and back.
fn serve_once(run: &mut Rehearsal, server: Server) -> Result<()> {
    run.try_step()?;
    let fleet = &mut run.fleet;
    match server {
        Server::Asynchronous(server) => {
            server.receive(fleet, 0, 1)?;
            server.reply(fleet, 0)
        }
        Server::Syncer(syncer) => {
            let mut steps = vec![0; fleet.nodes()];
            steps[0] = 1;
            (0..syncer.fragment_widths(&fleet.layout).len()).try_for_each(|fragment| {
                syncer.upload(fleet, fragment, &[0])?;
                syncer.merge(fleet, fragment, &steps, 1)?;
                syncer.download(fleet, fragment, &[0])
            })
        }
    }
}
