//! The files of a report, and how they are told from a user's own.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use manynode_engine::{Error, Result};

use super::Report;

pub(super) const TITLE: &str = "manynode report";
pub(super) const TABLE: &str = "table.csv";
const TABLE_START: &str = "label,status,seeds,loss,loss_deviation,";

impl Report {
    /// Refuses to write a report as `page` if that would replace a file which no report wrote.
    #[doc(hidden)]
    pub fn require_writable(page: impl AsRef<Path>) -> Result<()> {
        let page = page.as_ref();
        let folder = folder_beside(page);
        let table = folder.join(TABLE);
        let mut foreign = Vec::new();
        if !mentions_early(page, &format!("<title>{TITLE}</title>")) {
            foreign.push(page.to_owned());
        }
        // A report writes its table before its plots, so the table vouches for them.
        if !mentions_early(&table, TABLE_START) {
            foreign.push(table);
            foreign.extend(plots_in(&folder));
        }
        // Nothing is lost with an empty file, such as one from `mktemp`.
        let has_content = |path: &PathBuf| path.symlink_metadata().is_ok_and(|it| it.len() > 0);
        let problem =
            "is no report's file, and would be replaced; move it away, or choose another --out";
        foreign
            .into_iter()
            .find(has_content)
            .map_or(Ok(()), |path| Err(Error::input(path, problem)))
    }
}

/// `report-files` for `report.html`.
pub(super) fn folder_beside(page: &Path) -> PathBuf {
    let mut folder = page.with_extension("").into_os_string();
    folder.push("-files");
    folder.into()
}

/// The files in `folder` that have the name of a report's plot.
pub(super) fn plots_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_plot(path)).collect()
}

fn is_plot(path: &Path) -> bool {
    let name =
        path.file_name().and_then(|name| name.to_str()?.strip_suffix(".svg")).unwrap_or_default();
    let is_timeline =
        name.strip_prefix("timeline-").is_some_and(|rank| rank.parse::<usize>().is_ok());
    is_timeline
        || ["loss-steps", "loss-bytes", "loss-time", "consensus", "time-bandwidth"].contains(&name)
}

/// Whether the first kilobyte of a file holds `text`.
fn mentions_early(path: &Path, text: &str) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains(text)
}
