//! The search of one strategy: what it varies, and how its trials are set up.

use std::collections::BTreeMap;
use std::ops::Range;

use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result};
use manynode_experiment::job::{DATA_CHECKSUM, Job};
use manynode_experiment::plan::{AssumedDevice, STEP_TIME};
use manynode_experiment::{Config, Registry, Source};
use manynode_store::folder::CODE_CHECKSUM;
use manynode_train::TrainingRun;
use toml::Table;

use super::dimension::{Dimension, sample_value};
use super::journal::OBJECTIVE;
use super::objective::Objective;
use super::sampler;
use super::trial::{Outcome, Status, Trial};
use crate::axis::Axis;

/// A range in which this many proposals in a row are repeats or are refused has nothing more to try.
const ATTEMPTS: u64 = 64;

/// What the searches of all strategies share.
pub(super) struct Ground<'a> {
    pub(super) registry: &'a Registry,
    pub(super) objective: Objective,
    /// The settings of each strategy. A key that another has is no error.
    pub(super) sources: Vec<Source>,
    pub(super) job: Job,
    pub(super) job_key: String,
    /// Whether the user has left the steps between evaluations to the search.
    pub(super) sets_eval_every: bool,
    /// That of the configured model, on which a trial of another size takes its steps.
    pub(super) device: Option<AssumedDevice>,
}

pub(super) struct Search<'a> {
    ground: &'a Ground<'a>,
    source: &'a Source,
    /// As the user has set it.
    pub(super) config: Config,
    pub(super) dimensions: Vec<Dimension>,
}

impl Ground<'_> {
    fn config(&self, source: Source) -> Result<Config> {
        let sources = [&[source][..], &self.sources].concat();
        Ok(Config::compared(&sources, self.registry)?.swap_remove(0))
    }
}

impl<'a> Search<'a> {
    /// Searches the ranges that are declared, and those of `ranges` that apply to its strategy.
    pub(super) fn new(ground: &'a Ground, source: &'a Source, ranges: &[Axis]) -> Result<Self> {
        let config = ground.config(source.clone())?;
        let mut dimensions = Dimension::declared(&config, source, ground.objective)?;
        let shared = ranges.iter().filter(|axis| axis.strategy.is_none());
        for axis in shared.chain(ranges.iter().filter(|it| it.is_only_for(config.strategy_name))) {
            let value = sample_value(axis);
            let with_key = ground.config(source.clone().with(&format!("{}={value}", axis.key))?)?;
            if lookup(&with_key.resolved, &axis.key).is_some() {
                dimensions.retain(|dimension| dimension.key != axis.key);
                dimensions.push(Dimension::given(axis, &with_key)?);
            } else if axis.strategy.is_some() {
                return Err(config.unknown_key(&axis.key, &value, ground.registry));
            }
        }
        Ok(Self { ground, source, config, dimensions })
    }

