//! Runs whose times are not simply those of their own size.

use std::collections::BTreeSet;

use manynode_base::Result;
use manynode_cluster::{fails_in_time, longest_step};
use manynode_figures::format::count;

use super::{Report, Saved};

impl Report {
    /// A sentence for each model that runs have stood in for while they trained.
    pub(super) fn about_real_models(&self) -> Vec<String> {
        let firsts = self.groups.iter().flat_map(|group| group.runs.first());
        let stand_ins =
            firsts.filter(|run| run.settings.keys().any(|key| key.starts_with("real.")));
        let sizes = stand_ins.filter_map(|run| run.stored_ledger().ok()?.model_values);
        let sentence = |params| {
            let params = count(params);
            format!(
                "Runs with `[real]` have the bytes and times of {params} parameters, and the small model's loss."
            )
        };
        BTreeSet::from_iter(sizes).into_iter().map(sentence).collect()
    }

    /// Times those runs on one device: the slowest that any of them has assumed.
    pub(super) fn time_sizes_on_one_device(&mut self) -> Result<()> {
        let runs =
            || self.groups.iter().flat_map(|group| &group.runs).filter(|run| !run.has_failed());
        let size = |run: &Saved| {
            (run.summary["params"].as_u64(), run.settings.get("data.batch_size").cloned())
        };
        let first = runs().next().map(size);
        if runs().all(|run| Some(size(run)) == first) {
            return Ok(());
        }
        let slowest = runs().filter_map(assumed_speed).fold(f64::INFINITY, f64::min);
        self.retime_groups(|run| {
            let Some(speed) = assumed_speed(run).filter(|speed| *speed > slowest * (1.0 + 1e-6))
            else {
                return Ok(None);
            };
            let ledger = match run.ledger() {
                Ok(ledger) => ledger,
                Err(why) => return Ok(Some(format!("its step must follow its size, and {why}"))),
            };
            if fails_in_time(ledger.cluster()) {
                return Ok(Some(
                    "its step must follow its size, and decides when nodes fail".into(),
                ));
            }
            let seconds = longest_step(ledger.cluster()) * speed / slowest;
            run.settings.insert(STEP_TIME.into(), format!("{seconds} s"));
            let cluster = run.cluster(&ledger).clone().step_time(seconds);
            run.replay(&ledger, None, cluster).map(|()| None)
        })
    }
}

pub(super) const STEP_TIME: &str = "cluster.step_time";

/// The operations in a second of a run whose user said nothing of them.
fn assumed_speed(run: &Saved) -> Option<f64> {
    let is_assumed = run.folder.was_chosen(STEP_TIME) == Some(false)
        && !run.settings.contains_key("cluster.accelerator");
    let ledger = is_assumed.then(|| run.stored_ledger().ok()).flatten()?;
    Some(ledger.step_flops? / longest_step(ledger.cluster()))
}
