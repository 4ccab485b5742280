//! `search.json`: the trials so far, from which a search goes on.
//!
//! Writing it after each trial would take time quadratic in their number. So while a search runs, each change
//! is a line in a log beside it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result};
use serde::{Deserialize, Serialize};
use toml::Table;

use super::objective::Objective;
use super::trial::Trial;

const FILE: &str = "search.json";
const LOG: &str = ".search.log";
/// The first did not count the collection.
const FORMAT: u64 = 2;
/// The key of a search's identity.
pub(super) const OBJECTIVE: &str = "objective";

#[derive(Serialize, Deserialize)]
pub(super) struct Journal {
    search_format: u64,
    /// By strategy.
    searches: BTreeMap<String, Entry>,
    /// How often it has been written. The log of an earlier writing is in it already.
    #[serde(default)]
    writings: u64,
    #[serde(skip)]
    folder: PathBuf,
}

/// A line of the log: a trial that has been chosen, or has ended.
#[derive(Serialize, Deserialize)]
struct Change {
    writings: u64,
    strategy: String,
    number: usize,
    trial: Trial,
}

/// The search of one strategy.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Entry {
    identity: BTreeMap<String, String>,
    pub(super) trials: Vec<Trial>,
    /// The settings of the runs in the strategy's folder.
    pub(super) confirmed: Option<Table>,
}

impl Journal {
    pub(super) fn is_in(folder: &Path) -> bool {
        folder.join(FILE).is_file()
    }

    /// An empty one if the folder has none.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let mut journal = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self {
                search_format: FORMAT,
                searches: BTreeMap::new(),
                writings: 0,
                folder: PathBuf::new(),
            },
            Err(error) => return Err(Error::input(path, error)),
            Ok(json) => serde_json::from_slice(&json).map_err(|error| {
                let advice = "move it away, or choose another --out";
                Error::input(&path, format!("is not the record of a search ({error}); {advice}"))
            })?,
        };
        if journal.search_format > FORMAT {
            return Err(Error::input(path, "was written by a newer version"));
        }
        journal.folder = folder.into();
        // A crash may have cut the last line short.
        let log = fs::read(folder.join(LOG)).unwrap_or_default();
        let changes =
            log.split(|&byte| byte == b'\n').map_while(|it| serde_json::from_slice(it).ok());
        changes.for_each(|change| journal.apply(change));
        if journal.search_format < FORMAT {
            journal.forget_free_means();
        }
        Ok(journal)
    }

    /// Trials that were ranked by their time or fitted to a budget, without the collection, must be run again.
    fn forget_free_means(&mut self) {
        let final_loss = Objective::FinalLoss.to_string();
        for entry in self.searches.values_mut() {
            if entry.identity.get(OBJECTIVE) != Some(&final_loss) {
                entry.trials.clear();
            }
        }
        self.search_format = FORMAT;
    }

    /// The name of the objective, if all its searches have the same.
    pub(super) fn objective(&self) -> Option<&str> {
        let mut names = self.searches.values().map(|entry| entry.identity.get(OBJECTIVE));
        let first = names.next()??;
        names.all(|name| name == Some(first)).then_some(first.as_str())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.searches.is_empty()
    }

    pub(super) fn has(&self, strategy: &str) -> bool {
        self.searches.contains_key(strategy)
    }

    /// Starts the strategy's search if it has none or if it `overwrites`, and refuses one that has changed.
    pub(super) fn admit(
        &mut self,
        strategy: &str,
        identity: BTreeMap<String, String>,
        overwrites: bool,
    ) -> Result<()> {
        let Some(earlier) = self.searches.get(strategy).filter(|_| !overwrites) else {
            self.searches.insert(strategy.into(), Entry { identity, ..Entry::default() });
            return Ok(());
        };
        for (key, now) in &identity {
            if let Some(was) = earlier.identity.get(key).filter(|was| *was != now) {
                let problem = format!(
                    "holds another search of {strategy}: `{key}` has changed from {was} to {now}; choose another folder, or overwrite it"
                );
                return Err(Error::input(&self.folder, problem));
            }
        }
        Ok(())
    }

    pub(super) fn entry(&mut self, strategy: &str) -> &mut Entry {
        self.searches.entry(strategy.into()).or_default()
    }

    /// The strategy's first `count` trials, or as many as it has.
    pub(super) fn trials(&self, strategy: &str, count: usize) -> &[Trial] {
        let all = self.searches.get(strategy).map_or(&[][..], |entry| &entry.trials);
        &all[..count.min(all.len())]
    }

    /// Notes the strategy's next trial, or one of its earlier ones that has ended.
    pub(super) fn set_trial(&mut self, strategy: &str, number: usize, trial: Trial) -> Result<()> {
        let change = Change { writings: self.writings, strategy: strategy.into(), number, trial };
        let path = self.folder.join(LOG);
        let append = || {
            let mut line = serde_json::to_vec(&change)?;
            line.push(b'\n');
            let mut file = File::options().create(true).append(true).open(&path)?;
            file.write_all(&line)?;
            // A trial that has only been chosen would be chosen again.
            if change.trial.outcome.is_some() { file.sync_data() } else { Ok(()) }
        };
        append().map_err(|error| Error::output(&path, error))?;
        self.apply(change);
        Ok(())
    }

    fn apply(&mut self, Change { writings, strategy, number, trial }: Change) {
        let entry = self.searches.get_mut(&strategy).filter(|_| writings == self.writings);
        let Some(Entry { trials, .. }) = entry else { return };
        if number == trials.len() {
            trials.push(trial);
        } else if let Some(earlier) = trials.get_mut(number) {
            *earlier = trial;
        }
    }

    /// Writes all of it, and deletes the log.
    pub(super) fn save(&mut self) -> Result<()> {
        self.writings += 1;
        let path = self.folder.join(FILE);
        let json = serde_json::to_vec(self).map_err(|error| Error::output(&path, error))?;
        write_atomically(&path, &json)?;
        let log = self.folder.join(LOG);
        match fs::remove_file(&log) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::output(log, error)),
            _ => Ok(()),
        }
    }
}
