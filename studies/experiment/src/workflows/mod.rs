//! The kinds of run that advance a round at a time.

mod evolve;
mod league;
mod rl;

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::Result;
use manynode_base::settings::Section;
use manynode_train::workflow::Workflow;

pub(crate) use self::evolve::Evolve;
pub(crate) use self::league::LeagueConfig;
pub(crate) use self::rl::Rl;
use crate::{AnyOutcome, Command, Registry, Resolved, Scores, Source};

/// The settings of one such kind.
pub(crate) trait WorkflowConfig: Sized {
    const COMMAND: Command;
    type Run: Workflow;

    fn read(top: &mut Section, registry: &Registry) -> Self;
    /// Sets up the run, from the weights in `init` if there are any.
    fn start(&self, device: Device, init: Option<&Path>) -> Result<Self::Run>;
    fn any_outcome(outcome: <Self::Run as Workflow>::Outcome) -> AnyOutcome;
    /// Scores the model that such a run has saved.
    fn score(&self, device: Device, model: &Path) -> Result<Scores>;

    fn resolve(source: &Source, registry: &Registry) -> Result<Resolved<Self>> {
        let read = |top: &mut Section| {
            top.get("device", "auto".to_owned());
            Self::read(top, registry)
        };
        Ok(Resolved::several(std::slice::from_ref(source), Self::COMMAND, read)?.remove(0))
    }
}

/// Makes `model.init` a key. Its value is taken from the resolved settings.
fn allow_init(model: &mut Section) {
    model.optional::<PathBuf>("init");
}
