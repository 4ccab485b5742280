//! Puts an export into its folder. A crash never leaves a folder that loads and mixes two exports, and no
//! file is replaced unless an export wrote it and it has not been edited since.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use burn::tensor::Bytes;
use manynode_base::durable::{
    checksum, create_folder, exchange, sync_folder, write_atomically, write_pieces_atomically,
};
use manynode_base::{Error, Result};
use manynode_data::TOKENIZER_COMPANIONS;
use manynode_store::Folder;
use manynode_train::weights::FILE_NAMES;

use super::{ADAPTER, Form, GENERATION, MODEL};

/// The file that holds the folder's [`Record`].
const RECORD: &str = ".manynode-export.json";
/// The folder in which an export is put together.
const STAGE: &str = ".manynode-partial";

/// The pieces of each file, by its path within the folder.
pub(super) type Files = BTreeMap<String, Vec<Bytes>>;

/// A file of one piece.
pub(super) fn whole(content: impl Into<Vec<u8>>) -> Vec<Bytes> {
    vec![Bytes::from_bytes_vec(content.into())]
}

/// The checksums that each file of an export may have: one, or two while it is being replaced.
type Record = BTreeMap<String, BTreeSet<u32>>;

pub(super) struct ExportFolder<'a> {
    path: &'a Path,
    record: Record,
}

impl<'a> ExportFolder<'a> {
    pub(super) fn open(path: &'a Path) -> Result<Self> {
        let folder = Folder::at(path);
        if path.exists() && !path.is_dir() {
            return Err(Error::input(path, "is a file; choose a folder with --out"));
        }
        if folder.holds_run() {
            return Err(Error::input(path, "holds a run; choose another --out"));
        }
        let mut record: Record = folder.read(RECORD).unwrap_or_default().unwrap_or_default();
        let is_inside = |name: &str| {
            Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)))
        };
        record.retain(|name, _| is_inside(name) && folder.has(name));
        Ok(Self { path, record })
    }

    /// Makes `files` the folder's export.
    pub(super) fn replace(self, files: &Files, form: Form, overwrite: bool) -> Result<()> {
        let checksum = |pieces: &[Bytes]| {
            let mut checksum = crc32fast::Hasher::new();
            pieces.iter().for_each(|piece| checksum.update(piece));
            checksum.finalize()
        };
        let new: Record =
            files.iter().map(|(name, pieces)| (name.clone(), [checksum(pieces)].into())).collect();
        self.require_room(&new, form, overwrite)?;

        let failed = |error| Error::output(self.path, error);
        create_folder(self.path).map_err(failed)?;
        let folder = self.path.canonicalize().map_err(failed)?;
        let mut name = std::ffi::OsString::from(".");
        name.extend([folder.file_name().unwrap_or_default(), STAGE.as_ref()]);
        let mut stage =
            Stage { place: folder.join(STAGE), beside: folder.with_file_name(name), folder };
        // What a crash has left goes first. A failure here shows when the place is needed.
        stage.clear();
        let result = stage.fill(files, &new).and_then(|()| {
            if self.holds_only_export(&stage.folder) && stage.swap().map_err(failed)? {
                return Ok(());
            }
            self.move_in(&stage.place, &new, form)
        });
        stage.clear();
        result
    }

    /// Refuses a folder in which the `new` files would replace something, or be loaded together with it.
    fn require_room(&self, new: &Record, form: Form, overwrite: bool) -> Result<()> {
        let folder = Folder::at(self.path);
        let refuse = |problem: String| Err(Error::input(self.path, problem));
        let loaded = [MODEL.config, ADAPTER.config, GENERATION, "tokenizer.json"];
        let loaded = loaded.into_iter().chain(TOKENIZER_COMPANIONS).chain(FILE_NAMES);
        for name in loaded.filter(|name| folder.has(name) && !new.contains_key(*name)) {
            let is_of_other_form =
                [MODEL.config, ADAPTER.config].contains(&name) && name != form.config;
            if is_of_other_form || !self.record.contains_key(name) {
                return refuse(format!(
                    "holds {name}, which belongs to another model; choose another --out"
                ));
            }
        }
        let names = BTreeSet::from_iter(new.keys().chain(self.record.keys()));
        let mut replaced = None;
        for name in names.into_iter().filter(|name| folder.has(name)) {
            let checksum = File::open(self.path.join(name)).and_then(|it| checksum(&it)).ok();
            let is_in = |record: &Record| {
                record.get(name).zip(checksum).is_some_and(|(known, it)| known.contains(&it))
            };
            if is_in(new) {
                continue;
            }
            if !is_in(&self.record) {
                let why = match self.record.contains_key(name) {
                    true => "has been edited since it was exported",
                    false => "no export is known to have written",
                };
                return refuse(format!(
                    "holds {name}, which {why}, and not even --overwrite replaces; move it away, or choose another --out"
                ));
            }
            replaced = replaced.or(Some(name));
        }
        match replaced.filter(|_| !overwrite) {
            Some(name) => {
                refuse(format!("holds {name} already; choose another --out, or pass --overwrite"))
            }
            None => Ok(()),
        }
    }

    /// Whether the whole `folder` can make way for another, without anything of the user's going with it.
    fn holds_only_export(&self, folder: &Path) -> bool {
        let is_current = std::env::current_dir().is_ok_and(|current| current.starts_with(folder));
        !is_current && self.holds_only_export_in(folder, "")
    }

    fn holds_only_export_in(&self, folder: &Path, prefix: &str) -> bool {
        let is_own = |entry: io::Result<fs::DirEntry>| {
            let Ok(entry) = entry else { return false };
            let name = format!("{prefix}{}", entry.file_name().display());
            let inside = format!("{name}/");
            let has_own_files = self.record.keys().any(|own| own.starts_with(&inside));
            [RECORD, STAGE].contains(&name.as_str())
                || self.record.contains_key(&name)
                || (has_own_files && self.holds_only_export_in(&entry.path(), &inside))
        };
        fs::read_dir(folder).is_ok_and(|mut entries| entries.all(is_own))
    }

    /// Replaces the files one by one. The folder does not load in between, since it lacks its settings.
    fn move_in(&self, stage: &Path, new: &Record, form: Form) -> Result<()> {
        let mut both = self.record.clone();
        for (name, checksums) in new {
            both.entry(name.clone()).or_default().extend(checksums);
        }
        write_record(self.path, &both)?;

        let is_settings = |name: &String| name == form.config || name.ends_with("/config.json");
        let change = || {
            let outdated = both.keys().filter(|name| is_settings(name) || !new.contains_key(*name));
            for file in outdated.map(|name| self.path.join(name)).filter(|file| file.exists()) {
                fs::remove_file(file)?;
            }
            let mut names = Vec::from_iter(new.keys());
            names.sort_by_key(|name| (is_settings(name), *name == form.config));
            for name in names {
                let file = self.path.join(name);
                let folder = file.parent().unwrap_or(self.path);
                create_folder(folder)?;
                sync_folder(folder)?;
                fs::rename(stage.join(name), &file)?;
            }
            Ok::<_, io::Error>(())
        };
        change().map_err(|error| Error::output(self.path, error))?;
        write_record(self.path, new)
    }
}

