//! The rows of a plan: strategies, each with the values of the keys that are swept.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use manynode_base::settings::table::lookup;
use manynode_base::{Error, Result};

use super::{Planned, Plans, USUAL_CONTEXT, configured_size, cost, settings, stand_in_size};
use crate::job::LastJob;
use crate::source::REAL;
use crate::{Config, Request, Source};

/// One row of a plan, before it is costed.
#[derive(Clone)]
pub struct PlanCase {
    /// Its `strategy.kind`.
    pub strategy: String,
    /// Its own settings.
    pub swept: Vec<Swept>,
}

/// One value of a key that is swept.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Swept {
    /// In dotted form.
    pub key: String,
    /// As it was typed.
    pub value: String,
    /// Whether it was given for one strategy, which then must have the key.
    pub is_own: bool,
}

impl Request {
    /// Costs these cases, of which there is at least one. If the user `has_listed` their strategies, one
    /// that refuses its settings is an error.
    pub fn plan(
        &self,
        cases: &[PlanCase],
        has_listed: bool,
        params: Option<usize>,
    ) -> Result<Plans> {
        if self.source.has(REAL) {
            let problem = "is for a stand-in that trains; give `plan` the real run's own file";
            return Err(Error::setting(REAL, problem));
        }
        let is_chosen = has_listed || self.source.overridden_strategy().is_some();
        let configs = self.configs(cases, params.is_some())?;
        let has_key = |config: &Config, key: &str| lookup(&config.resolved, key).is_some();
        let keys =
            HashSet::<&str>::from_iter(cases.iter().flat_map(|it| &it.swept).map(|it| &*it.key));
        let known_keys = Vec::from_iter(
            keys.into_iter().filter(|key| configs.iter().any(|it| has_key(it, key))),
        );
        let mut sizes = HashMap::new();
        let mut seen = HashSet::new();
        let mut jobs = LastJob::default();

        let mut rows = Vec::new();
        let mut refusals = Vec::new();
        for (case, config) in cases.iter().zip(&configs) {
            if let Some(own) = case.swept.iter().find(|it| it.is_own && !has_key(config, &it.key)) {
                return Err(config.unknown_key(&own.key, &own.value, &self.registry));
            }
            // A strategy gets one row for all values of a key that only others have.
            let mut swept = case.swept.clone();
            swept.retain(|it| has_key(config, &it.key) || !known_keys.contains(&&*it.key));
            if !seen.insert((config.strategy_name, swept.clone())) {
                continue;
            }
            let size = match sizes.entry(&case.swept) {
                Entry::Occupied(size) => size.into_mut(),
                Entry::Vacant(place) => place.insert(match params {
                    Some(params) => stand_in_size(params, config.model.context())?,
                    None => configured_size(config)?,
                }),
            };
            let context = size.tokens_per_example.or(params.map(|_| USUAL_CONTEXT));
            match cost(size, &mut jobs, config) {
                Ok(row) => rows.push(Planned { context, swept, ..row }),
                Err(error) if is_chosen => return Err(error),
                Err(error) => refusals.push((config.strategy_name, error)),
            }
        }
        if rows.is_empty() {
            let (_, error) = refusals.remove(0);
            return Err(error);
        }
        rows.sort_by(|a, b| {
            a.problem.is_some().cmp(&b.problem.is_some()).then(a.hours.total_cmp(&b.hours))
        });
        let mut refusals =
            Vec::from_iter(refusals.into_iter().map(|(name, error)| (name, error.to_string())));
        refusals.dedup();
        Ok(Plans { rows, refusals, settings: configs[0].resolved.clone() })
    }

    fn configs(&self, cases: &[PlanCase], is_stand_in: bool) -> Result<Vec<Config>> {
        let mut prepared = HashMap::new();
        let mut sources = Vec::new();
        for PlanCase { strategy, swept } in cases {
            if let Entry::Vacant(place) = prepared.entry(swept) {
                let set =
                    |source: Source, it: &Swept| source.with(&format!("{}={}", it.key, it.value));
                let source = swept.iter().try_fold(self.source.clone(), set)?;
                place.insert(settings::for_plan(&source, is_stand_in)?);
            }
            sources.push(prepared[swept].clone().with(&format!("strategy.kind={strategy}"))?);
        }
        Config::compared(&sources, &self.registry)
    }
}
