//! Reinforcement learning: actors that play, learners that train under any strategy, and leagues.
//!
//! This crate is a part of `manynode`; only what that crate re-exports is stable.

/// Defines a builder method for each named field of the field `$part`.
macro_rules! setters_within {
    ($part:ident: $($(#[$doc:meta])+ $field:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$part.$field = $field.into();
            self
        }
    )+};
}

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
mod ppo_settings;
mod samples;
pub mod server;

pub use actor::Actor;
pub use agent::Agent;
pub use gae::{Step, advantages};
pub use league::{
    GameTree, League, LeagueOutcome, LeagueRun, LeagueScore, LeagueSettings, MetaSolver, Oracle,
    Solution,
};
pub use learning::Learning;
pub use networks::{ActorCritic, ActorCriticConfig, Networks};
pub use outcome::{FINAL_EPISODES, Learned};
pub use policy_file::without_critic;
pub use ppo::Ppo;
pub use ppo_settings::PpoSettings;
