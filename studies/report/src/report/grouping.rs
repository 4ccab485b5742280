//! Which runs share a row.

use std::collections::{BTreeMap, HashMap, HashSet};

use manynode_figures::format::printable;

use super::swept::KINDS;
use super::{Group, Saved};

/// What all runs of a row have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Experiment {
    label: String,
    settings: BTreeMap<String, String>,
}

impl Experiment {
    /// It is called by the run's label, or else by its strategy.
    fn of(run: &Saved) -> Self {
        let kind = KINDS.into_iter().find_map(|key| run.settings.get(key));
        let label = run.summary["label"].as_str().or(kind.map(String::as_str)).unwrap_or("run");
        Self { label: printable(label), settings: run.settings.clone() }
    }
}

/// Of the runs that repeat one seed of one experiment, keeps the one that got furthest.
pub(super) fn without_repeats(runs: Vec<Saved>, notes: &mut Vec<String>) -> Vec<Saved> {
    let mut kept = Vec::<Saved>::new();
    let mut places = HashMap::<_, Vec<usize>>::new();
    for mut run in runs {
        let alike = places.entry((Experiment::of(&run), run.seed.clone())).or_default();
        let Some(&place) = alike.iter().find(|&&place| run.is_repeat_of(&kept[place])) else {
            alike.push(kept.len());
            kept.push(run);
            continue;
        };
        let same = &mut kept[place];
        if run.progress() > same.progress() {
            std::mem::swap(&mut run, same);
        }
        notes.push(format!(
            "{} is left out: it has the settings and seed of {}",
            run.folder.path().display(),
            same.folder.path().display()
        ));
    }
    kept
}

/// A group has each seed once. If others share its label, it is also called by its first run's folder.
pub(super) fn grouped(runs: Vec<Saved>) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    // The n-th run of an experiment with some seed goes to that experiment's n-th group.
    let mut repeats = HashMap::<_, usize>::new();
    let mut places = HashMap::new();
    for run in runs {
        let experiment = Experiment::of(&run);
        let repeat = repeats.entry((experiment.clone(), run.seed.clone())).or_default();
        *repeat += 1;
        let label = experiment.label.clone();
        let place = *places.entry((experiment, *repeat)).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Group { label, runs: Vec::new() });
        }
        groups[place].runs.push(run);
    }
    let mut seen = HashSet::new();
    let labels = groups.iter().map(|group| group.label.clone());
    let shared: HashSet<_> = labels.filter(|label| !seen.insert(label.clone())).collect();
    for group in groups.iter_mut().filter(|group| shared.contains(&group.label)) {
        group.label =
            printable(&format!("{} ({})", group.label, group.runs[0].folder.path().display()));
    }
    groups
}
