//! Searches each strategy's settings, and confirms the best on other seeds.

mod budget;
mod dimension;
mod files;
mod journal;
mod objective;
mod referee;
mod results;
mod sampler;
mod search;
mod trial;
mod waves;

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result, listener, require};
use manynode_experiment::Request;
use manynode_report::Report;
use manynode_train::{Partition, setters};
use toml::Table;

pub(crate) use self::dimension::{Dimension, number};
use self::journal::Journal;
use self::objective::Objective;
pub use self::results::{Tuned, TunedStrategy};
use manynode_experiment::job::Job;
use manynode_experiment::plan::AssumedDevice;
use manynode_experiment::{Config, Experiment, GRID, Source};

use self::search::{Ground, Search};
use self::trial::winner;
use self::waves::Waves;
use crate::axis::{Axis, require_distinct};
use crate::comparison::grid;
use crate::{Compared, Comparison, sweep, unfinished};

const FLAG: &str = "--range";

/// Searches the settings of an [`Experiment`] under several strategies, as `manynode tune` does.
///
/// Each strategy gets the same number of trials on the experiment's seed, and its best settings are
/// then trained on the seeds that follow. Run again, it goes on where it stopped.
#[derive(Clone)]
#[must_use]
pub struct Tuning {
    request: Request,
    strategies: Vec<String>,
    ranges: Vec<String>,
    trials: usize,
    seeds: u64,
    target_loss: Option<f64>,
    time_budget: Option<f64>,
    byte_budget: Option<f64>,
    overwrite: bool,
}

/// As [`Tuning::run_in`]. Without a folder, it takes the one under `runs/` in which it was cut short, or
/// else a new one.
pub fn tune(tuning: &Tuning, folder: Option<&Path>) -> Result<Tuned> {
    tuning.run(folder)
}

impl Tuning {
    /// 30 trials for the lowest final loss and three seeds to confirm it, under the strategies that a
    /// [`Comparison`] would take.
    pub fn new(experiment: Experiment) -> Self {
        Self {
            request: Request::of(experiment),
            strategies: Vec::new(),
            ranges: Vec::new(),
            trials: 30,
            seeds: 3,
            target_loss: None,
            time_budget: None,
            byte_budget: None,
            overwrite: false,
        }
    }

    /// Sets the kinds of strategy.
    pub fn strategies(self, kinds: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { strategies: kinds.into_iter().map(Into::into).collect(), ..self }
    }

    /// Searches `KEY=LOW..HIGH` or `KEY=V1,V2` in place of the key's declared range. After `STRATEGY:`,
    /// it is for that strategy alone.
    pub fn range(mut self, range: &str) -> Self {
        self.ranges.push(range.into());
        self
    }

    setters! {
        /// Sets the trials of each strategy.
        trials: usize,
        /// Sets on how many further seeds the best settings are confirmed.
        seeds: u64,
        /// Searches for the least simulated time to this validation loss.
        target_loss: impl Into<Option<f64>>,
        /// Searches for the lowest loss within this many simulated seconds.
        time_budget: impl Into<Option<f64>>,
        /// Searches for the lowest loss within this many bytes, sent by all nodes together.
        byte_budget: impl Into<Option<f64>>,
        /// Sets whether searches that the folder holds already are replaced.
        overwrite: bool,
    }

    /// Trains the trials that are left, and writes the best settings and a report into `folder`.
    pub fn run_in(&self, folder: impl AsRef<Path>) -> Result<Tuned> {
        self.run(Some(folder.as_ref()))
    }

    fn run(&self, out: Option<&Path>) -> Result<Tuned> {
        sweep::require_alone("a search")?;
        require((1..=1000).contains(&self.trials), "--trials", "from 1 to 1000", self.trials)?;
        require((1..=1000).contains(&self.seeds), "--seeds", "from 1 to 1000", self.seeds)?;
        let objective = Objective::new(self.target_loss, self.time_budget, self.byte_budget)?;
        let ranges = self.read_ranges()?;
        let (source, ground) = self.ground(objective, &ranges)?;
        let searches = self.searches(&ground, &ranges)?;
        let fitting_runs = searches.iter().map(Search::check).collect::<Result<Vec<_>>>()?;

        let folder = self.choose_folder(out, &searches)?;
        let _lock = sweep::lock(&folder)?;
        let mut journal = self.open_journal(&folder, &searches)?;
        files::list_own_files(&folder, &searches, Journal::is_in(&folder))?;
        journal.save()?;
        let waves = Waves {
            searches: &searches,
            objective,
            trials: self.trials,
            most_at_once: fitting_runs.into_iter().min().unwrap_or(1),
            controls: self.request.controls,
        };
        let has_all_trials = waves.run(&mut journal)?;
        files::write_trials(&folder, &searches, &journal, self.trials)?;
        if !has_all_trials {
            return Ok(Tuned { strategies: Vec::new(), report: None, folder, is_complete: false });
        }
        self.conclude(folder, source, &searches, &mut journal)
    }

