//! One command inside another program, which is how the Python package runs them.

use std::cell::RefCell;
use std::error::Error as _;
use std::ffi::OsString;

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};
use manynode_base::{Error, Result};
use manynode_experiment::{Controls, Registry};

use super::args::Args;
use super::caller::{Caller, Reply};
use super::{dispatch, output};

/// A command that leaves the process alone: it prints no result, and handles no signal and no panic.
pub struct Call {
    /// The command's name and what follows it.
    pub arguments: Vec<OsString>,
    /// TOML that takes the place of a file of settings.
    pub settings: Option<String>,
    /// The kinds that the settings may name.
    pub registry: Registry,
    /// How its runs are watched and interrupted.
    pub controls: Controls,
}

impl Call {
    /// Does all that the command does. Its notes go to the [listener](crate::listen).
    pub fn run(self) -> Result<Reply> {
        let arguments = [output::program().into()].into_iter().chain(self.arguments);
        let Args { command, .. } = Args::try_parse_from(arguments).map_err(as_setting)?;
        let reply = RefCell::default();
        let settings = self.settings.as_deref();
        dispatch(command, &Caller::program(&self.registry, self.controls, settings, &reply))?;
        Ok(reply.into_inner())
    }
}

/// A refused argument, without the lines of usage.
fn as_setting(refusal: clap::Error) -> Error {
    let context = |kind| refusal.get(kind).map(ToString::to_string).unwrap_or_default();
    let flag = |kind| context(kind).split(' ').next().unwrap_or_default().to_owned();
    let value = context(ContextKind::InvalidValue);
    let problem = match (refusal.kind(), refusal.source()) {
        (_, Some(cause)) => format!("cannot be {value}: {cause}"),
        (ErrorKind::InvalidValue, _) if value.is_empty() => "cannot be empty".into(),
        (ErrorKind::InvalidValue, _) => {
            format!("must be one of {}, not {value}", context(ContextKind::ValidValue))
        }
        (ErrorKind::ArgumentConflict, _) => {
            format!("cannot be used with `{}`", flag(ContextKind::PriorArg))
        }
        (ErrorKind::MissingRequiredArgument, _) => "is missing".into(),
        (kind, _) => format!("is refused: {kind}"),
    };
    Error::setting(flag(ContextKind::InvalidArg), problem)
}
