//! The loop: ask, shard, score, gather, tell.

use std::time::Instant;

use manynode_base::{Error, Key, Result, require};
use manynode_comm::{World, world};
use manynode_control::{Normaliser, empty_tally, merge_tallies};
use manynode_train::workflow::{Pace, Workflow};
use manynode_train::{History, Network, Rows, State};
use serde::{Deserialize, Serialize};

use crate::problem::{Scored, Trial};
use crate::search::singles;
use crate::{Evolution, Fitness, Lineage, Member, Members};

/// The most values of a population that are held at once.
const BATCH_VALUES: usize = 1 << 22;
const CENTRE_EPISODES: usize = 16;
const LARGEST_POPULATION: usize = 1 << 20;
const COLUMNS: [&str; 11] = [
    "step",
    "mean_fitness",
    "best_fitness",
    "best_member",
    "centre_fitness",
    "hypervolume",
    "nan_members",
    "episodes",
    "env_steps",
    "bytes_sent",
    "sim_seconds",
];

/// An evolution that has been set up, and can be taken a generation at a time.
pub struct Evolving {
    pub(crate) settings: Evolution,
    pub(crate) lineage: Lineage,
    pub(crate) network: Network,
    pub(crate) progress: Progress,
    pub(crate) best: Option<Member>,
    pub(crate) history: History,
    pub(crate) pace: Pace,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) episodes: u64,
    pub(crate) steps: u64,
    pub(crate) nan_members: u64,
    pub(crate) normaliser: Option<Normaliser>,
    /// As costs.
    pub(crate) reference: Option<Vec<f64>>,
}

impl Evolution {
    /// Checks the settings and sets up the search, without scoring anything.
    pub fn start(self) -> Result<Evolving> {
        Evolving::new(self)
    }

    /// `start` holds the initial parameters.
    fn check(&self, start: &[f64], objectives: usize) -> Result<()> {
        let Evolution { population, generations, .. } = *self;
        require(
            (2..=LARGEST_POPULATION).contains(&population),
            "population",
            format!("from 2 to {LARGEST_POPULATION}"),
            population,
        )?;
        require(generations > 0, "generations", "1 or more", generations)?;
        require(
            !start.is_empty() && start.iter().all(|it| it.is_finite()),
            "model",
            "one with finite parameters",
            "this one",
        )?;
        require(objectives > 0, "objectives", "one or more", "none")?;
        let is_drifting = self.search.keeps_scores() && self.problem.normaliser().is_some();
        require(
            !is_drifting,
            "normalize",
            "false under an optimizer that keeps old scores, as NSGA-II does",
            true,
        )?;
        if let Some(point) = &self.reference {
            let fits = point.len() == objectives && point.iter().all(|it| it.is_finite());
            require(fits, "reference", "a finite value for each objective", format!("{point:?}"))?;
        }
        Ok(())
    }
}

/// The places in a member's row of scores. Its tally follows its fitness.
const STEPS: usize = 0;
const EPISODES: usize = 1;
const FITNESS: usize = 2;

impl Evolving {
    pub(crate) fn new(settings: Evolution) -> Result<Self> {
        let Evolution { nodes, population, seed, .. } = settings;
        let start = settings.problem.initial()?;
        let objectives = settings.problem.objectives();
        settings.check(&start, objectives.len())?;
        let reference = settings
            .reference
            .as_ref()
            .map(|point| objectives.iter().zip(point).map(|(it, &value)| it.cost(value)).collect());
        let mut network = Network::new(&settings.cluster, nodes, seed, World::of_process())?;
        network.require_steady("evolution")?;
        settings.require_room(start.len())?;

        let initial = Rows::from_values(1, &singles(&start), &settings.device)?;
        let key = Key::new(seed).with("search");
        let mut lineage = Lineage {
            start,
            initial,
            population,
            objectives,
            generation: 0,
            state: State::default(),
            values: Default::default(),
            key,
        };
        settings.search.start(&mut lineage)?;
        let progress = Progress {
            normaliser: settings.problem.normaliser(),
            reference,
            ..Progress::default()
        };
        let evolving = Self {
            settings,
            lineage,
            network,
            progress,
            best: None,
            history: History::with_columns(&COLUMNS),
            pace: Pace::default(),
        };
        evolving.network.world.require_same(&evolving.identity()).map(|()| evolving)
    }

    /// The figures of each generation so far.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// The parameters that the search would settle for now.
    pub fn centre(&self) -> Result<Vec<f64>> {
        self.settings.search.centre(&self.lineage)
    }

