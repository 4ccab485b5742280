//! Settings of any command, checked for unknown keys and with their defaults filled in.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use manynode::{Error, Result};
use manynode_engine::Cadence;
use manynode_engine::settings::table::{flatten, lookup, merge};
use toml::Table;

use super::Source;
use manynode_engine::settings::{Findings, Read, Section};
use manynode_engine::settings::{Quantity, Time};

/// What a command's reader made of the settings, which it dereferences to, and what is filed with the run.
pub(in crate::cli) struct Settings<T> {
    run: T,
    pub(in crate::cli) checkpoints: CheckpointSettings,
    /// Every setting, with the defaults filled in.
    pub(in crate::cli) resolved: Table,
    /// The keys that have no default and were not set.
    pub(in crate::cli) absent: Vec<String>,
    /// The keys that were set.
    pub(in crate::cli) chosen: BTreeSet<String>,
}

/// The table `[checkpoint]`.
#[derive(Clone, Copy)]
pub(in crate::cli) struct CheckpointSettings {
    pub(in crate::cli) cadence: Cadence,
    pub(in crate::cli) keep: usize,
}

impl<T> Deref for Settings<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.run
    }
}

impl<T> DerefMut for Settings<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.run
    }
}

impl<T> Settings<T> {
    pub(super) fn one(source: &Source, command: &'static str, read: Read<T>) -> Result<Self> {
        Ok(Self::several(std::slice::from_ref(source), command, read)?.remove(0))
    }

    /// The settings of runs that are compared. A key is unknown only if none of them has it.
    pub(super) fn several(
        sources: &[Source],
        command: &'static str,
        read: Read<T>,
    ) -> Result<Vec<Self>> {
        if let Some(other) =
            sources.iter().filter_map(Source::command).find(|other| *other != command)
        {
            return Err(Error::setting(
                "command",
                format!(
                    "is \"{other}\": only the settings or runs of `{command}` can be used here"
                ),
            ));
        }
        let (configs, mut findings): (Vec<_>, Vec<_>) =
            sources.iter().map(|source| Self::read_source(source, command, read)).unzip();
        let is_unknown_in = |key: &str, findings: &Findings| {
            findings.unknown.iter().any(|(it, _)| is_within(key, it))
        };
        let mut unknown = findings
            .iter()
            .enumerate()
            .flat_map(|(run, it)| (0..it.unknown.len()).map(move |at| (run, at)));
        // Of several complaints about a key, the one that has a suggestion is the most useful.
        let mut everywhere: Vec<_> = (unknown.by_ref())
            .filter(|&(run, at)| {
                findings.iter().all(|other| is_unknown_in(&findings[run].unknown[at].0, other))
            })
            .collect();
        everywhere.sort_by_key(|&(run, at)| {
            !findings[run].unknown[at].1.to_string().contains("did you mean")
        });
        if let Some(&(run, at)) = everywhere.first() {
            return Err(findings[run].unknown.swap_remove(at).1);
        }
        findings.into_iter().flat_map(|it| it.invalid).next().map_or(Ok(configs), Err)
    }

    /// When an override changes a choice that the file made, such as a `kind`, the file's keys for
    /// its own choice are dropped without complaint.
    fn read_source(source: &Source, command: &'static str, read: Read<T>) -> (Self, Findings) {
        let read = |top: &mut Section| {
            top.choice("command", command, &[(command, ())]);
            (read(top), read_checkpoints(top))
        };
        let ((run, checkpoints), resolved, mut findings) = Section::read(source.merged(), read);
        let mut as_filed = source.merged();
        merge(&mut as_filed, source.file.clone());
        let unknown_as_filed = Section::read(as_filed, read).2.unknown;
        let (mut kept, _): (Vec<_>, Vec<_>) = findings.unknown.into_iter().partition(|(key, _)| {
            lookup(&source.overrides, key).is_some()
                || unknown_as_filed.iter().any(|(other, _)| other == key)
        });
        // A mistake inside a table that is dropped is still a mistake.
        let is_new = |(key, _): &(String, Error)| {
            lookup(&source.overrides, key).is_none() && lookup(&resolved, key).is_none()
        };
        kept.extend(unknown_as_filed.into_iter().filter(is_new));
        findings.unknown = kept;
        let absent = std::mem::take(&mut findings.absent);
        let chosen = flatten(&source.merged()).into_iter().map(|(key, _)| key).collect();
        (Self { run, checkpoints, resolved, absent, chosen }, findings)
    }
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
        let keep = section.get("keep", 2);
        if keep == 0 {
            section.refuse("keep", "must be 1 or more, not 0");
        }
        CheckpointSettings { cadence: Cadence { every, interval }, keep }
    })
}
