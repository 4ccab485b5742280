//! Plans for several values of some keys.

use manynode_base::{Result, require};
use manynode_experiment::plan::{PlanCase, Swept};
use manynode_experiment::{Plans, Request, strategy_names};

use crate::axis::{Axis, axes_of, require_distinct};

const FLAG: &str = "--sweep";
const MOST_ROWS: usize = 10_000;

/// As [`Experiment::plan`](manynode_experiment::Experiment::plan), with a row for every combination of the
/// values of `sweeps`, each of the form `[STRATEGY:]KEY=V1,V2`.
pub fn plan_sweep(
    request: &Request,
    listed: &[String],
    sweeps: &[String],
    params: Option<usize>,
) -> Result<Plans> {
    let parse = |text: &String| Axis::parse(text, FLAG, "KEY=V1,V2");
    let axes = sweeps.iter().map(parse).collect::<Result<Vec<_>>>()?;
    require_distinct(FLAG, axes.iter().map(Axis::name))?;
    let mut defaults = strategy_names(&request.registry);
    let is_named = |name: &&str| axes.iter().any(|axis| axis.is_only_for(name));
    if defaults.iter().any(is_named) {
        defaults.retain(is_named);
    }
    let strategies = request.source.strategies(listed, &defaults);
    axes.iter().try_for_each(|axis| axis.require_among(&strategies, FLAG))?;

    let mut cases = Vec::new();
    for strategy in strategies {
        let own_axes = axes_of(&strategy, &axes, &[]);
        let mut crossed = vec![PlanCase { strategy, swept: Vec::new() }];
        for axis in own_axes {
            let rows = cases.len() + crossed.len() * axis.values.len();
            require(rows <= MOST_ROWS, FLAG, format!("small enough for {MOST_ROWS} rows"), rows)?;
            crossed = crossed.iter().flat_map(|case| with_each_value(case, axis)).collect();
        }
        cases.extend(crossed);
    }
    request.plan(&cases, !listed.is_empty(), params)
}

fn with_each_value(case: &PlanCase, axis: &Axis) -> impl Iterator<Item = PlanCase> {
    axis.values.iter().map(|value| {
        let mut case = case.clone();
        let is_own = axis.strategy.is_some();
        case.swept.push(Swept { key: axis.key.clone(), value: value.clone(), is_own });
        case
    })
}
