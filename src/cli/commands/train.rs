//! `train` and `resume`, and the steps that `compare` shares with them.

use std::time::Instant;

use manynode::{Checkpoints, Error, NodeTime, Result};
use manynode_engine::format_bytes;
use serde::{Deserialize, Serialize};

use crate::cli::args::{ResumeArgs, RunArgs};
use crate::cli::config::{Config, PATH_KEYS, Source, flatten};
use crate::cli::folder::{EventLog, Folder, MetricsLog};
use crate::cli::job::{AnyRun, Job, ModelNote, Trained};
use crate::cli::output::{self, row};
use crate::cli::progress::{self, Progress};

/// Settings that may change between a stop and a resume, besides paths.
const FREE_KEYS: [&str; 4] = ["device", "memory", "checkpoint.every", "checkpoint.keep"];

/// `summary.json`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Summary {
    /// `finished`, `stopped` or `interrupted`.
    pub(super) status: String,
    pub(super) folder: String,
    pub(super) device: String,
    pub(super) strategy: String,
    pub(super) nodes: usize,
    pub(super) steps: u64,
    pub(super) seed: u64,
    pub(super) params: usize,
    pub(super) micro_batches: usize,
    pub(super) train_loss: Option<f64>,
    pub(super) val_loss: Option<f64>,
    pub(super) val_accuracy: Option<f64>,
    pub(super) local_val_loss: Option<f64>,
    pub(super) local_val_accuracy: Option<f64>,
    pub(super) consensus_distance: Option<f64>,
    pub(super) correlation: Option<f64>,
    pub(super) skipped_steps: u64,
    pub(super) bytes_sent: u64,
    pub(super) sim_seconds: f64,
    pub(super) live_nodes: usize,
    pub(super) staleness: Option<f64>,
    /// For each node, in simulated seconds.
    pub(super) node_times: Vec<NodeTime>,
    pub(super) wall_seconds: f64,
    pub(super) node_steps_per_second: f64,
}

pub(in crate::cli) fn train(args: &RunArgs, json: bool) -> Result<()> {
    let started = Instant::now();
    let config = Config::new(&Source::new(args.config.as_deref(), &args.overrides())?)?;
    let chosen = args.out.as_ref().map(Folder::at);
    chosen.iter().filter(|_| !args.overwrite).try_for_each(Folder::require_vacant)?;
    let job = Job::load(&config)?;
    let run = start(&job, &config)?;
    let folder = chosen.map_or_else(|| Folder::fresh(config.strategy_name), Ok)?;
    let session = Session {
        job: &job,
        config: &config,
        folder: &folder,
        stop_after: args.stop_after,
        started,
    };
    output::result(&session.begin(run, args.overwrite)?, json, describe)
}

pub(in crate::cli) fn resume(args: &ResumeArgs, json: bool) -> Result<()> {
    let started = Instant::now();
    let folder = Folder::of_run(&args.dir)?;
    folder.require_resumable()?;
    let checkpoints = folder.lock()?;
    let device = args.device.iter().map(|device| format!("device={device}"));
    let overrides: Vec<_> = args.set.iter().cloned().chain(device).collect();
    let config = Config::new(&Source::new(Some(&folder.config()), &overrides)?)?;
    let job = Job::load(&config)?;
    let session = Session {
        job: &job,
        config: &config,
        folder: &folder,
        stop_after: args.stop_after,
        started,
    };
    output::result(&session.resume(checkpoints)?, json, describe)
}

/// Sets up a run from its first step, which checks every setting.
pub(super) fn start(job: &Job, config: &Config) -> Result<Box<dyn AnyRun>> {
    let Some(path) = &config.init else { return job.start(config, None) };
    let weights = job.read_weights(path, config)?;
    if ModelNote::of(&weights).is_some_and(|theirs| !theirs.standardises_like(&job.note(config))) {
        output::note(format!(
            "note: {} was trained on inputs that were standardised by other rows",
            path.display()
        ));
    }
    job.start(config, Some(weights))
}

/// One process's work on one run's folder.
pub(super) struct Session<'a> {
    pub(super) job: &'a Job,
    pub(super) config: &'a Config,
    pub(super) folder: &'a Folder,
    pub(super) stop_after: Option<u64>,
    pub(super) started: Instant,
}

