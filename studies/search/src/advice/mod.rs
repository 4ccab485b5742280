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
use self::real_run::{RealRun, kinds};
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

    /// Takes a transformer of this size in place of the configured model.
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
        let real = RealRun::new(&self.request, self.params)?;
        let kinds = kinds(&self.request, &self.strategies)?;
        let corpus = Corpus::read(&real)?;

        listener::status(format!("planning {} strategies", kinds.len() - 1));
        let fleet = Fleet::choose(real, &kinds)?;
        let Shortlist { candidates, mut set_aside } = shortlist(&fleet.real, &kinds)?;
        let folder = self.choose_folder(out, &fleet.real, &candidates)?;

        let end = started + self.budget - CLOSING.min(self.budget / 10);
        let deadline = end.max(Instant::now() + LEAST_TRAINING);
        let lab = Lab::open(&folder, &self.request, &corpus, deadline)?;
        let rungs = rungs(&candidates, corpus.vocab);
        let mut stand_ins = Vec::new();
        for candidate in &candidates {
            let stand_in = StandIn::new(candidate, &fleet.real, &rungs, corpus.vocab);
            match flaw(&stand_in, &lab, stand_ins.is_empty())? {
                Some(why) => set_aside.push(SetAside::new(stand_in.label, why)),
                None => stand_ins.push(stand_in),
            }
        }

        let climb = Climb { lab: &lab, rungs: &rungs, stand_ins: &stand_ins };
        let ceiling = climb.go()?;
        let findings = Findings { fleet: &fleet, climb: &climb, ceiling, folder: &folder };
        let conclusion = findings.conclude(set_aside)?;
        files::write(&conclusion, &climb)?;
        Ok(conclusion.advice)
    }

    fn choose_folder(
        &self,
        out: Option<&Path>,
        real: &RealRun,
        candidates: &[Candidate],
    ) -> Result<PathBuf> {
        let labels = Vec::from_iter(candidates.iter().map(Candidate::label));
        let own = candidates.iter().map(|it| it.settings().to_string());
        let settings =
            format!("{}{}params = {:?}\n", real.settings, String::from_iter(own), self.params);
        // Advice can always be refined, so its folder is never marked as finished.
        match out.map(PathBuf::from).or_else(|| unfinished::find(&settings)) {
            Some(folder) => files::require_room(&folder, &labels).map(|()| folder),
            None => unfinished::create("advise", &settings),
        }
    }
}

/// Why a stand-in is of no use. If that of the baseline refuses its settings, that is an error.
fn flaw(stand_in: &StandIn, lab: &Lab, is_baseline: bool) -> Result<Option<String>> {
    let started =
        stand_in.specimen(Place::of_trials(0), &Table::new()).and_then(|it| lab.start(&it));
    match started {
        Err(error @ Error::Setting { .. }) if !is_baseline => Ok(Some(refusal(&error))),
        started => started.and_then(|_| stand_in.flaw()),
    }
}
