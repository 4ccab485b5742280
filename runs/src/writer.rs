//! What every kind of run does with its folder.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use manynode_engine::weights::Weights;
use manynode_engine::{Cadence, Checkpoints, Error, History, Result, Resumed, Timeline, world};

use crate::folder::{
    CONFIG, EventLog, METRICS, MODEL, MetricsLog, SUMMARY, TIMELINE, trace::Trace,
};
use crate::format::table;
use crate::{Folder, row};
use manynode_engine::settings::table::{flatten, is_incidental, lookup};

/// One process's work on one run's folder.
pub struct Filing {
    /// Where the run is kept.
    pub folder: Folder,
    /// What `config.toml` holds.
    pub settings: toml::Table,
    /// The keys that the user set, unless the settings come from the folder itself.
    pub chosen_keys: Option<BTreeSet<String>>,
    /// What must not change before a resume, besides what the run itself knows.
    pub pins: BTreeMap<String, String>,
    /// Checksums of what the run starts from. Unlike a pin, one that is known on only one side of a
    /// resume is no change.
    pub checksums: BTreeMap<String, String>,
    /// When checkpoints are written.
    pub cadence: Cadence,
    /// How many of them are kept.
    pub keep: usize,
    /// The step after which to stop.
    pub stop_after: Option<u64>,
    /// Once it is set, the run saves and stops.
    pub interrupt: Option<&'static AtomicBool>,
    /// The name of the device.
    pub device: String,
    /// What a report calls the run.
    pub label: Option<String>,
    /// Text to keep with a trained model.
    pub model_note: Option<String>,
    /// Hears how the run is going.
    pub listener: Box<dyn FnMut(Notice)>,
    /// When the process turned to this run.
    pub started: Instant,
}

