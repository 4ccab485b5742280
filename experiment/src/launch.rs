//! What the commands that start a run share, and `resume`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use manynode::{Checkpoints, Error, NodeTime, Result, Weights};
use manynode_engine::settings::table::{flatten, is_incidental, lookup, merge, nest};
use manynode_engine::{Cadence, format_bytes, world};
use manynode_report::Folder;
use manynode_runs::workflow::Workflow;
use manynode_runs::{Identity, OutputFolder, RunWriter};
use serde_json::Value;

use super::{evolve, league, rl, train};
use crate::cli::args::{ResumeArgs, RunArgs};
use crate::cli::config::{PATH_KEYS, Settings, Source};
use crate::cli::output::{self, row};
use crate::cli::progress::{INTERRUPTED, Progress};

/// A run that has been asked for.
pub(in crate::cli) struct Launch {
    pub(super) source: Source,
    place: Place,
    stop_after: Option<u64>,
    started: Instant,
}

enum Place {
    Fresh,
    Chosen { folder: OutputFolder, overwrite: bool },
    Resumed { folder: OutputFolder, checkpoints: Checkpoints, has_checkpoint: bool },
}

pub(in crate::cli) fn resume(args: &ResumeArgs, json: bool) -> Result<()> {
    let started = Instant::now();
    let folder = OutputFolder::at(Folder::of_run(&args.dir)?.path());
    folder.require_resumable()?;
    let checkpoints = folder.lock()?;
    let device = args.device.iter().map(|device| format!("device={device}"));
    let source = Source::of_run(&folder, &Vec::from_iter(args.set.iter().cloned().chain(device)))?;
    let has_checkpoint = world::any(world::is_first() && !folder.checkpoint_steps().is_empty());
    let launch = Launch {
        source,
        place: Place::Resumed { folder, checkpoints, has_checkpoint },
        stop_after: args.stop_after,
        started,
    };
    match launch.source.command().unwrap_or_default() {
        "evolve" => evolve::run(launch, json),
        "rl" => rl::run(launch, json),
        "league" => league::run(launch, json),
        "library" => Err(Error::input(
            &args.dir,
            "was made by a program with a model of its own; run that again to continue it",
        )),
        _ => train::run(launch, json),
    }
}

impl Launch {
    /// `length` is the key that `--steps` stands for.
    pub(in crate::cli) fn new(args: &RunArgs, length: &str) -> Result<Self> {
        let (started, source, overwrite) =
            (Instant::now(), args.settings.source(length)?, args.overwrite);
        let place = args
            .out
            .as_ref()
            .map_or(Place::Fresh, |out| Place::Chosen { folder: OutputFolder::at(out), overwrite });
        Ok(Self { source, place, stop_after: args.stop_after, started })
    }

    /// Refuses a folder that is taken, before any work is done.
    pub(super) fn require_room<T>(&self, settings: &Settings<T>) -> Result<()> {
        match &self.place {
            Place::Chosen { folder, overwrite: false } => folder.require_vacant(),
            Place::Chosen { folder, overwrite: true } => {
                spare_inputs(folder, &inputs(settings))?;
                folder.require_writable(&settings.resolved)
            }
            Place::Fresh | Place::Resumed { .. } => Ok(()),
        }
    }

    /// Whether a checkpoint will replace the initial weights, whose file may be gone by now.
    pub(super) fn has_checkpoint(&self) -> bool {
        matches!(self.place, Place::Resumed { has_checkpoint: true, .. })
    }

