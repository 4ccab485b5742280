//! Writing files so that they outlast a crash or a power cut.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::ops::Deref;
use std::path::Path;

use crate::{Error, Result};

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
        let mut partial =
            builder.prefix(&name).rand_bytes(0).make_in(folder, |path| File::create(path))?;
        pieces.iter().try_for_each(|piece| partial.as_file_mut().write_all(piece))?;
        partial.as_file().sync_all()?;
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
