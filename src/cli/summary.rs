//! The table with which a run ends.

use manynode_base::{Result, format_bytes};
use manynode_evolution::Evolved;
use manynode_experiment::Ended;
use manynode_rl::{ActorCritic, LeagueOutcome, Learned};
use manynode_runs::Summary;
use manynode_train::NodeTime;
use serde_json::Value;

use super::output::{self, row};

pub(super) fn print(ended: Ended, json: bool) -> Result<()> {
    let (rows, summary) = match ended {
        Ended::Training { summary } => {
            return output::result(&summary, json, |summary| {
                table(training_rows(summary), &serde_json::json!(summary))
            });
        }
        Ended::Evolution { outcome, summary } => (evolution_rows(*outcome), summary),
        Ended::Rl { outcome, summary } => (rl_rows(*outcome), summary),
        Ended::League { outcome, summary } => (league_rows(*outcome), summary),
    };
    output::result(&summary, json, |summary| table(rows, summary))
}

fn table(own_rows: Vec<Vec<String>>, summary: &Value) -> String {
    output::table(own_rows.into_iter().chain(closing_rows(summary)), 2)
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
    rows.extend(summary.round_steps.map(|steps| row!["round", format!("{steps:.0} steps")]));
    let assumed = summary.assumed_accelerator.as_ref();
    rows.extend(assumed.map(|card| row!["step time", format!("that of one {card} in each node")]));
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

/// What every kind of run says last.
fn closing_rows(summary: &Value) -> Vec<Vec<String>> {
    let number = |key: &str| summary[key].as_f64().unwrap_or_default();
    let text = |key: &str| summary[key].as_str().unwrap_or_default();
    let node_times: Vec<NodeTime> =
        serde_json::from_value(summary["node_times"].clone()).unwrap_or_default();
    let [collection_bytes, collection_seconds] =
        ["collection_bytes", "collection_seconds"].map(number);
    let mut rows = vec![
        row!["bytes sent", format_bytes((number("bytes_sent") + collection_bytes) as u64)],
        row!["simulated time", output::duration(number("sim_seconds") + collection_seconds)],
    ];
    rows.extend(
        (!node_times.is_empty())
            .then(|| row!["of which", time_shares(&node_times, collection_seconds)]),
    );
    if collection_bytes > 0.0 {
        let [bytes, time] =
            [format_bytes(collection_bytes as u64), output::duration(collection_seconds)];
        rows.push(row![
            "collection",
            format!("{bytes} and {time} of those form the mean of the nodes")
        ]);
    }
    if let Some(measured) = summary["measured_communication_seconds"].as_f64() {
        let [measured, simulated] =
            [measured, number("sim_communication_seconds")].map(output::duration);
        rows.push(row![
            "communication",
            format!("{measured} measured on {} ranks, {simulated} simulated", summary["ranks"])
        ]);
    }
    if number("optimizer_bytes_saved_per_node") > 0.0 {
        let [kept, saved] = ["optimizer_bytes_per_node", "optimizer_bytes_saved_per_node"]
            .map(|key| format_bytes(number(key) as u64));
        rows.push(row![
            "optimizer state",
            format!("{kept} on each node's device, which saves {saved}")
        ]);
    }
    let rates = [
        ("node_steps_per_second", "node-steps/s"),
        ("tokens_per_second", "tokens/s"),
        ("env_steps_per_second", "steps/s"),
    ];
    let rate: String = rates
        .into_iter()
        .filter_map(|(key, unit)| Some(format!(", {:.0} {unit}", summary[key].as_f64()?)))
        .collect();
    rows.extend([
        row!["real time", output::duration(number("wall_seconds")) + &rate],
        row!["saved in", text("folder")],
    ]);
    rows.extend((text("status") != "finished").then(|| {
        row![
            text("status"),
            format!(
                "continue with: {} resume {}",
                output::program(),
                output::argument(text("folder"))
            )
        ]
    }));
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
