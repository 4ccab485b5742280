//! The table with which a run ends.

use manynode_base::{Result, format_bytes};
use manynode_evolution::Evolved;
use manynode_experiment::{AnyOutcome, Ended};
use manynode_rl::{ActorCritic, LeagueOutcome, Learned};
use manynode_train::NodeTime;
use manynode_train::workflow::Summary;

use super::caller::Caller;
use super::output::{self, row};

pub(super) fn print(ended: Ended<AnyOutcome>, caller: &Caller) -> Result<()> {
    let Ended { outcome, summary, file } = ended;
    let rates = match outcome {
        AnyOutcome::Training => vec![
            ("node-steps/s", Some(summary.node_steps_per_second)),
            ("tokens/s", summary.tokens_per_second),
        ],
        _ => vec![("steps/s", summary.metrics.get("env_steps_per_second").copied().flatten())],
    };
    let mut rows = match outcome {
        AnyOutcome::Training => training_rows(&summary),
        AnyOutcome::Evolution(outcome) => evolution_rows(*outcome),
        AnyOutcome::Rl(outcome) => rl_rows(*outcome),
        AnyOutcome::League(outcome) => league_rows(*outcome),
    };
    rows.extend(closing_rows(&summary, &rates));
    caller.result(&file, |_| output::table(rows, 2))
}

fn training_rows(summary: &Summary) -> Vec<Vec<String>> {
    let Summary { strategy, nodes, steps, params, device, skipped_steps, .. } = summary;
    let nodes = match summary.clients_per_round {
        Some(cohort) => format!("{cohort} of {nodes} clients"),
        None => format!("{nodes} nodes"),
    };
    let mut rows = vec![
        row!["run", format!("{strategy} on {nodes}, {params} parameters, {device}")],
        row!["steps", steps],
        row!["training loss", output::loss(summary.train_loss)],
        row!["validation loss", output::loss(summary.val_loss)],
        row!["accuracy", output::percent(summary.val_accuracy)],
    ];
    rows.splice(2..2, summary.tokens.map(|tokens| row!["tokens", tokens]));
    rows.extend((!summary.resizes.is_empty()).then(|| row!["nodes", summary.nodes_in_turn()]));
    rows.extend(summary.round_steps.map(|steps| row!["round", format!("{steps:.0} steps")]));
    let assumed = summary.assumed_accelerator.as_ref();
    rows.extend(assumed.map(|card| row!["step time", format!("that of one {card} in each node")]));
    rows.extend(
        summary.metrics.iter().filter_map(|(name, &loss)| output::further_figure(name, loss)),
    );
    rows.extend(summary.client_accuracy.map(output::client_accuracy));
    rows.extend((*skipped_steps > 0).then(|| row!["skipped steps", skipped_steps]));
    rows.extend(summary.staleness.map(|staleness| row!["staleness", format!("{staleness:.2}")]));
    rows
}

fn evolution_rows(it: Evolved) -> Vec<Vec<String>> {
    let mut rows = vec![
        row![
            "run",
            format!(
                "{} generations of {} on {} nodes, {} parameters",
                it.generations, it.population, it.nodes, it.params
            )
        ],
        row![
            "return",
            format!("{:.1} over 100 fresh episodes", it.eval_return.unwrap_or(f64::NAN))
        ],
    ];
    rows.extend(it.best.map(|best| {
        row![
            "best member",
            format!(
                "{:.1}, number {} of generation {}",
                best.fitness[0], best.index, best.generation
            )
        ]
    }));
    rows.extend(it.hypervolume.map(|volume| {
        row![
            "front",
            format!("{} members, hypervolume {}", it.front.len(), output::loss(Some(volume)))
        ]
    }));
    rows.extend((it.nan_members > 0).then(|| row!["NaN members", it.nan_members]));
    rows.push(row!["played", format!("{} steps in {} episodes", it.env_steps, it.episodes)]);
    rows
}

fn rl_rows(it: Learned<ActorCritic>) -> Vec<Vec<String>> {
    vec![
        row![
            "run",
            format!("{} updates on {} nodes, {} parameters", it.updates, it.nodes, it.params)
        ],
        row!["return", format!("{:.1} over 100 fresh episodes", it.eval_return)],
        row!["played", format!("{} steps in {} episodes", it.env_steps, it.episodes)],
        row!["actors' bytes", format_bytes(it.actor_bytes)],
    ]
}

fn league_rows(it: LeagueOutcome) -> Vec<Vec<String>> {
    vec![
        row![
            "run",
            format!(
                "{} rounds, with pools of {} and {} policies",
                it.rounds,
                it.weights[0].len(),
                it.weights[1].len()
            )
        ],
        row!["NashConv", output::loss(Some(it.nash_conv))],
        row!["value to seat 0", output::loss(Some(it.value))],
    ]
}

/// What every kind of run says last. `rates` has its speeds, by their units.
fn closing_rows(summary: &Summary, rates: &[(&str, Option<f64>)]) -> Vec<Vec<String>> {
    let Summary { collection_bytes, collection_seconds, .. } = *summary;
    let Summary { status, folder, node_times, ranks, .. } = summary;
    let mut rows = vec![
        row!["bytes sent", format_bytes(summary.bytes_sent.saturating_add(collection_bytes))],
        row!["simulated time", output::duration(summary.sim_seconds + collection_seconds)],
    ];
    if !node_times.is_empty() {
        rows.push(row!["of which", time_shares(node_times, collection_seconds)]);
    }
    if collection_bytes > 0 {
        let bytes = format_bytes(collection_bytes);
        let time = output::duration(collection_seconds);
        let text = format!("{bytes} and {time} of those form the mean of the nodes");
        rows.push(row!["collection", text]);
    }
    if let Some(measured) = summary.measured_communication_seconds.map(output::duration) {
        let simulated = output::duration(summary.sim_communication_seconds);
        let text = format!("{measured} measured on {ranks} ranks, {simulated} simulated");
        rows.push(row!["communication", text]);
    }
    if summary.optimizer_bytes_saved_per_node > 0 {
        let kept = format_bytes(summary.optimizer_bytes_per_node);
        let saved = format_bytes(summary.optimizer_bytes_saved_per_node);
        let text = format!("{kept} on each node's device, which saves {saved}");
        rows.push(row!["optimizer state", text]);
    }
    let rates: String =
        rates.iter().filter_map(|&(unit, rate)| Some(format!(", {:.0} {unit}", rate?))).collect();
    rows.push(row!["real time", output::duration(summary.wall_seconds) + &rates]);
    rows.push(row!["saved in", folder]);
    if status != "finished" {
        let command = format!("{} resume {}", output::program(), output::argument(folder));
        rows.push(row![status, format!("continue with: {command}")]);
    }
    rows
}

fn time_shares(nodes: &[NodeTime], collection_seconds: f64) -> String {
    let total = |seconds: fn(&NodeTime) -> f64| nodes.iter().map(seconds).sum::<f64>();
    let activities = [
        ("computing", total(|node| node.computing)),
        (
            "communicating",
            total(|node| node.communicating) + nodes.len() as f64 * collection_seconds,
        ),
        ("waiting", total(|node| node.waiting)),
        ("down", total(|node| node.down)),
    ];
    let all: f64 = activities.iter().map(|(_, seconds)| seconds).sum();
    let spent = activities.iter().filter(|(_, seconds)| *seconds > 0.0);
    let shares = spent.map(|(name, seconds)| format!("{:.0} % {name}", 100.0 * seconds / all));
    shares.collect::<Vec<_>>().join(", ")
}
