//! Evolution, RL and leagues: runs that advance a round at a time, and are kept as training is.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_base::settings::table::lookup;
use manynode_train::weights::Weights;
use manynode_train::{
    Checkpoints, History, Network, NodeTime, Resumed, Snapshot, Stored, Timeline, world,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::RunWriter;
use crate::driver::{Driven, Recorder, Results};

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

    #[doc(hidden)]
    fn rounds_taken(&self) -> u64;
    #[doc(hidden)]
    fn rounds_in_all(&self) -> u64;
    #[doc(hidden)]
    fn advance(&mut self) -> Result<()>;
    /// Its first column is `step`, and it has `bytes_sent` and `sim_seconds`.
    #[doc(hidden)]
    fn logged(&self) -> &History;
    /// The settings that its checkpoints are tied to.
    #[doc(hidden)]
    fn identity(&self) -> BTreeMap<String, String>;
    /// All other settings that change its result.
    #[doc(hidden)]
    fn describe(&self) -> Description {
        Description::unknown()
    }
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
    /// The column that a report ranks it by.
    pub measure: &'static str,
    /// Which way that ranks.
    pub more_is_better: bool,
    /// What its nodes spent their time on.
    pub network_use: NetworkUse,
    /// Further files.
    pub files: Vec<OutputFile>,
}

/// A file that only some kinds of run write.
pub struct OutputFile {
    /// Its name in the run's folder.
    pub name: &'static str,
    /// Its content.
    pub bytes: Vec<u8>,
}

/// The part of a summary that comes from the network.
#[derive(Default, Serialize)]
pub struct NetworkUse {
    utilisation: Option<f64>,
    sim_communication_seconds: f64,
    measured_communication_seconds: Option<f64>,
    measured_bytes: Option<u64>,
    node_times: Vec<NodeTime>,
    #[serde(skip)]
    timeline: Timeline,
}

impl From<&Network> for NetworkUse {
    fn from(network: &Network) -> Self {
        let (node_times, timeline) = network.times(network.seconds());
        let measured = network.measured();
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

fn pinned(mut checkpoints: Checkpoints, workflow: &impl Workflow) -> Checkpoints {
    for (name, value) in workflow.identity() {
        checkpoints = checkpoints.pin(name, value);
    }
    checkpoints
}

fn with_history(workflow: &impl Workflow) -> Result<Snapshot> {
    let mut snapshot = workflow.snapshot()?;
    snapshot.history(workflow.logged());
    Ok(snapshot)
}

/// Writes a checkpoint into `folder`.
pub fn save(workflow: &impl Workflow, folder: &Path) -> Result<()> {
    let checkpoints = pinned(Checkpoints::open(folder)?, workflow);
    with_history(workflow)?.save(&checkpoints, workflow.rounds_taken())
}

/// Goes back to the newest checkpoint in `folder`, which must have one.
pub fn restore(workflow: &mut impl Workflow, folder: &Path) -> Result<()> {
    workflow.go_back_to(&Stored::required(folder, |checkpoints| pinned(checkpoints, workflow))?)
}

impl RunWriter {
    /// Goes on from the newest checkpoint, or from the start, and returns the outcome and the summary.
    pub fn run<W: Workflow>(
        &mut self,
        workflow: &mut W,
        checkpoints: Checkpoints,
    ) -> Result<(W::Outcome, Value)> {
        self.drive(&mut Rounds { workflow, checkpoints: None }, checkpoints)
    }
}

/// A workflow as the driver sees it.
struct Rounds<'a, W> {
    workflow: &'a mut W,
    checkpoints: Option<Checkpoints>,
}

impl<W: Workflow> Driven for Rounds<'_, W> {
    type Outcome = W::Outcome;
    type Summary = Value;

    fn steps(&self) -> u64 {
        self.workflow.rounds_in_all()
    }

    fn history(&self) -> History {
        self.workflow.logged().clone()
    }

    fn weights(&self) -> Result<Weights> {
        self.workflow.weights()
    }

    fn resume_from(&mut self, checkpoints: Checkpoints) -> Result<Resumed> {
        let checkpoints =
            pinned(checkpoints, self.workflow).for_device(self.workflow.is_on_gpu())?;
        let (stored, resumed) = Stored::newest(&checkpoints)?;
        if let Some(stored) = stored {
            self.workflow.go_back_to(&stored)?;
        }
        self.checkpoints = Some(checkpoints);
        Ok(resumed)
    }

    fn advance(&mut self, recorder: &mut Recorder) -> Result<Results<W::Outcome, Value>> {
        let rounds = self.steps();
        let mut round = self.workflow.rounds_taken();
        let mut is_stopping = false;
        while round < rounds && !is_stopping {
            self.workflow.advance()?;
            round += 1;
            recorder.logged(round, self.workflow.logged())?;
            let writer = &recorder.writer;
            is_stopping = world::any(writer.is_interrupted()) || writer.stop_after == Some(round);
            self.save_if_due(round, is_stopping || round == rounds)?;
        }

        let conclusion = self.workflow.conclude()?;
        Ok(Results {
            summary: summary(&conclusion, recorder.writer.status(round, rounds), recorder.writer),
            outcome: conclusion.outcome,
            weights: self.workflow.weights()?,
            timeline: conclusion.network_use.timeline,
            files: conclusion.files,
        })
    }
}

impl<W: Workflow> Rounds<'_, W> {
    fn save_if_due(&self, round: u64, is_last: bool) -> Result<()> {
        let Some(checkpoints) = &self.checkpoints else { return Ok(()) };
        if is_last {
            with_history(self.workflow)?.save(checkpoints, round)?;
        } else if checkpoints.is_due(round)? {
            with_history(self.workflow)?.save_in_passing(checkpoints, round)?;
        }
        Ok(())
    }
}

fn summary(conclusion: &Conclusion<impl Serialize>, status: &str, writer: &RunWriter) -> Value {
    let mut summary = json!({
        "status": status,
        "folder": writer.folder.path().display().to_string(),
        "device": writer.device,
        "ranks": world::count(),
        "measure": conclusion.measure,
        "more_is_better": conclusion.more_is_better,
        "wall_seconds": writer.started.elapsed().as_secs_f64(),
    });
    for key in ["env", "game", "oracle", "seed", "strategy.kind", "optimizer.kind"] {
        if let Some(value) = lookup(&writer.settings, key) {
            summary[key.trim_end_matches(".kind")] = json!(value);
        }
    }
    for part in [json!(conclusion.outcome), json!(conclusion.network_use)] {
        for (key, value) in part.as_object().into_iter().flatten() {
            summary[key] = value.clone();
        }
    }
    summary
}
