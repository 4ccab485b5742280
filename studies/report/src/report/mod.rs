//! Runs side by side.

mod bandwidth;
mod by_key;
mod curves;
mod files;
mod grouping;
mod page;
mod panels;
mod ranges;
mod recommendation;
mod replay;
mod retiming;
mod rows;
mod saved;
mod sizes;
mod standing;
mod swept;
pub mod tailor;

use std::collections::BTreeSet;
use std::path::Path;

use manynode_base::{Error, Result};
use rayon::prelude::*;

use self::grouping::{grouped, without_repeats};
pub use self::retiming::Retiming;
pub use self::saved::WholeRun;
use self::saved::{Point, Saved};
pub use self::standing::Standing;
use crate::page::Figure;
use manynode_store::Folder;

/// A loss that is at most this share above the best one is close to it.
const CLOSE: f64 = 0.1;

/// The runs in some folders, grouped over seeds and ranked. It prints as a recommendation and a table.
pub struct Report {
    /// The best first.
    groups: Vec<Group>,
    /// The points of a grid that another has beaten.
    beaten: Vec<Group>,
    /// Those whose times are not comparable with the others'.
    apart: Vec<Apart>,
    /// Whether the runs were timed on another cluster than their own.
    is_retimed: bool,
    measure: Measure,
    target: Option<f64>,
    /// Whether the user gave that target.
    is_target_chosen: bool,
    /// Whether each run took the steps that fit one budget, so that only its loss counts.
    shares_budget: bool,
    /// What a reader should know about the figures.
    notes: Vec<String>,
    /// The parameters of the model that the runs were timed for, if that is not their own.
    params: Option<usize>,
    /// What does not carry over to that model.
    caveats: Vec<String>,
    /// The plots of a law that a search has fitted to the runs' sizes.
    fit: Vec<Figure>,
}

/// Runs that differ in their seed alone.
struct Group {
    label: String,
    runs: Vec<Saved>,
}

/// A group that could not be timed again.
struct Apart {
    group: Group,
    why: String,
}

/// The column that runs are ranked by.
struct Measure {
    column: String,
    more_is_better: bool,
}

impl Measure {
    fn of(runs: &[Saved]) -> Result<Self> {
        let column = |run: &Saved| match run.settings.get("command").map(String::as_str) {
            Some("evolve") => Some("centre_fitness".to_owned()),
            Some("rl") => Some("episode_return".into()),
            Some("league") => Some("nash_conv".into()),
            _ => run.summary["measure"].as_str().map(str::to_owned),
        };
        let first = runs.first().ok_or_else(|| Error::setting("report", "needs a run"))?;
        if let Some(other) = runs.iter().find(|run| column(run) != column(first)) {
            let problem = format!(
                "is another kind of run than {}, and cannot be ranked with it",
                first.folder.path().display()
            );
            return Err(Error::input(other.folder.path(), problem));
        }
        let is_validated = |run: &Saved| {
            run.summary["val_loss"].is_number()
                || run.settings.get("data.validation").is_some_and(|it| it.parse() != Ok(0.0))
        };
        let loss = if runs.iter().any(is_validated) { "val_loss" } else { "train_loss" };
        let more_is_better = runs.iter().find_map(|run| run.summary["more_is_better"].as_bool());
        let column = column(first).unwrap_or(loss.into());
        Ok(Self {
            more_is_better: more_is_better
                .unwrap_or(column.ends_with("fitness") || column.ends_with("return")),
            column,
        })
    }

    fn name(&self) -> String {
        self.column
            .replace("val_", "validation ")
            .replace("train_", "training ")
            .replace("nash_conv", "NashConv")
            .replace('_', " ")
    }

    /// The value, turned so that less is better, or back.
    fn oriented(&self, value: f64) -> f64 {
        if self.more_is_better { -value } else { value }
    }

    fn last(&self, run: &Saved) -> Option<f64> {
        run.summary[&self.column].as_f64().or_else(|| Some(run.points.last()?.measure))
    }

    fn reaching<'a>(&self, target: f64, run: &'a Saved) -> impl Iterator<Item = &'a Point> {
        run.points.iter().filter(move |point| self.oriented(point.measure) <= self.oriented(target))
    }

    /// The model that reaches the target and is there soonest. With its collection, that of an earlier step
    /// may come later.
    fn first_at<'a>(&self, target: f64, run: &'a Saved) -> Option<&'a Point> {
        self.reaching(target, run).min_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }
}

