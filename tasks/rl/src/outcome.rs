//! What an agent leaves behind: its outcome and its checkpoints.

use std::collections::BTreeMap;

use burn::tensor::Device;
use manynode_base::Result;
use manynode_base::settings::{Description, Settings};
use manynode_cluster::Timeline;
use manynode_control::Normaliser;
use manynode_store::folder::UNKNOWN_CHECKSUM;
use manynode_train::internals::{self, network};
use manynode_train::weights::Weights;
use manynode_train::workflow::{Conclusion, Ranking, Supervision, Workflow, summary_of_rounds};
use manynode_train::{History, Rows, Snapshot, Stored};
use serde::Serialize;

use crate::{Agent, Networks, Ppo};

/// The fresh episodes in which the result is scored.
pub const FINAL_EPISODES: usize = 100;

/// The result of a run of PPO.
#[derive(Clone, Debug, Serialize)]
#[serde(bound = "")]
#[non_exhaustive]
pub struct Learned<N> {
    /// The mean of the learners.
    #[serde(skip)]
    pub networks: N,
    /// What its observations must be standardised by, before they are cut to ±10.
    #[serde(skip)]
    pub normaliser: Option<Normaliser>,
    /// The figures of each update.
    #[serde(skip)]
    pub history: History,
    /// The number of learners.
    pub nodes: usize,
    /// The trainable parameters of all networks.
    pub params: usize,
    /// The updates that have been made.
    pub updates: u64,
    /// A player's mean return over 100 fresh episodes.
    pub eval_return: f64,
    /// The episodes that actors have ended.
    pub episodes: u64,
    /// The steps of all actors together.
    pub env_steps: u64,
    /// Those steps in a second of real time, with learning and without evaluation.
    pub env_steps_per_second: f64,
    /// By all learners and actors together.
    pub bytes_sent: u64,
    /// The part of those that went between actors and learners.
    pub actor_bytes: u64,
    /// The simulated time.
    pub sim_seconds: f64,
    /// What forming the mean of the learners adds to that, if they differ.
    pub collection_seconds: f64,
    /// What it adds to `bytes_sent`.
    pub collection_bytes: u64,
    /// The optimizer state on one learner's device.
    pub optimizer_bytes_per_node: u64,
    /// What offloading or sharding spares that device.
    pub optimizer_bytes_saved_per_node: u64,
}

impl<N: Networks> Ppo<N> {
    /// Trains to the end.
    pub fn train(self) -> Result<Learned<N>> {
        let mut agent = self.start()?;
        (0..agent.updates).try_for_each(|_| agent.update())?;
        agent.outcome()
    }
}

impl<N: Networks> Agent<N> {
    /// Evaluates the mean of the learners, and sums up the run so far.
    pub fn outcome(&self) -> Result<Learned<N>> {
        let progress = &self.progress;
        let footprint = internals::footprint(&self.run);
        let collection = internals::collection(&self.run)?;
        Ok(Learned {
            networks: self.networks()?,
            normaliser: progress.observations.clone(),
            history: self.history.clone(),
            nodes: self.ppo.learning.learners,
            params: self.run.fleet().params.width(),
            updates: progress.updates,
            eval_return: self.evaluate(FINAL_EPISODES)?,
            episodes: progress.episodes,
            env_steps: progress.env_steps,
            env_steps_per_second: self.pace.steps_per_second(),
            bytes_sent: network(&self.run).bytes_sent(),
            actor_bytes: progress.actor_bytes,
            sim_seconds: self.history.last("sim_seconds").unwrap_or_default(),
            collection_seconds: collection.seconds,
            collection_bytes: collection.bytes,
            optimizer_bytes_per_node: footprint.optimizer_bytes(),
            optimizer_bytes_saved_per_node: footprint.saved_bytes(),
        })
    }

    /// A row for each local actor: its worlds, and then what their episodes have earned.
    fn worlds_as_rows(&self) -> Result<Rows> {
        let values: Vec<_> =
            self.workers.iter().flat_map(|it| [it.worlds.states(), &it.earned].concat()).collect();
        Ok(Rows::from_values(self.workers.len(), &values, &Device::flex())?)
    }
}

impl<N: Networks> Workflow for Agent<N> {
    type Outcome = Learned<N>;

