//! Finds the keys of a comparison that change nothing in any of its runs.

use std::collections::{BTreeMap, BTreeSet};

use manynode_base::listener;
use manynode_base::settings::table::lookup;
use manynode_experiment::GRID;
use manynode_train::workflow::Summary;

use super::cases::Case;

/// Warns of a key of the file that none of the strategies has, which an override may have dropped.
pub(super) fn warn_of_unread(cases: &[Case]) {
    let given: BTreeSet<_> = cases.iter().flat_map(|case| &case.config.chosen).collect();
    for key in given.into_iter().filter(|key| key.split('.').next() != Some(GRID)) {
        if cases.iter().all(|case| lookup(&case.config.resolved, key).is_none()) {
            listener::warn(format!("`{key}` changes nothing: none of these runs has that setting"));
        }
    }
}

/// Warns of a swept key if all finished runs that differ in it alone have the same results.
pub(super) fn warn_of_equal_results(runs: &[(&Case, &Summary)]) {
    let keys: BTreeSet<_> = runs.iter().flat_map(|(case, _)| case.swept.keys()).collect();
    for key in keys {
        let mut by_other_settings = BTreeMap::<_, Vec<&Summary>>::new();
        for &(case, summary) in runs {
            let mut others = case.swept.clone();
            if others.remove(key).is_some() {
                let mut others: Vec<_> =
                    others.iter().map(|(key, it)| format!("{key}={it}")).collect();
                others.sort();
                let settings = (case.config.strategy_name, case.config.trainer.seed, others);
                by_other_settings.entry(settings).or_default().push(summary);
            }
        }
        let pairs: Vec<_> = by_other_settings.values().flat_map(|runs| runs.windows(2)).collect();
        if !pairs.is_empty() && pairs.iter().all(|pair| have_equal_results(pair[0], pair[1])) {
            listener::warn(format!(
                "`{key}` changes nothing: all its values give the same loss, bytes and time"
            ));
        }
    }
}

fn have_equal_results(first: &Summary, second: &Summary) -> bool {
    [first, second].iter().all(|run| run.status == "finished")
        && first.train_loss == second.train_loss
        && first.val_loss == second.val_loss
        && first.bytes_sent == second.bytes_sent
        && first.sim_seconds == second.sim_seconds
}
