//! The files that grow as a run goes.

mod events;
mod metrics;

use manynode_base::Result;
use manynode_figures::format::table;
use manynode_figures::row;
use manynode_store::OutputFolder;
use manynode_train::History;
use manynode_train::weights::Weights;

use self::events::EventLog;
use self::metrics::MetricsLog;

/// `metrics.csv` and TensorBoard's events; nothing on MPI ranks other than the first.
pub(crate) struct Logs {
    files: Option<(MetricsLog, EventLog)>,
    /// The rows of the history so far.
    rows: usize,
}

impl Logs {
    pub(crate) fn create(
        folder: &OutputFolder,
        settings: &toml::Table,
        model: &Weights,
    ) -> Result<Self> {
        if !folder.world.is_first() {
            return Ok(Self { files: None, rows: 0 });
        }
        let events = EventLog::create(folder, settings, &tensor_table(model))?;
        Ok(Self { files: Some((MetricsLog::new(folder), events)), rows: 0 })
    }

    pub(crate) fn is_behind(&self, history: &History) -> bool {
        self.rows < history.len()
    }

    /// Writes the rows that are new.
    pub(crate) fn catch_up(&mut self, history: &History) -> Result<()> {
        let first = std::mem::replace(&mut self.rows, history.len());
        let Some((metrics, events)) = &mut self.files else { return Ok(()) };
        metrics.catch_up(history, first)?;
        events.catch_up(history, first)
    }
}

/// A model's tensors with their shapes and sizes.
fn tensor_table(weights: &Weights) -> String {
    let tensors = weights.tensors.iter().map(|(name, data)| {
        row![name, format!("{:?}", data.shape().as_slice()), data.num_elements()]
    });
    let total: usize = weights.tensors.values().map(|data| data.num_elements()).sum();
    table(tensors.chain([row!["all", "", total]]), 2)
}
