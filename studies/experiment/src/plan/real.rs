//! The table `[real]`: the run that a small one stands in for, and whose clock it has.

use std::sync::Arc;

use manynode_base::settings::Setting;
use manynode_base::settings::table::{lookup, merge, nest};
use manynode_base::{Error, Result};
use manynode_cluster::{all_reduce_of, stage_count};
use manynode_train::{ModelSize, Quota, RealModel};
use toml::Table;

use super::stand_in::SHARED;
use super::{
    NodeMemory, Planned, configured_size, cost, settings, stand_in_size, with_quickest_all_reduce,
};
use crate::job::LastJob;
use crate::source::REAL;
use crate::{Config, Registry, Source};

const PARAMS: &str = "params";
/// What the real run takes from the stand-in, since that is what is being tried.
const TRIED: [&str; 2] = ["strategy", "optimizer"];
/// What it takes too if only its parameters are given.
const BESIDE_PARAMS: [&str; 3] = ["data.batch_size", "data.batch_by_speed", "precision"];

impl Config {
    /// If it stands in for another run, gives it that run's clock. It was read from `source`.
    pub(crate) fn with_real_clock(mut self, source: &Source, registry: &Registry) -> Result<Self> {
        let Some(table) = self.resolved.get(REAL).and_then(|it| it.as_table()).cloned() else {
            return Ok(self);
        };
        if !table.contains_key(PARAMS) && !table.contains_key("model") {
            let problem = "needs `real.params`, or a `real.plan` that has a `[model]`";
            return Err(Error::setting(REAL, problem));
        }
        let (real_run, size) = self.real_run(table, source, registry).map_err(within_real)?;
        let parts = real_run.planned_micro_batches(&size)?;
        let mut steps = real_run.trainer.timed_steps(&size, parts).map_err(within_real)?;
        steps.cluster = with_quickest_all_reduce(steps.cluster, &size, &real_run)?;

        let all_reduce = all_reduce_of(&steps.cluster);
        let name = serde_json::json!(all_reduce);
        let name = name.as_str().unwrap_or_default();
        merge(&mut self.resolved, nest("cluster.all_reduce", name.into()));
        let run = self.run_mut();
        let trainer = &mut run.trainer;
        trainer.cluster = trainer.cluster.clone().all_reduce(all_reduce);
        // The means must weigh the nodes as the real run's do.
        if let Some(real) = real_run.trainer.batch_shares()
            && trainer.batch_shares().is_none()
        {
            let largest = trainer.batch_size.largest() as f64;
            let batch = |share: &f64| ((share * largest).round() as usize).max(1);
            trainer.batch_size = Vec::from_iter(real.shares.iter().map(batch)).into();
        }
        trainer.real = Some(Arc::new(RealModel { size, steps }));
        run.real_run = Some(Arc::new(real_run));
        Ok(self)
    }

    /// What the whole of the run that it stands in for would cost under its strategy, if there is such a run.
    pub fn plan_real_run(&self) -> Result<Option<Planned>> {
        let real = self.real_run.as_ref().zip(self.trainer.real.as_ref());
        real.map(|(run, model)| cost(&model.size, &mut LastJob::default(), run)).transpose()
    }

    fn real_run(
        &self,
        mut table: Table,
        source: &Source,
        registry: &Registry,
    ) -> Result<(Self, ModelSize)> {
        let params = table.remove(PARAMS).map(|given| {
            let problem = format!("must be a number such as 1.2e9, not {given}");
            usize::from_toml(&given).ok_or_else(|| Error::setting(PARAMS, problem))
        });
        let params = params.transpose()?;
        let is_elsewhere = |key: &&&str| table.contains_key(**key);
        if let Some(key) = SHARED.iter().chain(&TRIED).chain(&[REAL]).find(is_elsewhere) {
            let problem = format!("is not a setting; the real run has the `{key}` of this one");
            return Err(Error::setting(format!("{REAL}.{key}"), problem));
        }

        let mut given = source.clone();
        given.displaced.clone_from(&self.displaced);
        let given = given.merged();
        let mut file = Table::new();
        let mut copy = |from: &Table, keys: &[&str]| {
            let values = keys.iter().filter_map(|key| Some(nest(key, lookup(from, key)?.clone())));
            values.for_each(|value| merge(&mut file, value));
        };
        copy(&given, &SHARED);
        copy(&self.resolved, &TRIED);
        copy(&self.resolved, &["nodes", "seed"]);
        if params.is_some() {
            copy(&self.resolved, &BESIDE_PARAMS);
        }
        merge(&mut file, table);
        let mut source = Source::default();
        source.file = file;
        let run = Self::new(&settings::for_plan(&source, params.is_some())?, registry)?;
        run.trainer.check_for(&*run.strategy)?;
        let size = match params {
            Some(params) => stand_in_size(params, run.model.context())?,
            None => configured_size(&run)?,
        };
        Ok((run, size))
    }

    /// As a plan chooses them. They matter only to a pipeline.
    fn planned_micro_batches(&self, size: &ModelSize) -> Result<usize> {
        if stage_count(&self.trainer.cluster) == 1 {
            return Ok(self.micro_batches());
        }
        let plan = self.plan(size, Quota::of_steps(1), self.cluster_for(size)?, Vec::new());
        let memory = NodeMemory::new(size, self, plan.memory_per_node(&self.strategy))?;
        Ok(memory.map_or(self.micro_batches(), |it| it.micro_batches))
    }
}

/// Names a key of the real run as the stand-in has it.
fn within_real(error: Error) -> Error {
    let Error::Setting { key, problem, .. } = &error else { return error };
    let table = key.split('.').next().unwrap_or_default();
    if SHARED.contains(&table) || TRIED.contains(&table) || table == REAL {
        return error;
    }
    Error::setting(format!("{REAL}.{key}"), problem)
}
