//! What an experiment would cost under several strategies.

use std::sync::Arc;

use manynode_engine::{Error, Estimate, Layout, Length, Plan, Result, require};
use manynode_runs::tell;
use serde::Serialize;

use crate::job::Job;
use crate::{Config, Experiment};

/// The costs of an experiment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plans {
    /// One for each strategy, the quickest first. There is at least one.
    pub rows: Vec<Planned>,
    /// Every setting, under the first strategy that was asked for.
    pub settings: toml::Table,
}

/// What one strategy would cost.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Planned {
    /// Its `strategy.kind`.
    pub strategy: &'static str,
    /// The number of nodes.
    pub nodes: usize,
    /// The steps of each.
    pub steps: u64,
    /// The model's trainable parameters.
    pub params: usize,
    /// The simulated time.
    pub hours: f64,
    /// The bytes, time and memory.
    #[serde(flatten)]
    pub estimate: Estimate,
}

impl Experiment {
    /// Predicts bytes, memory and time without training, as `manynode plan` does.
    ///
    /// With no `strategies`, it costs the one that was [`set`](Self::set), or else all that can run on
    /// the cluster. With `params`, the model is a transformer of that size in place of the configured one.
    pub fn plan(&self, strategies: &[String], params: Option<usize>) -> Result<Plans> {
        let is_chosen = !strategies.is_empty() || self.source.overridden_strategy().is_some();
        let names = self.source.strategies(strategies, &self.registry.strategy_names());
        let with_strategy = |name| self.source.clone().with(&format!("strategy.kind={name}"));
        let sources = names.iter().map(with_strategy).collect::<Result<Vec<_>>>()?;
        let configs = Config::compared(&sources, &self.registry)?;
        let Length::Steps(steps) = configs[0].trainer.length else {
            return Err(Error::setting("epochs", "cannot be planned for; give `steps`"));
        };
        let model = PlannedModel::new(&configs[0], params)?;

        let mut rows = Vec::new();
        let mut refusals = Vec::new();
        for config in &configs {
            match model.cost(config, steps) {
                Ok(row) => rows.push(row),
                Err(error) if is_chosen => return Err(error),
                Err(error) => refusals.push((config.strategy_name, error)),
            }
        }
        if rows.is_empty() {
            let (_, error) = refusals.remove(0);
            return Err(error);
        }
        for (name, error) in refusals {
            tell(format!("note: {name} is left out: {error}"));
        }
        rows.sort_by(|a, b| a.hours.total_cmp(&b.hours));
        Ok(Plans { rows, settings: configs[0].resolved.clone() })
    }
}

/// A model's tensors, without their values.
struct PlannedModel {
    shapes: Vec<Vec<usize>>,
    /// Their names too, if the model is the configured one.
    layout: Option<Arc<Layout>>,
    buffer_values: usize,
}

impl PlannedModel {
    fn new(config: &Config, params: Option<usize>) -> Result<Self> {
        if let Some(params) = params {
            let allowed = (1..=1 << 50).contains(&params);
            require(allowed, "params", "from 1 to 1e15", params)?;
            return Ok(Self {
                shapes: Plan::transformer_shapes(params),
                layout: None,
                buffer_values: 0,
            });
        }
        let (_, run) = Job::miniature(config)?;
        let layout = run.layout();
        let shapes = layout.spans().iter().map(|span| span.dims.clone()).collect();
        Ok(Self { shapes, layout: Some(layout), buffer_values: run.buffer_values() })
    }

    fn cost(&self, config: &Config, steps: u64) -> Result<Planned> {
        let trainer = &config.trainer;
        let mut plan = Plan::new(&self.shapes, trainer.nodes, steps, trainer.cluster.clone())
            .seed(trainer.seed)
            .clipping(trainer.clip_norm.is_some())
            .buffers(self.buffer_values)
            .optimizer(config.optimizer.clone(), trainer.optimizer_state);
        if let Some(layout) = &self.layout {
            plan = plan.layout(layout);
        }
        let estimate = plan.estimate(&config.strategy)?;
        Ok(Planned {
            strategy: config.strategy_name,
            nodes: trainer.nodes,
            steps,
            params: self.shapes.iter().map(|dims| dims.iter().product::<usize>()).sum(),
            hours: estimate.sim_seconds / 3600.0,
            estimate,
        })
    }
}
