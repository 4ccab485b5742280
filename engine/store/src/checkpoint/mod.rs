//! A run's whole state on disk.
//!
//! A checkpoint is a folder `step-N` with `state.safetensors` and `manifest.json`, and sometimes a
//! `journal`. It is written under another name, synced and then renamed, so one that has its name is whole.

mod blocks;
mod cadence;
mod journal;
mod manifest;
mod ranks;
mod reader;
mod snapshot;
mod state_file;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use self::cadence::Cadence;
use self::cadence::Votes;
use self::journal::{Journal, Logs};
use self::manifest::Manifest;
use self::reader::StateFile;
pub use self::snapshot::{Snapshot, Stored};
use manynode_base::durable::{create_folder, sync_folder};
use manynode_base::{Error, Result, require};
use manynode_comm::World;

use self::state_file::Entry;

/// The settings that give a training run its length.
pub const LENGTH_KEYS: [&str; 3] = ["steps", "epochs", "tokens"];

const MANIFEST: &str = "manifest.json";
const STATE: &str = "state.safetensors";
const JOURNAL: &str = "journal";
const OWN_FILES: [&str; 3] = [MANIFEST, STATE, JOURNAL];
const UNFINISHED: &str = "unfinished";

/// A folder of checkpoints, which no other process can use while this value lives.
#[derive(Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    world: World,
    cadence: Cadence,
    /// When the last save ended.
    last_save: Mutex<Instant>,
    votes: Votes,
    /// Those of the last two checkpoints, the older first.
    journals: Mutex<[Option<Journal>; 2]>,
    keep: usize,
    /// What must be the same when the run is resumed.
    identity: BTreeMap<String, String>,
    /// The names in that which a resume may change.
    unpinned: &'static [&'static str],
    is_resizable: bool,
    /// Absent on all MPI ranks but the first, which never touch the folder.
    lock: Option<File>,
}

/// Where a run was taken up again.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Resumed {
    /// The steps that had been taken; 0 if there was no checkpoint.
    pub step: u64,
    /// Why each newer checkpoint was passed over.
    pub damaged: Vec<Error>,
    /// If the run has got another length, what that means for the steps already taken.
    pub warning: Option<String>,
}

/// A checkpoint that has been read and is whole.
struct Checkpoint {
    manifest: Manifest,
    state: StateFile,
    /// What its journal holds, by name.
    logs: BTreeMap<String, Vec<u8>>,
}

impl Checkpoint {
    fn read(path: &Path) -> std::result::Result<Self, Unreadable> {
        let manifest = Manifest::read(&path.join(MANIFEST))?;
        let state = StateFile::open(&path.join(STATE), &manifest)?;
        let logs = manifest.journal.map(|extent| journal::read(path, extent)).transpose()?;
        Ok(Self { manifest, state, logs: logs.unwrap_or_default() })
    }
}

/// Why a checkpoint cannot be read.
enum Unreadable {
    /// An older one may serve.
    Damaged(String),
    /// Going on from an older one would overwrite good work.
    NewerFormat(u64),
}

