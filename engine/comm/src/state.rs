use std::collections::BTreeMap;

use manynode_base::{Error, Result};
use manynode_kernels::Rows;

/// The named buffers that strategies and optimizers keep between steps.
///
/// Whatever is kept here is checkpointed, so a strategy needs no code for that.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// By name.
    pub buffers: BTreeMap<String, Rows>,
    /// The node that has row 0.
    pub first_node: usize,
}

impl State {
    /// A buffer whose name ends with this holds what a node has failed to send. A node that returns
    /// from a failure starts it from zero, and fetches all others from a live node.
    pub const RESIDUAL: &str = "residual";

    /// Stores a buffer, in place of any that has this name.
    pub fn put(&mut self, name: &str, rows: Rows) {
        self.buffers.insert(name.to_owned(), rows);
    }

    /// Removes a buffer, to be changed and [`put`](Self::put) back.
    pub fn take(&mut self, name: &str) -> Result<Rows> {
        self.buffers.remove(name).ok_or_else(|| missing(name))
    }

    /// The buffer with this name.
    pub fn get(&self, name: &str) -> Result<&Rows> {
        self.buffers.get(name).ok_or_else(|| missing(name))
    }

    /// The same, to be changed in place.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut Rows> {
        self.buffers.get_mut(name).ok_or_else(|| missing(name))
    }

    /// Removes and returns all buffers.
    pub fn clear(&mut self) -> BTreeMap<String, Rows> {
        std::mem::take(&mut self.buffers)
    }

    /// The buffers whose names start with `prefix` and a dot.
    pub fn scope<'a>(&'a mut self, prefix: &'a str) -> Scope<'a> {
        Scope { state: self, prefix }
    }
}

fn missing(name: &str) -> Error {
    Error::Contract(format!("the state has no buffer named `{name}`"))
}

/// The part of a [`State`] that belongs to one optimizer or one module.
#[derive(Debug)]
pub struct Scope<'a> {
    state: &'a mut State,
    prefix: &'a str,
}

impl Scope<'_> {
    /// The buffers with these names. Those that do not exist yet start as zeros shaped like `like`.
    pub fn buffers<const N: usize>(
        &mut self,
        names: [&str; N],
        like: &Rows,
    ) -> Result<[&mut Rows; N]> {
        let found = self.buffer_list(&names, like)?;
        Ok(found.try_into().expect("one buffer for each name"))
    }

    /// Whether a buffer has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.state.buffers.contains_key(&format!("{}.{name}", self.prefix))
    }

    /// The rows of `like` that those of `nodes` have which this process holds.
    pub fn rows_of(&self, nodes: &[usize], like: &Rows) -> Vec<usize> {
        let rows = nodes.iter().filter_map(|node| node.checked_sub(self.state.first_node));
        rows.filter(|&row| row < like.rows() || crate::world::count() == 1).collect()
    }

    /// As [`buffers`](Self::buffers), for any number of names.
    pub fn buffer_list(&mut self, names: &[&str], like: &Rows) -> Result<Vec<&mut Rows>> {
        let names: Vec<_> = names.iter().map(|name| format!("{}.{name}", self.prefix)).collect();
        for name in &names {
            match self.state.buffers.get(name) {
                None => self.state.put(name, like.zeros_like(like.rows())?),
                // Ranks with one node each save equal rows as one; see `Snapshot::rows_of_nodes`.
                Some(saved) if saved.rows() == 1 && like.rows() > 1 => {
                    let mut widened = like.zeros_like(like.rows())?;
                    widened.copy_from(saved)?;
                    self.state.put(name, widened);
                }
                Some(_) => {}
            }
        }
        let mut unclaimed: BTreeMap<_, _> = self.state.buffers.iter_mut().collect();
        let twice = |name| Error::Contract(format!("the buffer `{name}` was asked for twice"));
        names.iter().map(|name| unclaimed.remove(name).ok_or_else(|| twice(name))).collect()
    }
}