impl Session<'_> {
    /// Trains a new run.
    pub(super) fn begin(&self, run: Box<dyn AnyRun>, overwrite: bool) -> Result<Summary> {
        if !overwrite {
            self.folder.require_vacant()?;
        }
        if let Some(init) = self.config.init.as_ref().filter(|init| self.folder.is_own_model(init))
        {
            return Err(Error::input(
                init,
                "is `model.init`, and --overwrite would delete it; choose another --out",
            ));
        }
        let checkpoints = self.folder.lock()?;
        self.folder.clear(&checkpoints)?;
        self.train(run, checkpoints)
    }

    /// Trains on from the newest checkpoint, or from the start if there is none yet.
    pub(super) fn resume(&self, checkpoints: Checkpoints) -> Result<Summary> {
        // A checkpoint replaces the initial weights, whose file may be gone by now.
        let run = match self.folder.checkpoint_steps().is_empty() {
            true => start(self.job, self.config)?,
            false => self.job.start(self.config, None)?,
        };
        self.train(run, checkpoints)
    }

    fn train(&self, mut run: Box<dyn AnyRun>, checkpoints: Checkpoints) -> Result<Summary> {
        let Self { config, folder, stop_after, .. } = *self;
        let (steps, params, micro_batches) = (run.steps(), run.params(), run.micro_batches());
        let mut settings = config.resolved.clone();
        settings["data"]["micro_batches"] = (micro_batches as i64).into();
        let resumed = run.resume_from(self.pin(checkpoints, &settings))?;
        if let Some(step) = stop_after.filter(|&step| step <= resumed.step && resumed.step < steps)
        {
            return Err(Error::setting(
                "--stop-after",
                format!("must be above the {} steps already taken, not {step}", resumed.step),
            ));
        }
        resumed.damaged.iter().for_each(|damage| output::note(format!("warning: {damage}")));
        if resumed.step > 0 {
            output::note(format!(
                "{}: resuming after step {} of {steps}",
                folder.path().display(),
                resumed.step
            ));
        }

        progress::catch_interrupts();
        folder.write_config(&settings)?;
        if resumed.step < steps {
            folder.remove_results()?;
        }
        let (mut metrics, mut events) =
            (MetricsLog::create(folder, run.history())?, EventLog::create(folder, run.history())?);
        let mut progress = Progress::new(config.strategy_name, resumed.step, steps, stop_after);
        let trained = run.train(&mut [&mut metrics, &mut events, &mut progress]);
        drop(progress);
        let Trained { mut weights, last, node_times, node_steps_per_second } =
            trained.inspect_err(|_| self.name_last_checkpoint())?;

        weights.note = serde_json::to_string(&self.job.note(config)).ok();
        weights.write(folder.model())?;

        // A run that had finished before keeps the times that it measured then.
        let earlier = std::fs::read(folder.summary())
            .ok()
            .and_then(|json| serde_json::from_slice::<Summary>(&json).ok());
        if let Some(earlier) =
            earlier.filter(|earlier| earlier.steps == resumed.step && resumed.step == steps)
        {
            return Ok(earlier);
        }
        let evaluation = last.evaluation.unwrap_or_default();
        let status = if last.step == steps {
            "finished"
        } else if progress::is_interrupted() {
            "interrupted"
        } else {
            "stopped"
        };
        if last.skipped_steps > 0 && config.skip_non_finite {
            output::note(format!(
                "warning: {} of {} steps were not finite, and were skipped",
                last.skipped_steps, last.step
            ));
        }
        if evaluation.val_loss.is_some_and(|loss| !loss.is_finite()) {
            output::note("warning: the validation loss is NaN or infinite");
        }
        let summary = Summary {
            status: status.into(),
            folder: folder.path().display().to_string(),
            device: self.job.device_info.name.clone(),
            strategy: config.strategy_name.into(),
            nodes: config.nodes,
            steps: last.step,
            seed: config.seed,
            params,
            micro_batches,
            train_loss: Some(last.train_loss),
            val_loss: evaluation.val_loss,
            val_accuracy: evaluation.val_accuracy,
            local_val_loss: evaluation.local_val_loss,
            local_val_accuracy: evaluation.local_val_accuracy,
            consensus_distance: Some(evaluation.consensus_distance),
            correlation: evaluation.correlation,
            skipped_steps: last.skipped_steps,
            bytes_sent: last.bytes_sent,
            sim_seconds: last.sim_seconds,
            live_nodes: last.live_nodes,
            staleness: last.staleness,
            node_times,
            wall_seconds: self.started.elapsed().as_secs_f64(),
            node_steps_per_second,
        };
        folder.write_summary(&summary).map(|()| summary)
    }

    /// Ties the checkpoints to the data and to every setting that affects the result.
    fn pin(&self, checkpoints: Checkpoints, settings: &toml::Table) -> Checkpoints {
        let checkpoints =
            checkpoints.every(self.config.checkpoint_every).keep(self.config.checkpoint_keep);
        let is_path = |key: &str, value: &toml::Value| PATH_KEYS.contains(&key) && value.is_str();
        let pinned = flatten(settings).into_iter().filter(|(key, value)| !is_path(key, value));
        // What is absent is pinned as such, so that setting it later is a change too.
        let absent = self.config.absent.iter().map(|key| (key.clone(), "not set".to_owned()));
        let pins = absent.chain(pinned.map(|(key, value)| (key, value.to_string())));
        let pins = pins.filter(|(key, _)| !FREE_KEYS.contains(&key.as_str()));
        let checkpoints =
            pins.fold(checkpoints, |checkpoints, (key, value)| checkpoints.pin(key, value));
        checkpoints.pin("checksum of the data", format!("{:08x}", self.job.checksum))
    }

    fn name_last_checkpoint(&self) {
        if let Some(step) = self.folder.checkpoint_steps().last() {
            output::note(format!(
                "{}: the last good checkpoint is that of step {step}",
                self.folder.path().display()
            ));
        }
    }
}

fn describe(summary: &Summary) -> String {
    let Summary { status, folder, strategy, nodes, steps, params, device, skipped_steps, .. } =
        summary;
    let mut rows = vec![
        row!["run", format!("{strategy} on {nodes} nodes, {params} parameters, {device}")],
        row!["steps", format!("{steps}, {status}")],
        row!["training loss", output::loss(summary.train_loss)],
        row!["validation loss", output::loss(summary.val_loss)],
        row!["accuracy", output::percent(summary.val_accuracy)],
        row!["bytes sent", format_bytes(summary.bytes_sent)],
        row!["simulated time", output::duration(summary.sim_seconds)],
        row!["of which", time_shares(&summary.node_times)],
        row![
            "real time",
            format!(
                "{}, {:.0} node-steps/s",
                output::duration(summary.wall_seconds),
                summary.node_steps_per_second
            )
        ],
        row!["saved in", folder],
    ];
    rows.extend((*skipped_steps > 0).then(|| row!["skipped steps", skipped_steps]));
    rows.extend(
        (status != "finished").then(|| row!["continue with", format!("manynode resume {folder}")]),
    );
    output::table(rows, 2)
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
