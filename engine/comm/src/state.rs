use std::collections::BTreeMap;
use std::ops::Range;

use manynode_base::{Error, Result};
use manynode_kernels::Rows;

/// The name of a [`Scope`]'s own residual.
const RESIDUAL: &str = "residual";

/// The named buffers that strategies and optimizers keep between steps.
///
/// Whatever is kept here is checkpointed, so a strategy needs no code for that.
#[derive(Clone, Debug, Default)]
pub struct State {
    buffers: BTreeMap<String, Rows>,
    /// By the names of buffers and of scopes.
    kinds: BTreeMap<String, StateKind>,
    /// The nodes that have rows here, if those are not all.
    held_nodes: Option<Range<usize>>,
}

/// Whose a buffer of the [`State`] is. It decides what the buffer costs in memory, and what a node that
/// returns from a failure gets of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateKind {
    /// Each node has a row. One that returns copies that of a live node.
    PerNode,
    /// All nodes have the same of it, so a process keeps it once. A node that returns is charged for all of it.
    Shared,
    /// Each node has a row of what it has failed to send. One that returns starts from zero.
    Residual,
}

impl State {
    /// The state of a process that holds only these of the nodes.
    pub fn of_nodes(nodes: Range<usize>) -> Self {
        Self { held_nodes: Some(nodes), ..Self::default() }
    }

    /// The state of a fleet of only these nodes, with all that has been declared and no buffers yet.
    pub fn emptied_for(&self, nodes: Range<usize>) -> Self {
        Self { kinds: self.kinds.clone(), ..Self::of_nodes(nodes) }
    }

    /// Says whose the buffer with this name is, and all in the [`scope`](Self::scope) with this name that
    /// are not declared themselves. Do so when the strategy starts, which it also does before a resume.
    ///
    /// A scope's buffer `residual` is one, unless it is declared itself. Any other buffer that is never declared
    /// counts as per node if it has a row for each node, and else as shared.
    pub fn declare(&mut self, name: &str, kind: StateKind) {
        self.kinds.insert(name.to_owned(), kind);
    }

    /// What has been declared for this buffer, or for the nearest scope that it lies in.
    pub fn kind(&self, name: &str) -> Option<StateKind> {
        let declared = |name: &str| self.kinds.get(name).copied();
        // A residual is made when it is first used, and a checkpoint has no kinds, so its name must tell.
        let is_residual = name.rsplit_once('.').is_some_and(|(_, last)| last == RESIDUAL);
        let mut scopes = name.rmatch_indices('.').map(|(dot, _)| &name[..dot]);
        declared(name)
            .or(is_residual.then_some(StateKind::Residual))
            .or_else(|| scopes.find_map(declared))
    }

    /// [Declares](Self::declare) a buffer and stores it.
    pub fn create(&mut self, name: &str, kind: StateKind, rows: Rows) {
        self.declare(name, kind);
        self.put(name, rows);
    }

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

    /// All buffers, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Rows)> {
        self.buffers.iter().map(|(name, rows)| (name.as_str(), rows))
    }

    /// Removes and returns all buffers. What has been declared stays.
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

    /// What each node has failed to send of values shaped like `like`.
    pub(crate) fn residual(&mut self, like: &Rows) -> Result<&mut Rows> {
        let [residual] = self.buffers([RESIDUAL], like)?;
        Ok(residual)
    }

    /// Stores a buffer, in place of any that has this name.
    pub fn put(&mut self, name: &str, rows: Rows) {
        self.state.put(&format!("{}.{name}", self.prefix), rows);
    }

    /// Removes all its buffers.
    pub fn clear(&mut self) {
        let start = format!("{}.", self.prefix);
        self.state.buffers.retain(|name, _| !name.starts_with(&start));
    }

    /// Whether a buffer has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.state.buffers.contains_key(&format!("{}.{name}", self.prefix))
    }

    /// The rows of those of `nodes` that this process holds.
    pub(crate) fn rows_of(&self, nodes: &[usize]) -> Vec<usize> {
        let Some(held) = &self.state.held_nodes else { return nodes.to_vec() };
        nodes.iter().filter(|node| held.contains(node)).map(|node| node - held.start).collect()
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
