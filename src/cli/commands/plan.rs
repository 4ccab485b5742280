use manynode_engine::settings::table::plain;
use manynode_engine::{Result, format_bytes};
use manynode_experiment::{Command, Controls, Experiment, Planned, Plans, Registry};

use crate::cli::args::PlanArgs;
use crate::cli::output::{self, row};

const CAVEAT: &str = "This predicts cost, not loss: strategies may need different numbers of steps for the same loss.\nMemory leaves out activations.";

pub(in crate::cli) fn run(args: &PlanArgs, registry: &Registry, json: bool) -> Result<()> {
    let source = args.settings.source(Command::Train)?;
    let experiment = Experiment::new(Command::Train, source, registry, Controls::default());
    let plans = experiment.plan(&args.strategies, args.params)?;
    if json {
        output::note(CAVEAT);
    }
    output::result(&plans.rows, json, |_| describe(&plans))
}

fn describe(Plans { rows: plans, settings, .. }: &Plans) -> String {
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
    let [bandwidth, latency, step] =
        ["bandwidth", "latency", "step_time"].map(|key| plain(&settings["cluster"][key]));
    let Planned { params, nodes, steps, .. } = plans[0];
    format!(
        "{params} parameters, {steps} steps of {step} on {nodes} nodes, links of {bandwidth} and {latency}\n\n{table}\n\n{CAVEAT}"
    )
}
