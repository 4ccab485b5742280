//! All that a run follows from, before any of it has been read.

use manynode_base::Result;

use crate::workflows::{Evolve, LeagueConfig, Rl, WorkflowConfig};
use crate::{Command, Config, Controls, Registry, Source};

/// What an [`Experiment`](crate::Experiment) holds, open to the command line and to studies of several runs.
#[derive(Clone)]
pub struct Request {
    /// The kind of run.
    pub command: Command,
    /// Its settings, which are checked when they are used.
    pub source: Source,
    /// The kinds that those may name.
    pub registry: Registry,
    /// How it is stopped and watched.
    pub controls: Controls,
}

impl Request {
    /// Reads and checks nothing yet.
    pub fn new(command: Command, source: Source, registry: &Registry, controls: Controls) -> Self {
        Self { command, source, registry: registry.clone(), controls }
    }

    /// Every setting, with the defaults filled in.
    pub(crate) fn settings(&self) -> Result<toml::Table> {
        let Self { source, registry, .. } = self;
        Ok(match self.command {
            Command::Train => Config::new(source, registry)?.resolved,
            Command::Evolve => Evolve::resolve(source, registry)?.resolved,
            Command::Rl => Rl::resolve(source, registry)?.resolved,
            Command::League => LeagueConfig::resolve(source, registry)?.resolved,
        })
    }
}
