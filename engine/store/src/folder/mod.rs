//! The folder in which a run is kept.

mod identity;
mod inventory;
mod output;
mod trace;
mod writer;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result, text};
use manynode_comm::World;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Checkpoints;

pub use self::identity::{CODE_CHECKSUM, Identity, UNKNOWN_CHECKSUM};
pub use self::inventory::{INVENTORY, Inventory, RUN_FILES, files_of};
pub use self::output::OutputFolder;
pub use self::trace::Trace;
pub use self::writer::{OutputFile, RunWriter};

/// Every setting.
pub const CONFIG: &str = "config.toml";
/// A row for each logged step.
pub const METRICS: &str = "metrics.csv";
/// What the nodes did.
pub const TIMELINE: &str = "timeline.json";
/// The record from which a run is timed again.
pub const LEDGER: &str = "collectives.json";
/// The result.
pub const SUMMARY: &str = "summary.json";
/// The weights.
pub const MODEL: &str = "model.safetensors";
/// The folder of checkpoints.
pub const CHECKPOINTS: &str = "checkpoints";

/// The files of a run. MPI ranks other than the first never touch them.
#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    /// The folder at `path`, whatever it holds.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// A folder that must hold a run.
    pub fn of_run(path: &Path) -> Result<Self> {
        if World::of_process().is_first() && !path.join(CONFIG).is_file() {
            let problem = format!("is not the folder of a run: it has no {CONFIG}");
            return Err(Error::input(path, problem));
        }
        Ok(Self::at(path))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file of its settings.
    pub fn config(&self) -> PathBuf {
        self.0.join(CONFIG)
    }

    /// The file of its result.
    pub fn summary(&self) -> PathBuf {
        self.0.join(SUMMARY)
    }

    /// The file of its model.
    pub fn model(&self) -> PathBuf {
        self.0.join(MODEL)
    }

    /// The model's file, which must be there, and be of a run that has not diverged.
    pub fn existing_model(&self) -> Result<PathBuf> {
        if let Ok(Some(summary)) = self.read_summary::<Value>()
            && crate::migrations::has_diverged(&summary)
        {
            let path = self.0.display();
            return Err(Error::Contract(format!(
                "{path}: the run has diverged, and left no model to use"
            )));
        }
        let missing = || {
            Error::input(&self.0, format!("has no {MODEL} yet; `manynode resume` finishes the run"))
        };
        Some(self.model()).filter(|path| path.is_file()).ok_or_else(missing)
    }

    /// The steps of its checkpoints, oldest first.
    pub fn checkpoint_steps(&self) -> Vec<u64> {
        Checkpoints::steps_in(self.0.join(CHECKPOINTS))
    }

    /// What its newest checkpoint with a whole manifest has pinned.
    pub fn checkpoint_identity(&self) -> BTreeMap<String, String> {
        Checkpoints::identity_in(&self.0.join(CHECKPOINTS))
    }

    /// Its settings.
    pub fn settings(&self) -> Result<toml::Table> {
        let parsed = text::read(&self.config(), u64::MAX)?.parse();
        let mut settings = parsed.map_err(|error| Error::input(self.config(), error))?;
        crate::migrations::complete_settings(&mut settings);
        Ok(settings)
    }

    /// One of its JSON files, or `None` if that is absent.
    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::input(path, error)),
            Ok(json) => serde_json::from_slice(&json)
                .map_err(|error| Error::input(path, format!("is damaged: {error}"))),
        }
    }

    /// Its summary, or `None` if it has not ended or stopped.
    pub fn read_summary<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.read(SUMMARY)
    }
}
