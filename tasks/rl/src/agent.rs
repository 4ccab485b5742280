//! The loop: publish, pull, play, learn.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use manynode_base::{Error, Key, Result};
use manynode_control::environments::Worlds;
use manynode_control::{Normaliser, merge_tallies};
use manynode_train::internals::{self, model_of_row, network, network_mut};
use manynode_train::weights::Weights;
use manynode_train::workflow::{self, Pace, Workflow};
use manynode_train::{History, Precision, Run};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::collect::{Collected, RolloutWorker, Rules, evaluate};
use crate::loss::Learner;
use crate::policy_file::{PolicyFile, without_critic};
use crate::ppo::Learners;
use crate::samples::Samples;
use crate::server::{ParameterServer, PolicySpec, TableKey};
use crate::{Actor, Networks, Ppo};

const COLUMNS: [&str; 11] = [
    "step",
    "update",
    "episode_return",
    "episodes",
    "train_loss",
    "grad_norm",
    "lr",
    "loss_scale",
    "bytes_sent",
    "actor_bytes",
    "sim_seconds",
];

/// Learners and their actors, set up and ready to be taken an update at a time.
pub struct Agent<N: Networks> {
    pub(crate) ppo: Ppo<N>,
    pub(crate) run: Run<Learner<N>>,
    samples: Arc<Samples>,
    /// A table for each local learner, from which its actor pulls.
    server: ParameterServer,
    tables: Vec<TableKey>,
    pub(crate) workers: Vec<RolloutWorker<N>>,
    pub(crate) updates: u64,
    pub(crate) progress: Progress,
    pub(crate) history: History,
    pub(crate) pace: Pace,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) updates: u64,
    pub(crate) env_steps: u64,
    pub(crate) episodes: u64,
    pub(crate) actor_bytes: u64,
    pub(crate) observations: Option<Normaliser>,
    pub(crate) values: Option<Normaliser>,
}

impl<N: Networks> Ppo<N> {
    /// Checks the settings and sets up learners and actors, without playing.
    pub fn start(self) -> Result<Agent<N>> {
        Agent::new(self)
    }
}

impl<N: Networks> Agent<N> {
    fn new(ppo: Ppo<N>) -> Result<Self> {
        let Learners { run, samples, updates } = ppo.learners_run()?;
        let local = network(&run).local_nodes();
        let settings = &ppo.learning.settings;
        let server = ParameterServer::new(run.fleet().params.device());
        let spec = PolicySpec::new(
            "learners",
            local.clone().map(|node| (node.to_string(), 1.0 / local.len() as f64)),
        )?;
        let worker = |node: usize| {
            let keys = Vec::from_iter(
                (0..settings.envs as u64)
                    .map(|at| Key::new(ppo.seed).with("worlds").at(node as u64).at(at)),
            );
            let actor = Actor::new(model_of_row(&run, 0)?.networks, ppo.learning.actor_precision);
            Ok(RolloutWorker {
                actor,
                worlds: Worlds::new(ppo.environment.clone(), &keys)?,
                earned: vec![0.0; keys.len()],
            })
        };
        let progress = Progress {
            observations: settings
                .normalise_observations
                .then(|| Normaliser::new(ppo.environment.spec().observations)),
            values: settings.normalise_values.then(|| Normaliser::new(1)),
            ..Progress::default()
        };
        let tables = server.create_tables(&spec)?;
        let workers = local.map(worker).collect::<Result<_>>()?;
        Ok(Self {
            ppo,
            run,
            samples,
            server,
            tables,
            workers,
            updates,
            progress,
            history: History::with_columns(&COLUMNS),
            pace: Pace::default(),
        })
    }

    /// The figures of each update so far.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// The mean of the learners' networks.
    pub fn networks(&self) -> Result<N> {
        Ok(self.run.mean_model()?.networks)
    }

    /// Lets every actor pull its learner's weights and play, and the learners train on that.
    pub fn update(&mut self) -> Result<()> {
        let started = Instant::now();
        let mut pulled = Vec::new();
        for (row, (table, worker)) in self.tables.iter().zip(&mut self.workers).enumerate() {
            self.server.set(table, &Weights::of(&model_of_row(&self.run, row)?.networks)?)?;
            pulled.push(worker.actor.pull(&self.server, table)?);
        }
        let first = network(&self.run).local_nodes().start;
        let key = Key::new(self.ppo.seed).with("play").at(self.progress.updates);
        let rules = self.progress.rules(&self.ppo);
        let play = |(row, worker): (usize, &mut RolloutWorker<N>)| {
            worker.collect(rules, key.at((first + row) as u64))
        };
        let collected: Vec<_> =
            self.workers.par_iter_mut().enumerate().map(play).collect::<Result<_>>()?;
        let [steps, episodes, earned] = self.charge(&collected, &pulled)?;
        self.share_tallies(&collected)?;
        for (node, Collected { mut fields, .. }) in (first..).zip(collected) {
            if let Some(normaliser) = &self.progress.values {
                normaliser.apply(&mut fields.returns);
            }
            self.samples.replace(node, fields);
        }

        let settings = &self.ppo.learning.settings;
        (0..settings.epochs * settings.minibatches as u64).try_for_each(|_| self.run.step())?;
        let record = self.run.record()?;
        let progress = &mut self.progress;
        progress.updates += 1;
        progress.env_steps += steps as u64;
        progress.episodes += episodes as u64;
        self.pace.add(steps as u64, started);
        let figures = [
            Some(progress.env_steps as f64),
            Some(progress.updates as f64),
            (episodes > 0.0).then(|| earned / episodes),
            Some(progress.episodes as f64),
            Some(record.train_loss),
            Some(record.grad_norm),
            Some(record.lr),
            record.loss_scale,
            Some(record.bytes_sent as f64),
            Some(progress.actor_bytes as f64),
            Some(record.sim_seconds),
        ];
        self.history.push(COLUMNS.into_iter().zip(figures));
        Ok(())
    }

