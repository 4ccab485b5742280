//! What a run of any kind has come to.

use manynode_base::{Error, Result};
use manynode_evolution::Evolved;
use manynode_rl::{ActorCritic, LeagueOutcome, Learned};
use manynode_runs::Summary;
use serde_json::Value;

/// A run that has ended or stopped, with what `summary.json` holds.
#[expect(missing_docs, reason = "each kind has its outcome and its summary")]
pub enum Ended {
    Training { summary: Box<Summary> },
    Evolution { outcome: Box<Evolved>, summary: Value },
    Rl { outcome: Box<Learned<ActorCritic>>, summary: Value },
    League { outcome: Box<LeagueOutcome>, summary: Value },
}

impl Ended {
    /// The figures that a [`Summary`] has no field for become its `metrics`.
    pub(crate) fn into_summary(self) -> Result<Summary> {
        let json = match self {
            Self::Training { summary } => return Ok(*summary),
            Self::Evolution { summary, .. }
            | Self::Rl { summary, .. }
            | Self::League { summary, .. } => summary,
        };
        let mut summary: Summary = serde_json::from_value(json.clone())
            .map_err(|error| Error::input("summary.json", format!("is damaged: {error}")))?;
        let fields = serde_json::json!(summary);
        for (name, value) in json.as_object().into_iter().flatten() {
            if value.is_number() && fields.get(name).is_none() {
                summary.metrics.insert(name.clone(), value.as_f64());
            }
        }
        Ok(summary)
    }
}
