use std::collections::BTreeMap;

use burn::tensor::{Device, TensorData};
use manynode_base::settings::Description;
use manynode_base::{Key, Result, require};
use manynode_comm::World;
use manynode_figures::format::csv;
use manynode_store::folder::OutputFile;
use manynode_train::weights::Weights;
use manynode_train::workflow::{Conclusion, Ranking, Supervision, Workflow, summary_of_rounds};
use manynode_train::{History, Snapshot, Stored};
use serde::{Deserialize, Serialize};

use super::{League, Oracle, Seat};
use crate::server::{ParameterServer, PolicySpec, TableKey};

const SEATS: [&str; 2] = ["seat 0", "seat 1"];
const TENSOR: &str = "probabilities";
const COLUMNS: [&str; 8] =
    ["step", "nash_conv", "value", "pool_0", "pool_1", "env_steps", "bytes_sent", "sim_seconds"];

/// A league that has been set up, and can be taken a round at a time.
pub struct LeagueRun {
    league: League,
    /// The settings by which responses are found.
    oracle: Description,
    /// Each seat's pool is a spec, whose frozen tables are named by their number.
    server: ParameterServer,
    progress: Progress,
    history: History,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Progress {
    rounds: u64,
    /// What seat 0 wins in each pairing, or `None` if it has not been played.
    payoffs: Vec<Vec<Option<f64>>>,
    /// Of each pool's policies.
    weights: [Vec<f64>; 2],
    /// The steps, bytes and simulated seconds of learning.
    spent: (u64, u64, f64),
}

/// The result of a league.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LeagueOutcome {
    /// Each seat's pool.
    #[serde(skip)]
    pub policies: [Vec<Vec<f64>>; 2],
    /// The figures of each round.
    #[serde(skip)]
    pub history: History,
    /// The rounds that have been played.
    pub rounds: u64,
    /// What both seats together would gain by best responses to the final mixtures.
    pub nash_conv: f64,
    /// What seat 0 wins under them.
    pub value: f64,
    /// The mixtures' weights.
    pub weights: [Vec<f64>; 2],
    /// The steps that learned responses have taken.
    pub env_steps: u64,
    /// The bytes of their learners and actors.
    pub bytes_sent: u64,
    /// Their simulated time, one after another.
    pub sim_seconds: f64,
}

impl LeagueRun {
    pub(super) fn new(league: League) -> Result<Self> {
        World::of_process().require_alone("league", "its responses are too small to share out")?;
        require(league.settings.rounds > 0, "rounds", "1 or more", league.settings.rounds)?;
        let uniform = league.tree.policy(|_, legal| Ok(vec![1.0; legal.len()]))?;
        let mut run = Self {
            league,
            oracle: Description::new("exact"),
            server: ParameterServer::new(&Device::flex()),
            progress: Progress::default(),
            history: History::with_columns(&COLUMNS),
        };
        (0..2).try_for_each(|seat| run.enter(seat, &uniform))?;
        if let Some(adjust) = &run.league.oracle.0 {
            let agent = Oracle::ppo(adjust, run.seat(0)?, 0)?.start()?;
            let learned = Description::new("learned").with("updates", &agent.steps_in_all());
            run.oracle = learned.and(agent.describe());
        }
        run.solve().map(|()| run)
    }

    /// The server that holds the pools, under the specs `seat 0` and `seat 1`.
    pub fn server(&self) -> &ParameterServer {
        &self.server
    }

    /// What seat 0 wins in each pairing, or `None` if it has not been played.
    pub fn payoffs(&self) -> &[Vec<Option<f64>>] {
        &self.progress.payoffs
    }

    /// Plays one round. A response that its pool has already is not added again.
    pub fn step(&mut self) -> Result<()> {
        let key = Key::new(self.league.settings.seed).with("responses").at(self.progress.rounds);
        let responses =
            [0, 1].map(|seat| self.league.oracle.respond(self.seat(seat)?, key.at(seat as u64)));
        for (seat, response) in responses.into_iter().enumerate() {
            let (policy, (steps, bytes, seconds)) = response?;
            let spent = self.progress.spent;
            self.progress.spent = (spent.0 + steps, spent.1 + bytes, spent.2 + seconds);
            let is_same = |other: &Vec<f64>| self.league.tree.plays_alike(seat, other, &policy);
            if !self.pool(seat)?.iter().any(is_same) {
                self.enter(seat, &policy)?;
            }
        }
        self.solve()?;
        self.progress.rounds += 1;
        let it = self.outcome()?;
        let figures = [
            it.rounds as f64,
            it.nash_conv,
            it.value,
            it.weights[0].len() as f64,
            it.weights[1].len() as f64,
            it.env_steps as f64,
            it.bytes_sent as f64,
            it.sim_seconds,
        ];
        self.history.push(COLUMNS.into_iter().zip(figures.map(Some)));
        Ok(())
    }

    /// Sums up the league so far.
    pub fn outcome(&self) -> Result<LeagueOutcome> {
        let policies = [self.pool(0)?, self.pool(1)?];
        let Progress { rounds, weights, spent, .. } = self.progress.clone();
        let [first, second] = [0, 1].map(|seat| {
            Vec::from_iter(
                weights[seat].iter().copied().zip(policies[seat].iter().map(Vec::as_slice)),
            )
        });
        let nash_conv = self.league.tree.nash_conv([&first, &second]);
        let value = self.league.tree.value([&first, &second]);
        let (env_steps, bytes_sent, sim_seconds) = spent;
        Ok(LeagueOutcome {
            policies,
            history: self.history.clone(),
            rounds,
            nash_conv,
            value,
            weights,
            env_steps,
            bytes_sent,
            sim_seconds,
        })
    }

