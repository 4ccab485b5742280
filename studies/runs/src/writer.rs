//! One process's hold on one run's folder.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use manynode_base::settings::table::{flatten, is_incidental, lookup};
use manynode_base::{Error, Result};
use manynode_store::folder::Change;
use manynode_store::{Identity, OutputFolder};
use manynode_train::weights::Weights;
use manynode_train::{Cadence, Checkpoints, Length, world};

use crate::Notice;

type ConvertModel = Box<dyn Fn(&mut Weights)>;

/// Writes one run into its folder, once it has made sure that the folder holds no other.
pub struct RunWriter {
    /// Where the run is kept.
    pub folder: OutputFolder,
    /// What `config.toml` holds.
    pub settings: toml::Table,
    /// Whether the whole run follows from those, as it does from a file and not from a program.
    pub has_every_setting: bool,
    /// The keys that the user set, unless the settings come from the folder itself.
    pub chosen_keys: Option<BTreeSet<String>>,
    /// What must not change before the run goes on.
    pub identity: Identity,
    /// Whether a training run may have another length than the folder's.
    pub is_extendable: bool,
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
    /// What the saved model takes over from the one that it started from, which a resume may not find again.
    pub heritage: Option<Weights>,
    /// Turns the weights that were trained into those that are saved.
    pub convert_model: Option<ConvertModel>,
    /// Hears how the run is going.
    pub listener: Box<dyn FnMut(Notice)>,
    /// When the process turned to this run.
    pub started: Instant,
}

impl RunWriter {
    /// The checkpoints that are kept by default.
    pub const KEEP: usize = 2;

    /// With no settings, and checkpoints as often as suits the device.
    pub fn new(folder: OutputFolder) -> Self {
        Self {
            folder,
            settings: toml::Table::new(),
            has_every_setting: false,
            chosen_keys: None,
            identity: Identity::default(),
            is_extendable: false,
            cadence: Cadence::default(),
            keep: Self::KEEP,
            stop_after: None,
            interrupt: None,
            device: String::new(),
            label: None,
            model_note: None,
            heritage: None,
            convert_model: None,
            listener: Box::new(|_| ()),
            started: Instant::now(),
        }
    }

    /// Locks a folder that is new, or holds this same run.
    pub fn reopen(&self) -> Result<Checkpoints> {
        if !world::is_first() || !self.folder.holds_run() {
            self.folder.require_vacant()?;
            // A run whose files were deleted by hand may have left its inventory.
            return self.folder.lock_and_clear();
        }
        self.folder.require_writable(&self.settings)?;
        let checkpoints = self.folder.lock()?;
        self.require_same_settings(|_| true)?;
        self.require_same_identity()?;
        self.folder.require_resumable()?;
        Ok(checkpoints)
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
            // A path is not a part of the identity, because its file may move, but it may not be new.
            let is_new = was.is_none() && !is_incidental(&key);
            let counts = self.identity.settings.contains_key(&key) || is_new;
            if counts && is_checked(&key) && !self.may_change(&key) && shown(was) != shown(now) {
                return Err(self.another_run(Change {
                    name: key,
                    was: shown(was),
                    now: shown(now),
                }));
            }
        }
        Ok(())
    }

    /// Refuses a folder whose run started from other settings, data or weights.
    pub(crate) fn require_same_identity(&self) -> Result<()> {
        if !world::is_first() {
            return Ok(());
        }
        let Some(mut earlier) = self.folder.inventory() else { return Ok(()) };
        earlier.identity.retain(|key, _| !self.may_change(key));
        earlier.description.retain(|key, _| !self.may_change(key));
        match self.identity.change_since(&earlier) {
            Some(change) => Err(self.another_run(change)),
            None => Ok(()),
        }
    }

    fn may_change(&self, key: &str) -> bool {
        self.is_extendable && Length::KEYS.contains(&key)
    }

    /// What cannot be compared with the run that the folder holds, if it holds one.
    pub(crate) fn blind_spots(&self) -> Vec<String> {
        if self.has_every_setting || !world::is_first() || !self.folder.holds_run() {
            return Vec::new();
        }
        self.identity.blind_spots(&self.folder.inventory().unwrap_or_default())
    }

    fn another_run(&self, Change { name, was, now }: Change) -> Error {
        let problem = format!(
            "holds another run: `{name}` has changed from {was} to {now}; choose another folder, or overwrite it"
        );
        Error::input(self.folder.path(), problem)
    }

    /// Gives the checkpoints their cadence, and ties them to the run's settings.
    pub(crate) fn configure(&self, checkpoints: Checkpoints) -> Checkpoints {
        let mut checkpoints = checkpoints.cadence(self.cadence).keep(self.keep);
        for (key, value) in &self.identity.settings {
            checkpoints = checkpoints.pin(key, value);
        }
        checkpoints
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupt.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    /// The `status` of a run that has ended after `step` of `steps`.
    pub(crate) fn status(&self, step: u64, steps: u64) -> &'static str {
        if step == steps {
            "finished"
        } else if self.is_interrupted() {
            "interrupted"
        } else {
            "stopped"
        }
    }
}
