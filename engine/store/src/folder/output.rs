//! Writes into the folder of a run. No file that the run did not write is ever replaced or deleted.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use manynode_base::durable::{create_folder, sync_folder, write_atomically};
use manynode_base::{Error, Result, text};
use manynode_comm::World;

use super::{
    CHECKPOINTS, CONFIG, Folder, INVENTORY, Identity, Inventory, METRICS, MODEL, RUN_FILES,
    files_of,
};
use crate::Checkpoints;
use crate::weights::Weights;

/// What the saved model takes over from the one that it started from.
const HERITAGE: &str = "checkpoints/.heritage.safetensors";

/// A [`Folder`] that can be written to. MPI ranks other than the first never touch it.
#[derive(Clone, Debug)]
pub struct OutputFolder {
    folder: Folder,
    /// The processes that share its run.
    pub world: World,
}

impl Deref for OutputFolder {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.folder
    }
}

impl OutputFolder {
    /// The folder at `path`, whatever it holds.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { folder: Folder::at(path), world: World::of_process() }
    }

    /// Creates `runs/NAME-N` for the first N that is free.
    pub fn fresh(name: &str) -> Result<Self> {
        if !World::of_process().is_first() {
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
                    return Ok(Self::at(path));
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
        if kept == label && !kept.is_empty() && kept.trim_matches('.') == kept {
            return kept;
        }
        let checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(label.as_bytes());
        format!("{}-{checksum:08x}", kept.trim_matches('.'))
    }

    /// Creates the folder if need be. No other process can use it while the result lives.
    pub fn lock(&self) -> Result<Checkpoints> {
        Checkpoints::open(self.path().join(CHECKPOINTS))
    }

    /// Refuses a folder in which a run would start again from nothing and replace results.
    pub fn require_resumable(&self) -> Result<()> {
        let has_results = self.model().exists();
        let can_go_on = self.holds_run()
            && self.path().join(CHECKPOINTS).is_dir()
            && !(has_results && self.checkpoint_steps().is_empty());
        if self.world.is_first() && !can_go_on {
            return Err(Error::input(self.path(), "has no checkpoint to resume from"));
        }
        Ok(())
    }

    /// Refuses a folder that has any of these files, or checkpoints, from something else than its run.
    fn require_no_foreign(&self, names: &[&str]) -> Result<()> {
        let inventory = self.inventory();
        let is_own = |name: &str| inventory.as_ref().is_some_and(|it| it.files.contains(name));
        let mut foreign: Vec<_> =
            names.iter().copied().filter(|name| self.has(name) && !is_own(name)).collect();
        if inventory.is_none() && Checkpoints::would_replace_in(self.path().join(CHECKPOINTS)) {
            foreign.push(CHECKPOINTS);
        }
        if foreign.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "holds {}, which no run here wrote and a run keeps for its own files; move that away, or choose another --out",
            foreign.join(", ")
        );
        Err(Error::input(self.path(), problem))
    }

    /// Refuses a folder that holds a run, or any file with a name that runs use.
    pub fn require_vacant(&self) -> Result<()> {
        if !self.world.is_first() {
            return Ok(());
        }
        let Some(Inventory { files, .. }) = self.inventory() else {
            return self.require_no_foreign(&RUN_FILES);
        };
        let taken = RUN_FILES.into_iter().find(|name| files.contains(*name) && self.has(name));
        let Some(name) = taken.or((!self.checkpoint_steps().is_empty()).then_some(CHECKPOINTS))
        else {
            return self.require_no_foreign(&RUN_FILES);
        };
        // If another process is at work here, that is the more useful thing to hear.
        if self.path().join(CHECKPOINTS).is_dir() {
            self.lock()?;
        }
        let advice =
            "continue it with `manynode resume`, choose another --out, or pass --overwrite";
        Err(Error::input(self.path(), format!("already holds a run ({name}); {advice}")))
    }

    /// Refuses a folder in which a run with these settings would replace a file that no run wrote.
    pub fn require_writable(&self, settings: &toml::Table) -> Result<()> {
        if self.world.is_first() { self.require_no_foreign(&files_of(settings)) } else { Ok(()) }
    }

    /// Whether [`lock_and_clear`](Self::lock_and_clear) would delete this file. A run's folder stands for its model.
    pub fn would_delete(&self, path: &Path) -> bool {
        let Some(Inventory { files, .. }) = self.inventory() else { return false };
        let file = if path.is_dir() { path.join(MODEL) } else { path.to_owned() };
        let Ok(file) = file.canonicalize() else { return false };
        let checkpoints = self.path().join(CHECKPOINTS);
        let steps = self
            .checkpoint_steps()
            .into_iter()
            .map(|step| Checkpoints::path_in(&checkpoints, step));
        let own = files.iter().map(|name| self.path().join(name)).chain(steps);
        own.filter_map(|own| own.canonicalize().ok()).any(|own| file.starts_with(own))
    }

    /// Lists files that the run is about to write. The folder must be locked.
    pub(super) fn claim(&self, names: &[&str]) -> Result<()> {
        let mut inventory = self.inventory().unwrap_or_default();
        if self.has(INVENTORY) && names.iter().all(|name| inventory.files.contains(*name)) {
            return Ok(());
        }
        self.require_no_foreign(names)?;
        inventory.files.extend(names.iter().map(|&name| name.to_owned()));
        self.save_inventory(&inventory)
    }

    /// Notes what the run started from, and the keys that were chosen unless it has some. The folder must
    /// be locked.
    pub(super) fn note_origin(
        &self,
        identity: &Identity,
        chosen_keys: Option<BTreeSet<String>>,
    ) -> Result<()> {
        let mut inventory = self.inventory().unwrap_or_default();
        identity.add_to(&mut inventory);
        inventory.chosen_keys = inventory.chosen_keys.or(chosen_keys);
        self.save_inventory(&inventory)
    }

    /// Locks it, and deletes an earlier run's files and no others.
    pub fn lock_and_clear(&self) -> Result<Checkpoints> {
        let checkpoints = self.lock()?;
        self.clear(&checkpoints)?;
        Ok(checkpoints)
    }

    /// The settings go first, so that what a crash leaves cannot be resumed.
    fn clear(&self, checkpoints: &Checkpoints) -> Result<()> {
        if !self.world.is_first() || self.inventory().is_none() {
            return Ok(());
        }
        self.remove(&RUN_FILES)?;
        checkpoints.clear()?;
        for name in [HERITAGE, INVENTORY].into_iter().filter(|name| self.has(name)) {
            let path = self.path().join(name);
            fs::remove_file(&path).map_err(|error| Error::output(&path, error))?;
        }
        Ok(())
    }

    /// Deletes the results of a run that goes on, so that a crash leaves no stale ones. Its model stays
    /// until there is a newer one.
    pub(super) fn remove_results(&self) -> Result<()> {
        let results = RUN_FILES.into_iter().filter(|name| ![CONFIG, METRICS, MODEL].contains(name));
        self.remove(&Vec::from_iter(results))
    }

    /// Deletes those of these files that the run wrote.
    fn remove(&self, names: &[&str]) -> Result<()> {
        // An inferred inventory must be on disk before the settings that it follows from are gone.
        self.claim(&[])?;
        let mut inventory = self.inventory().unwrap_or_default();
        let listed = inventory.files.len();
        for &name in names {
            if inventory.files.remove(name) && self.has(name) {
                let path = self.path().join(name);
                fs::remove_file(&path).map_err(|error| Error::output(&path, error))?;
            }
        }
        if inventory.files.len() < listed { self.save_inventory(&inventory) } else { Ok(()) }
    }

    fn save_inventory(&self, inventory: &Inventory) -> Result<()> {
        let path = self.path().join(INVENTORY);
        let json = serde_json::to_vec(inventory).map_err(|error| Error::output(&path, error))?;
        write_atomically(&path, &json)
    }

    /// Writes one of its files.
    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.claim(&[name])?;
        write_atomically(&self.path().join(name), bytes)
    }

    /// A file that has these settings stays as it is, with any comments that it has been given.
    pub(super) fn write_config(&self, settings: &toml::Table) -> Result<()> {
        let earlier = text::read(&self.config(), u64::MAX).ok().and_then(|text| text.parse().ok());
        if earlier.as_ref() == Some(settings) {
            return Ok(());
        }
        self.write(CONFIG, settings.to_string().as_bytes())
    }

    /// Keeps the [`heritage`](Self::heritage).
    pub(super) fn write_heritage(&self, heritage: &Weights) -> Result<()> {
        heritage.write(self.path().join(HERITAGE))
    }

    /// What its run has kept of the model that it started from, if that is there and whole.
    pub fn heritage(&self) -> Option<Weights> {
        Weights::read(self.path().join(HERITAGE)).ok()
    }
}
