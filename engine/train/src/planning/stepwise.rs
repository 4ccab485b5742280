//! Plans a run in which no round can stand for another, because nodes fail or lost work is made up for.

use manynode_base::{Error, Result};
use manynode_cluster::{fails_steadily, has_failures};

use super::Plan;
use super::meter::Totals;
use super::rehearsal::Rehearsal;
use crate::strategy::Server;

/// The steps of single nodes that are played of a longer run.
const SAMPLE: u64 = 1 << 19;
/// The most that are played if no sample will do.
const MOST_PLAYED: u64 = 1 << 26;
/// A sample has at least so many rounds.
const LEAST_ROUNDS: u64 = 8;

/// How long a run is, and what it costs.
pub(super) struct Course {
    pub(super) steps: u64,
    pub(super) totals: Totals,
}

/// Plays a short run in full. Unless nodes fail by a script or for good, the start of a long run stands for
/// all of it.
pub(super) fn play(run: &mut Rehearsal) -> Result<Course> {
    let plan = run.plan;
    let Plan { cluster, quota, .. } = plan;
    let nodes = plan.nodes as u64;
    let is_sampled = !plan.keeps_ledger && (fails_steadily(cluster) || !has_failures(cluster));
    let most = if plan.keeps_ledger { u64::MAX } else { MOST_PLAYED / nodes };
    let mut rounds = 0;
    let mut last = quota.steps;
    let mut step = 0;
    while step < last {
        if step > most || (!is_sampled && last > most) {
            let problem = format!(
                "must be at most {most} in a plan with these failures, each step of which is played"
            );
            return Err(Error::setting("steps", problem));
        }
        step += 1;
        run.play_step()?;
        let ends_round = match Server::of(run.strategy) {
            Some(server) => step.is_multiple_of(server.round_steps(1.0)),
            None => run.strategy.exchanges_after(step),
        };
        if quota.work.is_some() {
            last = quota.last_step(step, run.counted_steps(), plan.nodes)?;
        }
        rounds += u64::from(ends_round);
        if is_sampled
            && ends_round
            && rounds >= LEAST_ROUNDS
            && step * nodes >= SAMPLE
            && step < last
        {
            return scaled_up(run, step);
        }
    }
    run.finish()?;
    Ok(Course { steps: step, totals: run.totals() })
}

fn scaled_up(run: &mut Rehearsal, played_steps: u64) -> Result<Course> {
    let sample = run.totals();
    let needed = |work: f64| (work / sample.counted_steps * played_steps as f64).ceil() as u64;
    let steps = run.plan.quota.work.map_or(run.plan.quota.steps, needed);
    run.finish()?;
    let totals = run.totals().plus(steps as f64 / played_steps as f64 - 1.0, sample);
    Ok(Course { steps, totals })
}