    /// Takes the folder. A new one under `runs/` is called after `name`.
    pub(super) fn file<T>(
        self,
        name: &str,
        settings: &Settings<T>,
        device: &str,
    ) -> Result<(RunWriter, Checkpoints)> {
        let cleared =
            |folder: OutputFolder| folder.lock_and_clear().map(|checkpoints| (folder, checkpoints));
        self.require_room(settings)?;
        let has_checkpoint = self.has_checkpoint();
        let is_resumed = matches!(self.place, Place::Resumed { .. });
        let checksums = if has_checkpoint { BTreeMap::new() } else { init_checksum(settings)? };
        let (folder, checkpoints) = match self.place {
            Place::Fresh => cleared(OutputFolder::fresh(name)?)?,
            Place::Chosen { folder, .. } => cleared(folder)?,
            Place::Resumed { folder, checkpoints, .. } => (folder, checkpoints),
        };
        let mut writer = RunWriter {
            chosen_keys: (!is_resumed).then(|| settings.chosen.clone()),
            stop_after: self.stop_after,
            started: self.started,
            ..writer(folder, name, settings, device)
        };
        writer.identity.checksums = checksums;
        if is_resumed && !has_checkpoint {
            writer.require_same_settings(|key| self.source.overridden(key).is_some())?;
        }
        Ok((writer, checkpoints))
    }

    /// Takes an evolution, agent or league to its end, and prints its summary after the rows of `describe`.
    pub(super) fn complete<T, W: Workflow>(
        self,
        name: &str,
        (settings, device): (&Settings<T>, &str),
        workflow: &mut W,
        json: bool,
        describe: impl FnOnce(W::Outcome) -> Vec<Vec<String>>,
    ) -> Result<()> {
        let (mut writer, checkpoints) = self.file(name, settings, device)?;
        writer.identity.description = workflow.describe();
        let (result, folder) = (writer.run(workflow, checkpoints), writer.folder.clone());
        drop(writer);
        let (outcome, summary) = result.inspect_err(|_| name_last_checkpoint(&folder))?;
        output::result(&summary, json, |summary| {
            output::table(describe(outcome).into_iter().chain(closing_rows(summary)), 2)
        })
    }
}

/// A file or folder that a run reads.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Input {
    key: &'static str,
    path: PathBuf,
}

pub(super) fn inputs<T>(settings: &Settings<T>) -> BTreeSet<Input> {
    let input = |key| Some(Input { key, path: lookup(&settings.resolved, key)?.as_str()?.into() });
    PATH_KEYS.into_iter().filter_map(input).collect()
}

/// Refuses to overwrite a run that wrote one of the inputs.
pub(super) fn spare_inputs(folder: &OutputFolder, inputs: &BTreeSet<Input>) -> Result<()> {
    let Some(Input { key, path }) = inputs.iter().find(|input| folder.would_delete(&input.path))
    else {
        return Ok(());
    };
    let problem = format!("is `{key}`, and --overwrite would delete it; choose another --out");
    Err(Error::input(path, problem))
}

/// The checksum of the weights in `model.init`, if that is set.
pub(super) fn init_checksum<T>(settings: &Settings<T>) -> Result<BTreeMap<String, String>> {
    let checksum = match lookup(&settings.resolved, "model.init").and_then(toml::Value::as_str) {
        Some(path) => Weights::read(path)?.checksum(),
        None => "not set".into(),
    };
    Ok([("checksum of model.init".into(), checksum)].into())
}

/// Ties the folder to every setting that affects the result, and shows progress under `label`.
pub(super) fn writer<T>(
    folder: OutputFolder,
    label: &str,
    settings: &Settings<T>,
    device: &str,
) -> RunWriter {
    let is_path = |key: &str, value: &toml::Value| PATH_KEYS.contains(&key) && value.is_str();
    let pinned =
        flatten(&settings.resolved).into_iter().filter(|(key, value)| !is_path(key, value));
    // What is absent is pinned as such, so that setting it later is a change too.
    let absent = settings.absent.iter().map(|key| (key.clone(), "not set".to_owned()));
    let pins = absent.chain(pinned.map(|(key, value)| (key, value.to_string())));
    let cadence = settings.checkpoints.cadence.or_default(device != "cpu");
    let mut progress = Progress::new(label);
    RunWriter {
        settings: with_cadence(settings, cadence),
        has_every_setting: true,
        identity: Identity {
            settings: pins.filter(|(key, _)| !is_incidental(key)).collect(),
            ..Identity::default()
        },
        cadence,
        keep: settings.checkpoints.keep,
        interrupt: Some(&INTERRUPTED),
        device: device.into(),
        listener: Box::new(move |notice| progress.hear(notice)),
        ..RunWriter::new(folder)
    }
}

