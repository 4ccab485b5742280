//! Reads the buffers of a checkpoint that has another number of nodes.

use std::ops::Range;

use manynode_base::Result;
use manynode_comm::{StateKind, World};
use manynode_kernels::Rows;
use manynode_store::Stored;

/// The rows of the nodes that join are left as they are, until those get their state.
pub(super) struct ResizedRows<'a> {
    pub(super) stored: &'a Stored,
    pub(super) stored_nodes: usize,
    pub(super) nodes: usize,
    pub(super) local: Range<usize>,
    pub(super) world: World,
}

impl ResizedRows<'_> {
    /// As [`Stored::rows_of_nodes`], for a buffer of the `kind` that was declared, if any was.
    pub(super) fn read(
        &self,
        name: &str,
        kind: Option<StateKind>,
        fresh: Option<Rows>,
        like: &Rows,
    ) -> Result<Rows> {
        let Self { stored, local, .. } = self;
        let [height, width] = stored.shape(name)?;
        if fresh.as_ref().is_some_and(|rows| rows.width() != width) {
            let problem =
                format!("cannot go on with other nodes: the width of `{name}` depends on them");
            return Err(stored.misfit(problem));
        }
        let seems_per_node = match (kind, &fresh) {
            (Some(kind), _) => kind != StateKind::Shared,
            (None, Some(rows)) => !self.world.any(rows.rows() != local.len())?,
            (None, None) => height > 1,
        };
        let is_per_node = seems_per_node && [1, self.stored_nodes].contains(&height);
        let wanted = if is_per_node { local.clone() } else { 0..height };
        let mut rows = fresh.map_or_else(|| like.zeros_shaped(wanted.len(), width), Ok)?;
        if is_per_node && height == 1 {
            // A lone node's, or equal rows that were saved as one.
            rows.copy_from(&stored.rows(name, &rows)?)?;
        } else {
            stored.fill(name, wanted.start, &mut rows)?;
        }
        Ok(rows)
    }

    /// Joins the nodes' shards of so many `columns`, and cuts them anew.
    pub(super) fn read_shards(&self, name: &str, columns: usize, like: &Rows) -> Result<Rows> {
        let stored = self.stored.rows(name, like)?.to_vec()?;
        // Equal shards were saved as one.
        let mut whole = Vec::from_iter(stored.into_iter().cycle().take(columns));
        let width = columns.div_ceil(self.nodes);
        whole.resize(self.nodes * width, 0.0);
        let mut shards = like.zeros_shaped(self.local.len(), width)?;
        shards.write(&whole[self.local.start * width..self.local.end * width])?;
        Ok(shards)
    }
}
