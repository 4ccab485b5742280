use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::journal::Extent;
use super::{MANIFEST, Unreadable};

/// The newest format that this version reads: that of a checkpoint with a journal.
pub(super) const FORMAT: u64 = 2;
const FORMAT_WITHOUT_JOURNAL: u64 = 1;

/// The part of a checkpoint that is not arrays.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u64,
    pub(super) step: u64,
    /// What must be the same for the run to go on.
    pub(super) identity: BTreeMap<String, String>,
    pub(super) state_bytes: u64,
    pub(super) state_crc32: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) journal: Option<Extent>,
    /// What the kind of run keeps here, such as its clock.
    pub(super) values: Map<String, Value>,
}

/// The file's first line, which holds the checksum of the bytes after it.
fn first_line(rest: &str) -> String {
    format!("{{ \"crc32\": \"{:08x}\",", crc32fast::hash(rest.as_bytes()))
}

impl Manifest {
    pub(super) fn new(
        step: u64,
        identity: BTreeMap<String, String>,
        values: Map<String, Value>,
    ) -> Self {
        Self {
            format: FORMAT_WITHOUT_JOURNAL,
            step,
            identity,
            state_bytes: 0,
            state_crc32: 0,
            journal: None,
            values,
        }
    }

    /// Whether a training run had taken all of its steps.
    pub(super) fn is_final(&self) -> bool {
        self.identity.get("steps").is_some_and(|steps| steps.parse() == Ok(self.step))
    }

    pub(super) fn set_journal(&mut self, extent: Extent) {
        self.format = FORMAT;
        self.journal = Some(extent);
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        let json =
            serde_json::to_string_pretty(self).map_err(|error| Error::output(path, error))?;
        let rest = format!("{}\n", json.trim_start_matches("{\n"));
        write_atomically(path, format!("{}\n{rest}", first_line(&rest)).as_bytes())
    }

    pub(super) fn read(path: &Path) -> std::result::Result<Self, Unreadable> {
        let damaged =
            |why: &dyn std::fmt::Display| Unreadable::Damaged(format!("{MANIFEST}: {why}"));
        let text = fs::read_to_string(path).map_err(|error| damaged(&error))?.replace("\r\n", "\n");
        let json: serde_json::Value =
            serde_json::from_str(&text).map_err(|error| damaged(&error))?;
        // A newer format may check itself in another way, so the format is looked at first.
        if let Some(format) = json["format"].as_u64().filter(|&format| format > FORMAT) {
            return Err(Unreadable::NewerFormat(format));
        }
        if text.split_once('\n').is_none_or(|(first, rest)| first != first_line(rest)) {
            return Err(damaged(&"its checksum does not match"));
        }
        serde_json::from_value(json).map_err(|error| damaged(&error))
    }
}
