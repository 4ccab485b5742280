//! A league.

use manynode_engine::Result;
use manynode_engine::settings::Section;
use manynode_rl::{MetaSolver, Oracle};

use super::rl::{Defaults, Learning};
use super::{Registry, Settings, Source};

pub(in crate::cli) struct LeagueConfig {
    pub(in crate::cli) device: String,
    pub(in crate::cli) rounds: u64,
    pub(in crate::cli) seed: u64,
    pub(in crate::cli) solver: MetaSolver,
    /// Absent if responses are exact.
    pub(in crate::cli) learning: Option<Learning>,
}

impl LeagueConfig {
    pub(in crate::cli) fn settings(source: &Source, registry: &Registry) -> Result<Settings<Self>> {
        Settings::one(source, "league", |top| Self::read(top, registry))
    }

    fn read(top: &mut Section, registry: &Registry) -> Self {
        let device = top.get("device", "auto".to_owned());
        top.choice("game", "kuhn", &[("kuhn", ())]);
        let is_learned = top.choice("oracle", "exact", &[("exact", false), ("learned", true)]);
        let rounds = top.get("rounds", if is_learned { 20 } else { 15 });
        let seed = top.get("seed", 0);
        let solver = top.section("solver", |section| {
            let exact = section.choice(
                "kind",
                "exact",
                &[("exact", Some(MetaSolver::Exact)), ("fictitious-play", None)],
            );
            exact.unwrap_or_else(|| MetaSolver::FictitiousPlay(section.get("iterations", 100_000)))
        });
        let learning = is_learned.then(|| {
            Learning::read(
                top,
                Defaults { ppo: Oracle::settings(), env_steps: 40_960, lr: 1e-2 },
                registry,
            )
        });
        Self { device, rounds, seed, solver, learning }
    }
}
