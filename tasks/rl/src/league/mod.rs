//! Policy-space response oracles (Lanctot et al., arXiv 1711.00832) for two-player zero-sum games.

mod run;
mod saved;
mod seat;
mod solver;
mod tree;

use std::sync::Arc;

use manynode_base::settings::Description;
use manynode_base::{Key, Result, settings};
use manynode_control::environments::Environment;
use manynode_control::games::Game;
use manynode_strategies::Ddp;
use manynode_train::{Adam, Precision};

pub use self::run::{LeagueOutcome, LeagueRun};
pub use self::saved::LeagueScore;
use self::seat::Seat;
pub use self::solver::{MetaSolver, Solution};
pub use self::tree::GameTree;
use crate::{Actor, ActorCritic, ActorCriticConfig, Learning, Ppo, PpoSettings};

type Adjust = Box<dyn Fn(Ppo<ActorCritic>) -> Ppo<ActorCritic>>;

/// How a seat finds its answer to the other's mixture.
pub struct Oracle(Option<Adjust>);

/// Describes a league. In each round, both seats add a best response to the other's mixture to their
/// pools, the new pairings are played, and the table of payoffs is solved for the next mixtures.
///
/// Unless told otherwise it takes 15 rounds, with exact responses and an exact solver.
pub struct League {
    game: Description,
    tree: Arc<GameTree>,
    oracle: Oracle,
    settings: LeagueSettings,
}

settings! {
    /// What a [`League`] and a file can both set.
    pub struct LeagueSettings {
        /// Sets the number of rounds.
        pub rounds: u64 = 15;
        /// Sets the seed of learned responses.
        seed: u64 = 0;
        /// Sets how the table of payoffs is solved.
        solver: MetaSolver = MetaSolver::Exact;
    }
}

impl LeagueSettings {
    /// A league of `game` with these settings and exact responses.
    pub fn league(self, game: &impl Game) -> Result<League> {
        let tree = Arc::new(GameTree::of(game)?);
        Ok(League { game: game.describe(), tree, oracle: Oracle::exact(), settings: self })
    }
}

/// A response, with the steps, bytes and simulated seconds that it took.
type Response = (Vec<f64>, (u64, u64, f64));

impl Learning {
    /// How a league's response is learned by default.
    pub fn of_response() -> Self {
        Self { optimizer: Arc::new(Adam::new(1e-2)), ..Self::new(Oracle::settings(), 40_960) }
    }
}

impl Oracle {
    /// By walking the game's tree.
    pub fn exact() -> Self {
        Self(None)
    }

    /// By PPO from fresh weights, with 40,960 steps on one learner unless `adjust` changes that. The
    /// response always takes its likeliest action.
    pub fn learned(adjust: impl Fn(Ppo<ActorCritic>) -> Ppo<ActorCritic> + 'static) -> Self {
        Self(Some(Box::new(adjust)))
    }

    /// The settings that a learned response starts from.
    pub fn settings() -> PpoSettings {
        PpoSettings::default()
            .envs(64)
            .horizon(32)
            .epochs(4)
            .gamma(1.0)
            .lambda(0.95)
            .entropy_weight(0.02)
            .normalise_values(false)
    }

    fn ppo(adjust: &Adjust, seat: Seat, seed: u64) -> Result<Ppo<ActorCritic>> {
        let networks = ActorCriticConfig { hidden: vec![32], ..ActorCriticConfig::default() }
            .init(seat.spec(), seed)?;
        let ppo = Learning::of_response().apply_to(Ppo::new(seat, networks, Ddp::new()));
        Ok(adjust(ppo.seed(seed)))
    }

    fn respond(&self, seat: Seat, key: Key) -> Result<Response> {
        let tree = seat.tree.clone();
        let number = seat.seat;
        let Some(adjust) = &self.0 else {
            let mixture: Vec<_> = seat
                .opponents
                .iter()
                .map(|(weight, policy)| (*weight, policy.as_slice()))
                .collect();
            return Ok((tree.best_response(number, &mixture).0, Default::default()));
        };
        let learned = Self::ppo(adjust, seat, key.bits())?.train()?;
        let actor = Actor::new(learned.networks, Precision::F32);
        let likeliest = |state: usize, legal: &[usize]| {
            let mut seen =
                Vec::from_iter((0..tree.information_states()).map(|at| f32::from(at == state)));
            crate::actor::standardise(&mut seen, learned.normaliser.as_ref());
            let logits = actor.act(&seen)?;
            let best = first_largest(&Vec::from_iter(
                legal.iter().map(|&action| f64::from(logits[action])),
            ));
            Ok((0..legal.len()).map(|at| f64::from(at == best)).collect())
        };
        Ok((tree.policy(likeliest)?, (learned.env_steps, learned.bytes_sent, learned.sim_seconds)))
    }
}

impl League {
    /// A league whose pools start with the policy that takes all legal actions equally often.
    pub fn new(game: &impl Game) -> Result<Self> {
        LeagueSettings::default().league(game)
    }

    /// Sets how responses are found.
    #[must_use]
    pub fn oracle(self, oracle: Oracle) -> Self {
        Self { oracle, ..self }
    }

    setters_within! { settings:
        /// Sets the number of rounds.
        rounds: u64,
        /// Sets how the table of payoffs is solved.
        solver: MetaSolver,
        /// Sets the seed of learned responses.
        seed: u64,
    }

    /// Checks the settings and fills the pools, without playing a round.
    pub fn start(self) -> Result<LeagueRun> {
        LeagueRun::new(self)
    }

    /// Plays all rounds.
    pub fn run(self) -> Result<LeagueOutcome> {
        let rounds = self.settings.rounds;
        let mut run = self.start()?;
        (0..rounds).try_for_each(|_| run.step())?;
        run.outcome()
    }
}

fn first_largest(values: &[f64]) -> usize {
    (1..values.len()).fold(0, |best, at| if values[at] > values[best] { at } else { best })
}