/// The runs that figures should come from: the finished ones, or if there are none, those that have not failed.
fn sound(runs: &[Saved]) -> impl Iterator<Item = &Saved> + Clone {
    let is_finished = |run: &Saved| run.status() == "finished";
    let is_any_finished = runs.iter().any(is_finished);
    runs.iter()
        .filter(move |run| if is_any_finished { is_finished(run) } else { !run.has_failed() })
}

impl Group {
    fn sound(&self) -> impl Iterator<Item = &Saved> + Clone {
        sound(&self.runs)
    }

    fn has_failure(&self) -> bool {
        self.runs.iter().any(Saved::has_failed)
    }
}

/// The folders of the runs at or below `path`, of which there must be one.
pub fn find_runs(path: &Path) -> Result<Vec<Folder>> {
    let found = saved::find(path, 3);
    if found.is_empty() { Err(Error::input(path, "holds no run")) } else { Ok(found) }
}

impl Report {
    /// Reads every run in these folders, and in the folders below them.
    pub fn of(folders: &[impl AsRef<Path>]) -> Result<Self> {
        let mut found = Vec::<Folder>::new();
        let mut seen = BTreeSet::new();
        for path in folders.iter().map(AsRef::as_ref) {
            let inside = find_runs(path)?.into_iter();
            found.extend(inside.filter(|it| seen.insert(it.path().canonicalize().ok())));
        }
        let mut runs = found.into_iter().map(Saved::open).collect::<Result<Vec<_>>>()?;
        let measure = Measure::of(&runs)?;
        runs.par_iter_mut().try_for_each(|run| {
            run.read_points(&measure.column)?;
            run.charge_what_was_free()
        })?;

        let mut notes = Vec::new();
        let runs = without_repeats(runs, &mut notes);

        let mut report = Self {
            groups: grouped(runs),
            beaten: Vec::new(),
            apart: Vec::new(),
            is_retimed: false,
            target: None,
            is_target_chosen: false,
            shares_budget: false,
            params: None,
            caveats: Vec::new(),
            fit: Vec::new(),
            measure,
            notes,
        };
        report.time_sizes_on_one_device()?;
        report.caveats = report.about_real_models();
        report.target = report.default_target();
        let rank = |group: &Group| {
            let loss =
                Standing::of(group, &report.measure, None).loss.filter(|loss| !loss.is_nan());
            (group.has_failure(), loss.map_or(f64::INFINITY, |loss| report.measure.oriented(loss)))
        };
        report
            .groups
            .sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal));
        Ok(report)
    }

    /// The best loss that more than half of the groups reach with every seed, and also all those that
    /// come close to the best one. A group that is far behind would set a target that tells nothing.
    fn default_target(&self) -> Option<f64> {
        let Self { groups, measure, .. } = self;
        let is_finished = |run: &Saved| run.status() == "finished";
        let is_any_finished = groups.iter().flat_map(|group| &group.runs).any(is_finished);
        let best_of_run = |run: &Saved| {
            let values = run.points.iter().map(|point| measure.oriented(point.measure));
            values.filter(|value| value.is_finite()).reduce(f64::min)
        };
        let best_of_group = |group: &Group| {
            let counted = group.sound().filter(|run| is_finished(run) || !is_any_finished);
            counted.filter_map(best_of_run).reduce(f64::max)
        };
        let mut bests: Vec<_> = groups.iter().filter_map(best_of_group).collect();
        bests.sort_by(f64::total_cmp);
        let best = *bests.first()?;
        let last_close = bests.iter().rposition(|it| it - best <= CLOSE * best.abs())?;
        Some(measure.oriented(bests[last_close.max(bests.len() / 2)]))
    }

    /// Sets the loss to which time and bytes are counted. By default it is the best that most runs reach.
    #[must_use]
    pub fn target_loss(self, loss: f64) -> Self {
        Self { target: Some(loss), is_target_chosen: true, shares_budget: false, ..self }
    }

    /// The rows of its table, the best first.
    pub fn standings(&self) -> Vec<Standing> {
        self.groups.iter().map(|group| Standing::of(group, &self.measure, self.target)).collect()
    }

    /// Which runs were left out as repeats, why some could not be timed again, and what a sweep could
    /// not compare with its earlier runs.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The keys whose values are not the same in all groups.
    fn differing_keys(&self) -> BTreeSet<&str> {
        let mut settings = self.groups.iter().map(|group| &group.runs[0].settings);
        let Some(first) = settings.next() else { return BTreeSet::new() };
        let mut keys = BTreeSet::new();
        for other in settings {
            let differing =
                first.keys().chain(other.keys()).filter(|&key| first.get(key) != other.get(key));
            keys.extend(differing.map(String::as_str));
        }
        keys
    }
}
