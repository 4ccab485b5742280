//! Plans each strategy over its choices, and keeps those that can win.

use std::collections::BTreeMap;

use manynode_base::{Error, Result};
use rayon::prelude::*;
use toml::Table;

use super::candidate::{Candidate, Choice, choices};
use super::real_run::{Kind, RealRun, with_each};
use super::results::SetAside;
use super::rungs::rungs;
use super::thrift::Thrift;

/// A candidate is dropped if it would lose to one that needs this many times its tokens.
const HOPELESS: f64 = 5.0;
/// A strategy's second candidate is tried after other strategies that seem up to this much slower.
const HANDICAP_OF_SECOND: f64 = 1.3;
const MOST_CANDIDATES: usize = 20;

/// What is worth training.
pub(super) struct Shortlist<'a> {
    /// The baseline, and then the most promising first.
    pub(super) candidates: Vec<Candidate<'a>>,
    pub(super) set_aside: Vec<SetAside>,
}

/// The first of `kinds` is the baseline. Stand-ins have `vocab` tokens.
pub(super) fn shortlist<'a>(
    real: &RealRun,
    kinds: &'a [Kind],
    vocab: usize,
) -> Result<Shortlist<'a>> {
    let baseline = planned(real, &kinds[0], &[])?;
    let steps = baseline.plan.steps;
    let searched: Vec<_> =
        kinds[1..].par_iter().map(|kind| (kind, best_of(real, kind, steps))).collect();

    let smallest = &rungs(std::slice::from_ref(&baseline), vocab)[0];
    let mut set_aside = Vec::new();
    let mut contenders = Vec::new();
    for (kind, best) in searched {
        let name = kind.config.strategy_name;
        let best = best.unwrap_or_else(|why| {
            set_aside.push(SetAside::new(name, why));
            Vec::new()
        });
        let others = best.into_iter().filter(|it| it.label() != baseline.label());
        for (candidate, handicap) in others.zip([1.0, HANDICAP_OF_SECOND]) {
            match Thrift::of(&candidate, real, smallest)?.flaw() {
                Some(why) => set_aside.push(SetAside::new(candidate.label(), why)),
                None => contenders.push((candidate, handicap)),
            }
        }
    }
    let rank = |(candidate, handicap): &(Candidate, f64)| candidate.guessed_hours() * handicap;
    contenders.sort_by(|a, b| rank(a).total_cmp(&rank(b)));

    let hours = contenders.iter().map(|(it, _)| it.plan.hours);
    let quickest = hours.fold(baseline.plan.hours, f64::min);
    let mut candidates = vec![baseline];
    for (candidate, _) in contenders {
        let times = candidate.plan.hours / quickest;
        if times <= HOPELESS && candidates.len() <= MOST_CANDIDATES {
            candidates.push(candidate);
        } else {
            let why = format!("takes {times:.1} times as long as the quickest, for equal tokens");
            set_aside.push(SetAside::new(candidate.label(), why));
        }
    }
    Ok(Shortlist { candidates, set_aside })
}

/// The candidates of `kind` that were planned and can run, the most promising first; or why there is none.
///
/// Each setting is tried at all its values while the others stay at their best so far.
pub(super) fn best_of<'a>(
    real: &RealRun,
    kind: &'a Kind,
    steps: u64,
) -> std::result::Result<Vec<Candidate<'a>>, String> {
    let choices = choices(kind, real, steps);
    let mut plans = BTreeMap::new();
    let mut hours_of = |picks: &Vec<usize>| {
        let chosen = Vec::from_iter(picks.iter().zip(&choices).map(|(&pick, all)| &all[pick]));
        match plans.entry(picks.clone()).or_insert_with(|| planned(real, kind, &chosen)) {
            Ok(candidate) if candidate.plan.problem.is_none() => candidate.guessed_hours(),
            _ => f64::INFINITY,
        }
    };
    let mut best = vec![0; choices.len()];
    let mut least = hours_of(&best);
    // The first setting is the round, whose best length may be another once the rest is chosen.
    for setting in (0..choices.len()).cycle().take(choices.len() + 1) {
        for pick in 0..choices[setting].len() {
            let mut picks = best.clone();
            picks[setting] = pick;
            let hours = hours_of(&picks);
            if hours < least {
                (best, least) = (picks, hours);
            }
        }
    }

    let mut candidates = Vec::new();
    let mut problem = String::new();
    for plan in plans.into_values() {
        match plan.map(|it| (it.plan.problem.clone(), it)) {
            Ok((None, candidate)) => candidates.push(candidate),
            Ok((Some(why), _)) => problem = why,
            Err(error) => problem = refusal(&error),
        }
    }
    candidates.sort_by(|a, b| a.guessed_hours().total_cmp(&b.guessed_hours()));
    if candidates.is_empty() { Err(problem) } else { Ok(candidates) }
}

pub(super) fn refusal(error: &Error) -> String {
    format!("cannot run: {error}")
}

fn planned<'a>(real: &RealRun, kind: &'a Kind, chosen: &[&Choice]) -> Result<Candidate<'a>> {
    let traffic = Table::from_iter(chosen.iter().flat_map(|it| it.settings.clone()));
    let plan = real.plan(&with_each(&kind.settings, &traffic))?;
    Ok(Candidate { kind, traffic, harshness: chosen.iter().map(|it| it.harshness).sum(), plan })
}
