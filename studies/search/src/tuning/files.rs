//! The files of a search, besides its journal and its report.

use std::fs;
use std::path::{Path, PathBuf};

use manynode_base::Result;
use manynode_base::settings::table::{merge, nest, plain};
use manynode_experiment::{GRID, Source};
use manynode_figures::format::{csv, inert, printable};
use manynode_figures::row;
use manynode_store::{OutputFolder, Written};
use toml::{Table, Value};

use super::journal::Journal;
use super::search::Search;
use crate::sweep;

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

/// The files that a search in `root` may write, besides its journal and its runs.
fn own_files(root: &Path, searches: &[Search]) -> Vec<PathBuf> {
    let configs = searches.iter().map(|search| config_path(root, search.strategy()));
    [root.join(TRIALS), root.join(COMPARISON)].into_iter().chain(configs).collect()
}

/// Lists the files that are there, so that each later write knows them.
pub(super) fn list_own_files(root: &Path, searches: &[Search], has_journal: bool) -> Result<()> {
    Written::in_folder(root, has_journal)?.adopt(&own_files(root, searches))
}

fn write(root: &Path, path: PathBuf, bytes: impl Into<Vec<u8>>) -> Result<()> {
    Written::in_folder(root, false)?.replace(&[(path, bytes.into())], &[])
}

/// Refuses a folder in which the search would replace something that is not as a search wrote it.
pub(super) fn require_room(
    root: &Path,
    searches: &[Search],
    journal: &Journal,
    overwrites: bool,
) -> Result<()> {
    sweep::require_room(root)?;
    let written = Written::in_folder(root, !journal.is_empty())?;
    own_files(root, searches).iter().try_for_each(|path| written.require_own(path))?;
    for search in searches {
        let is_new = !journal.has(search.strategy());
        for folder in confirmations(root, search.strategy()) {
            search.config.spare_inputs(&folder)?;
            folder.require_writable(&search.config.resolved)?;
            if is_new && !overwrites {
                folder.require_vacant()?;
            }
        }
    }
    Ok(())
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
                keys.iter().map(|key| trial.settings.get(key).map(cell).unwrap_or_default()),
            );
            rows.push(cells);
        }
    }
    write(root, root.join(TRIALS), csv(rows))
}

/// A number may start with a minus, but text must stay text.
fn cell(value: &Value) -> String {
    value.as_str().map_or_else(|| plain(value), |text| inert(&printable(text)))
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
    write(root, config_path(root, search.strategy()), config.to_string())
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
    write(root, root.join(COMPARISON), file.to_string())
}
