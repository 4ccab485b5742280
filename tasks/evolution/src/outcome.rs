//! What an evolution leaves behind: its outcome, its checkpoints and its files.

use std::collections::BTreeMap;

use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_cluster::Timeline;
use manynode_control::Normaliser;
use manynode_figures::format::{csv, inert};
use manynode_figures::plots::{Chart, Line, Unit};
use manynode_store::folder::OutputFile;
use manynode_train::weights::Weights;
use manynode_train::workflow::{Conclusion, Ranking, Supervision, Workflow, summary_of_rounds};
use manynode_train::{History, Snapshot, Stored};
use serde::Serialize;

use crate::defaults::FINAL_EPISODES;
use crate::{Direction, Evolution, Evolving, Member, Objective, pareto};

const BEST: &str = "best.safetensors";

/// The result of an evolution.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evolved {
    /// The parameters that the search has settled for.
    #[serde(skip)]
    pub centre: Vec<f64>,
    /// The same as tensors. Their note holds the normaliser as JSON.
    #[serde(skip)]
    pub weights: Weights,
    /// What the centre's observations must be standardised by.
    #[serde(skip)]
    pub normaliser: Option<Normaliser>,
    /// The survivors that no other dominates, by their first objective, if the search keeps any.
    #[serde(skip)]
    pub front: Vec<Member>,
    /// The figures of each generation.
    #[serde(skip)]
    pub history: History,
    /// The number of nodes.
    pub nodes: usize,
    /// The members in a generation.
    pub population: usize,
    /// The generations that have been taken.
    pub generations: u64,
    /// The parameters of a member.
    pub params: usize,
    /// What members are scored on.
    pub objectives: Vec<Objective>,
    /// The centre's value for each, over 100 fresh episodes.
    pub eval_fitness: Vec<f64>,
    /// Its mean return in those.
    pub eval_return: Option<f64>,
    /// The member that was best in the first objective, in any generation.
    pub best: Option<Member>,
    /// What the front dominates.
    pub hypervolume: Option<f64>,
    /// The objectives' values up to which that counts.
    pub reference: Option<Vec<f64>>,
    /// The members so far whose fitness was NaN.
    pub nan_members: u64,
    /// The episodes that members have played.
    pub episodes: u64,
    /// Their steps, or the calls of a plain function.
    pub env_steps: u64,
    /// Those steps in a second of real time, without the scoring of the centre.
    pub env_steps_per_second: f64,
    /// By all nodes together.
    pub bytes_sent: u64,
    /// The simulated time.
    pub sim_seconds: f64,
}

impl Evolution {
    /// Evolves to the end.
    pub fn run(self) -> Result<Evolved> {
        let generations = self.generations;
        let mut evolving = self.start()?;
        (0..generations).try_for_each(|_| evolving.step())?;
        evolving.outcome()
    }
}

impl Evolving {
    /// Scores the centre, and sums up the run so far.
    pub fn outcome(&self) -> Result<Evolved> {
        let scored = self.score_centre("evaluation", FINAL_EPISODES)?;
        let progress = &self.progress;
        let hypervolume = self.hypervolume();
        Ok(Evolved {
            centre: self.centre()?,
            weights: self.weights()?,
            normaliser: progress.normaliser.clone(),
            front: self.front(),
            history: self.history.clone(),
            nodes: self.settings.nodes,
            population: self.lineage.population,
            generations: self.lineage.generation,
            params: self.lineage.initial.width(),
            objectives: self.lineage.objectives.clone(),
            eval_fitness: scored.fitness,
            eval_return: scored.mean_return,
            best: self.best.clone(),
            hypervolume,
            reference: hypervolume
                .and(progress.reference.as_deref())
                .map(|costs| self.values_of(costs)),
            nan_members: progress.nan_members,
            episodes: progress.episodes,
            env_steps: progress.steps,
            env_steps_per_second: self.pace.steps_per_second(),
            bytes_sent: self.network.bytes_sent(),
            sim_seconds: self.network.seconds(),
        })
    }

