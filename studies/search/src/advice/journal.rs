//! The losses of the stand-ins that have been trained, so that none is trained twice.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result};
use manynode_store::Folder;
use serde::{Deserialize, Serialize};

use crate::sweep;

const FILE: &str = "stand-ins.json";
const FORMAT: u64 = 1;

pub(super) struct Journal {
    path: PathBuf,
    pub(super) contents: Contents,
    _lock: File,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contents {
    advice_format: u64,
    /// The most operations in a second that one run has reached.
    pub(super) speed: f64,
    /// The names of the configurations that the last advice wrote.
    pub(super) configs: Vec<String>,
    /// By the checksum of a run's settings and data. A run that diverged has none.
    pub(super) losses: BTreeMap<String, Option<f64>>,
}

impl Journal {
    /// Creates the folder if need be. Nothing else can search in it while the result lives.
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let lock = sweep::lock(folder)?;
        Ok(Self { path: folder.join(FILE), contents: Contents::read(folder)?, _lock: lock })
    }

    pub(super) fn save(&self) -> Result<()> {
        let json = serde_json::to_vec_pretty(&self.contents);
        write_atomically(&self.path, &json.map_err(|error| Error::output(&self.path, error))?)
    }
}

impl Contents {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let empty = Self { advice_format: FORMAT, ..Self::default() };
        let contents = Folder::at(folder).read(FILE)?.unwrap_or(empty);
        if contents.advice_format > FORMAT {
            return Err(Error::input(folder.join(FILE), "is from a newer version of manynode"));
        }
        Ok(contents)
    }
}