impl Checkpoints {
    /// Creates the folder if need be, and locks it. By default a run saves every minute, on the CPU
    /// every 100 steps too, and when it ends; the last two checkpoints are kept.
    pub fn open(folder: impl Into<PathBuf>) -> Result<Self> {
        let folder = folder.into();
        let world = World::of_process();
        let with = |folder, lock| Self {
            folder,
            world,
            cadence: Cadence::default(),
            last_save: Mutex::new(Instant::now()),
            votes: Votes::default(),
            journals: Mutex::default(),
            keep: 2,
            identity: BTreeMap::new(),
            unpinned: &[],
            is_resizable: false,
            lock,
        };
        if !world.is_first() {
            return Ok(with(folder, None));
        }
        let unusable = |error| Error::input(&folder, format!("cannot be written to: {error}"));
        create_folder(&folder).map_err(unusable)?;
        let lock = open_lock(&folder).map_err(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                Err(Error::input(&folder, "is in use by another process"))
            }
            Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(Error::input(&folder, format!("cannot be locked: {error}")))
            }
            // Some network file systems have no locks, which is no reason not to train.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(with(folder, Some(lock))),
        }
    }

    /// Saves every this many steps; with 0, only when the run ends or is stopped.
    #[must_use]
    pub fn every(self, steps: u64) -> Self {
        Self { cadence: Cadence { every: Some(steps), ..self.cadence }, ..self }
    }

    /// Saves once this much real time has passed since the last save. Together with
    /// [`every`](Self::every), it saves whenever either is due.
    #[must_use]
    pub fn interval(self, time: Duration) -> Self {
        Self { cadence: Cadence { interval: Some(time), ..self.cadence }, ..self }
    }

    /// Sets both the steps and the time between checkpoints.
    #[must_use]
    pub(crate) fn cadence(self, cadence: Cadence) -> Self {
        Self { cadence, ..self }
    }

    /// Keeps this many checkpoints.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count, ..self }
    }

    /// Notes something that must be the same when the run is resumed, such as a checksum of the data.
    #[must_use]
    pub fn pin(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.identity.insert(name.into(), value.to_string());
        self
    }

    /// Lets a training run go on with another length than it was saved with.
    #[must_use]
    pub fn extendable(self) -> Self {
        Self { unpinned: &LENGTH_KEYS, ..self }
    }

    /// Lets a training run go on with more or fewer nodes than it was saved with. Its cluster and batches
    /// may then differ too.
    #[must_use]
    pub fn resizable(self) -> Self {
        Self { is_resizable: true, ..self }
    }

    /// The steps of the checkpoints in `folder`, oldest first. It takes no lock.
    pub fn steps_in(folder: impl AsRef<Path>) -> Vec<u64> {
        let folder = folder.as_ref();
        let step = |entry: fs::DirEntry| {
            let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
            // A name such as `step-5` is none that a run gives.
            (entry.path() == Self::path_in(folder, step)).then_some(step)
        };
        let mut steps: Vec<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().filter_map(step).collect();
        steps.sort_unstable();
        steps
    }

    /// What the newest checkpoint in `folder` with a whole manifest has pinned. It takes no lock.
    pub(crate) fn identity_in(folder: &Path) -> BTreeMap<String, String> {
        let read = |step| Manifest::read(&Self::path_in(folder, step).join(MANIFEST)).ok();
        let newest = Self::steps_in(folder).into_iter().rev().find_map(read);
        newest.map(|manifest| manifest.identity).unwrap_or_default()
    }

    /// Where the checkpoint of `step` is in `folder`.
    pub(crate) fn path_in(folder: &Path, step: u64) -> PathBuf {
        folder.join(format!("step-{step:08}"))
    }

    /// Whether `folder` holds anything that saving there could replace or delete.
    pub(crate) fn would_replace_in(folder: impl AsRef<Path>) -> bool {
        folder.as_ref().join(UNFINISHED).exists() || !Self::steps_in(folder).is_empty()
    }

    /// Deletes every checkpoint.
    pub fn clear(&self) -> Result<()> {
        self.steps().into_iter().try_for_each(|step| self.remove(step))
    }

    pub(crate) fn check(&self) -> Result<()> {
        require(self.keep > 0, "checkpoint.keep", "1 or more", self.keep)
    }

    /// Where they lie.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The steps of its checkpoints, oldest first. MPI ranks other than the first see none.
    pub fn steps(&self) -> Vec<u64> {
        if self.lock.is_some() { Self::steps_in(&self.folder) } else { Vec::new() }
    }

    pub(crate) fn path(&self, step: u64) -> PathBuf {
        Self::path_in(&self.folder, step)
    }

    /// Writes a checkpoint, and only then deletes old ones.
    fn save(&self, mut manifest: Manifest, entries: &[(String, Entry)], logs: Logs) -> Result<()> {
        let unfinished = self.folder.join(UNFINISHED);
        let step = manifest.step;
        let is_final = manifest.is_final();
        let mut journals = self.journals.lock().unwrap_or_else(PoisonError::into_inner);
        // A checkpoint that is kept alone has no other to share its damage with.
        if self.keep > 1 {
            journals.swap(0, 1);
        }
        let [_, last_journal] = &mut *journals;
        let earlier_journal = last_journal.take();
        let write = || {
            remove_folder(&unfinished)
                .and_then(|()| fs::create_dir(&unfinished))
                .map_err(|it| Error::output(&unfinished, it))?;
            (manifest.state_bytes, manifest.state_crc32) =
                state_file::write(&unfinished.join(STATE), entries, self.world)?;
            let journal = (!logs.is_empty())
                .then(|| Journal::write(earlier_journal, &unfinished, logs))
                .transpose()
                .map_err(|error| Error::output(unfinished.join(JOURNAL), error))?;
            if let Some(journal) = &journal {
                manifest.set_journal(journal.extent);
            }
            manifest.write(&unfinished.join(MANIFEST))?;
            let publish =
                fs::rename(&unfinished, self.path(step)).and_then(|()| sync_folder(&self.folder));
            publish.map(|()| journal).map_err(|error| Error::output(self.path(step), error))
        };
        // A checkpoint that is in the way is a damaged one, which this run resumed from before.
        if self.path(step).exists() {
            self.remove(step)?;
        }
        // After a failure, the space is given back; if that fails too, the next save does it.
        *last_journal = write().inspect_err(|_| drop(remove_folder(&unfinished)))?;
        if let Some(journal) = last_journal.as_mut() {
            journal.checkpoint = self.path(step);
        }
        let older: Vec<_> = self.steps().into_iter().filter(|&other| other <= step).collect();
        // While a finished run is being extended, it can still go back to where it had ended.
        let is_spared = |&step: &u64| !is_final && self.is_final(step);
        let mut unneeded = older.into_iter().rev().skip(self.keep).filter(|step| !is_spared(step));
        unneeded.try_for_each(|step| self.remove(step))
    }

    fn is_final(&self, step: u64) -> bool {
        Manifest::read(&self.path(step).join(MANIFEST)).is_ok_and(|manifest| manifest.is_final())
    }

    /// Takes the name away first, so that a crash cannot leave half a checkpoint under it.
    fn remove(&self, step: u64) -> Result<()> {
        let path = self.path(step);
        let unfinished = self.folder.join(UNFINISHED);
        let removed = if holds_other_files(&path) {
            keep_other_files(&path)
        } else {
            remove_folder(&unfinished)
                .and_then(|()| fs::rename(&path, &unfinished))
                .and_then(|()| remove_folder(&unfinished))
        };
        removed.map_err(|error| Error::output(path, error))
    }

    /// The newest checkpoint that is whole, and why each newer one is not.
    fn newest(&self) -> Result<(Option<Checkpoint>, Vec<Error>)> {
        let mut damaged = Vec::new();
        for path in self.steps().into_iter().rev().map(|step| self.path(step)) {
            match Checkpoint::read(&path) {
                Ok(checkpoint) => return Ok((Some(checkpoint), damaged)),
                Err(Unreadable::Damaged(why)) => {
                    damaged.push(Error::input(path, format!("is damaged: {why}")))
                }
                Err(Unreadable::NewerFormat(format)) => {
                    let known = manifest::FORMAT;
                    let problem = format!(
                        "has the newer format {format}, and this manynode reads up to {known}; upgrade it"
                    );
                    return Err(Error::input(path, problem));
                }
            }
        }
        if damaged.is_empty() {
            return Ok((None, damaged));
        }
        let reasons: Vec<_> = damaged.iter().map(Error::to_string).collect();
        Err(Error::input(
            &self.folder,
            format!("holds no whole checkpoint:\n  {}", reasons.join("\n  ")),
        ))
    }
}

