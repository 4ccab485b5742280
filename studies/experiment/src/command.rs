//! The kinds of run.

/// The `command` in the settings of a run that a `RunFolder` has kept.
pub const PROGRAM: &str = "library";

/// A kind of run, by the command that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// `train`
    Train,
    /// `evolve`
    Evolve,
    /// `rl`
    Rl,
    /// `league`
    League,
}

impl Command {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Evolve => "evolve",
            Self::Rl => "rl",
            Self::League => "league",
        }
    }

    /// The key that says how long its run is.
    pub fn length_key(self) -> &'static str {
        match self {
            Self::Train => "steps",
            Self::Evolve => "generations",
            Self::Rl => "env_steps",
            Self::League => "rounds",
        }
    }
}