    fn read_ranges(&self) -> Result<Vec<Axis>> {
        let parse = |text: &String| Axis::parse(text, FLAG, "KEY=LOW..HIGH or KEY=V1,V2");
        let ranges = self.ranges.iter().map(parse).collect::<Result<Vec<_>>>()?;
        require_distinct(FLAG, ranges.iter().map(Axis::name))?;
        ranges.iter().try_for_each(dimension::require_searchable)?;
        Ok(ranges)
    }

    /// Loads the data. Also returns the settings that all strategies share.
    fn ground(&self, objective: Objective, ranges: &[Axis]) -> Result<(Source, Ground<'_>)> {
        let registry = &self.request.registry;
        let mut source = self.request.source.clone();
        let strategies = grid::strategies(&source, &self.strategies, &[])?;
        ranges.iter().try_for_each(|axis| axis.require_among(&strategies, FLAG))?;
        source.file.remove(GRID);

        let first = Config::compared(&source.under_each(&strategies)?, registry)?.swap_remove(0);
        source.displaced.clone_from(&first.displaced);
        let job = Job::load(&first)?;
        if job.data.validation_examples == 0 {
            return Err(Error::setting(
                "data.validation",
                "is needed, because it ranks the trials",
            ));
        }
        let run = job.start_anew(&first)?;
        let steps = run.workflow.steps_in_all();
        let device = AssumedDevice::of(&first, &run.model_size);
        drop(run);
        if first.trainer.partition == Partition::Clients {
            // Otherwise the data would be read for every trial, to count its clients.
            source = source.with(&format!("nodes={}", first.trainer.nodes))?;
        }
        let sets_eval_every = !source.has("eval.every");
        if sets_eval_every {
            source = source.with(&format!("eval.every={}", objective.eval_every(steps)))?;
        }
        let sources = source.under_each(&strategies)?;
        let job_key = Job::key(&first);
        Ok((source, Ground { registry, objective, sources, job, job_key, sets_eval_every, device }))
    }