/// Gives `checkpoints` the device's default cadence, unless steps or a time between them were chosen.
pub fn for_device(checkpoints: Checkpoints, is_on_gpu: bool) -> Result<Checkpoints> {
    let cadence = checkpoints.cadence.or_default(checkpoints.world.any(is_on_gpu)?);
    Ok(checkpoints.cadence(cadence))
}

/// Whether a checkpoint is due after `step` of a run that goes on. All MPI ranks must ask alike.
pub fn is_due(checkpoints: &Checkpoints, step: u64) -> Result<bool> {
    let Checkpoints { cadence, last_save, votes, world, .. } = checkpoints;
    let since_save = last_save.lock().unwrap_or_else(PoisonError::into_inner).elapsed();
    cadence.is_due(step, since_save, votes, *world)
}

/// Windows locks a file only through a handle that may read or write; one that may only append will not do.
fn open_lock(folder: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(folder.join(".lock"))
}

/// Whether someone has put files of their own into a checkpoint.
fn holds_other_files(checkpoint: &Path) -> bool {
    let mut entries = fs::read_dir(checkpoint).into_iter().flatten().flatten();
    entries.any(|entry| OWN_FILES.iter().all(|own| entry.file_name() != *own))
}

/// Renames a checkpoint `step-N` to `step-N.kept-1`, and deletes only its own files.
fn keep_other_files(checkpoint: &Path) -> io::Result<()> {
    let name = |number: u64| checkpoint.with_added_extension(format!("kept-{number}"));
    let kept = (1..u64::MAX).map(name).find(|path| !path.exists()).unwrap_or_default();
    fs::rename(checkpoint, &kept)?;
    let own = OWN_FILES.map(|file| kept.join(file));
    own.into_iter().filter(|file| file.exists()).try_for_each(fs::remove_file)
}

fn remove_folder(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn the_lock_is_opened_with_the_access_that_windows_needs() {
        let folder = tempfile::tempdir().unwrap();
        let mut lock = open_lock(folder.path()).unwrap();
        for text in ["old", "new"] {
            lock.write_all(text.as_bytes()).unwrap();
            lock.rewind().unwrap();
        }
        assert_eq!(io::read_to_string(lock).unwrap(), "new");
    }
}
