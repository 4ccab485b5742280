//! One run, as its folder has it.

use std::collections::BTreeMap;
use std::path::Path;

use manynode_base::settings::table::{flatten, is_incidental, plain};
use manynode_base::{Error, Result};
use manynode_store::Folder;
use manynode_store::folder::{METRICS, TIMELINE, Trace};
use manynode_store::migrations::has_diverged;
use manynode_train::Timeline;
use manynode_train::workflow::Summary;
use serde::Deserialize;
use serde_json::Value;

use super::replay::Replay;

pub(super) struct Saved {
    pub(super) folder: Folder,
    /// Without the seed, and what does not affect the result.
    pub(super) settings: BTreeMap<String, String>,
    pub(super) seed: Option<String>,
    /// Null while the run is under way.
    pub(super) summary: Value,
    /// Step 0, if it started from a model. That is drawn, but is no result of the run.
    pub(super) start: Option<Point>,
    pub(super) points: Vec<Point>,
    pub(super) utilisation: Option<f64>,
    /// If its times are not those in its folder.
    pub(super) replay: Option<Replay>,
    pub(super) whole_run: Option<WholeRun>,
}

/// What the run that a small one stands in for would take, at its full length.
#[derive(Clone, Copy, Debug)]
pub struct WholeRun {
    /// Until the cluster holds the final model.
    pub days: f64,
    /// If it has prices.
    pub cost: Option<f64>,
}

/// A logged step. What it did not measure is NaN.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) step: f64,
    /// With those of the collection.
    pub(super) bytes: f64,
    /// Likewise.
    pub(super) seconds: f64,
    pub(super) measure: f64,
    /// Between the nodes.
    pub(super) distance: f64,
    pub(super) mean: Mean,
}

/// Where the model that was scored is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mean {
    /// The nodes or a server hold it.
    Held,
    /// It takes a collection, which is counted.
    Collected,
    /// It takes one, which the version that logged the step did not count.
    Uncounted,
}

/// The figures of a step in a run's files, after its measure.
const FIGURES: [&str; 7] = [
    "step",
    "bytes_sent",
    "sim_seconds",
    "consensus_distance",
    "distance_before_exchange",
    "collection_bytes",
    "collection_seconds",
];

impl Point {
    /// From [`FIGURES`], of which those that the file has no column for are `None`.
    fn new(measure: f64, figures: [Option<f64>; 7]) -> Self {
        let [step, bytes, seconds, distance, distance_before, collection_bytes, collection_seconds] =
            figures;
        let known = |figure: Option<f64>| figure.filter(|it| !it.is_nan());
        let mean = match known(collection_bytes) {
            Some(0.0) => Mean::Held,
            Some(_) => Mean::Collected,
            None if known(distance).is_some_and(|it| it > 0.0) => Mean::Uncounted,
            None => Mean::Held,
        };
        Self {
            step: step.unwrap_or(f64::NAN),
            bytes: bytes.unwrap_or(f64::NAN) + known(collection_bytes).unwrap_or(0.0),
            seconds: seconds.unwrap_or(f64::NAN) + known(collection_seconds).unwrap_or(0.0),
            measure,
            // Older runs have the distance only from after an exchange.
            distance: distance_before.or(distance).unwrap_or(f64::NAN),
            mean,
        }
    }
}

/// The folders of the runs at or below `path`.
pub(super) fn find(path: &Path, depth: usize) -> Vec<Folder> {
    if Folder::at(path).config().is_file() && path.join(METRICS).is_file() {
        return vec![Folder::at(path)];
    }
    let mut inside: Vec<_> = std::fs::read_dir(path)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|it| depth > 0 && it.is_dir())
        .collect();
    inside.sort();
    inside.iter().flat_map(|path| find(path, depth - 1)).collect()
}

impl Saved {
    /// Without its points, which depend on what all the runs of a report have measured.
    pub(super) fn open(folder: Folder) -> Result<Self> {
        let table = folder.settings()?;
        let summary = folder.read_summary::<Value>()?.unwrap_or_default();
        let settings =
            flatten(&table).into_iter().filter(|(key, _)| key != "seed" && !is_incidental(key));
        let mut settings: BTreeMap<_, _> =
            settings.map(|(key, value)| (key, plain(value))).collect();
        // Its settings have only the nodes that it ended with.
        let resized = summary.get("resizes").and_then(|_| Summary::deserialize(&summary).ok());
        settings.extend(resized.map(|summary| ("nodes".into(), summary.nodes_in_turn())));
        let utilisation = summary["utilisation"].as_f64();
        let seed = table.get("seed").map(ToString::to_string);
        Ok(Self {
            folder,
            settings,
            seed,
            summary,
            start: None,
            points: Vec::new(),
            utilisation,
            replay: None,
            whole_run: None,
        })
    }

