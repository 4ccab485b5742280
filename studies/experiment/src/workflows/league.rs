//! A league.

use std::path::Path;

use burn::tensor::Device;
use manynode_base::Result;
use manynode_base::settings::Section;
use manynode_control::games::Kuhn;
use manynode_rl::{League, LeagueOutcome, LeagueRun, LeagueScore, Learning, MetaSolver, Oracle};
use serde_json::Value;

use super::WorkflowConfig;
use super::rl::read_learning;
use crate::{Command, Ended, Registry, Scores};

pub(crate) struct LeagueConfig {
    device: String,
    rounds: u64,
    seed: u64,
    solver: MetaSolver,
    /// Absent if responses are exact.
    learning: Option<Learning>,
}

impl WorkflowConfig for LeagueConfig {
    const COMMAND: Command = Command::League;
    type Run = LeagueRun;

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
        let learning = is_learned.then(|| read_learning(Oracle::learning(), top, registry));
        Self { device, rounds, seed, solver, learning }
    }

    fn device(&self) -> &str {
        &self.device
    }

    fn init(&self) -> Option<&Path> {
        None
    }

    fn start(&self, device: Device, _: Option<&Path>) -> Result<LeagueRun> {
        let oracle = match self.learning.clone() {
            Some(learning) => Oracle::learned(move |ppo| {
                ppo.device(device.clone()).with_learning(learning.clone())
            }),
            None => Oracle::exact(),
        };
        League::new(&Kuhn)?
            .rounds(self.rounds)
            .oracle(oracle)
            .solver(self.solver)
            .seed(self.seed)
            .start()
    }

    fn ended(outcome: LeagueOutcome, summary: Value) -> Ended {
        Ended::League { outcome: Box::new(outcome), summary }
    }

    fn score(&self, _: Device, model: &Path) -> Result<Scores> {
        let LeagueScore { nash_conv, value, .. } = League::new(&Kuhn)?.score(model)?;
        Ok(Scores::League { nash_conv, value })
    }
}
