//! Settings of any command, checked for unknown keys and with their defaults filled in.

mod folder;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::Duration;

use manynode_base::settings::table::{flatten, lookup, merge};
use manynode_base::settings::{
    Findings, Quantity, Reading, SearchRange, Section, Time, UnknownKey,
};
use manynode_base::{Error, Result};
use manynode_runs::RunWriter;
use manynode_train::Cadence;
use toml::Table;

use crate::source::GRID;
use crate::{Command, Source};

/// What a command's reader made of the settings, which it dereferences to, and what is kept of them in the run's folder.
pub struct Resolved<T> {
    run: T,
    pub(crate) checkpoints: CheckpointSettings,
    /// Every setting, with the defaults filled in.
    pub resolved: Table,
    /// The keys that have no default and were not set.
    pub(crate) absent: Vec<String>,
    /// The keys that were set.
    pub chosen: BTreeSet<String>,
    /// What `tune` may search, by dotted key.
    pub ranges: BTreeMap<String, SearchRange>,
}

/// The table `[checkpoint]`.
#[derive(Clone, Copy)]
pub(crate) struct CheckpointSettings {
    pub(crate) cadence: Cadence,
    pub(crate) keep: usize,
}

impl<T> Deref for Resolved<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.run
    }
}

impl<T> Resolved<T> {
    pub(crate) fn one(
        source: &Source,
        command: Command,
        read: impl Fn(&mut Section) -> T,
    ) -> Result<Self> {
        Ok(Self::several(std::slice::from_ref(source), command, read)?.remove(0))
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
        let (runs, findings): (Vec<_>, Vec<_>) =
            sources.iter().map(|source| Self::read_source(source, command, &read)).unzip();
        first_error(findings).map_or(Ok(runs), Err)
    }

    fn read_source(
        source: &Source,
        command: Command,
        read: &impl Fn(&mut Section) -> T,
    ) -> (Self, Findings) {
        let read_all = |top: &mut Section| {
            top.choice("command", command.name(), &[(command.name(), ())]);
            (read(top), read_checkpoints(top))
        };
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
        (Self { run, checkpoints, resolved, absent, chosen, ranges }, findings)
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

fn read_checkpoints(top: &mut Section) -> CheckpointSettings {
    top.section("checkpoint", |section| {
        let every = section.optional("every");
        let interval = section
            .optional::<Quantity<Time>>("interval")
            .map(|time| Duration::try_from_secs_f64(time.value).unwrap_or(Duration::MAX));
        let keep = section.get("keep", RunWriter::KEEP);
        if keep == 0 {
            section.refuse("keep", "must be 1 or more, not 0");
        }
        CheckpointSettings { cadence: Cadence { every, interval }, keep }
    })
}