/// Where the new files are written, before anything is replaced.
struct Stage {
    place: PathBuf,
    /// The export's.
    folder: PathBuf,
    /// The place next to that, from which the two can be swapped.
    beside: PathBuf,
}

impl Stage {
    fn fill(&self, files: &Files, record: &Record) -> Result<()> {
        for (name, pieces) in files {
            let file = self.place.join(name);
            create_folder(file.parent().unwrap_or(&self.place))
                .map_err(|it| Error::output(&file, it))?;
            write_pieces_atomically(&file, pieces)?;
        }
        write_record(&self.place, record)
    }

    /// Takes the folder's place in one step, and says whether the system could do that.
    fn swap(&mut self) -> io::Result<bool> {
        fs::set_permissions(&self.place, self.folder.metadata()?.permissions())?;
        if fs::rename(&self.place, &self.beside).is_err() {
            return Ok(false);
        }
        self.place.clone_from(&self.beside);
        if exchange(&self.beside, &self.folder).is_err() {
            return Ok(false);
        }
        sync_folder(self.folder.parent().unwrap_or(&self.folder)).map(|()| true)
    }

    fn clear(&self) {
        for folder in [&self.place, &self.beside] {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

fn write_record(folder: &Path, record: &Record) -> Result<()> {
    write_atomically(&folder.join(RECORD), serde_json::json!(record).to_string().as_bytes())
}