    fn values_of(&self, costs: &[f64]) -> Vec<f64> {
        self.lineage
            .objectives
            .iter()
            .zip(costs)
            .map(|(objective, &cost)| objective.cost(cost))
            .collect()
    }

    fn front(&self) -> Vec<Member> {
        let (params, costs): (Vec<_>, Vec<_>) =
            self.settings.search.survivors(&self.lineage).into_iter().unzip();
        let ranks = pareto::ranks(&costs);
        let generation = self.lineage.generation;
        let member = |(index, params): (usize, Vec<f64>)| Member {
            fitness: self.values_of(&costs[index]),
            generation,
            index,
            params,
            normaliser: self.progress.normaliser.clone(),
        };
        let mut front: Vec<_> = params
            .into_iter()
            .enumerate()
            .filter(|(index, _)| ranks[*index] == 0)
            .map(member)
            .collect();
        front.sort_by(|a, b| a.fitness[0].total_cmp(&b.fitness[0]));
        front
    }

    pub(crate) fn hypervolume(&self) -> Option<f64> {
        let costs: Vec<_> = self
            .settings
            .search
            .survivors(&self.lineage)
            .into_iter()
            .map(|survivor| survivor.1)
            .collect();
        self.progress
            .reference
            .as_ref()
            .filter(|_| !costs.is_empty())
            .map(|reference| pareto::hypervolume(&costs, reference))
    }

    fn weights_of(&self, params: &[f64], normaliser: Option<&Normaliser>) -> Result<Weights> {
        let mut weights = self.settings.problem.weights(params)?;
        weights.note = Some(serde_json::json!({ "observations": normaliser }).to_string());
        Ok(weights)
    }

    /// The front as a table with its members' parameters, and as a plot of its first two objectives.
    fn front_files(&self, front: &[Member]) -> Vec<OutputFile> {
        let objectives = &self.lineage.objectives;
        let header = objectives
            .iter()
            .map(|it| inert(&it.name))
            .chain((0..self.lineage.initial.width()).map(|at| format!("param_{at}")));
        let row = |it: &Member| {
            it.fitness
                .iter()
                .map(f64::to_string)
                .chain(it.params.iter().map(f64::to_string))
                .collect()
        };
        let rows = [header.collect()].into_iter().chain(front.iter().map(row));
        let mut files = vec![OutputFile { name: "pareto.csv", bytes: csv(rows) }];
        if let [first, second, ..] = &objectives[..] {
            let title = |it: &Objective| {
                format!(
                    "{} ({} is better)",
                    it.name,
                    if it.direction == Direction::Maximise { "more" } else { "less" }
                )
            };
            let points = front
                .iter()
                .map(|it| [it.fitness[0], it.fitness[1], it.fitness[1], it.fitness[1]])
                .collect();
            let label = format!(
                "Pareto front of {}, with a hypervolume of {:.4}",
                front.len(),
                self.hypervolume().unwrap_or_default()
            );
            let titles = [first, second].map(title);
            let lines = vec![Line { label, style: 0, points }];
            let chart = Chart {
                axes: [(&titles[0], Unit::Count), (&titles[1], Unit::Count)],
                lines,
                is_scatter: true,
            };
            files.push(OutputFile { name: "pareto.svg", bytes: chart.svg().into_bytes() });
        }
        files
    }
}

impl Workflow for Evolving {
    type Outcome = Evolved;

    fn steps_taken(&self) -> u64 {
        self.lineage.generation
    }

    fn steps_in_all(&self) -> u64 {
        self.settings.generations
    }

    fn logged(&self) -> &History {
        &self.history
    }

    fn identity(&self) -> BTreeMap<String, String> {
        let it = &self.settings;
        let sizes = [
            ("nodes", it.nodes as u64),
            ("population", it.population as u64),
            ("generations", it.generations),
            ("seed", it.seed),
            ("params", self.lineage.initial.width() as u64),
        ];
        sizes.into_iter().map(|(name, size)| (name.into(), size.to_string())).collect()
    }

