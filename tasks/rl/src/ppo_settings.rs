use manynode_base::settings::check;
use manynode_base::{Result, require, settings};

settings! {
    #[open]
    /// What PPO plays and learns by. The defaults solve CartPole.
    #[derive(Debug, PartialEq)]
    #[non_exhaustive]
    pub struct PpoSettings {
        /// The worlds of each learner's actor.
        pub envs: usize = 8, check require_count, takes usize;
        /// The decisions in each world between two updates.
        pub horizon: usize = 128, check require_count, takes usize;
        /// The steps for which a decision is held.
        pub repeat: usize = 1, check require_count, takes usize;
        /// How often an update goes through its samples.
        pub epochs: u64 = 10,
            check |key, epochs| require_count(key, epochs as usize), takes u64;
        /// The optimizer steps in an epoch.
        pub minibatches: usize = 4, check require_count, read |most, section, key| {
            // The default gives way if it does not divide a learner's decisions.
            let divides = |parts: &usize| envs.saturating_mul(horizon).is_multiple_of(*parts);
            section.get(key, (1..=most).rfind(divides).unwrap_or(1))
        }, takes usize;
        /// The discount from one decision to the next.
        pub gamma: f64 = 0.98, check check::share, takes f64;
        /// GAE's λ.
        pub lambda: f64 = 0.9, check check::share, takes f64;
        /// How far an action's probability may move with any gain.
        pub clip: f64 = 0.2, check check::share, takes f64;
        /// The weight of the critic's squared error.
        pub value_weight: f64 = 0.5, check require_size, takes f64;
        /// The weight of the policy's entropy.
        pub entropy_weight: f64 = 0.0, check require_size, takes f64;
        /// Whether observations are standardised by all that have been seen.
        pub normalise_observations: bool = false,
            key "normalize_observations", takes bool;
        /// Whether the critic learns returns that are standardised in the same way.
        pub normalise_values: bool = true, key "normalize_values", takes bool;
        /// Whether the critic sees every player's observation, which makes it MAPPO.
        pub central_critic: bool = false, takes bool;
    }
}

fn require_count(key: &str, count: usize) -> Result<()> {
    require((1..=1 << 16).contains(&count), key, "from 1 to 65536", count)
}

pub(crate) fn require_size(key: &str, size: f64) -> Result<()> {
    require((0.0..=1e9).contains(&size), key, "from 0 to 1e9", size)
}
