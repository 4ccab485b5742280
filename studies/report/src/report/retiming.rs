//! Times finished runs again, on another cluster or for another size of model.

use std::path::Path;

use manynode_base::{Error, Result};
use manynode_figures::format::{loss, printable};
use manynode_train::{Cluster, Ledger};

use super::{Apart, Report, Saved};

/// How one run is to be timed again.
pub struct Retiming {
    /// The cluster to time it on.
    pub cluster: Cluster,
    /// The settings of that cluster, as the page should show them.
    pub settings: Vec<(String, String)>,
    /// The record of another model that it stands in for.
    pub stand_in: Option<Ledger>,
}

/// As [`retime`](Report::retime). `change` is also given each run's folder.
pub fn retime_each(
    report: Report,
    change: impl FnMut(&Path, Cluster) -> Result<Retiming>,
) -> Result<Report> {
    retime_others(report, |_| Ok(false), change)
}

/// The same for the runs other than those whose folder `is_timed` as it should be.
pub fn retime_others(
    mut report: Report,
    is_timed: impl Fn(&Path) -> Result<bool>,
    mut change: impl FnMut(&Path, Cluster) -> Result<Retiming>,
) -> Result<Report> {
    report.retime_groups(|run| {
        if run.has_failed() {
            return Ok(Some("it has failed".into()));
        }
        if is_timed(run.folder.path())? {
            return Ok(None);
        }
        let ledger = match run.ledger() {
            Ok(ledger) => ledger,
            Err(why) => return Ok(Some(why)),
        };
        let Retiming { cluster, settings, stand_in } =
            change(run.folder.path(), run.cluster(&ledger).clone())?;
        run.settings.extend(settings);
        run.replay(&ledger, stand_in, cluster).map(|()| None)
    })?;
    if report.groups.is_empty() {
        let has_plan =
            report.apart.iter().flat_map(|it| &it.group.runs).any(|it| it.whole_run.is_some());
        let key = report.params.map_or("cluster", |_| if has_plan { "--plan" } else { "--params" });
        let problem =
            format!("cannot be changed without training again: {}", report.notes.join("; "));
        return Err(Error::setting(key, problem));
    }
    // On this cluster the runs would not have fitted one budget.
    Ok(Report { is_retimed: true, shares_budget: false, ..report })
}

impl Report {
    /// Times every run again on the cluster that `change` makes of its own, without training. A run whose
    /// result depends on its timing leaves the table and the plots, and the [`notes`](Self::notes) say why; it
    /// is an error if that is so for all.
    pub fn retime(self, change: impl Fn(Cluster) -> Cluster) -> Result<Self> {
        retime_each(self, |_, cluster| {
            Ok(Retiming { cluster: change(cluster), settings: Vec::new(), stand_in: None })
        })
    }

    /// Calls `retime` for each run, which may say why it cannot be timed again. Its group is then kept
    /// apart, unless that run has failed and so gives no figure.
    pub(super) fn retime_groups(
        &mut self,
        mut retime: impl FnMut(&mut Saved) -> Result<Option<String>>,
    ) -> Result<()> {
        for mut group in std::mem::take(&mut self.groups) {
            let have_all_failed = group.runs.iter().all(Saved::has_failed);
            let mut obstacle = None;
            for run in group.runs.iter_mut().filter(|run| have_all_failed || !run.has_failed()) {
                obstacle = retime(run)?.or(obstacle);
            }
            let Some(why) = obstacle else {
                self.groups.push(group);
                continue;
            };
            self.notes.push(format!("{} cannot be timed again: {why}", group.label));
            self.apart.push(Apart { group, why });
        }
        if !self.is_target_chosen {
            self.target = self.default_target();
        }
        Ok(())
    }

    /// A sentence for each row that has left the table, with the only figure that still holds.
    pub(super) fn about_runs_apart(&self) -> Vec<String> {
        let sentence = |Apart { group, why }: &Apart| {
            let last = super::Standing::of(group, &self.measure, None).loss;
            let name = self.measure.name();
            let ends = last.map(|_| format!(" Its {name} was {}.", loss(last))).unwrap_or_default();
            printable(&format!("{} (not re-timed) is left out: {why}.{ends}", group.label))
        };
        self.apart.iter().map(sentence).collect()
    }

    /// If its runs were timed for a larger model, sentences on what was assumed and what does not carry over.
    pub fn caveats(&self) -> &[String] {
        &self.caveats
    }
}
