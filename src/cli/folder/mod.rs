//! The folder in which a run is kept.

mod events;
mod metrics;

use std::fs;
use std::path::{Path, PathBuf};

use manynode::{Checkpoints, Error, Result};
use manynode_engine::weights::write_atomically;

pub(super) use self::events::EventLog;
pub(super) use self::metrics::MetricsLog;

const CONFIG: &str = "config.toml";
const METRICS: &str = "metrics.csv";
const SUMMARY: &str = "summary.json";
const MODEL: &str = "model.safetensors";
const CHECKPOINTS: &str = "checkpoints";

#[derive(Clone, Debug)]
pub(super) struct Folder(PathBuf);

impl Folder {
    pub(super) fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// A folder that must hold a run.
    pub(super) fn of_run(path: &Path) -> Result<Self> {
        match path.join(CONFIG).is_file() {
            true => Ok(Self::at(path)),
            false => {
                Err(Error::input(path, format!("is not the folder of a run: it has no {CONFIG}")))
            }
        }
    }

    /// Creates `runs/NAME-N` for the first N that is free.
    pub(super) fn fresh(name: &str) -> Result<Self> {
        let unusable = |error| {
            Error::input(
                "runs",
                format!("cannot be written to ({error}); choose a folder with --out"),
            )
        };
        fs::create_dir_all("runs").map_err(unusable)?;
        for path in (1u64..).map(|number| Path::new("runs").join(format!("{name}-{number:03}"))) {
            match fs::create_dir(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                created => return created.map(|()| Self(path)).map_err(unusable),
            }
        }
        unreachable!("there are more numbers than folders")
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn config(&self) -> PathBuf {
        self.0.join(CONFIG)
    }

    pub(super) fn summary(&self) -> PathBuf {
        self.0.join(SUMMARY)
    }

    pub(super) fn model(&self) -> PathBuf {
        self.0.join(MODEL)
    }

    /// The model's file, which must be there.
    pub(super) fn existing_model(&self) -> Result<PathBuf> {
        let missing = || {
            Error::input(&self.0, format!("has no {MODEL} yet; `manynode resume` finishes the run"))
        };
        Some(self.model()).filter(|path| path.is_file()).ok_or_else(missing)
    }

    pub(super) fn checkpoint_steps(&self) -> Vec<u64> {
        Checkpoints::steps_in(self.0.join(CHECKPOINTS))
    }

    /// Creates the folder if need be. No other process can use it while the result lives.
    pub(super) fn lock(&self) -> Result<Checkpoints> {
        Checkpoints::open(self.0.join(CHECKPOINTS))
    }

    /// Refuses a folder in which a new run would replace something.
    pub(super) fn require_vacant(&self) -> Result<()> {
        let taken =
            [CONFIG, METRICS, SUMMARY, MODEL].into_iter().find(|name| self.0.join(name).exists());
        let Some(name) = taken.or((!self.checkpoint_steps().is_empty()).then_some(CHECKPOINTS))
        else {
            return Ok(());
        };
        // If another process is at work here, that is the more useful thing to hear.
        if self.0.join(CHECKPOINTS).is_dir() {
            self.lock()?;
        }
        let advice =
            "continue it with `manynode resume`, choose another --out, or pass --overwrite";
        Err(Error::input(&self.0, format!("already holds a run ({name}); {advice}")))
    }

    /// Refuses a folder in which a run would start again from nothing and replace results.
    pub(super) fn require_resumable(&self) -> Result<()> {
        let has_results = self.model().exists() || self.summary().exists();
        match self.0.join(CHECKPOINTS).is_dir()
            && !(has_results && self.checkpoint_steps().is_empty())
        {
            true => Ok(()),
            false => Err(Error::input(&self.0, "has no checkpoint to resume from")),
        }
    }

    pub(super) fn is_own_model(&self, path: &Path) -> bool {
        path.canonicalize()
            .is_ok_and(|path| self.model().canonicalize().is_ok_and(|own| own == path))
    }

    /// Deletes an earlier run's files, and no others. The settings go first, so that what a crash
    /// leaves cannot be resumed.
    pub(super) fn clear(&self, checkpoints: &Checkpoints) -> Result<()> {
        self.remove(&[CONFIG, METRICS, SUMMARY, MODEL]).and_then(|()| checkpoints.clear())
    }

    /// Deletes the model and summary of a run that goes on, so that a crash leaves no stale ones.
    pub(super) fn remove_results(&self) -> Result<()> {
        self.remove(&[SUMMARY, MODEL])
    }

    fn remove(&self, names: &[&str]) -> Result<()> {
        let mut present = names.iter().map(|name| self.0.join(name)).filter(|path| path.exists());
        present.try_for_each(|path| {
            fs::remove_file(&path).map_err(|error| Error::output(&path, error))
        })
    }

    pub(super) fn write_config(&self, settings: &toml::Table) -> Result<()> {
        write_atomically(&self.config(), settings.to_string().as_bytes())
    }

    pub(super) fn write_summary(&self, summary: &impl serde::Serialize) -> Result<()> {
        let json = serde_json::to_string_pretty(summary)
            .map_err(|error| Error::output(self.summary(), error))?;
        write_atomically(&self.summary(), format!("{json}\n").as_bytes())
    }
}