    /// Takes one generation.
    pub fn step(&mut self) -> Result<()> {
        let started = Instant::now();
        let generation = self.lineage.generation + 1;
        let objectives = self.lineage.objectives.len();
        let (rows, width) = self.score_and_gather()?;
        let members = || rows.chunks_exact(width);
        let fitness = Fitness::new(
            &self.lineage.objectives,
            members().map(|row| &row[FITNESS..FITNESS + objectives]),
        );
        let sound = || {
            members().enumerate().filter(|(member, _)| !fitness.is_nan(*member)).map(|(_, row)| row)
        };
        if sound().count() == 0 {
            return Err(Error::NoFitness { generation });
        }

        let leader = fitness.order()[0];
        let values = rows[leader * width + FITNESS..][..objectives].to_vec();
        if self.best.as_ref().is_none_or(|best| {
            fitness.costs()[leader][0] < self.lineage.objectives[0].cost(best.fitness[0])
        }) {
            let params = self.settings.search.ask(&self.lineage, leader..leader + 1)?.values()?;
            let normaliser = self.progress.normaliser.clone();
            self.best = Some(Member {
                fitness: values.clone(),
                generation,
                index: leader,
                params,
                normaliser,
            });
        }
        self.settings.search.tell(&mut self.lineage, &fitness)?;
        self.lineage.generation = generation;

        let progress = &mut self.progress;
        let steps = members().map(|row| row[STEPS] as u64).sum::<u64>();
        progress.steps += steps;
        progress.episodes += members().map(|row| row[EPISODES] as u64).sum::<u64>();
        progress.nan_members += (self.lineage.population - sound().count()) as u64;
        if let Some(normaliser) = &mut progress.normaliser {
            merge_tallies(normaliser, sound().map(|row| &row[FITNESS + objectives..]));
        }
        progress.reference.get_or_insert_with(|| beyond_worst(fitness.costs()));
        self.pace.add(steps, started);

        let is_evaluated = generation == self.settings.generations
            || generation.is_multiple_of(self.settings.eval_every);
        let centre =
            is_evaluated.then(|| self.score_centre("centre", CENTRE_EPISODES)).transpose()?;
        let Progress { episodes, steps, nan_members, .. } = self.progress;
        let counts = [nan_members, episodes, steps, self.network.bytes_sent()]
            .map(|count| Some(count as f64));
        let mean = sound().map(|row| row[FITNESS]).sum::<f64>() / sound().count() as f64;
        let figures = [generation as f64, mean, values[0], leader as f64].map(Some).into_iter();
        let figures = figures
            .chain([centre.map(|it| it.fitness[0]), self.hypervolume()])
            .chain(counts)
            .chain([Some(self.network.seconds())]);
        self.history.push(COLUMNS.into_iter().zip(figures));
        Ok(())
    }

    /// A row for every member: its steps, episodes, fitness and tally. Only the last two are paid for; the
    /// counts are for the log.
    fn score_and_gather(&mut self) -> Result<(Vec<f64>, usize)> {
        let Evolution { nodes, population, seed, .. } = self.settings;
        let share = |node: usize| world::share(population, nodes, node);
        let local = self.network.local_nodes();
        let normaliser = self.progress.normaliser.as_ref();
        let starts = if self.settings.search.keeps_scores() { 0 } else { self.lineage.generation };
        let trial = Trial {
            key: Key::new(seed).with("trials").at(starts),
            like: &self.lineage.initial,
            normaliser,
            episodes: None,
        };
        let paid = self.lineage.objectives.len() + normaliser.map_or(0, |it| empty_tally(it).len());

        let mut own = Vec::new();
        let end = share(local.end - 1).end;
        let batch = batch_size(self.lineage.initial.width());
        for first in (share(local.start).start..end).step_by(batch) {
            let members = first..end.min(first + batch);
            let scores = self.score(
                self.settings.search.ask(&self.lineage, members.clone())?,
                members.len(),
                &trial,
            )?;
            for Scored { fitness, tally, episodes, steps, .. } in scores {
                own.extend([steps as f64, episodes as f64].into_iter().chain(fitness).chain(tally));
            }
        }
        let charge_scoring = |network: &mut Network, rows: &[f64]| {
            (0..nodes).for_each(|node| {
                network.compute(
                    node,
                    share(node).map(|member| rows[member * (FITNESS + paid) + STEPS] as u64).sum(),
                )
            });
        };
        let payload = population.div_ceil(nodes) * paid * size_of::<f64>();
        Ok((self.network.gather_values(&own, payload, charge_scoring)?, FITNESS + paid))
    }

    fn score(&self, members: Members, count: usize, trial: &Trial) -> Result<Vec<Scored>> {
        let got = members.len();
        let width = self.lineage.start.len();
        if got != count * width || matches!(&members, Members::Rows(rows) if rows.rows() != count) {
            return Err(Error::Contract(format!(
                "the search gave {got} values when asked for {count} members of {width}"
            )));
        }
        let scores = self.settings.problem.score(members, trial)?;
        let objectives = self.lineage.objectives.len();
        match scores.iter().find(|scored| scored.fitness.len() != objectives) {
            Some(scored) => Err(Error::Contract(format!(
                "a fitness has {} values for {objectives} objectives",
                scored.fitness.len()
            ))),
            None => Ok(scores),
        }
    }

    /// Scores the centre on episodes that no member has played, free of charge.
    pub(crate) fn score_centre(&self, purpose: &str, episodes: usize) -> Result<Scored> {
        let trial = Trial {
            key: Key::new(self.settings.seed).with(purpose),
            normaliser: self.progress.normaliser.as_ref(),
            like: &self.lineage.initial,
            episodes: Some(episodes),
        };
        Ok(self.score(Members::Values(self.centre()?), 1, &trial)?.remove(0))
    }
}

/// The members that are scored at once.
pub(crate) fn batch_size(params: usize) -> usize {
    (BATCH_VALUES / params.next_multiple_of(64)).clamp(1, Rows::MAX_ROWS / 4)
}

fn beyond_worst(costs: &[Vec<f64>]) -> Vec<f64> {
    let bound = |objective: usize| {
        let finite =
            || costs.iter().map(move |costs| costs[objective]).filter(|cost| cost.is_finite());
        let [best, worst] = [f64::min, f64::max].map(|pick| finite().reduce(pick).unwrap_or(0.0));
        (worst + if worst > best { 0.1 * (worst - best) } else { 1.0 }).min(f64::MAX)
    };
    (0..costs[0].len()).map(bound).collect()
}
