//! One process's hold on one run's folder.

use std::collections::BTreeSet;

use manynode_base::settings::table::{flatten, is_incidental, lookup};
use manynode_base::{Error, Result};
use manynode_cluster::Timeline;
use serde::Serialize;

use super::identity::{CODE_CHECKSUM, Change};
use super::{CONFIG, Identity, METRICS, MODEL, OutputFolder, SUMMARY, TIMELINE, Trace};
use crate::resizing::{follows_nodes, has_other_nodes};
use crate::weights::Weights;
use crate::{Cadence, Checkpoints, LENGTH_KEYS};

/// A file that only some kinds of run write.
pub struct OutputFile {
    /// Its name in the run's folder.
    pub name: &'static str,
    /// Its content.
    pub bytes: Vec<u8>,
}

type ConvertModel = Box<dyn Fn(&mut Weights)>;

/// Writes one run into its folder, once it has made sure that the folder holds no other.
pub struct RunWriter {
    /// Where the run is kept.
    pub folder: OutputFolder,
    /// What `config.toml` holds.
    pub settings: toml::Table,
    /// Whether the whole run follows from those, as it does from a file and not from a program.
    pub has_every_setting: bool,
    /// The keys that the user set.
    pub chosen_keys: Option<BTreeSet<String>>,
    /// Whether the settings come from the folder itself, which is then not [reopened](Self::reopen).
    pub is_resumed: bool,
    /// What must not change before the run goes on.
    pub identity: Identity,
    /// Whether a training run may have another length than the folder's.
    pub is_extendable: bool,
    /// Whether it may have another number of nodes.
    pub is_resizable: bool,
    /// When checkpoints are written.
    pub cadence: Cadence,
    /// How many of them are kept.
    pub keep: usize,
    /// Text to keep with a trained model.
    pub model_note: Option<String>,
    /// What the saved model takes over from the one that it started from, which a resume may not find again.
    pub heritage: Option<Weights>,
    /// Turns the weights that were trained into those that are saved.
    pub convert_model: Option<ConvertModel>,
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
            is_resumed: false,
            identity: Identity::default(),
            is_extendable: false,
            is_resizable: false,
            cadence: Cadence::default(),
            keep: Self::KEEP,
            model_note: None,
            heritage: None,
            convert_model: None,
        }
    }

    /// Locks a folder that is new, or holds this same run.
    pub fn reopen(&self) -> Result<Checkpoints> {
        if !self.folder.world.is_first() || !self.folder.holds_run() {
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
        if !self.folder.world.is_first() {
            return Ok(());
        }
        let earlier = self.folder.settings()?;
        let shown =
            |value: Option<&toml::Value>| value.map_or("not set".into(), ToString::to_string);
        let is_resized = self.is_resizable && earlier.get("nodes") != self.settings.get("nodes");
        for (key, _) in flatten(&earlier).into_iter().chain(flatten(&self.settings)) {
            let was = lookup(&earlier, &key);
            let now = lookup(&self.settings, &key);
            // A path is not a part of the identity, because its file may move, but it may not be new.
            let is_new = was.is_none() && !is_incidental(&key);
            let counts = self.identity.settings.contains_key(&key) || is_new;
            if counts
                && is_checked(&key)
                && !self.may_change(&key, is_resized)
                && shown(was) != shown(now)
            {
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
    fn require_same_identity(&self) -> Result<()> {
        let Some(mut earlier) = self.folder.inventory() else { return Ok(()) };
        // A crash may leave the inventory with other nodes than the settings, which then count.
        let is_resized =
            self.is_resizable && has_other_nodes(&earlier.identity, &self.identity.settings);
        earlier.identity.retain(|key, _| !self.may_change(key, is_resized));
        earlier.description.retain(|key, _| !self.may_change(key, is_resized));
        match self.identity.change_since(&earlier) {
            Some(change) => Err(self.another_run(change)),
            None => Ok(()),
        }
    }

    fn may_change(&self, key: &str, is_resized: bool) -> bool {
        (self.is_extendable && LENGTH_KEYS.contains(&key))
            || (is_resized && follows_nodes(key))
            || (self.is_resumed && key.ends_with(CODE_CHECKSUM))
    }

    /// What cannot be compared with the run that the folder holds, if it holds one.
    pub fn blind_spots(&self) -> Vec<String> {
        if self.has_every_setting || !self.folder.world.is_first() || !self.folder.holds_run() {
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
    pub fn configure(&self, checkpoints: Checkpoints) -> Checkpoints {
        let mut checkpoints = checkpoints.cadence(self.cadence).keep(self.keep);
        for (key, value) in &self.identity.settings {
            checkpoints = checkpoints.pin(key, value);
        }
        if self.is_resizable { checkpoints.resizable() } else { checkpoints }
    }

    /// Makes the folder that of a run which has taken `step` steps. One that `keeps_results` has them until
    /// it has new ones.
    pub fn begin(&self, step: u64, keeps_results: bool) -> Result<()> {
        if !self.folder.world.is_first() {
            return Ok(());
        }
        // Its checkpoint has had the first word, since that names the step which no longer fits.
        if self.is_resumed {
            self.folder.require_writable(&self.settings)?;
            self.require_same_identity()?;
        }
        self.folder.claim(&[CONFIG, METRICS])?;
        // A program cannot vouch for the settings of steps whose run recorded none.
        let mut identity = self.identity.clone();
        let is_described = self.folder.inventory().is_some_and(|it| !it.description.is_empty());
        if step > 0 && !is_described && !self.has_every_setting {
            identity.description = Default::default();
        }
        let chosen_keys = self.chosen_keys.clone().filter(|_| !self.is_resumed);
        self.folder.note_origin(&identity, chosen_keys)?;
        if let Some(heritage) = &self.heritage {
            self.folder.write_heritage(heritage)?;
        }
        self.folder.write_config(&self.settings)?;
        if keeps_results { Ok(()) } else { self.folder.remove_results() }
    }

    /// Writes all results but the summary, which comes last.
    pub fn write_results(
        &self,
        mut weights: Weights,
        timeline: &Timeline,
        files: &[OutputFile],
    ) -> Result<()> {
        if !self.folder.world.is_first() {
            return Ok(());
        }
        self.folder.claim(&[MODEL, TIMELINE, SUMMARY])?;
        if let Some(convert) = &self.convert_model {
            convert(&mut weights);
        }
        weights.note = self.model_note.clone().or(weights.note);
        weights.write(self.folder.model())?;
        let trace = serde_json::to_vec(&Trace::from(timeline));
        self.folder.write(TIMELINE, &trace.map_err(|error| Error::output(TIMELINE, error))?)?;
        files.iter().try_for_each(|file| self.folder.write(file.name, &file.bytes))
    }

    /// Writes `summary.json`.
    pub fn write_summary(&self, summary: &impl Serialize) -> Result<()> {
        if !self.folder.world.is_first() {
            return Ok(());
        }
        let json = serde_json::to_string_pretty(summary);
        let json = json.map_err(|error| Error::output(self.folder.summary(), error))?;
        self.folder.write(SUMMARY, format!("{json}\n").as_bytes())
    }
}
