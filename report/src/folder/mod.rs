//! The folder in which a run is kept.

mod events;
mod inventory;
mod metrics;
pub(crate) mod trace;

use std::fs;
use std::path::{Path, PathBuf};

use manynode_engine::durable::{create_folder, sync_folder, write_atomically};
use manynode_engine::{Checkpoints, Error, Result, world};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::events::EventLog;
pub(crate) use self::metrics::MetricsLog;

pub(crate) const CONFIG: &str = "config.toml";
pub(crate) const METRICS: &str = "metrics.csv";
pub(crate) const TIMELINE: &str = "timeline.json";
pub(crate) const LEDGER: &str = "collectives.json";
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const MODEL: &str = "model.safetensors";
const CHECKPOINTS: &str = "checkpoints";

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
        match path.join(CONFIG).is_file() || !world::is_first() {
            true => Ok(Self::at(path)),
            false => {
                Err(Error::input(path, format!("is not the folder of a run: it has no {CONFIG}")))
            }
        }
    }

    /// Creates `runs/NAME-N` for the first N that is free.
    pub fn fresh(name: &str) -> Result<Self> {
        if !world::is_first() {
            return Ok(Self::at(name));
        }
        let unusable = |error| {
            Error::input(
                "runs",
                format!("cannot be written to ({error}); choose a folder with --out"),
            )
        };
        create_folder(Path::new("runs")).map_err(unusable)?;
        for path in (1u64..).map(|number| Path::new("runs").join(format!("{name}-{number:03}"))) {
            match fs::create_dir(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                created => {
                    created.and_then(|()| sync_folder(Path::new("runs"))).map_err(unusable)?;
                    return Ok(Self(path));
                }
            }
        }
        unreachable!("there are more numbers than folders")
    }

    /// A name that every file system takes. If that loses anything of `label`, a checksum keeps it apart.
    pub fn name_for(label: &str) -> String {
        let is_safe =
            |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || "-_=.,".contains(it);
        let label = label.replace(' ', ",");
        let kept: String = label
            .to_lowercase()
            .chars()
            .map(|it| if is_safe(it) { it } else { '_' })
            .take(80)
            .collect();
        match kept == label && !kept.is_empty() && !kept.starts_with('.') && !kept.ends_with('.') {
            true => kept,
            false => format!(
                "{}-{:08x}",
                kept.trim_matches('.'),
                crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(label.as_bytes())
            ),
        }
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

    /// The model's file, which must be there.
    pub fn existing_model(&self) -> Result<PathBuf> {
        let missing = || {
            Error::input(&self.0, format!("has no {MODEL} yet; `manynode resume` finishes the run"))
        };
        Some(self.model()).filter(|path| path.is_file()).ok_or_else(missing)
    }

    /// The steps of its checkpoints, oldest first.
    pub fn checkpoint_steps(&self) -> Vec<u64> {
        Checkpoints::steps_in(self.0.join(CHECKPOINTS))
    }

    /// Creates the folder if need be. No other process can use it while the result lives.
    pub fn lock(&self) -> Result<Checkpoints> {
        Checkpoints::open(self.0.join(CHECKPOINTS))
    }

    /// Refuses a folder in which a run would start again from nothing and replace results.
    pub fn require_resumable(&self) -> Result<()> {
        let has_results = self.model().exists();
        let can_go_on = self.holds_run()
            && self.0.join(CHECKPOINTS).is_dir()
            && !(has_results && self.checkpoint_steps().is_empty());
        match can_go_on || !world::is_first() {
            true => Ok(()),
            false => Err(Error::input(&self.0, "has no checkpoint to resume from")),
        }
    }

    /// Its settings.
    pub fn settings(&self) -> Result<toml::Table> {
        let text = fs::read_to_string(self.config())
            .map_err(|error| Error::input(self.config(), error))?;
        let parsed = text.trim_start_matches('\u{feff}').parse();
        let mut settings = parsed.map_err(|error| Error::input(self.config(), error))?;
        crate::complete_settings(&mut settings);
        Ok(settings)
    }

    /// One of its JSON files, or `None` if that is absent.
    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::input(path, error)),
            Ok(json) => serde_json::from_slice(&json)
                .map_err(|error| Error::input(path, format!("is damaged: {error}"))),
        }
    }

    pub(crate) fn read_summary<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.read(SUMMARY)
    }

    pub(crate) fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.claim(&[name])?;
        if world::is_first() { write_atomically(&self.0.join(name), bytes) } else { Ok(()) }
    }

    pub(crate) fn write_config(&self, settings: &toml::Table) -> Result<()> {
        self.write(CONFIG, settings.to_string().as_bytes())
    }

    pub(crate) fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.write(
            name,
            &serde_json::to_vec(value).map_err(|error| Error::output(self.0.join(name), error))?,
        )
    }

    pub(crate) fn write_summary(&self, summary: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string_pretty(summary)
            .map_err(|error| Error::output(self.summary(), error))?;
        self.write(SUMMARY, format!("{json}\n").as_bytes())
    }
}
