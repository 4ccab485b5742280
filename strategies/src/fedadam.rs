use manynode_base::settings::{Description, Field, SearchRange, Section, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::{
    Adam, Aggregation, Cohort, Collectives, Communication, Compression, Fleet, Optimizer,
    StateKind, Update,
};

use crate::parts::{Clients, Compressor, Participation, read_sync_every, weighted_by_shard};

const NAME: &str = "fedadam";
const THETA: &str = "fedadam.theta";
/// After this many steps Adam's own bias corrections are 1. FedAdam's, if it has any, scale the rate.
const UNCORRECTED: u64 = u64::MAX;

settings! {
    /// FedAdam (Reddi et al., arXiv 2003.00295). Nodes train alone for `H` steps, and then:
    ///
    /// ```text
    /// d ← mean (θₖ − θ), weighted by the sizes of the shards
    /// m ← β₁·m + (1 − β₁)·d;  v ← β₂·v + (1 − β₂)·d²
    /// θ ← θ + η·c·m / (√v + τ);  θₖ ← θ
    /// ```
    ///
    /// In the paper c is 1. With bias correction, as in the authors' code, it is `√(1 − β₂ᵗ)/(1 − β₁ᵗ)` in
    /// round t.
    #[derive(Copy, Debug)]
    pub struct FedAdam {
        /// Sets H, the steps in a round.
        pub sync_every: u64 = 20, check check::at_least_one, read read_sync_every;
        /// Sets η, the betas, and τ as its `eps`.
        pub server: Server = Adam::new(0.01).betas([0.9, 0.99]).eps(1e-3).into(), takes Adam;
        /// Lets only this share of the nodes, drawn anew each round, work and report.
        pub participation: Participation = Participation::ALL, takes f64;
        /// Draws this many clients for each round. Only they hold weights, and each starts with a fresh
        /// optimizer.
        pub clients_per_round: Option<usize> = None, takes usize;
        /// Lets each client go through its examples this many times in a round, in place of H steps. One
        /// step of the run is then a round, and each client starts it with a fresh optimizer.
        pub local_epochs: Option<u64> = None, takes u64;
        /// Sets whether c corrects for the moments' start at zero; by default it does not.
        pub bias_correction: bool = false;
        /// Compresses each `θₖ − θ`.
        pub compression: Compression = Compression::default(),
            read Clients::route(participation, clients_per_round).reader();
        /// Sets what takes the place of the mean.
        pub aggregation: Aggregation = Aggregation::Mean;
    }
}

impl FedAdam {
    /// Rounds of `sync_every` steps, with η 0.01, betas 0.9 and 0.99, and τ 1e-3.
    pub fn new(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }

    fn clients(&self) -> Clients {
        let Self { sync_every, participation, clients_per_round, local_epochs, .. } = *self;
        Clients { sync_every, participation, clients_per_round, local_epochs }
    }

    /// `η·c` in this round.
    fn rate(&self, round: u64) -> f64 {
        let Server(adam) = self.server;
        let correction = if self.bias_correction { adam.bias_correction(round) } else { 1.0 };
        adam.learning_rate() * correction
    }
}

impl Communication for FedAdam {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        self.clients().check(&self.compression)?;
        fleet.state.declare(NAME, StateKind::Shared);
        fleet.state.put(THETA, fleet.initial_params()?);
        self.participation.sample(fleet)
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.clients().period())
    }

    fn round_cohort(&self) -> Option<Cohort> {
        self.clients().cohort()
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let exchange = weighted_by_shard(self.clients().exchange(fleet), fleet);
        let senders = fleet.working_nodes();
        let lr = self.rate(fleet.step_number() / self.clients().period());

        fleet.with_state(THETA, |fleet, theta| {
            let exchange = exchange.clone().aggregated(self.aggregation);
            let delta = Compressor::new(&self.compression, &senders, fleet.state.scope(NAME))
                .mean_delta(&mut fleet.params, theta, network, exchange)?;
            let moments = fleet.state.scope("fedadam.server");
            self.server.0.update(Update::new(theta, &delta, moments, lr, UNCORRECTED))?;
            Ok(fleet.params.copy_from(theta)?)
        })?;

        fleet.note_outer_update();
        fleet.note_equal_weights();
        fleet.average_buffers(network, &exchange)?;
        self.participation.sample(fleet)
    }

    fn description(&self) -> Description {
        self.describe_settings(NAME)
    }
}

/// The server's Adam, whose keys stand in `[strategy]` itself.
#[derive(Clone, Copy, Debug)]
struct Server(Adam);

impl From<Adam> for Server {
    fn from(adam: Adam) -> Self {
        Self(adam)
    }
}

impl Field for Server {
    fn read(self, section: &mut Section, _: &'static str) -> Self {
        let (betas, eps) = self.0.betas_and_eps();
        section.tune("lr", SearchRange::log(1e-3, 0.3));
        section.tune("eps", SearchRange::log(1e-5, 1e-1));
        let adam = self.0.lr(section.get("lr", self.0.learning_rate()));
        Self(adam.betas(section.get("betas", betas)).eps(section.get("eps", eps)))
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn check(&self, _: &str) -> Result<()> {
        self.0.check("strategy")
    }
}
