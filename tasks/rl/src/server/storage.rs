//! A parameter server in a checkpoint.

use std::path::Path;
use std::sync::{Arc, Mutex};

use manynode_base::Result;
use manynode_kernels::Rows;
use manynode_store::{Checkpoints, Snapshot, Stored};
use manynode_train::Layout;
use serde::{Deserialize, Serialize};

use super::{ParameterServer, Published, Table, TableKey, Tables, lock};

/// What the manifest says of a table. Its arrays are named by its place in the list.
#[derive(Serialize, Deserialize)]
struct Listed {
    spec: String,
    policy: String,
    /// 0 while it is empty.
    version: u64,
    tensors: Vec<(String, Vec<usize>)>,
    steps: u64,
    is_frozen: bool,
}

impl ParameterServer {
    /// Writes every table, with its version and its optimizer's state, as a checkpoint in `folder`.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let checkpoints = Checkpoints::open(folder.as_ref())?;
        let mut snapshot = Snapshot::default();
        self.add_to(&mut snapshot);
        snapshot.save(&checkpoints, checkpoints.steps().last().map_or(1, |last| last + 1))
    }

    /// Replaces all tables by those of the newest checkpoint in `folder`, or on an error changes none.
    /// Optimizers are code and are not saved: a table keeps its own, or is given one by `create_tables`.
    pub fn restore(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.take_from(&Stored::required(folder.as_ref(), |checkpoints| checkpoints)?)
    }

    /// Adds every table to a checkpoint.
    pub(crate) fn add_to(&self, snapshot: &mut Snapshot) {
        let mut listed = Vec::new();
        for (at, (TableKey { spec, policy }, table)) in self.read().clone().into_iter().enumerate()
        {
            let Table { published, state, steps, is_frozen, .. } = lock(&table).clone();
            published.iter().for_each(|published| {
                snapshot.rows(&format!("tables.{at}.weights"), &published.row)
            });
            snapshot.state(&format!("tables.{at}.state."), &state);
            let tensors = published
                .iter()
                .flat_map(|it| it.layout.spans())
                .map(|span| (span.name.clone(), span.dims.clone()))
                .collect();
            listed.push(Listed {
                spec,
                policy,
                version: published.map_or(0, |it| it.version),
                tensors,
                steps,
                is_frozen,
            });
        }
        snapshot.value("tables", &listed);
    }

    /// As [`restore`](Self::restore), from a checkpoint that has been read.
    pub(crate) fn take_from(&self, stored: &Stored) -> Result<()> {
        let like = Rows::zeros(1, 1, &self.device)?;
        let mut restored = Tables::new();
        for (at, Listed { spec, policy, version, tensors, steps, is_frozen }) in
            stored.value::<Vec<_>>("tables")?.into_iter().enumerate()
        {
            let row = (version > 0)
                .then(|| stored.rows(&format!("tables.{at}.weights"), &like))
                .transpose()?;
            let published = row.map(|row| Published {
                version,
                layout: Arc::new(Layout::of_tensors(tensors)),
                row,
            });
            let key = TableKey { spec, policy };
            let state = stored.state(&format!("tables.{at}.state."), &like)?;
            let optimizer = self.table(&key).ok().and_then(|table| lock(&table).optimizer.clone());
            restored.insert(
                key,
                Arc::new(Mutex::new(Table { published, optimizer, state, steps, is_frozen })),
            );
        }
        *self.write() = restored;
        Ok(())
    }
}
