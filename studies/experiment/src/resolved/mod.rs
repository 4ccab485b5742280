//! Settings of any command, checked for unknown keys and with their defaults filled in.

mod folder;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use manynode_base::settings::table::{flatten, lookup, merge};
use manynode_base::settings::{
    Findings, Quantity, Reading, SearchRange, Section, Time, UnknownKey, check,
};
use manynode_base::{Error, Result, settings};
use manynode_store::RunWriter;
use manynode_train::Cadence;
use toml::Table;

use crate::registry::read_checked;
use crate::source::GRID;
use crate::{Command, Source};

/// What a command's reader made of the settings, which it dereferences to, and what is kept of them in the run's folder.
pub struct Resolved<T> {
    run: T,
    checkpoints: CheckpointSettings,
    /// Every setting, with the defaults filled in.
    pub resolved: Table,
    /// The keys that have no default and were not set.
    pub(crate) absent: Vec<String>,
    /// The keys that were set.
    pub chosen: BTreeSet<String>,
    /// The keys of the file that gave way to others of the command line.
    pub displaced: Vec<String>,
    /// What `tune` may search, by dotted key.
    pub ranges: BTreeMap<String, SearchRange>,
}

settings! {
    /// The table `[checkpoint]`.
    struct CheckpointSettings {
        every: Option<u64> = None, displaces ["interval"];
        /// In seconds.
        interval: Option<f64> = None,
            read |_, section, key| section.optional::<Quantity<Time>>(key).map(|time| time.value),
            displaces ["every"];
        keep: usize = RunWriter::KEEP, check check::at_least_one;
    }
}

impl CheckpointSettings {
    fn cadence(&self) -> Cadence {
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Cadence { every: self.every, interval: self.interval.map(duration) }
    }
}

impl<T> Deref for Resolved<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.run
    }
}

impl<T> Resolved<T> {
    /// For what follows from several readings.
    pub(crate) fn run_mut(&mut self) -> &mut T {
        &mut self.run
    }

    /// The settings of runs that are compared. A key is unknown only if none of them has it.
    pub(crate) fn several(
        sources: &[Source],
        command: Command,
        read: impl Fn(&mut Section) -> T,
    ) -> Result<Vec<Self>> {
        let name = command.name();
        let mut commands = sources.iter().filter_map(Source::command);
        if let Some(other) = commands.find(|other| *other != name) {
            let problem =
                format!("is \"{other}\": only the settings or runs of `{name}` can be used here");
            return Err(Error::setting("command", problem));
        }
        let read_all = |top: &mut Section| {
            top.choice("command", name, &[(name, ())]);
            let defaults = CheckpointSettings::default();
            (read(top), top.section("checkpoint", |section| read_checked(&defaults, section)))
        };
        let read_each = |source: &Source| Self::read_source(source, command, &read_all);
        let (runs, findings): (Vec<_>, Vec<_>) = sources.iter().map(read_each).unzip();

        // Only a reading shows which keys displace others. Where any do, the settings are read again.
        let declared = findings.iter().flat_map(|it| &it.displacements);
        let pairs = BTreeSet::from_iter(declared.map(|it| (&it.key, &it.displaced)));
        let mut sources = sources.to_vec();
        let mut has_changed = false;
        for source in &mut sources {
            for (key, displaced) in &pairs {
                has_changed |= source.displace(key, displaced);
            }
        }
        let (runs, findings) =
            if has_changed { sources.iter().map(read_each).unzip() } else { (runs, findings) };
        first_error(findings).map_or(Ok(runs), Err)
    }

    fn read_source(
        source: &Source,
        command: Command,
        read_all: &impl Fn(&mut Section) -> (T, CheckpointSettings),
    ) -> (Self, Findings) {
        let Reading { value: (run, checkpoints), resolved, mut findings } =
            Section::read(source.merged(), read_all);

        // When an override changes a choice that the file made, such as a `kind`, the file's keys for
        // its own choice are dropped without complaint. A second reading, in which the file wins, shows them.
        let mut as_filed = source.merged();
        merge(&mut as_filed, source.file.clone());
        let unknown_as_filed = Section::read(as_filed, read_all).findings.unknown;
        findings.unknown.retain(|unknown| {
            source.overridden(&unknown.key).is_some()
                || unknown_as_filed.iter().any(|other| other.key == unknown.key)
        });
        // A mistake inside a table that is dropped is still a mistake.
        findings.unknown.extend(unknown_as_filed.into_iter().filter(|unknown| {
            source.overridden(&unknown.key).is_none() && lookup(&resolved, &unknown.key).is_none()
        }));

        // `compare` reads a file's grid, and a single run has no use for it.
        if command == Command::Train && source.overridden(GRID).is_none() {
            findings.unknown.retain(|unknown| unknown.key != GRID);
        }

        let absent = std::mem::take(&mut findings.absent);
        let chosen = flatten(&source.merged()).into_iter().map(|(key, _)| key).collect();
        let ranges = std::mem::take(&mut findings.ranges);
        let displaced = source.displaced.clone();
        (Self { run, checkpoints, resolved, absent, chosen, displaced, ranges }, findings)
    }
}

/// A key that none of the runs has, or else a bad value.
fn first_error(runs: Vec<Findings>) -> Option<Error> {
    let keys_of = |run: &Findings| Vec::from_iter(run.unknown.iter().map(|it| it.key.clone()));
    let unknown_keys: Vec<_> = runs.iter().map(keys_of).collect();
    let is_unknown_everywhere = |unknown: &UnknownKey| {
        unknown_keys.iter().all(|keys| keys.iter().any(|key| is_within(&unknown.key, key)))
    };
    let mut unknown = Vec::new();
    let mut invalid = Vec::new();
    for run in runs {
        unknown.extend(run.unknown.into_iter().filter(is_unknown_everywhere).map(|it| it.error));
        invalid.extend(run.invalid);
    }
    // Of several complaints about a key, the one that has a suggestion is the most useful.
    unknown.sort_by_key(|error| !error.to_string().contains("did you mean"));
    unknown.into_iter().chain(invalid).next()
}

/// Whether `key` is `outer` or lies in the table `outer`.
fn is_within(key: &str, outer: &str) -> bool {
    key.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
