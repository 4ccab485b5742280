//! What a comparison or a search tells its report, and a user does not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use manynode_base::Result;
use manynode_store::Folder;

pub use super::files::require_writable;
pub use super::panels::MOST_LINES;
pub use super::retiming::{retime_each, retime_others};
pub use super::rows::{Row, rows};
use super::{Group, Report, Saved, Standing, WholeRun};
use crate::page::Figure;

/// Says that all runs had the same budget, so that the best loss wins.
#[must_use]
pub fn sharing_a_budget(report: Report) -> Report {
    Report { shares_budget: true, ..report }
}

/// Keeps one of the rows whose labels have the same family: the quickest to a target that was
/// chosen, or else the one with the best loss.
#[must_use]
pub fn best_of_each(mut report: Report, families: &BTreeMap<String, String>) -> Report {
    let target = report.target.filter(|_| report.is_target_chosen);
    let seconds = |group: &Group| {
        let seconds = Standing::of(group, &report.measure, target).seconds_to_target;
        seconds.filter(|_| !group.has_failure()).unwrap_or(f64::INFINITY)
    };
    // Groups are in the order of their losses, which decides between equal times.
    let mut best = BTreeMap::<&str, &Group>::new();
    for group in &report.groups {
        let family = families.get(&group.label).unwrap_or(&group.label);
        let leader = best.entry(family).or_insert(group);
        if seconds(group) < seconds(leader) {
            *leader = group;
        }
    }
    let kept: BTreeSet<_> = best.into_values().map(|group| group.label.clone()).collect();
    report.beaten = report.groups.extract_if(.., |group| !kept.contains(&group.label)).collect();
    report.target = target.or_else(|| report.default_target());
    report
}

/// Adds to its [`notes`](Report::notes).
#[must_use]
pub fn with_notes(mut report: Report, notes: Vec<String>) -> Report {
    report.notes.extend(notes);
    report
}

/// Says that its runs are timed for a model of this many parameters.
#[must_use]
pub fn for_params(report: Report, params: usize) -> Report {
    Report { params: Some(params), ..report }
}

/// Gives each run that has not failed what `of_folder` says of the whole run that it stands in for.
pub fn with_whole_runs(
    mut report: Report,
    mut of_folder: impl FnMut(&Path) -> Result<WholeRun>,
) -> Result<Report> {
    for run in report.groups.iter_mut().flat_map(|group| &mut group.runs) {
        if !run.has_failed() && run.summary.is_object() {
            run.whole_run = Some(of_folder(run.folder.path())?);
        }
    }
    Ok(report)
}

/// Sets its [`caveats`](Report::caveats).
#[must_use]
pub fn with_caveats(report: Report, caveats: Vec<String>) -> Report {
    Report { caveats, ..report }
}

/// The finished runs of its table, if it ranks by a loss and they have at least that many sizes.
pub fn runs_of_sizes(report: &Report, least_sizes: usize) -> Option<Vec<Folder>> {
    let runs = report.groups.iter().flat_map(Group::sound);
    let runs: Vec<&Saved> = runs.filter(|run| run.status() == "finished").collect();
    let sizes = BTreeSet::from_iter(runs.iter().filter_map(|run| run.summary["params"].as_u64()));
    let is_loss = ["val_loss", "train_loss"].contains(&report.measure.column.as_str());
    let folders = runs.iter().map(|run| Folder::at(run.folder.path()));
    (is_loss && sizes.len() >= least_sizes).then(|| folders.collect())
}

/// Gives its page the plots of a law that was fitted to those.
#[must_use]
pub fn with_fit(report: Report, fit: Vec<Figure>) -> Report {
    Report { fit, ..report }
}
