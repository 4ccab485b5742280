//! A league.

use std::path::Path;

use burn::tensor::Device;
use manynode_base::Result;
use manynode_base::settings::{Section, Settings};
use manynode_control::games::Kuhn;
use manynode_rl::{
    League, LeagueOutcome, LeagueRun, LeagueScore, LeagueSettings, Learning, Oracle,
};

use super::WorkflowConfig;
use super::rl::read_learning;
use crate::{AnyOutcome, Command, Registry, Scores};

pub(crate) struct LeagueConfig {
    settings: LeagueSettings,
    /// Absent if responses are exact.
    learning: Option<Learning>,
}

impl WorkflowConfig for LeagueConfig {
    const COMMAND: Command = Command::League;
    type Run = LeagueRun;

    fn read(top: &mut Section, registry: &Registry) -> Self {
        top.choice("game", "kuhn", &[("kuhn", ())]);
        let is_learned = top.choice("oracle", "exact", &[("exact", false), ("learned", true)]);
        let defaults = LeagueSettings::default();
        let settings = if is_learned { defaults.rounds(20) } else { defaults }.read_settings(top);
        let learning = is_learned.then(|| read_learning(Learning::of_response(), top, registry));
        Self { settings, learning }
    }

    fn start(&self, device: Device, _: Option<&Path>) -> Result<LeagueRun> {
        let oracle = match self.learning.clone() {
            Some(learning) => {
                Oracle::learned(move |ppo| learning.clone().apply_to(ppo.device(device.clone())))
            }
            None => Oracle::exact(),
        };
        self.settings.clone().league(&Kuhn)?.oracle(oracle).start()
    }

    fn any_outcome(outcome: LeagueOutcome) -> AnyOutcome {
        AnyOutcome::League(Box::new(outcome))
    }

    fn score(&self, _: Device, model: &Path) -> Result<Scores> {
        let LeagueScore { nash_conv, value, .. } = League::new(&Kuhn)?.score(model)?;
        Ok(Scores::League { nash_conv, value })
    }
}
