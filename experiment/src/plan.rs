use manynode::{Error, Estimate, Plan, Result};
use manynode_engine::Length;
use manynode_engine::format_bytes;
use serde::Serialize;

use crate::cli::args::PlanArgs;
use crate::cli::config::{Config, Registry};
use crate::cli::job::Job;
use crate::cli::output::{self, row};

const CAVEAT: &str = "This predicts cost, not loss: strategies may need different numbers of steps for the same loss.\nMemory leaves out activations.";

#[derive(Serialize)]
struct Planned {
    strategy: &'static str,
    nodes: usize,
    steps: u64,
    params: usize,
    hours: f64,
    #[serde(flatten)]
    estimate: Estimate,
}

pub(in crate::cli) fn run(args: &PlanArgs, json: bool) -> Result<()> {
    let source = args.settings.source("steps")?;
    let is_chosen = !args.strategies.is_empty() || source.overridden_strategy().is_some();
    let names = source.strategies(&args.strategies, &Registry::default().strategy_names());
    let sources = names
        .iter()
        .map(|name| source.clone().with(&format!("strategy.kind={name}")))
        .collect::<Result<Vec<_>>>()?;
    let configs = Config::compared(&sources, &Registry::default())?;
    let Length::Steps(steps) = configs[0].trainer.length else {
        return Err(Error::setting("epochs", "cannot be planned for; give `steps`"));
    };
    let mut layout = None;
    let mut buffer_values = 0;
    let shapes = match args.params {
        Some(params) => Plan::transformer_shapes(params),
        None => {
            let mut config = Config::compared(&sources, &Registry::default())?.remove(0);
            config.device = "cpu".into();
            let job = Job::load(&config)?;
            let run = job.start(&config.for_one_node(), None)?;
            buffer_values = run.buffer_values();
            let layout = layout.insert(run.layout());
            layout.spans().iter().map(|span| span.dims.clone()).collect()
        }
    };

    let (params, mut plans, mut refusals) =
        (shapes.iter().map(|dims| dims.iter().product::<usize>()).sum(), Vec::new(), Vec::new());
    for config in &configs {
        let mut plan =
            Plan::new(&shapes, config.trainer.nodes, steps, config.trainer.cluster.clone())
                .seed(config.trainer.seed)
                .clipping(config.trainer.clip_norm.is_some())
                .buffers(buffer_values)
                .optimizer(config.optimizer.clone(), config.trainer.optimizer_state);
        if let Some(layout) = &layout {
            plan = plan.layout(layout);
        }
        match plan.estimate(&config.strategy) {
            Ok(estimate) => plans.push(Planned {
                strategy: config.strategy_name,
                nodes: config.trainer.nodes,
                steps,
                params,
                hours: estimate.sim_seconds / 3600.0,
                estimate,
            }),
            Err(error) if is_chosen => return Err(error),
            Err(error) => refusals.push((config.strategy_name, error)),
        }
    }
    if plans.is_empty() {
        return Err(refusals.remove(0).1);
    }
    refusals
        .iter()
        .for_each(|(name, error)| output::note(format!("note: {name} is left out: {error}")));
    plans.sort_by(|a, b| a.hours.total_cmp(&b.hours));
    if json {
        output::note(CAVEAT);
    }
    output::result(&plans, json, |plans| describe(plans, &configs[0]))
}

fn describe(plans: &[Planned], config: &Config) -> String {
    let line = |Planned { strategy, hours, estimate: it, .. }: &Planned| {
        let sent = if it.bytes_sent < 1e18 {
            format_bytes(it.bytes_sent as u64)
        } else {
            format!("{:.1} EB", it.bytes_sent / 1e18)
        };
        let hours = if *hours < 1.0 { format!("{hours:.4}") } else { format!("{hours:.1}") };
        row![
            strategy,
            sent,
            format_bytes(it.memory_per_node_bytes),
            output::percent(it.utilisation),
            hours
        ]
    };
    let table = output::table(
        [row!["strategy", "bytes sent", "memory per node", "utilisation", "hours"]]
            .into_iter()
            .chain(plans.iter().map(line)),
        1,
    );
    let [bandwidth, latency, step] = ["bandwidth", "latency", "step_time"]
        .map(|key| manynode_engine::settings::table::plain(&config.resolved["cluster"][key]));
    let Planned { params, nodes, steps, .. } = plans[0];
    format!(
        "{params} parameters, {steps} steps of {step} on {nodes} nodes, links of {bandwidth} and {latency}\n\n{table}\n\n{CAVEAT}"
    )
}