    pub(super) fn strategy(&self) -> &'static str {
        self.config.strategy_name
    }

    /// Sets up the first trial and the extremes of the user's ranges, which checks them. Returns how many
    /// such runs may train at once.
    pub(super) fn check(&self) -> Result<usize> {
        let first = self.first_settings();
        self.trial(first.clone())?;
        let mut most = self.start(&first)?.1.fitting_runs;
        for dimension in self.dimensions.iter().filter(|dimension| dimension.is_given) {
            for value in dimension.extremes() {
                let mut settings = first.clone();
                settings.insert(dimension.key.clone(), value);
                most = most.min(self.start(&settings)?.1.fitting_runs);
            }
            // The sizes of a model and a batch multiply, so no single extreme is the largest run.
            if dimension.key.starts_with("model.") || dimension.key.starts_with("data.") {
                most = 1;
            }
        }
        Ok(most)
    }

    /// All that its trials follow from.
    pub(super) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let ranges: Vec<_> = self.dimensions.iter().map(Dimension::to_string).collect();
        let mut identity = self.config.deciding_settings();
        identity.extend(self.config.init_checksum()?);
        identity.insert(DATA_CHECKSUM.into(), self.ground.job.data_checksum());
        if let Some(checksum) = self.config.strategy.describe().values().get(CODE_CHECKSUM) {
            identity.insert(format!("strategy.{CODE_CHECKSUM}"), checksum.clone());
        }
        identity.insert(OBJECTIVE.into(), self.ground.objective.to_string());
        identity.insert("ranges".into(), ranges.join(" "));
        Ok(identity)
    }

    /// The trial that follows `trials`, of which the first `known` have ended. It is chosen by the
    /// `earlier` ones among those. `None` if nothing new is left to try.
    pub(super) fn next_trial(
        &self,
        trials: &[Trial],
        known: usize,
        earlier: &[Trial],
    ) -> Result<Option<Trial>> {
        if trials.is_empty() {
            return self.trial(self.first_settings()).map(Some);
        }
        let seed = self.config.trainer.seed;
        let under_way = &trials[known..];
        for attempt in 0..ATTEMPTS {
            let settings =
                sampler::propose(&self.dimensions, trials.len(), earlier, under_way, attempt, seed);
            let repeats = |trial: &Trial| {
                settings.iter().all(|(key, it)| trial.settings.get(key) == Some(it))
            };
            if trials.iter().any(repeats) {
                continue;
            }
            match self.trial(settings) {
                // Values that do not go together cost no trial. Free memory must not steer a search.
                Err(Error::Setting { key, .. }) if key != "memory" => {}
                trial => return trial.map(Some),
            }
        }
        Ok(None)
    }

    fn first_settings(&self) -> Table {
        self.dimensions.iter().map(|it| (it.key.clone(), it.first_value(&self.config))).collect()
    }

    /// Checks the settings. It adds the step time of another size, and under a budget the steps that fit.
    fn trial(&self, mut settings: Table) -> Result<Trial> {
        let (mut config, run) = self.start(&settings)?;
        if let Some(device) = self.ground.device
            && let Some(time) = device.step_time(&config, &run.model_size)?
        {
            settings.insert(STEP_TIME.into(), time.into());
            config = self.config_with(&settings)?;
        }
        let Objective::LossWithin(budget) = self.ground.objective else {
            return Ok(Trial { settings, outcome: None });
        };
        let Some(steps) = budget.fitting_steps(&config, &run)? else {
            let outcome = Outcome { status: Status::OverBudget, curve: Vec::new() };
            return Ok(Trial { settings, outcome: Some(outcome) });
        };
        Ok(Trial { settings: self.with_steps(settings, steps), outcome: None })
    }

    fn with_steps(&self, mut settings: Table, steps: u64) -> Table {
        settings.insert("steps".into(), (steps as i64).into());
        if self.ground.sets_eval_every {
            let every = self.ground.objective.eval_every(steps);
            settings.insert("eval.every".into(), (every as i64).into());
        }
        settings
    }

    /// A trial's settings with as many of its steps as fit the budget on each of `seeds` too, whose jitter
    /// and failures are others.
    pub(super) fn for_seeds(&self, mut settings: Table, seeds: Range<u64>) -> Result<Table> {
        let Objective::LossWithin(budget) = self.ground.objective else { return Ok(settings) };
        for seed in seeds {
            let mut seeded = settings.clone();
            seeded.insert("seed".into(), (seed as i64).into());
            let (config, run) = self.start(&seeded)?;
            match budget.fitting_steps(&config, &run) {
                Ok(Some(steps)) => settings = self.with_steps(settings, steps),
                // Its confirming run shows what becomes of it.
                Ok(None) | Err(Error::NoNodeLeft { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(settings)
    }

    /// The run with these settings, which are under dotted keys.
    pub(super) fn config_with(&self, settings: &Table) -> Result<Config> {
        let mut source = self.source.clone();
        for (key, value) in settings {
            source = source.with(&format!("{key}={value}"))?;
        }
        self.ground.config(source)
    }

    pub(super) fn start(&self, settings: &Table) -> Result<(Config, TrainingRun)> {
        let config = self.config_with(settings)?;
        let run = if Job::key(&config) == self.ground.job_key {
            self.ground.job.start_trial(&config)?
        } else {
            Job::load(&config)?.start_trial(&config)?
        };
        Ok((config, run))
    }
}