    fn steps_taken(&self) -> u64 {
        self.progress.updates
    }

    fn steps_in_all(&self) -> u64 {
        self.updates
    }

    fn logged(&self) -> &History {
        &self.history
    }

    fn identity(&self) -> BTreeMap<String, String> {
        let it = &self.ppo.learning.settings;
        let mut identity = self.run.identity();
        let sizes = [
            ("ppo.envs", it.envs),
            ("ppo.horizon", it.horizon),
            ("size of a world", self.ppo.environment.spec().state),
        ];
        identity.extend(sizes.map(|(name, size)| (name.into(), size.to_string())));
        let flags = [
            ("ppo.normalise_observations", it.normalise_observations),
            ("ppo.normalise_values", it.normalise_values),
        ];
        identity.extend(flags.map(|(name, flag)| (name.into(), flag.to_string())));
        identity
    }

    fn describe(&self) -> Description {
        let ppo = &self.ppo;
        self.run
            .describe()
            .part("ppo", ppo.learning.settings.describe_settings("ppo"))
            .part("env", ppo.environment.describe())
            .with("actor_precision", &ppo.learning.actor_precision)
            .with("cluster.env_step_time", &ppo.learning.env_step_time)
    }

    fn checksums(&self) -> Result<BTreeMap<String, String>> {
        let mut checksums = self.run.checksums()?;
        // Its only data is what it plays.
        checksums.retain(|_, checksum| checksum != UNKNOWN_CHECKSUM);
        Ok(checksums)
    }

    fn is_on_gpu(&self) -> bool {
        self.run.is_on_gpu()
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let mut snapshot = self.run.snapshot()?;
        snapshot.value("progress", &self.progress);
        snapshot
            .rows_of_nodes("worlds", &self.worlds_as_rows()?, self.ppo.learning.learners)
            .map(|()| snapshot)
    }

    fn go_back_to(&mut self, stored: &Stored) -> Result<()> {
        let progress = stored.value("progress")?;
        let history = stored.history()?;
        let fresh = self.worlds_as_rows()?;
        let worlds = stored
            .rows_of_nodes("worlds", self.ppo.learning.learners, Some(fresh.clone()), &fresh)?
            .to_vec()?;
        internals::restore(&mut self.run, stored)?;
        for (worker, row) in self.workers.iter_mut().zip(worlds.chunks(fresh.width())) {
            let (states, earned) = row.split_at(worker.worlds.states().len());
            worker.worlds.states_mut().copy_from_slice(states);
            worker.earned = earned.to_vec();
        }
        self.progress = progress;
        self.history = history;
        Ok(())
    }

    fn weights(&self) -> Result<Weights> {
        let mut weights = Weights::of(&self.networks()?)?;
        weights.note = Some(serde_json::json!({ "observations": self.progress.observations, "values": self.progress.values }).to_string());
        Ok(weights)
    }

    fn advance(&mut self, supervision: Supervision) -> Result<Conclusion<Learned<N>>> {
        supervision.take_rounds(self, Self::update)?;
        let it = self.outcome()?;
        let ranking = Ranking { measure: "episode_return", more_is_better: true };
        let metrics = [
            ("updates", it.updates as f64),
            ("eval_return", it.eval_return),
            ("episodes", it.episodes as f64),
            ("env_steps", it.env_steps as f64),
            ("env_steps_per_second", it.env_steps_per_second),
            ("actor_bytes", it.actor_bytes as f64),
        ];
        let mut summary = summary_of_rounds(Some(network(&self.run)), &metrics);
        summary.seed = self.ppo.seed;
        summary.nodes = it.nodes;
        summary.params = it.params;
        summary.sim_seconds = it.sim_seconds;
        summary.collection_seconds = it.collection_seconds;
        summary.collection_bytes = it.collection_bytes;
        summary.optimizer_bytes_per_node = it.optimizer_bytes_per_node;
        summary.optimizer_bytes_saved_per_node = it.optimizer_bytes_saved_per_node;
        Ok(Conclusion { outcome: it, summary, ranking: Some(ranking) })
    }

    fn timeline(&self) -> Timeline {
        let network = network(&self.run);
        network.times(network.seconds()).1
    }
}
