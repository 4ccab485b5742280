//! Evolution, RL and leagues: runs that advance a round at a time, and are kept as training is.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use manynode_engine::weights::Weights;
use manynode_engine::{
    Checkpoints, History, Network, NodeTime, Result, Snapshot, Stored, Timeline, world,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::filing::model_summary;
use crate::{Filing, Notice};

/// The steps that this process has seen taken, and the real seconds that they took.
#[derive(Default)]
pub struct Pace {
    steps: u64,
    seconds: f64,
}

impl Pace {
    /// Counts the steps of a round that ends now.
    pub fn add(&mut self, steps: u64, started: Instant) {
        self.steps += steps;
        self.seconds += started.elapsed().as_secs_f64();
    }

    /// Zero if no step was timed.
    pub fn steps_per_second(&self) -> f64 {
        if self.seconds > 0.0 { self.steps as f64 / self.seconds } else { 0.0 }
    }
}

/// A run that [`RunFolder::run`](crate::RunFolder::run) can take to its end.
pub trait Workflow {
    /// What it leaves behind.
    type Outcome: Serialize;

    /// The rounds that it has taken, and those that it will have at the end.
    #[doc(hidden)]
    fn rounds(&self) -> [u64; 2];
    #[doc(hidden)]
    fn advance(&mut self) -> Result<()>;
    /// Its first column is `step`, and it has `bytes_sent` and `sim_seconds`.
    #[doc(hidden)]
    fn logged(&self) -> &History;
    #[doc(hidden)]
    fn identity(&self) -> BTreeMap<String, String>;
    /// Of what it starts from. It is asked before its first round.
    #[doc(hidden)]
    fn checksums(&self) -> Result<BTreeMap<String, String>> {
        Ok(BTreeMap::new())
    }
    #[doc(hidden)]
    fn is_on_gpu(&self) -> bool {
        false
    }
    #[doc(hidden)]
    fn snapshot(&self) -> Result<Snapshot>;
    /// It must change nothing unless it succeeds.
    #[doc(hidden)]
    fn go_back_to(&mut self, stored: &Stored) -> Result<()>;
    #[doc(hidden)]
    fn weights(&self) -> Result<Weights>;
    #[doc(hidden)]
    fn conclude(&self) -> Result<Conclusion<Self::Outcome>>;
}

/// What a workflow adds to its folder when it ends.
pub struct Conclusion<T> {
    /// It becomes `summary.json`.
    pub outcome: T,
    /// The column that a report ranks it by, and whether more is better.
    pub measure: (&'static str, bool),
    /// What its nodes spent their time on.
    pub spending: Spending,
    /// Further files, by name.
    pub files: Vec<(&'static str, Vec<u8>)>,
}

/// The part of a summary that comes from the network.
#[derive(Default, Serialize)]
pub struct Spending {
    utilisation: Option<f64>,
    sim_communication_seconds: f64,
    measured_communication_seconds: Option<f64>,
    measured_bytes: Option<u64>,
    node_times: Vec<NodeTime>,
    #[serde(skip)]
    timeline: Timeline,
}

impl From<&Network> for Spending {
    fn from(network: &Network) -> Self {
        let ((node_times, timeline), measured) =
            (network.times(network.seconds()), network.measured());
        Self {
            utilisation: NodeTime::utilisation(&node_times),
            sim_communication_seconds: NodeTime::held_up(&node_times),
            measured_communication_seconds: measured.map(|it| it.seconds),
            measured_bytes: measured.map(|it| it.bytes),
            node_times,
            timeline,
        }
    }
}

fn pinned(checkpoints: Checkpoints, workflow: &impl Workflow) -> Checkpoints {
    workflow
        .identity()
        .into_iter()
        .fold(checkpoints, |checkpoints, (name, value)| checkpoints.pin(name, value))
}

fn with_history(workflow: &impl Workflow) -> Result<Snapshot> {
    let mut snapshot = workflow.snapshot()?;
    snapshot.history(workflow.logged());
    Ok(snapshot)
}

/// Writes a checkpoint into `folder`.
pub fn save(workflow: &impl Workflow, folder: &Path) -> Result<()> {
    let checkpoints = pinned(Checkpoints::open(folder)?, workflow);
    with_history(workflow)?.save(&checkpoints, workflow.rounds()[0])
}

/// Goes back to the newest checkpoint in `folder`, which must have one.
pub fn restore(workflow: &mut impl Workflow, folder: &Path) -> Result<()> {
    workflow.go_back_to(&Stored::required(folder, |checkpoints| pinned(checkpoints, workflow))?)
}

impl Filing {
    /// Goes on from the newest checkpoint, or from the start, and returns the outcome and the summary.
    pub fn run<W: Workflow>(
        &mut self,
        workflow: &mut W,
        checkpoints: Checkpoints,
    ) -> Result<(W::Outcome, Value)> {
        let checkpoints = pinned(self.pin(checkpoints), workflow).for_device(workflow.is_on_gpu());
        let (stored, resumed) = Stored::newest(&checkpoints)?;
        stored.into_iter().try_for_each(|stored| workflow.go_back_to(&stored))?;
        let [mut round, rounds] = workflow.rounds();
        let mut logs = self.open_logs(
            &resumed,
            rounds,
            workflow.logged(),
            &model_summary(&workflow.weights()?),
        )?;
        let mut is_stopping = false;
        while round < rounds && !is_stopping {
            workflow.advance()?;
            round += 1;
            logs.catch_up(workflow.logged())?;
            (self.listener)(Notice::Stepped(round));
            (self.listener)(Notice::Logged(workflow.logged()));
            is_stopping = world::any(self.is_interrupted()) || self.stop_after == Some(round);
            if is_stopping || round == rounds {
                with_history(workflow)?.save(&checkpoints, round)?;
            } else if checkpoints.is_due(round) {
                with_history(workflow)?.save_in_passing(&checkpoints, round)?;
            }
        }

        let Conclusion { outcome, measure, spending, files } = workflow.conclude()?;
        self.write_model(&workflow.weights()?, &spending.timeline)?;
        files.iter().try_for_each(|(name, bytes)| self.folder.write(name, bytes))?;
        if let (true, Ok(Some(earlier))) = (resumed.step == rounds, self.folder.read_summary()) {
            return Ok((outcome, earlier));
        }
        let mut summary = json!({
            "status": self.status(round, rounds),
            "folder": self.folder.path().display().to_string(),
            "device": self.device,
            "ranks": world::count(),
            "measure": measure.0,
            "more_is_better": measure.1,
            "wall_seconds": self.started.elapsed().as_secs_f64(),
        });
        for (name, key) in [
            ("env", "env"),
            ("game", "game"),
            ("oracle", "oracle"),
            ("seed", "seed"),
            ("strategy", "strategy.kind"),
            ("optimizer", "optimizer.kind"),
        ] {
            manynode_engine::settings::table::lookup(&self.settings, key)
                .into_iter()
                .for_each(|value| summary[name] = json!(value));
        }
        for part in [json!(outcome), json!(spending)] {
            part.as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| summary[key] = value.clone());
        }
        self.folder.write_summary(&summary).map(|()| (outcome, summary))
    }
}
