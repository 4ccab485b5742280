//! The room in which rows wait while they are not on their device.

use std::fmt::{self, Debug};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use manynode_base::{durable, format_bytes};

use super::file::{Extent, RowFile};
use crate::cpu::Floats;
use crate::{Error, Result};

/// Where rows wait: in the host's memory up to a limit, and past that in a file. Its clones share the room.
#[derive(Clone, Debug)]
pub struct Waiting(Arc<Room>);

#[derive(Debug)]
struct Room {
    host_bytes: u64,
    folder: PathBuf,
    stream_bytes: u64,
    usage: Mutex<Usage>,
    /// It is made for the first row that needs it.
    file: Mutex<Option<RowFile>>,
}

/// The bytes of waiting rows. Those that are stored once count once, and zeros not at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// In the host's memory.
    pub on_host: u64,
    /// In the file.
    pub in_file: u64,
    /// The most that both together have ever been.
    pub peak: u64,
}

/// The storage of one row.
pub(super) struct Slot {
    waiting: Waiting,
    place: Place,
    len: usize,
}

enum Place {
    Host(Floats),
    File(Extent),
}

impl Waiting {
    /// Rows take up to `host_bytes` of the host's memory, and then a file in `folder` that is never left
    /// behind. An operation holds about `stream_bytes` of them on the device at most.
    pub fn new(host_bytes: u64, folder: PathBuf, stream_bytes: u64) -> Self {
        let usage = Mutex::default();
        Self(Arc::new(Room { host_bytes, folder, stream_bytes, usage, file: Mutex::default() }))
    }

    /// The bytes that a file in `folder` could take, even if the folder has yet to be made.
    pub fn room_in(folder: &Path) -> u64 {
        durable::free_bytes(folder)
    }

    /// Refuses a folder that cannot take what the host's memory leaves of `bytes`.
    pub fn require_room(&self, bytes: u64) -> Result<()> {
        let needed = bytes.saturating_sub(self.0.host_bytes);
        if needed == 0 {
            return Ok(());
        }
        let free = Self::room_in(&self.0.folder);
        if needed <= free {
            return self.with_file(|_| Ok(()));
        }
        let [needed, free] = [needed, free].map(format_bytes);
        Err(Error::no_room(&self.0.folder, format!("it needs {needed}, and {free} are free")))
    }

    /// What its rows take.
    pub fn usage(&self) -> Usage {
        *lock(&self.0.usage)
    }

    pub(super) fn stream_bytes(&self) -> u64 {
        self.0.stream_bytes
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A row of `len` zeros.
    pub(super) fn slot(&self, len: usize) -> Result<Slot> {
        let bytes = bytes_of(len);
        let mut usage = lock(&self.0.usage);
        let place = if usage.on_host + bytes <= self.0.host_bytes {
            usage.on_host += bytes;
            Place::Host(Floats::zeros(len))
        } else {
            let extent = self.with_file(|file| Ok(file.lend(len)))?;
            usage.in_file += bytes;
            Place::File(extent)
        };
        usage.peak = usage.peak.max(usage.on_host + usage.in_file);
        Ok(Slot { waiting: self.clone(), place, len })
    }

    fn with_file<T>(&self, work: impl FnOnce(&mut RowFile) -> io::Result<T>) -> Result<T> {
        let Room { folder, file, .. } = &*self.0;
        let open_and_work = || match &mut *lock(file) {
            Some(file) => work(file),
            absent => {
                std::fs::create_dir_all(folder)?;
                work(absent.insert(RowFile::create(folder)?))
            }
        };
        open_and_work().map_err(|error| Error::no_room(folder, error))
    }
}

impl Slot {
    pub(super) fn read(&self, column: usize, into: &mut [f32]) -> Result<()> {
        match &self.place {
            Place::Host(row) => into.copy_from_slice(&row[column..][..into.len()]),
            Place::File(extent) => {
                self.waiting.with_file(|file| file.read(extent, column, into))?
            }
        }
        Ok(())
    }

    pub(super) fn write(&mut self, column: usize, values: &[f32]) -> Result<()> {
        match &mut self.place {
            Place::Host(row) => row[column..][..values.len()].copy_from_slice(values),
            Place::File(extent) => {
                self.waiting.with_file(|file| file.write(extent, column, values))?
            }
        }
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Room { usage, file, .. } = &*self.waiting.0;
        let mut usage = lock(usage);
        match &self.place {
            Place::Host(_) => usage.on_host -= bytes_of(self.len),
            Place::File(extent) => {
                usage.in_file -= bytes_of(self.len);
                lock(file).iter_mut().for_each(|file| file.take_back(extent));
            }
        }
    }
}

impl Debug for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.place {
            Place::Host(_) => formatter.write_str("Host"),
            Place::File(extent) => extent.fmt(formatter),
        }
    }
}

fn bytes_of(floats: usize) -> u64 {
    floats as u64 * size_of::<f32>() as u64
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