/// Something that a progress bar would show.
pub enum Notice<'a> {
    /// The run is about to go on from here towards this many steps.
    Started(&'a Resumed, u64),
    /// It has taken this many steps.
    Stepped(u64),
    /// It has logged a row.
    Logged(&'a History),
}

/// The logs that grow as a run goes; nothing on MPI ranks other than the first.
pub(crate) struct Logs(Option<(MetricsLog, EventLog)>);

impl Logs {
    pub(crate) fn catch_up(&mut self, history: &History) -> Result<()> {
        self.0.iter_mut().try_for_each(|(metrics, events)| {
            metrics.catch_up(history).and_then(|()| events.catch_up(history))
        })
    }
}

impl Filing {
    /// With no settings, and checkpoints as often as suits the device.
    pub fn new(folder: Folder) -> Self {
        Self {
            folder,
            settings: toml::Table::new(),
            chosen_keys: None,
            pins: BTreeMap::new(),
            checksums: BTreeMap::new(),
            cadence: Cadence::default(),
            keep: 2,
            stop_after: None,
            interrupt: None,
            device: String::new(),
            label: None,
            model_note: None,
            listener: Box::new(|_| ()),
            started: Instant::now(),
        }
    }

    /// Locks a folder that is new, or holds this same run.
    pub fn reopen(&self) -> Result<Checkpoints> {
        if !world::is_first() || !self.folder.holds_run() {
            self.folder.require_vacant()?;
            let checkpoints = self.folder.lock()?;
            // A run whose files were deleted by hand may have left its inventory.
            return self.folder.clear(&checkpoints).map(|()| checkpoints);
        }
        self.folder.require_writable(&self.settings)?;
        let checkpoints = self.folder.lock()?;
        self.require_same_settings(|_| true)?;
        self.require_same_identity()?;
        self.folder.require_resumable().map(|()| checkpoints)
    }

    /// Refuses a folder whose `config.toml` has another value for one of the keys that `is_checked`.
    pub fn require_same_settings(&self, is_checked: impl Fn(&str) -> bool) -> Result<()> {
        if !world::is_first() {
            return Ok(());
        }
        let earlier = self.folder.settings()?;
        let shown =
            |value: Option<&toml::Value>| value.map_or("not set".into(), ToString::to_string);
        for (key, _) in flatten(&earlier).into_iter().chain(flatten(&self.settings)) {
            let was = lookup(&earlier, &key);
            let now = lookup(&self.settings, &key);
            // A path is not pinned, because its file may move, but it may not be new.
            let counts = self.pins.contains_key(&key) || (was.is_none() && !is_incidental(&key));
            if counts && is_checked(&key) && shown(was) != shown(now) {
                return Err(self.another_run(&key, &shown(was), &shown(now)));
            }
        }
        Ok(())
    }

    fn identity(&self) -> BTreeMap<String, String> {
        self.pins.clone().into_iter().chain(self.checksums.clone()).collect()
    }

    /// Refuses a folder whose run started from other settings, data or weights.
    fn require_same_identity(&self) -> Result<()> {
        if !world::is_first() {
            return Ok(());
        }
        let earlier = self.folder.identity();
        let identity = self.identity();
        let changed = identity
            .iter()
            .filter(|(name, now)| earlier.get(*name).is_some_and(|was| was != *now))
            // A setting says more than a checksum that follows from it.
            .min_by_key(|(name, _)| name.starts_with("checksum"));
        changed.map_or(Ok(()), |(name, now)| Err(self.another_run(name, &earlier[name], now)))
    }

    fn another_run(&self, name: &str, was: &str, now: &str) -> Error {
        let problem = format!(
            "holds another run: `{name}` has changed from {was} to {now}; choose another folder, or overwrite it"
        );
        Error::input(self.folder.path(), problem)
    }

    pub(crate) fn pin(&self, checkpoints: Checkpoints) -> Checkpoints {
        let checkpoints = checkpoints.cadence(self.cadence).keep(self.keep);
        self.pins.iter().fold(checkpoints, |checkpoints, (key, value)| checkpoints.pin(key, value))
    }

    /// Makes the folder that of a run which has got as far as `resumed`, of `steps`.
    pub(crate) fn open_logs(
        &mut self,
        resumed: &Resumed,
        steps: u64,
        history: &History,
        model: &str,
    ) -> Result<Logs> {
        if let Some(step) =
            self.stop_after.filter(|&step| step <= resumed.step && resumed.step < steps)
        {
            return Err(Error::setting(
                "--stop-after",
                format!("must be above the {} steps already taken, not {step}", resumed.step),
            ));
        }
        let stop_after = self.stop_after.map_or_else(|| "not set".into(), |step| step.to_string());
        world::require_same(&[("--stop-after".into(), stop_after)].into())?;
        self.folder.require_writable(&self.settings)?;
        self.require_same_identity()?;
        (self.listener)(Notice::Started(resumed, steps));
        self.folder.claim(&[CONFIG, METRICS])?;
        self.folder.note_origin(self.identity(), self.chosen_keys.clone())?;
        self.folder.write_config(&self.settings)?;
        if resumed.step < steps {
            self.folder.remove_results()?;
        }
        let events = world::is_first()
            .then(|| EventLog::create(&self.folder, &self.settings, model))
            .transpose()?;
        let mut logs = Logs(events.map(|events| (MetricsLog::new(&self.folder), events)));
        logs.catch_up(history).map(|()| logs)
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupt.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    pub(crate) fn status(&self, step: u64, steps: u64) -> &'static str {
        match step == steps {
            true => "finished",
            false if self.is_interrupted() => "interrupted",
            false => "stopped",
        }
    }

    pub(crate) fn write_model(&self, weights: &Weights, timeline: &Timeline) -> Result<()> {
        self.folder.claim(&[MODEL, TIMELINE, SUMMARY])?;
        if world::is_first() {
            weights.write(self.folder.model())?;
        }
        self.folder.write_json(TIMELINE, &Trace::from(timeline))
    }
}

/// A model's tensors with their shapes and sizes.
pub(crate) fn model_summary(weights: &Weights) -> String {
    let tensors = weights.tensors.iter().map(|(name, data)| {
        row![name, format!("{:?}", data.shape().as_slice()), data.num_elements()]
    });
    let total =
        row!["all", "", weights.tensors.values().map(|data| data.num_elements()).sum::<usize>()];
    table(tensors.chain([total]), 2)
}
