//! Whoever has asked for a command: a terminal, or another program.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};
use manynode_experiment::{Command, Controls, Registry, Source};
use serde::Serialize;

use super::args::SettingArgs;
use super::{output, progress};

/// What a command would have printed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Reply {
    /// With `--json`. It is empty after a search that was interrupted.
    pub json: String,
    /// Without.
    pub text: String,
    /// The page of `compare`, `tune`, `advise` or `report`.
    pub page: Option<PathBuf>,
}

/// What a command needs besides its arguments, and where its result goes.
pub(super) struct Caller<'a> {
    pub(super) registry: &'a Registry,
    /// Whether the result is read only as JSON, so that what its text adds must be said in notes.
    pub(super) json: bool,
    controls: Controls,
    /// TOML, in place of a file.
    settings: Option<&'a str>,
    /// Without one, the result is printed.
    reply: Option<&'a RefCell<Reply>>,
}

impl<'a> Caller<'a> {
    pub(super) fn terminal(registry: &'a Registry, json: bool) -> Self {
        Self { registry, json, controls: progress::controls(), settings: None, reply: None }
    }

    pub(super) fn program(
        registry: &'a Registry,
        controls: Controls,
        settings: Option<&'a str>,
        reply: &'a RefCell<Reply>,
    ) -> Self {
        Self { registry, json: false, controls, settings, reply: Some(reply) }
    }

    /// The settings that `args` give a run of `command`.
    pub(super) fn source(&self, args: &SettingArgs, command: Command) -> Result<Source> {
        args.source(command, self.settings)
    }

    /// Shows each run's progress, and stops it on an interrupt or after `stop_after`.
    pub(super) fn controls(&self, stop_after: Option<u64>) -> Controls {
        Controls { stop_after, ..self.controls }
    }

    /// Hands over a command's result: as JSON, or as the text that `describe` gives.
    pub(super) fn result<T: Serialize>(
        &self,
        value: &T,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        let json = || {
            serde_json::to_string_pretty(value).map_err(|it| Error::output("standard output", it))
        };
        let Some(reply) = self.reply else {
            return output::print(&if self.json { json()? } else { describe(value) });
        };
        reply.borrow_mut().json = json()?;
        reply.borrow_mut().text = output::escape_controls(&describe(value));
        Ok(())
    }

    /// Says where the page is, which the command may have chosen itself.
    pub(super) fn wrote(&self, path: &Path) {
        if let Some(reply) = self.reply {
            reply.borrow_mut().page = Some(path.into());
        }
    }
}
