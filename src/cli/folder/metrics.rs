use std::fs::File;
use std::ops::ControlFlow;
use std::path::PathBuf;

use manynode::{Error, Observer, Record, Result};

use super::{Folder, METRICS};

/// `metrics.csv`: a row for each logged step, with empty cells for what it did not measure.
pub(in crate::cli) struct MetricsLog {
    path: PathBuf,
    writer: csv::Writer<File>,
}

impl MetricsLog {
    /// Starts the file anew with `history`, which drops any rows from after the last checkpoint.
    pub(in crate::cli) fn create(folder: &Folder, history: &[Record]) -> Result<Self> {
        let path = folder.path().join(METRICS);
        let mut writer =
            csv::Writer::from_path(&path).map_err(|error| Error::output(&path, error))?;
        writer.write_record(Record::COLUMNS).map_err(|error| Error::output(&path, error))?;
        let mut log = Self { path, writer };
        log.append(history).map(|()| log)
    }

    fn append(&mut self, records: &[Record]) -> Result<()> {
        for record in records {
            let cells = record
                .values()
                .into_iter()
                .map(|cell| cell.map(|it| it.to_string()).unwrap_or_default());
            self.writer.write_record(cells).map_err(|error| Error::output(&self.path, error))?;
        }
        self.writer.flush().map_err(|error| Error::output(&self.path, error))
    }
}

impl Observer for MetricsLog {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        self.append(std::slice::from_ref(record)).map(ControlFlow::Continue)
    }
}
