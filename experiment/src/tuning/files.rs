//! The files of a search, besides its journal and its report.

use std::fs;
use std::path::{Path, PathBuf};

use manynode_engine::durable::write_atomically;
use manynode_engine::settings::table::{merge, nest, plain};
use manynode_engine::{Error, Result};
use manynode_report::format::{csv, inert};
use manynode_report::{Folder, Report, row};
use manynode_runs::{OutputFolder, PAGE};
use toml::{Table, Value};

use super::journal::Journal;
use super::search::Search;
use crate::Source;
use crate::comparison::grid::GRID;

const TRIALS: &str = "trials.csv";
const COMPARISON: &str = "compare.toml";

/// The best settings of a strategy, as `train` takes them.
pub(super) fn config_path(root: &Path, strategy: &str) -> PathBuf {
    root.join(format!("{}.toml", OutputFolder::name_for(strategy)))
}

/// The runs in which the best settings of a strategy were confirmed.
pub(super) fn confirmations(root: &Path, strategy: &str) -> Vec<OutputFolder> {
    let entries = fs::read_dir(root.join(OutputFolder::name_for(strategy))).into_iter().flatten();
    let of_seeds =
        entries.flatten().filter(|it| it.file_name().to_string_lossy().starts_with("seed-"));
    of_seeds.map(|entry| OutputFolder::at(entry.path())).collect()
}

/// Refuses a folder in which the search would replace something that no search wrote.
pub(super) fn require_room(
    root: &Path,
    searches: &[Search],
    journal: &Journal,
    overwrites: bool,
) -> Result<()> {
    if Folder::at(root).config().exists() {
        return Err(Error::input(root, "holds a single run; choose another --out"));
    }
    Report::require_writable(root.join(PAGE))?;
    let mut new_files = Vec::new();
    if journal.is_empty() {
        new_files.extend([root.join(TRIALS), root.join(COMPARISON)]);
    }
    for search in searches {
        let is_new = !journal.has(search.strategy());
        if is_new {
            new_files.push(config_path(root, search.strategy()));
        }
        for folder in confirmations(root, search.strategy()) {
            search.config.spare_inputs(&folder)?;
            folder.require_writable(&search.config.resolved)?;
            if is_new && !overwrites {
                folder.require_vacant()?;
            }
        }
    }
    let problem =
        "is no search's file, and would be replaced; move it away, or choose another --out";
    let taken = new_files.into_iter().find(|path| path.symlink_metadata().is_ok());
    taken.map_or(Ok(()), |path| Err(Error::input(path, problem)))
}

/// A row for each trial that has ended, with a column for each key that any of them sets.
pub(super) fn write_trials(
    root: &Path,
    searches: &[Search],
    journal: &Journal,
    count: usize,
) -> Result<()> {
    let trials_of = |search: &Search| journal.trials(search.strategy(), count);
    let mut keys = Vec::new();
    for key in searches.iter().flat_map(trials_of).flat_map(|trial| trial.settings.keys()) {
        if !keys.contains(key) {
            keys.push(key.clone());
        }
    }
    let header = row![
        "strategy",
        "trial",
        "status",
        "steps_taken",
        "val_loss",
        "sim_seconds",
        "bytes_sent",
        "collection_seconds",
        "collection_bytes"
    ];
    let mut rows = vec![[header, keys.clone()].concat()];
    for search in searches {
        for (number, trial) in (1..).zip(trials_of(search)) {
            let Some(status) = trial.status() else { continue };
            let mut cells = row![inert(search.strategy()), number, status.name()];
            cells.extend(trial.last_reading().map_or_else(
                || vec![String::new(); 6],
                |last| {
                    row![
                        last.step,
                        last.val_loss,
                        last.sim_seconds,
                        last.bytes_sent,
                        last.collection_seconds,
                        last.collection_bytes
                    ]
                },
            ));
            cells.extend(
                keys.iter().map(|key| trial.settings.get(key).map(plain).unwrap_or_default()),
            );
            rows.push(cells);
        }
    }
    write_atomically(&root.join(TRIALS), &csv(rows))
}

/// Every setting of the strategy's best run, on this seed.
pub(super) fn write_config(
    root: &Path,
    search: &Search,
    settings: &Table,
    seed: u64,
) -> Result<()> {
    let mut config = search.config_with(settings)?.resolved;
    config.insert("seed".into(), (seed as i64).into());
    write_atomically(&config_path(root, search.strategy()), config.to_string().as_bytes())
}

/// The settings of `source`, with each strategy's best as its grid.
pub(super) fn write_comparison(
    root: &Path,
    source: &Source,
    winners: &[(&str, Table)],
) -> Result<()> {
    let mut grid = Table::new();
    for (strategy, settings) in winners {
        let mut own = Table::new();
        for (key, value) in settings {
            merge(&mut own, nest(key, Value::Array(vec![value.clone()])));
        }
        grid.insert((*strategy).into(), own.into());
    }
    let mut file = source.merged();
    file.insert(GRID.into(), grid.into());
    write_atomically(&root.join(COMPARISON), file.to_string().as_bytes())
}