    fn searches<'a>(&self, ground: &'a Ground, ranges: &[Axis]) -> Result<Vec<Search<'a>>> {
        let search = |source| Search::new(ground, source, ranges);
        let searches = ground.sources.iter().map(search).collect::<Result<Vec<_>>>()?;
        for axis in ranges {
            if !searches.iter().flat_map(|it| &it.dimensions).any(|it| it.key == axis.key) {
                let value = dimension::sample_value(axis);
                return Err(searches[0].config.unknown_key(&axis.key, &value, ground.registry));
            }
        }
        Ok(searches)
    }

    fn choose_folder(&self, out: Option<&Path>, searches: &[Search]) -> Result<PathBuf> {
        if let Some(folder) = out {
            // A folder that is refused must not even get a lock file.
            return self.open_journal(folder, searches).map(|_| folder.into());
        }
        let mut settings = String::new();
        for search in searches {
            let lines = search.identity()?.into_iter();
            settings
                .extend(lines.map(|(key, it)| format!("{}: {key} = {it}\n", search.strategy())));
        }
        unfinished::find(&settings).map_or_else(|| unfinished::create("tune", &settings), Ok)
    }

    fn open_journal(&self, folder: &Path, searches: &[Search]) -> Result<Journal> {
        let mut journal = Journal::read(folder)?;
        files::require_room(folder, searches, &journal, self.overwrite)?;
        for search in searches {
            journal.admit(search.strategy(), search.identity()?, self.overwrite)?;
        }
        Ok(journal)
    }

    /// Saves and confirms the best settings of each strategy.
    fn conclude(
        &self,
        folder: PathBuf,
        source: Source,
        searches: &[Search],
        journal: &mut Journal,
    ) -> Result<Tuned> {
        let first_seed = searches[0].config.trainer.seed + 1;
        let mut winners = Vec::new();
        for search in searches {
            if let Some(settings) = self.crown(&folder, search, journal)? {
                files::write_config(&folder, search, &settings, first_seed)?;
                winners.push((search.strategy(), settings));
            }
        }
        let mut source = source.with(&format!("seed={first_seed}"))?;
        for key in keys_of_losers(searches, &winners) {
            source.remove(key);
        }
        let compared = (!winners.is_empty()).then(|| self.confirm(&folder, source, &winners));
        let compared = compared.transpose()?;
        if compared.as_ref().is_some_and(|it| !it.is_complete) {
            return Ok(Tuned { strategies: Vec::new(), report: None, folder, is_complete: false });
        }
        unfinished::unmark(&folder);

        let report = compared.map(|compared| compared.report);
        let standings = report.as_ref().map(|it| it.standings()).unwrap_or_default();
        let seeds = Vec::from_iter(first_seed..first_seed + self.seeds);
        let result = |search: &Search| {
            let strategy = search.strategy();
            let standing = standings.iter().find(|row| row.label == strategy);
            TunedStrategy::new(
                strategy,
                journal.trials(strategy, self.trials),
                winners.iter().find(|(name, _)| *name == strategy).map(|(_, it)| it.clone()),
                standing,
                &seeds,
                &folder,
            )
        };
        let mut strategies: Vec<_> = searches.iter().map(result).collect();
        let rank = |row: &TunedStrategy| row.rank(self.target_loss.is_some());
        strategies.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal));
        Ok(Tuned { strategies, report, folder, is_complete: true })
    }

    /// The strategy's best settings, if any trial has ended well. Runs that confirmed others are deleted.
    fn crown(
        &self,
        folder: &Path,
        search: &Search,
        journal: &mut Journal,
    ) -> Result<Option<Table>> {
        let strategy = search.strategy();
        let best = winner(journal.trials(strategy, self.trials)).map(|it| it.settings.clone());
        let first_seed = search.config.trainer.seed + 1;
        let best =
            best.map(|it| search.for_seeds(it, first_seed..first_seed + self.seeds)).transpose()?;
        let entry = journal.entry(strategy);
        if entry.confirmed != best || best.is_none() {
            // A run that was half deleted when the search was killed has only its inventory left.
            let runs = files::confirmations(folder, strategy);
            for run in runs.iter().filter(|run| run.inventory().is_some()) {
                run.lock_and_clear()?;
            }
            entry.confirmed = best.clone();
            journal.save()?;
        }
        let Some(settings) = &best else {
            listener::warn(format!("no trial of {strategy} has a result; trials.csv says why"));
            return Ok(None);
        };
        for dimension in &search.dimensions {
            if let Some(value) = settings.get(&dimension.key).filter(|it| dimension.is_at_edge(it))
            {
                listener::note(format!(
                    "{strategy}: {value} is at the edge of {dimension}; {FLAG} can widen that"
                ));
            }
        }
        Ok(best)
    }

    fn confirm(
        &self,
        folder: &Path,
        source: Source,
        winners: &[(&str, Table)],
    ) -> Result<Compared> {
        files::write_comparison(folder, &source, winners)?;
        let mut comparison =
            Comparison::new(Request { source, ..self.request.clone() }.into_experiment())
                .strategies(winners.iter().map(|(strategy, _)| *strategy))
                .seeds(self.seeds);
        for (strategy, settings) in winners {
            for (key, value) in settings {
                comparison = comparison.sweep(&format!("{strategy}:{key}={value}"));
            }
        }
        if let Some(loss) = self.target_loss {
            comparison = comparison.target_loss(loss);
        }
        comparison.shares_budget = self.time_budget.is_some() || self.byte_budget.is_some();
        comparison.run_in(folder)
    }
}

/// If all these folders belong to searches with one objective, lets their report rank by that.
pub(crate) fn judged_as_searched(report: Report, folders: &[PathBuf]) -> Report {
    // A confirming run lies two levels below its search.
    let roots: BTreeSet<_> = folders
        .iter()
        .map(|folder| {
            let folder = std::path::absolute(folder).ok()?;
            folder.ancestors().take(3).find(|root| Journal::is_in(root)).map(Path::to_owned)
        })
        .collect();
    let objective =
        |root: Option<PathBuf>| Some(Journal::read(&root?).ok()?.objective()?.to_owned());
    match &Vec::from_iter(BTreeSet::from_iter(roots.into_iter().map(objective)))[..] {
        [Some(name)] => Objective::rank_by(name, report),
        _ => report,
    }
}

/// The keys that were set, and that only strategies without a result have. Among the others they would be unknown.
fn keys_of_losers<'a>(searches: &'a [Search], winners: &[(&str, Table)]) -> Vec<&'a String> {
    let is_winner = |search: &Search| winners.iter().any(|(name, _)| *name == search.strategy());
    let is_lost = |key: &&String| {
        let mut owners =
            searches.iter().filter(|it| lookup(&it.config.resolved, key).is_some()).peekable();
        owners.peek().is_some() && !owners.any(is_winner)
    };
    searches[0].config.chosen.iter().filter(is_lost).collect()
}
