//! From the description of a real run to a strategy, with its days, its cost and how sure that is.
//!
//! [`fleet`] and [`screening`] choose nodes and candidates by their plans. [`climb`] then spends the budget on
//! ever larger stand-ins, [`evidence`] forecasts each candidate's tokens from those, and [`conclusion`] plans
//! that many.

mod candidate;
mod climb;
mod conclusion;
mod corpus;
mod evidence;
mod files;
mod fleet;
mod journal;
mod lab;
mod page;
mod real_run;
mod results;
mod rungs;
mod screening;
mod stand_in;
mod support;
mod thrift;
mod trials;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manynode_base::{Error, Result, listener, require};
use manynode_experiment::{Experiment, Request};
use toml::Table;

use self::candidate::Candidate;
use self::climb::Climb;
use self::conclusion::Findings;
use self::corpus::Corpus;
use self::fleet::Fleet;
use self::lab::Lab;
use self::real_run::{RealRun, kinds, with_model_of};
pub use self::results::{Advice, Advised, SetAside};
use self::rungs::rungs;
use self::screening::{Shortlist, refusal, shortlist};
use self::stand_in::{Place, StandIn};
use crate::{sweep, unfinished};

const LONGEST_BUDGET: Duration = Duration::from_secs(366 * 24 * 3600);
/// The last plans and the page take about this long, and get at most a tenth of the budget.
const CLOSING: Duration = Duration::from_secs(3);
/// Stand-ins train for this long whatever the plans have taken, which shows what budget would be enough.
const LEAST_TRAINING: Duration = Duration::from_secs(1);

/// Chooses a strategy for the run that an [`Experiment`] describes, as `manynode advise` does.
///
/// The experiment is one that [`plan`](Experiment::plan) takes, with a sample of the text as its `data.path`.
#[derive(Clone)]
#[must_use]
pub struct Advisor {
    request: Request,
    budget: Duration,
    strategies: Vec<String>,
    params: Option<usize>,
}

/// As [`Advisor::run_in`]. Without a folder, it takes the one under `runs/` that has these settings, or else a
/// new one.
pub fn advise(advisor: &Advisor, folder: Option<&Path>) -> Result<Advice> {
    advisor.run(folder)
}

impl Advisor {
    /// Among all strategies, within `budget` of real time.
    pub fn new(experiment: Experiment, budget: Duration) -> Self {
        Self { request: Request::of(experiment), budget, strategies: Vec::new(), params: None }
    }

    /// Sets the kinds of strategy that are held against DDP.
    pub fn strategies(self, kinds: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { strategies: kinds.into_iter().map(Into::into).collect(), ..self }
    }

    /// Takes a GPT of about this size in place of the configured model.
    pub fn params(self, params: impl Into<Option<usize>>) -> Self {
        Self { params: params.into(), ..self }
    }

    /// Spends the budget on top of what `folder` holds already, and writes the advice there.
    pub fn run_in(&self, folder: impl AsRef<Path>) -> Result<Advice> {
        self.run(Some(folder.as_ref()))
    }

    fn run(&self, out: Option<&Path>) -> Result<Advice> {
        let started = Instant::now();
        sweep::require_alone("advice")?;
        let is_usable = !self.budget.is_zero() && self.budget <= LONGEST_BUDGET;
        require(is_usable, "--budget", "above 0 and at most a year", format!("{:?}", self.budget))?;
        let request = match self.params {
            Some(params) => with_model_of(&self.request, params)?,
            None => self.request.clone(),
        };
        let real = RealRun::new(&request)?;
        let kinds = kinds(&request, &self.strategies)?;
        let corpus = Corpus::read(&real)?;

        listener::status(format!("planning {} strategies", kinds.len() - 1));
        let fleet = Fleet::choose(real, &kinds)?;
        let Shortlist { candidates, mut set_aside } = shortlist(&fleet.real, &kinds, corpus.vocab)?;
        let folder = choose_folder(out, &fleet.real, &candidates)?;

        let end = started + self.budget - CLOSING.min(self.budget / 10);
        let deadline = end.max(Instant::now() + LEAST_TRAINING);
        let lab = Lab::open(&folder, &self.request, &corpus, deadline)?;
        let rungs = rungs(&candidates, corpus.vocab);
        let mut stand_ins = Vec::new();
        for candidate in &candidates {
            let stand_in = StandIn::new(candidate, &fleet.real, &rungs);
            match lab.start(&stand_in.specimen(Place::of_trials(0), &Table::new())?) {
                // Only the baseline has to run.
                Err(error @ Error::Setting { .. }) if !stand_ins.is_empty() => {
                    set_aside.push(SetAside::new(stand_in.label, refusal(&error)));
                }
                started => started.map(|_| stand_ins.push(stand_in))?,
            }
        }

        let climb = Climb { lab: &lab, rungs: &rungs, stand_ins: &stand_ins };
        let ceiling = climb.go()?;
        let findings = Findings { fleet: &fleet, climb: &climb, ceiling, folder: &folder };
        let conclusion = findings.conclude(set_aside)?;
        files::write(&conclusion, &climb)?;
        Ok(conclusion.advice)
    }
}

fn choose_folder(out: Option<&Path>, real: &RealRun, candidates: &[Candidate]) -> Result<PathBuf> {
    let labels = Vec::from_iter(candidates.iter().map(Candidate::label));
    let own = candidates.iter().map(|it| it.settings().to_string());
    let settings = real.settings.to_string() + &String::from_iter(own);
    // Advice can always be refined, so its folder is never marked as finished.
    match out.map(PathBuf::from).or_else(|| unfinished::find(&settings)) {
        Some(folder) => files::require_room(&folder, &labels).map(|()| folder),
        None => unfinished::create("advise", &settings),
    }
}
