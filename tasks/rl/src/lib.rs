//! Reinforcement learning: actors that play, learners that train under any strategy, and leagues.

mod actor;
mod agent;
mod collect;
mod gae;
mod league;
mod learning;
mod loss;
mod networks;
mod outcome;
mod policy_file;
mod ppo;
mod samples;
pub mod server;

pub use actor::Actor;
pub use agent::Agent;
pub use gae::{Step, advantages};
pub use league::{
    GameTree, League, LeagueOutcome, LeagueRun, LeagueScore, MetaSolver, Oracle, Solution,
};
#[doc(hidden)]
pub use learning::Learning;
pub use networks::{ActorCritic, ActorCriticConfig, Networks};
pub use outcome::Learned;
#[doc(hidden)]
pub use policy_file::without_critic;
pub use ppo::{Ppo, PpoSettings};

/// The name that [`LeagueRun`] had in version 0.1.0.
#[deprecated(note = "use `LeagueRun`")]
pub type Season = LeagueRun;