/// The resolved settings with the default of `[checkpoint]`, which is known only with the device.
fn with_cadence<T>(settings: &Settings<T>, cadence: Cadence) -> toml::Table {
    let mut resolved = settings.resolved.clone();
    if cadence != settings.checkpoints.cadence {
        if let Some(steps) = cadence.every {
            merge(&mut resolved, nest("checkpoint.every", (steps as i64).into()));
        }
        if let Some(time) = cadence.interval {
            merge(
                &mut resolved,
                nest("checkpoint.interval", format!("{} s", time.as_secs()).into()),
            );
        }
    }
    resolved
}

pub(super) fn name_last_checkpoint(folder: &OutputFolder) {
    if let Some(step) = folder.checkpoint_steps().last() {
        output::note(format!(
            "{}: the last good checkpoint is that of step {step}",
            folder.path().display()
        ));
    }
}

/// What every kind of run says last.
pub(super) fn closing_rows(summary: &Value) -> Vec<Vec<String>> {
    let (number, text) = (
        |key: &str| summary[key].as_f64().unwrap_or_default(),
        |key: &str| summary[key].as_str().unwrap_or_default(),
    );
    let node_times: Vec<NodeTime> =
        serde_json::from_value(summary["node_times"].clone()).unwrap_or_default();
    let mut rows = vec![
        row!["bytes sent", format_bytes(number("bytes_sent") as u64)],
        row!["simulated time", output::duration(number("sim_seconds"))],
    ];
    rows.extend((!node_times.is_empty()).then(|| row!["of which", time_shares(&node_times)]));
    if let Some(measured) = summary["measured_communication_seconds"].as_f64() {
        let [measured, simulated] =
            [measured, number("sim_communication_seconds")].map(output::duration);
        rows.push(row![
            "communication",
            format!("{measured} measured on {} ranks, {simulated} simulated", summary["ranks"])
        ]);
    }
    if number("optimizer_bytes_saved_per_node") > 0.0 {
        let [kept, saved] = ["optimizer_bytes_per_node", "optimizer_bytes_saved_per_node"]
            .map(|key| format_bytes(number(key) as u64));
        rows.push(row![
            "optimizer state",
            format!("{kept} on each node's device, which saves {saved}")
        ]);
    }
    let rates = [
        ("node_steps_per_second", "node-steps/s"),
        ("tokens_per_second", "tokens/s"),
        ("env_steps_per_second", "steps/s"),
    ];
    let rate: String = rates
        .into_iter()
        .filter_map(|(key, unit)| Some(format!(", {:.0} {unit}", summary[key].as_f64()?)))
        .collect();
    rows.extend([
        row!["real time", output::duration(number("wall_seconds")) + &rate],
        row!["saved in", text("folder")],
    ]);
    rows.extend((text("status") != "finished").then(|| {
        row![
            text("status"),
            format!("continue with: manynode resume {}", output::argument(text("folder")))
        ]
    }));
    rows
}

fn time_shares(nodes: &[NodeTime]) -> String {
    let add = |sums: [f64; 4], it: &NodeTime| {
        [
            sums[0] + it.computing,
            sums[1] + it.communicating,
            sums[2] + it.waiting,
            sums[3] + it.down,
        ]
    };
    let sums = nodes.iter().fold([0.0; 4], add);
    let share = |(seconds, name): (&f64, &str)| {
        format!("{:.0} % {name}", 100.0 * seconds / sums.iter().sum::<f64>())
    };
    let spent = sums
        .iter()
        .zip(["computing", "communicating", "waiting", "down"])
        .filter(|(seconds, _)| **seconds > 0.0);
    spent.map(share).collect::<Vec<_>>().join(", ")
}
