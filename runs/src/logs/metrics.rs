use std::fs::File;
use std::path::PathBuf;

use manynode_engine::{Error, History, Result};
use manynode_report::Folder;
use manynode_report::folder::METRICS;
use manynode_report::format::inert;

/// `metrics.csv`: a row for each logged step, with empty cells for what it did not measure.
pub(crate) struct MetricsLog {
    path: PathBuf,
    /// The file, and the columns and rows that it has.
    written: Option<(csv::Writer<File>, usize, usize)>,
}

impl MetricsLog {
    pub(crate) fn new(folder: &Folder) -> Self {
        Self { path: folder.path().join(METRICS), written: None }
    }

    /// Brings the file up to date. It is started anew at first, which drops any rows from after the
    /// last checkpoint, and whenever a column is added.
    pub(crate) fn catch_up(&mut self, history: &History) -> Result<()> {
        let failed = |error: csv::Error| Error::output(&self.path, error);
        let columns = history.columns().len();
        let (mut writer, _, rows) = match self.written.take().filter(|written| written.1 == columns)
        {
            Some(written) => written,
            None => {
                let mut writer = csv::Writer::from_path(&self.path).map_err(failed)?;
                writer
                    .write_record(history.columns().iter().map(|name| inert(name)))
                    .map_err(failed)?;
                (writer, columns, 0)
            }
        };
        for row in rows..history.len() {
            let cells = history.row(row).map(|(_, cell)| cell.map(as_text).unwrap_or_default());
            writer.write_record(cells).map_err(failed)?;
        }
        writer.flush().map_err(|error| failed(error.into()))?;
        self.written = Some((writer, columns, history.len()));
        Ok(())
    }
}

/// Written in full, a huge number would look like an integer that is too long for pandas.
fn as_text(number: f64) -> String {
    if number.abs() < 1e18 { number.to_string() } else { format!("{number:e}") }
}
