//! How often the links let a syncer merge each fragment.

use manynode_cluster::{Messages, mean_step_seconds, message_cost};
use manynode_comm::Exchange;

use super::Plan;
use crate::Syncer;

/// A syncer's round, in steps of the fastest learner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    /// Those that its settings ask for.
    pub wanted_steps: f64,
    /// About as many as it gets.
    pub steps: f64,
    /// The learner whose link needs longest.
    pub slowest_node: usize,
}

impl Pace {
    pub(super) fn of(plan: &Plan, syncer: &dyn Syncer) -> Self {
        let Plan { cluster, layout, nodes, .. } = plan;
        let fragments = syncer.fragment_widths(layout).len() as f64;
        let interval = syncer.steps_between_calls() as f64;
        let wanted_steps = interval * fragments;
        let step_times = (0..*nodes).map(|node| mean_step_seconds(cluster, node));
        let step_seconds = step_times.fold(f64::INFINITY, f64::min).max(1e-100);
        let push = Messages::push(syncer.answer_bytes(layout.width()) as u64);
        let pull = Messages::pull(Exchange::everyone().payload(layout.width()));

        let mut pace = Self { wanted_steps, steps: wanted_steps, slowest_node: 0 };
        // A lone learner is its own syncer.
        for node in (0..*nodes).filter(|_| *nodes > 1) {
            let [up, down] =
                [push, pull].map(|it| message_cost(cluster, node, it).seconds / step_seconds);
            // Each direction carries all fragments, and a fragment must be back before it is called for.
            let steps = up.max(down).max((up + down) / fragments + interval);
            if steps > pace.steps {
                pace = Self { steps, slowest_node: node, ..pace };
            }
        }
        pace
    }
}