    /// Charges each learner for its actor's pull, play and samples. Returns the steps, the episodes and
    /// their earnings of all actors.
    fn charge(&mut self, collected: &[Collected], pulled: &[u64]) -> Result<[f64; 3]> {
        let figures = |(it, &pulled): (&Collected, &u64)| {
            let sent =
                it.fields.all().iter().map(|field| size_of_val(field.as_slice())).sum::<usize>();
            [it.steps as f64, it.episodes as f64, it.earned, pulled as f64, sent as f64]
        };
        let network = network_mut(&mut self.run);
        let own = Vec::from_iter(collected.iter().zip(pulled).map(figures));
        let of_actors = network.world.gather(&own)?.concat();
        for (node, &[steps, _, _, pulled, sent]) in of_actors.iter().enumerate() {
            network.message(node, pulled as u64);
            network.work(node, steps * self.ppo.learning.env_step_time);
            network.message(node, sent as u64);
            self.progress.actor_bytes += (pulled + sent) as u64;
        }
        Ok([0, 1, 2].map(|at| of_actors.iter().map(|figures| figures[at]).sum()))
    }

    /// All learners keep the same normalisers, so that their weights mean the same.
    fn share_tallies(&mut self, collected: &[Collected]) -> Result<()> {
        let [split, width] = [collected[0].tallies[0].len(), collected[0].tallies.concat().len()];
        if width > 0 {
            let own: Vec<_> = collected.iter().flat_map(|it| it.tallies.concat()).collect();
            let all = network_mut(&mut self.run).gather_values(
                &own,
                width * size_of::<f64>(),
                |_, _| (),
            )?;
            if let Some(normaliser) = &mut self.progress.observations {
                merge_tallies(normaliser, all.chunks(width).map(|tallies| &tallies[..split]));
            }
            if let Some(normaliser) = &mut self.progress.values {
                merge_tallies(normaliser, all.chunks(width).map(|tallies| &tallies[split..]));
            }
        }
        Ok(())
    }

    /// A player's mean return over fresh episodes, in which the mean of the learners takes its likeliest
    /// actions. Nothing is charged for it.
    pub fn evaluate(&self, episodes: usize) -> Result<f64> {
        manynode_base::require(episodes > 0, "episodes", "1 or more", episodes)?;
        let key = Key::new(self.ppo.seed).with("evaluation");
        let worlds = Worlds::new(
            self.ppo.environment.clone(),
            &Vec::from_iter((0..episodes as u64).map(|at| key.at(at))),
        )?;
        evaluate(
            &Actor::new(self.networks()?, Precision::F32),
            worlds,
            self.progress.rules(&self.ppo),
            key.with("steps"),
        )
    }

    /// Gives all learners the weights alone, with their normalisers, from a safetensors file or a run's
    /// folder, which then needs no checkpoint. Optimizer state and counters stay as they are, and so does
    /// the critic if the file has none.
    pub fn load_policy(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let file = PolicyFile::read(path.as_ref())?;
        let width = |normaliser: &Option<Normaliser>| normaliser.as_ref().map(|it| it.mean().len());
        if width(&file.observations) != width(&self.progress.observations) {
            let problem = format!(
                "needs `ppo.normalize_observations` to be {}, and the same observations",
                file.observations.is_some()
            );
            return Err(Error::input(path, problem));
        }
        let learner = self.ppo.learner(file.load_into(self.networks()?)?);
        internals::set_model(&mut self.run, learner)?;
        for (own, theirs) in [
            (&mut self.progress.observations, file.observations),
            (&mut self.progress.values, file.values),
        ] {
            *own =
                own.take().map(|own| theirs.unwrap_or_else(|| Normaliser::new(own.mean().len())));
        }
        Ok(())
    }

    /// Writes the mean of the learners as a safetensors file, with its normalisers and without the module
    /// `critic`. A shared network is written whole.
    pub fn save_policy(&self, file: impl AsRef<Path>) -> Result<()> {
        without_critic(self.weights()?).write(file)
    }

    /// Writes everything as a checkpoint in `folder`: learners, optimizers, worlds, normalisers and clock.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        workflow::save(self, folder.as_ref())
    }

    /// Goes back to the newest checkpoint in `folder`. If there is none, or it lacks a file or belongs to
    /// another run, that is an error and nothing changes.
    pub fn restore(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        workflow::restore(self, folder.as_ref())
    }
}

impl Progress {
    fn rules<'a, N>(&'a self, ppo: &'a Ppo<N>) -> Rules<'a> {
        Rules {
            settings: &ppo.learning.settings,
            observations: self.observations.as_ref(),
            values: self.values.as_ref(),
        }
    }
}
