//! The rounds of a federated strategy: who works in them, and for how long.

use manynode_base::settings::Section;
use manynode_base::{Error, Result};
use manynode_train::{Cohort, Compression, Exchange, Fleet, Route};

use super::{Participation, round_lengths};

/// The settings that FedAvg and FedAdam share.
#[derive(Clone, Copy)]
pub(crate) struct Clients {
    pub(crate) sync_every: u64,
    pub(crate) participation: Participation,
    pub(crate) clients_per_round: Option<usize>,
    pub(crate) local_epochs: Option<u64>,
}

/// Reads `sync_every`, which local epochs take the place of.
pub(crate) fn read_sync_every(default: u64, section: &mut Section, key: &'static str) -> u64 {
    section.displaces(key, &["local_epochs"]);
    section.displaces("local_epochs", &[key]);
    if section.peek("local_epochs").is_none() {
        section.tune(key, round_lengths());
        return section.get(key, default);
    }
    if section.optional::<u64>(key).is_some() {
        section.refuse(key, "cannot be set together with `strategy.local_epochs`");
    }
    default
}

impl Clients {
    pub(crate) fn cohort(self) -> Option<Cohort> {
        let everyone = self.local_epochs.map(Cohort::epochs);
        let Some(size) = self.clients_per_round else { return everyone };
        Some(everyone.unwrap_or(Cohort::steps(self.sync_every)).drawn(size))
    }

    /// The steps of the run that a round takes.
    pub(crate) fn period(self) -> u64 {
        if self.local_epochs.is_some() { 1 } else { self.sync_every }
    }

    /// How compressed values travel. Clients that are drawn have no ring to join, and talk to a server.
    pub(crate) fn route(participation: Participation, clients_per_round: Option<usize>) -> Route {
        if clients_per_round.is_some() { Route::Direct } else { participation.route() }
    }

    /// Among the clients of the round that is ending.
    pub(crate) fn exchange(self, fleet: &Fleet) -> Exchange {
        if self.clients_per_round.is_some() {
            Exchange::everyone().through_server()
        } else {
            self.participation.exchange(fleet)
        }
    }

    /// Refuses what needs a node to stay the same client.
    pub(crate) fn check(self, compression: &Compression) -> Result<()> {
        if self.clients_per_round.is_none() {
            return Ok(());
        }
        if self.participation.share() < 1.0 {
            let problem = "cannot be set together with `strategy.clients_per_round`";
            return Err(Error::setting("strategy.participation", problem));
        }
        if compression.has_error_feedback() {
            let problem = "needs clients that keep their residuals, and under `strategy.clients_per_round` they keep nothing; use `strategy.participation`";
            return Err(Error::setting("strategy.compression.error_feedback", problem));
        }
        Ok(())
    }
}