    fn describe(&self) -> Description {
        let it = &self.settings;
        let objectives = self.lineage.objectives.iter();
        let objectives =
            Vec::from_iter(objectives.map(|it| format!("{:?} {}", it.direction, it.name)));
        it.problem
            .describe()
            .part("optimizer", it.search.describe())
            .part("cluster", manynode_cluster::describe_cluster(&it.cluster))
            .with("objectives", &objectives)
            .with("reference", &it.reference)
            .with("eval.every", &it.eval_every)
    }

    fn checksums(&self) -> Result<BTreeMap<String, String>> {
        Ok([("checksum of the initial weights".into(), self.weights()?.checksum())].into())
    }

    fn is_on_gpu(&self) -> bool {
        !manynode_train::device::is_cpu(self.lineage.initial.device())
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        snapshot.state("state.", &self.lineage.state);
        self.lineage
            .values
            .iter()
            .for_each(|(name, values)| snapshot.doubles(&format!("values.{name}"), values.clone()));
        snapshot.value("progress", &self.progress);
        snapshot
            .value("best", &self.best.as_ref().map(|it| (it.generation, it.index, &it.normaliser)));
        let best = self
            .best
            .iter()
            .flat_map(|it| it.fitness.iter().copied().chain(it.params.iter().copied()));
        snapshot.doubles("best_values", best.collect());
        snapshot.network(&self.network);
        Ok(snapshot)
    }

    fn go_back_to(&mut self, stored: &Stored) -> Result<()> {
        let state = stored.state("state.", &self.lineage.initial)?;
        let values = stored
            .names("values.")?
            .into_iter()
            .map(|name| Ok((name.clone(), stored.doubles(&format!("values.{name}"))?)));
        let values = values.collect::<Result<_>>()?;
        let progress = stored.value("progress")?;
        let history = stored.history()?;
        let mut fitness = stored.doubles("best_values")?;
        let params = fitness.split_off(self.lineage.objectives.len().min(fitness.len()));
        let best = stored.value::<Option<_>>("best")?.map(|(generation, index, normaliser)| {
            Member { fitness, generation, index, params, normaliser }
        });
        stored.restore_network(&mut self.network)?;
        self.lineage.state = state;
        self.lineage.values = values;
        self.lineage.generation = stored.step();
        self.progress = progress;
        self.best = best;
        self.history = history;
        Ok(())
    }

    fn weights(&self) -> Result<Weights> {
        self.weights_of(&self.centre()?, self.progress.normaliser.as_ref())
    }

    fn advance(&mut self, supervision: Supervision) -> Result<Conclusion<Evolved>> {
        supervision.take_rounds(self, Self::step)?;
        let it = self.outcome()?;
        let more_is_better = it.objectives[0].direction == Direction::Maximise;
        let ranking = Ranking { measure: "centre_fitness", more_is_better };
        let metrics = [
            ("population", it.population as f64),
            ("generations", it.generations as f64),
            ("eval_return", it.eval_return.unwrap_or(f64::NAN)),
            ("hypervolume", it.hypervolume.unwrap_or(f64::NAN)),
            ("nan_members", it.nan_members as f64),
            ("episodes", it.episodes as f64),
            ("env_steps", it.env_steps as f64),
            ("env_steps_per_second", it.env_steps_per_second),
        ];
        let mut summary = summary_of_rounds(Some(&self.network), &metrics);
        summary.seed = self.settings.seed;
        summary.nodes = it.nodes;
        summary.params = it.params;
        Ok(Conclusion { outcome: it, summary, ranking: Some(ranking) })
    }

    fn timeline(&self) -> Timeline {
        self.network.times(self.network.seconds()).1
    }

    fn files(&self) -> Result<Vec<OutputFile>> {
        let front = self.front();
        let mut files = if front.is_empty() { Vec::new() } else { self.front_files(&front) };
        if let Some(best) = &self.best {
            let weights = self.weights_of(&best.params, best.normaliser.as_ref())?;
            files.push(OutputFile { name: BEST, bytes: weights.bytes(BEST.as_ref())? });
        }
        Ok(files)
    }
}
