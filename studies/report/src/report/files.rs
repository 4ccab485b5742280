//! The files of a report, and how they are told from a user's own.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use manynode_base::Result;
use manynode_store::Written;

use super::curves::CURVES;

pub(super) const TITLE: &str = "manynode report";
pub(super) const TABLE: &str = "table.csv";
pub(super) const MEANS: &str = "means.csv";
const TABLE_START: &str = "label,status,seeds,loss,loss_deviation,";

// How the names of plots start, beside those of the curves.
pub(super) const BANDWIDTH: &str = "time-bandwidth";
pub(super) const FIT: &str = "size-fit";
pub(super) const TIMELINE: &str = "timeline";
/// Of the loss and of the time, before the key.
pub(super) const BY_KEY: [&str; 2] = ["sweep-loss-", "sweep-time-"];

/// Refuses to write a report as `page` if that would replace a file which is not as a report wrote it.
pub fn require_writable(page: impl AsRef<Path>) -> Result<()> {
    let page = page.as_ref();
    let folder = folder_beside(page);
    let written = written_beside(page)?;
    let mut files = [page.to_owned(), folder.join(TABLE), folder.join(MEANS)]
        .into_iter()
        .chain(plots_in(&folder));
    files.try_for_each(|path| written.require_own(&path))
}

/// What reports have written as `page`, and in its folder.
pub(super) fn written_beside(page: &Path) -> Result<Written> {
    let folder = folder_beside(page);
    let is_page = !page.exists() || mentions_early(page, &format!("<title>{TITLE}</title>"));
    Written::in_folder(&folder, is_page && mentions_early(&folder.join(TABLE), TABLE_START))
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
    let numbered = name.rsplit_once('-').filter(|(_, number)| number.parse::<usize>().is_ok());
    let kind = numbered.map_or(name, |(kind, _)| kind);
    CURVES.iter().any(|curve| curve.file == kind)
        || [BANDWIDTH, FIT].contains(&kind)
        || (kind == TIMELINE && numbered.is_some())
        || BY_KEY.iter().any(|start| name.starts_with(start))
}

/// Whether the first kilobyte of a file holds `text`.
fn mentions_early(path: &Path, text: &str) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains(text)
}
