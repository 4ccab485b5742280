//! Writing files so that they outlast a crash or a power cut.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::ops::Deref;
use std::path::Path;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// The bytes that a [`SyncingFile`] takes before the disk is told to store them.
const STRETCH: usize = 8 << 20;

/// Writes a file while the disk stores what has come before, which leaves little for the last sync.
#[derive(Debug)]
pub struct SyncingFile<'a> {
    file: &'a File,
    unsynced: usize,
    sync: Option<JoinHandle<io::Result<()>>>,
}

impl<'a> SyncingFile<'a> {
    /// Nothing is sure to be stored before [`finish`](Self::finish).
    pub fn new(file: &'a File) -> Self {
        Self { file, unsynced: 0, sync: None }
    }

    /// Returns once the disk has all of it.
    pub fn finish(mut self) -> io::Result<()> {
        self.await_sync().and_then(|()| self.file.sync_all())
    }

    /// The system reports a failure to one sync only, so none may be passed over.
    fn await_sync(&mut self) -> io::Result<()> {
        self.sync.take().map_or(Ok(()), |sync| sync.join().expect("a sync does not panic"))
    }
}

impl Write for SyncingFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced >= STRETCH && self.sync.as_ref().is_none_or(JoinHandle::is_finished) {
            self.await_sync()?;
            let file = self.file.try_clone()?;
            // Without a thread, `finish` does all the syncing.
            self.sync = thread::Builder::new().spawn(move || file.sync_data()).ok();
            self.unsynced = 0;
        }
        let count = self.file.write(&bytes[..bytes.len().min(STRETCH)])?;
        self.unsynced += count;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Replaces a file so that a crash at any moment leaves the old content or the new, and a power cut
/// after it has returned leaves the new.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    write_pieces_atomically(path, &[bytes])
}

/// The same for a content that lies in several places.
pub fn write_pieces_atomically(path: &Path, pieces: &[impl Deref<Target = [u8]>]) -> Result<()> {
    // No file of a user's has such a name, and the next write replaces one that a crash has left.
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".manynode-partial");
    let folder = parent_of(path);
    let write = || {
        let mut builder = tempfile::Builder::new();
        let partial =
            builder.prefix(&name).rand_bytes(0).make_in(folder, |path| File::create(path))?;
        let mut file = SyncingFile::new(partial.as_file());
        pieces.iter().try_for_each(|piece| file.write_all(piece))?;
        file.finish()?;
        partial.persist(path)?;
        sync_folder(folder)
    };
    write().map_err(|error| Error::output(path, error))
}

/// Creates a folder and any that are missing above it, and makes their names durable.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|folder| sync_folder(parent_of(folder)))
}

/// Makes a folder's list of names durable. Windows cannot open a folder, and journals renames itself.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    #[cfg(test)]
    tests::note_sync(path);
    if cfg!(windows) {
        return Ok(());
    }
    // Some file systems cannot sync a folder, and a folder may be writable without being readable.
    let impossible = [ErrorKind::InvalidInput, ErrorKind::Unsupported, ErrorKind::PermissionDenied];
    match File::open(path).and_then(|folder| folder.sync_all()) {
        Err(error) if impossible.contains(&error.kind()) => Ok(()),
        result => result,
    }
}

/// The CRC-32 of the rest of a file.
pub fn checksum(file: &File) -> io::Result<u32> {
    let mut reader = BufReader::with_capacity(256 << 10, file);
    let mut checksum = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = reader.fill_buf()? {
        checksum.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Ok(checksum.finalize())
}

/// Gives each of two folders the other's name, in one step. Not every system can.
pub fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        Ok(renameat_with(CWD, first, CWD, second, RenameFlags::EXCHANGE)?)
    }
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    {
        let _ = (first, second);
        Err(ErrorKind::Unsupported.into())
    }
}

/// The bytes that files in `folder` can still take, even if it has yet to be made. Where the system does
/// not say, there is no limit.
pub fn free_bytes(folder: &Path) -> u64 {
    let existing = folder.ancestors().find(|it| it.is_dir()).unwrap_or(Path::new("."));
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    if let Ok(disk) = rustix::fs::statvfs(existing) {
        return disk.f_bavail.saturating_mul(disk.f_frsize);
    }
    let _ = existing;
    u64::MAX
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::path::PathBuf;

    use super::*;

    thread_local! {
        /// The names that each folder held when it was synced.
        static SYNCED: RefCell<Vec<PathBuf>> = const { RefCell::new(Vec::new()) };
    }

    pub(super) fn note_sync(folder: &Path) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        SYNCED.with_borrow_mut(|synced| synced.extend(entries.map(|entry| entry.path())));
    }

    #[test]
    fn a_file_of_several_stretches_is_whole() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("large");
        let pieces = [vec![1; 2 * STRETCH + 3], vec![2; 5], vec![3; STRETCH]];
        write_pieces_atomically(&path, &pieces).unwrap();
        assert!(fs::read(path).unwrap() == pieces.concat());
    }

    #[test]
    fn a_failure_of_an_earlier_sync_is_reported() {
        let file = tempfile::tempfile().unwrap();
        let sync = Some(thread::spawn(|| Err(ErrorKind::StorageFull.into())));
        let error = SyncingFile { sync, ..SyncingFile::new(&file) }.finish().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    #[test]
    fn every_new_name_is_synced_in_its_folder() {
        let root = tempfile::tempdir().unwrap();
        create_folder(&root.path().join("runs/first")).unwrap();
        write_atomically(&root.path().join("runs/first/summary.json"), b"{}").unwrap();

        let mut synced = SYNCED.take();
        synced.sort();
        let expected = ["runs", "runs/first", "runs/first/summary.json"];
        assert_eq!(synced, expected.map(|name| root.path().join(name)));
    }
}