    fn seat(&self, seat: usize) -> Result<Seat> {
        let opponents =
            self.progress.weights[1 - seat].iter().copied().zip(self.pool(1 - seat)?).collect();
        Ok(Seat { tree: self.league.tree.clone(), seat, opponents })
    }

    fn pool(&self, seat: usize) -> Result<Vec<Vec<f64>>> {
        let tree = &self.league.tree;
        let policy = |number: usize| {
            let weights =
                self.server.get(&TableKey::new(SEATS[seat], number.to_string()))?.weights()?;
            let stored: Vec<f64> = weights.tensors[TENSOR].iter().collect();
            // Tables hold `f32`, so the probabilities are made to add up to 1 again.
            tree.policy(|state, legal| {
                Ok(legal.iter().map(|action| stored[state * tree.actions + action]).collect())
            })
        };
        (0..self.progress.weights[seat].len()).map(policy).collect()
    }

    /// Adds a policy to a pool, with no weight unless it is the first, and with its pairings unplayed.
    fn enter(&mut self, seat: usize, policy: &[f64]) -> Result<()> {
        let Progress { weights, payoffs, .. } = &mut self.progress;
        weights[seat].push(f64::from(weights[seat].is_empty()));
        payoffs.resize(weights[0].len(), Vec::new());
        payoffs.iter_mut().for_each(|row| row.resize(weights[1].len(), None));

        let spec = PolicySpec::new(
            SEATS[seat],
            weights[seat].iter().enumerate().map(|(number, &weight)| (number.to_string(), weight)),
        )?;
        let table = self.server.create_tables(&spec)?.remove(weights[seat].len() - 1);
        let mut tensors = Weights::default();
        let shape = [self.league.tree.information_states(), self.league.tree.actions];
        tensors.tensors.insert(TENSOR.into(), TensorData::new(policy.to_vec(), shape));
        Ok(self.server.set(&table, &tensors).and_then(|_| self.server.freeze(&table))?)
    }

    /// Plays the pairings that are new, each exactly over all deals, and solves the table.
    fn solve(&mut self) -> Result<()> {
        let firsts = self.pool(0)?;
        let seconds = self.pool(1)?;
        let tree = &self.league.tree;
        let play = |(row, first): (&mut Vec<Option<f64>>, &Vec<f64>)| {
            row.iter_mut()
                .zip(&seconds)
                .map(|(cell, second)| {
                    *cell.get_or_insert_with(|| tree.value([&[(1.0, first)], &[(1.0, second)]]))
                })
                .collect()
        };
        let payoffs: Vec<_> = self.progress.payoffs.iter_mut().zip(&firsts).map(play).collect();
        self.progress.weights = self.league.settings.solver.solve(&payoffs)?.weights;
        Ok(())
    }
}

impl Workflow for LeagueRun {
    type Outcome = LeagueOutcome;

    fn steps_taken(&self) -> u64 {
        self.progress.rounds
    }

    fn steps_in_all(&self) -> u64 {
        self.league.settings.rounds
    }

    fn logged(&self) -> &History {
        &self.history
    }

    fn identity(&self) -> BTreeMap<String, String> {
        let League { settings, tree, .. } = &self.league;
        [
            ("rounds", settings.rounds),
            ("seed", settings.seed),
            ("positions", tree.positions.len() as u64),
        ]
        .map(|(name, it)| (name.into(), it.to_string()))
        .into()
    }

    fn describe(&self) -> Description {
        Description::default()
            .part("game", self.league.game.clone())
            .part("oracle", self.oracle.clone())
            .with("solver", &self.league.settings.solver)
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        self.server.add_to(&mut snapshot);
        snapshot.long_value("progress", &self.progress);
        Ok(snapshot)
    }

    fn go_back_to(&mut self, stored: &Stored) -> Result<()> {
        let progress = stored.value("progress")?;
        let history = stored.history()?;
        self.server.take_from(stored)?;
        self.progress = progress;
        self.history = history;
        Ok(())
    }

    fn weights(&self) -> Result<Weights> {
        let mut all = Weights::default();
        let tree = &self.league.tree;
        for (seat, weights) in self.progress.weights.iter().enumerate() {
            let shape = [weights.len(), tree.information_states(), tree.actions];
            all.tensors.insert(
                format!("seats.{seat}.policies"),
                TensorData::new(self.pool(seat)?.concat(), shape),
            );
            all.tensors.insert(
                format!("seats.{seat}.weights"),
                TensorData::new(weights.clone(), [weights.len()]),
            );
        }
        Ok(all)
    }

    fn advance(&mut self, supervision: Supervision) -> Result<Conclusion<LeagueOutcome>> {
        supervision.take_rounds(self, Self::step)?;
        let it = self.outcome()?;
        let ranking = Ranking { measure: "nash_conv", more_is_better: false };
        let metrics = [
            ("rounds", it.rounds as f64),
            ("nash_conv", it.nash_conv),
            ("value", it.value),
            ("env_steps", it.env_steps as f64),
        ];
        let mut summary = summary_of_rounds(None, &metrics);
        summary.seed = self.league.settings.seed;
        summary.bytes_sent = it.bytes_sent;
        summary.sim_seconds = it.sim_seconds;
        Ok(Conclusion { outcome: it, summary, ranking: Some(ranking) })
    }

    fn files(&self) -> Result<Vec<OutputFile>> {
        let cells = |row: &Vec<Option<f64>>| {
            row.iter().map(|cell| cell.map(|it| it.to_string()).unwrap_or_default()).collect()
        };
        let header =
            (0..self.progress.weights[1].len()).map(|column| format!("against_{column}")).collect();
        let rows = [header].into_iter().chain(self.progress.payoffs.iter().map(cells));
        Ok(vec![OutputFile { name: "payoffs.csv", bytes: csv(rows) }])
    }
}