    pub(super) fn status(&self) -> &str {
        if has_diverged(&self.summary) {
            return "diverged";
        }
        self.summary["status"].as_str().unwrap_or("unfinished")
    }

    pub(super) fn has_failed(&self) -> bool {
        self.summary["error"].is_string() || has_diverged(&self.summary)
    }

    /// Whether a run with the same settings and seed is the same experiment.
    pub(super) fn is_repeat_of(&self, other: &Self) -> bool {
        let theirs = other.folder.identity();
        let has_other_inputs = self.folder.identity().iter().any(|(name, checksum)| {
            name.starts_with("checksum") && theirs.get(name).is_some_and(|it| it != checksum)
        });
        // A program need not record all of its settings, so its figures must show that it is the same.
        let is_from_program = self.settings.get("command").is_some_and(|it| it == "library");
        let has_other_figures = self.points.iter().zip(&other.points).any(|(own, theirs)| {
            own.step == theirs.step
                && (own.measure.total_cmp(&theirs.measure).is_ne() || own.bytes != theirs.bytes)
        });
        !(has_other_inputs || (is_from_program && has_other_figures))
    }

    /// Greater for a run that has got further.
    pub(super) fn progress(&self) -> (bool, usize) {
        (self.status() == "finished", self.points.len())
    }

    /// Keeps the rows that have `measure`. A last row that a running process has half written is left out.
    pub(super) fn read_points(&mut self, measure: &str) -> Result<()> {
        let path = self.folder.path().join(METRICS);
        let bytes = std::fs::read(&path).map_err(|error| Error::input(&path, error))?;
        let whole_lines =
            &bytes[..bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1)];
        let mut reader = csv::Reader::from_reader(whole_lines);
        let mut row = csv::StringRecord::new();
        let header = reader.headers().map_err(|error| Error::input(&path, error))?;
        let position = |name| header.iter().position(|it| it == name);
        let measure_column = position(measure);
        let columns = FIGURES.map(position);
        // While a finished run is made longer, its summary and model are still those of its old end.
        let last_step = self.summary["steps"].as_f64().filter(|_| self.status() == "finished");
        let last_step = last_step.filter(|_| self.summary["train_loss"].is_number());
        while reader.read_record(&mut row).map_err(|error| Error::input(&path, error))? {
            let Some(measure_column) = measure_column.filter(|&at| !row[at].is_empty()) else {
                continue;
            };
            let number = |at: usize| match &row[at] {
                "" => Ok(f64::NAN),
                cell => cell.parse().map_err(|_| {
                    let line = row.position().map_or(0, csv::Position::line);
                    Error::input(&path, format!("has `{cell}` for a number in line {line}"))
                }),
            };
            let mut figures = [None; FIGURES.len()];
            for (figure, column) in figures.iter_mut().zip(columns) {
                *figure = column.map(number).transpose()?;
            }
            let point = Point::new(number(measure_column)?, figures);
            if last_step.is_some_and(|last| point.step > last) {
                break;
            }
            if point.step == 0.0 && measure == "val_loss" {
                self.start = Some(point);
            } else {
                self.points.push(point);
            }
        }
        // A run that stopped before its first evaluation was evaluated then.
        if self.points.is_empty()
            && let Some(measure) = self.summary[measure].as_f64()
        {
            let last = Some(self.last_point(measure));
            self.points.extend(last.filter(|it| (it.step + it.bytes + it.seconds).is_finite()));
        }
        Ok(())
    }

    /// The step of its summary.
    pub(super) fn last_point(&self, measure: f64) -> Point {
        let figure = |name| self.summary[if name == "step" { "steps" } else { name }].as_f64();
        Point::new(measure, FIGURES.map(figure))
    }

    /// Its simulated time, with the collection.
    pub(super) fn seconds_in_all(&self) -> Option<f64> {
        Some(self.last_point(f64::NAN).seconds).filter(|it| it.is_finite())
    }

    pub(super) fn timeline(&self) -> Result<Option<Timeline>> {
        match &self.replay {
            Some(replay) => Ok(Some(replay.timeline.clone())),
            None => Ok(self.folder.read::<Trace>(TIMELINE)?.map(Timeline::from)),
        }
    }
}
