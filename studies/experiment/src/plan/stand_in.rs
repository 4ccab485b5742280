//! Gives a small run the nodes, the cluster and the model of a plan, as the run that it stands in for.

use manynode_base::settings::table::{lookup, merge};
use manynode_base::{Error, Result};
use toml::{Table, Value};

use super::settings::for_plan;
use crate::source::{REAL, REAL_PLAN, read_file};
use crate::{Config, Registry, Source};

/// The keys that a stand-in shares with the real run.
pub(super) const SHARED: [&str; 3] = ["nodes", "cluster", "price"];
/// Those that it has for itself. All others of a plan go into `[real]`.
const OWN: [&str; 12] = [
    "command",
    "device",
    "seed",
    "on_non_finite",
    "strategy",
    "optimizer",
    "schedule",
    "log",
    "eval",
    "checkpoint",
    "grid",
    REAL,
];

impl Source {
    /// The same on the clock of the run that `plan` describes. That takes the place of what its file says of
    /// the nodes, the cluster and the prices, and its overrides still count.
    #[must_use]
    pub fn standing_for(self, plan: &Self) -> Self {
        self.with_real_run(plan.merged())
    }

    fn with_real_run(mut self, plan: Table) -> Self {
        self.file.retain(|key, _| !SHARED.contains(&key) && key != REAL);
        merge(&mut self.file, for_stand_in(plan));
        self
    }

    /// Puts what the file `real.plan` says in place of that key, so that a run's folder needs no other file.
    pub(crate) fn with_plan_read(mut self) -> Result<Self> {
        let read = |path: &Value| match path.as_str() {
            Some(path) => read_file(path.as_ref()),
            None => Err(Error::setting(REAL_PLAN, format!("must be a path, not {path}"))),
        };
        let overridden = self.overridden(REAL_PLAN).map(read).transpose()?;
        let filed = lookup(&self.file, REAL_PLAN).filter(|_| overridden.is_none());
        let filed = filed.map(read).transpose()?;
        self.remove(REAL_PLAN);
        if let Some(plan) = filed {
            let own = std::mem::replace(&mut self.file, for_stand_in(plan));
            merge(&mut self.file, own);
        }
        Ok(overridden.into_iter().fold(self, Self::with_real_run))
    }
}

/// Checks the settings of a plan, and leaves out those of its file that give way to its overrides.
pub fn settings_of_plan(mut plan: Source, registry: &Registry) -> Result<Source> {
    plan.displaced = Config::new(&for_plan(&plan, false)?, registry)?.displaced;
    Ok(plan)
}

fn for_stand_in(plan: Table) -> Table {
    let taken = plan.into_iter().filter(|(key, _)| !OWN.contains(&key.as_str()));
    let (mut shared, real): (Table, Table) =
        taken.partition(|(key, _)| SHARED.contains(&key.as_str()));
    shared.insert(REAL.into(), real.into());
    shared
}
