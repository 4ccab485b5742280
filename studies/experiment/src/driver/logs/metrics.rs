use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use manynode_base::durable::write_atomically;
use manynode_base::{Error, Result};
use manynode_figures::format::{csv, inert};
use manynode_store::Folder;
use manynode_store::folder::METRICS;
use manynode_train::History;

/// `metrics.csv`: a row for each logged step, with empty cells for what it did not measure.
pub(crate) struct MetricsLog {
    path: PathBuf,
    written: Option<Written>,
}

struct Written {
    file: File,
    columns: usize,
}

impl MetricsLog {
    pub(crate) fn new(folder: &Folder) -> Self {
        Self { path: folder.path().join(METRICS), written: None }
    }

    /// Adds the rows from `first` on. It is started anew at first, which drops any rows from after the
    /// last checkpoint, and whenever a column is added.
    pub(crate) fn catch_up(&mut self, history: &History, first: usize) -> Result<()> {
        let failed = |error| Error::output(&self.path, error);
        let columns = history.columns().len();
        let cells = |row| history.row(row).map(|(_, cell)| cell.map(as_text).unwrap_or_default());
        let rows_from = |first| (first..history.len()).map(|row| Vec::from_iter(cells(row)));
        let file = match self.written.take().filter(|written| written.columns == columns) {
            Some(Written { mut file, .. }) => {
                file.write_all(&csv(rows_from(first))).map_err(failed)?;
                file
            }
            None => {
                // The rows of an earlier start stay until these are whole.
                let header = Vec::from_iter(history.columns().iter().map(|name| inert(name)));
                write_atomically(&self.path, &csv([header].into_iter().chain(rows_from(0))))?;
                File::options().append(true).open(&self.path).map_err(failed)?
            }
        };
        self.written = Some(Written { file, columns });
        Ok(())
    }
}

/// Written in full, a huge number would look like an integer that is too long for pandas.
fn as_text(number: f64) -> String {
    if number.abs() < 1e18 { number.to_string() } else { format!("{number:e}") }
}
