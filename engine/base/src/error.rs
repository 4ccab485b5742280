use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::DeviceError;

/// What can go wrong in a run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot work.
    #[error("`{key}` {problem}")]
    #[non_exhaustive]
    Setting {
        /// Its dotted name in a configuration file.
        key: String,
        /// What is wrong with it, and what is allowed.
        problem: String,
    },
    /// A file that the user gave cannot be used.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Input {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it, and where.
        problem: String,
    },
    /// A result could not be saved.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Output {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: String,
    },
    /// A loss, gradient or weight was NaN or infinite. No checkpoint was written after it.
    #[error(
        "training diverged: node {node} had a NaN or infinite loss, gradient or weight at step {step}{}",
        after_outer_update(.outer_update)
    )]
    #[non_exhaustive]
    Diverged {
        /// The lowest node that was affected, counted from 0.
        node: usize,
        /// The step, counted from 1.
        step: u64,
        /// The step whose outer update made those weights, if one did.
        outer_update: Option<u64>,
    },
    /// Every node of the cluster was down at once.
    #[error("no node is left: all had failed before step {step}")]
    #[non_exhaustive]
    NoNodeLeft {
        /// The step that nobody could take.
        step: u64,
    },
    /// No member of a generation had a fitness that is a number.
    #[error("evolution cannot go on: every member of generation {generation} had a fitness of NaN")]
    NoFitness {
        /// The generation, counted from 1.
        generation: u64,
    },
    /// A model, data set or strategy broke the contract of its trait.
    #[error("{0}")]
    Contract(String),
    /// A device is absent or has failed, or an operation on it was refused.
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// The result of anything that manynode does.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// A setting that cannot work. `problem` continues a sentence that starts with the key.
    pub fn setting(key: impl Into<String>, problem: impl Display) -> Self {
        Self::Setting { key: key.into(), problem: problem.to_string() }
    }

    /// A file that cannot be used.
    pub fn input(path: impl AsRef<Path>, problem: impl Display) -> Self {
        Self::Input { path: path.as_ref().into(), problem: problem.to_string() }
    }

    /// A file that could not be written.
    pub fn output(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::Output { path: path.as_ref().into(), cause: cause.to_string() }
    }

    /// A value of `node` that was not finite at `step`.
    pub fn diverged(node: usize, step: u64, outer_update: Option<u64>) -> Self {
        Self::Diverged { node, step, outer_update }
    }

    /// A `step` that nobody could take.
    pub fn no_node_left(step: u64) -> Self {
        Self::NoNodeLeft { step }
    }

    /// A device that could not run or read back its work.
    pub fn device(cause: impl Display) -> Self {
        DeviceError::execution(cause).into()
    }

    /// Whether the cause lies in what the user asked for, and not in the run.
    pub fn is_bad_input(&self) -> bool {
        let is_absent = matches!(self, Self::Device(DeviceError::Unavailable { .. }));
        is_absent || matches!(self, Self::Setting { .. } | Self::Input { .. })
    }
}

fn after_outer_update(step: &Option<u64>) -> String {
    let clause =
        |step| format!(", right after the outer update of step {step}; is its rate too high?");
    step.map(clause).unwrap_or_default()
}

/// Refuses the setting `key` unless `holds`: "`key` must be `allowed`, not `got`".
pub fn require(holds: bool, key: &str, allowed: impl Display, got: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::setting(key, format!("must be {allowed}, not {got}"))) }
}
