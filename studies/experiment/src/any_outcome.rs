//! What a run of any kind has come to.

use manynode_evolution::Evolved;
use manynode_rl::{ActorCritic, LeagueOutcome, Learned};

/// What only one kind of run has, besides its summary.
pub enum AnyOutcome {
    /// Of `train`, whose summary has everything.
    Training,
    /// Of `evolve`.
    Evolution(Box<Evolved>),
    /// Of `rl`.
    Rl(Box<Learned<ActorCritic>>),
    /// Of `league`.
    League(Box<LeagueOutcome>),
}
