use manynode_base::settings::table::{lookup, plain};
use manynode_base::{Result, format_bytes, listener};
use manynode_experiment::plan::Swept;
use manynode_experiment::{Command, Controls, Planned, Plans, Request, read_value};
use manynode_figures::format::money;
use manynode_search::plan_sweep;
use manynode_train::AllReduce;
use serde_json::json;

use crate::cli::args::PlanArgs;
use crate::cli::caller::Caller;
use crate::cli::output;

const CAVEAT: &str = "This predicts cost, not loss: strategies may need different numbers of steps for the same loss.";

pub(in crate::cli) fn run(args: &PlanArgs, caller: &Caller) -> Result<()> {
    let source = caller.source(&args.settings, Command::Train)?;
    let request = Request::new(Command::Train, source, caller.registry, Controls::default());
    let plans = plan_sweep(&request, &args.strategies, &args.sweep, args.params)?;
    if caller.json {
        listener::status(CAVEAT);
    }
    let planned = plans.rows.iter().map(as_json);
    let refused =
        plans.refusals.iter().map(|(name, why)| json!({ "strategy": name, "problem": why }));
    caller.result(&Vec::from_iter(planned.chain(refused)), |_| {
        let closing =
            format!("{CAVEAT}\n{}{}", about_memory(&plans.rows), about_fit(&plans.rows[0]));
        // No one heading is true of all rows of a sweep.
        let heading = if args.sweep.is_empty() { heading(&plans) } else { String::new() };
        let parts = [heading, table(&plans.rows), problems(&plans), closing];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n")
    })
}

/// Each key that is swept is a field, unless a row has one of that name anyway.
fn as_json(row: &Planned) -> serde_json::Value {
    let mut fields = json!(row);
    for swept in &row.swept {
        if fields.get(&swept.key).is_none() {
            fields[&swept.key] = json!(read_value(&swept.value));
        }
    }
    fields
}

fn label(row: &Planned) -> String {
    let add = |label, swept: &Swept| format!("{label} {}={}", swept.key, swept.value);
    row.swept.iter().fold(row.strategy.to_owned(), add)
}

fn all_reduce_name(row: &Planned) -> String {
    json!(row.all_reduce).as_str().unwrap_or_default().to_owned()
}

fn heading(Plans { rows, settings, .. }: &Plans) -> String {
    let Planned { params, nodes, steps, tokens, context, assumed_accelerator, estimate, .. } =
        &rows[0];
    let setting = |key| lookup(settings, key).map(plain);
    let given_step = setting("cluster.step_time")
        .filter(|_| assumed_accelerator.is_none() && rows[0].stages == 1)
        .filter(|_| rows[0].batch_sizes.len() == 1);
    let step = given_step.unwrap_or_else(|| output::duration(estimate.step_seconds));
    let has_matrix = ["cluster.regions", "cluster.bandwidth_matrix", "cluster.latency_matrix"];
    let links = match (setting("cluster.bandwidth"), setting("cluster.latency")) {
        (Some(bandwidth), Some(latency)) if has_matrix.iter().all(|key| setting(key).is_none()) => {
            format!("links of {bandwidth} and {latency}")
        }
        _ => "in sites with links of their own".into(),
    };
    let mut heading =
        format!("{params} parameters, {steps} steps of {step} on {nodes} nodes, {links}");
    let sizes = &rows[0].batch_sizes;
    let sequences = if let [only] = sizes[..] { only.to_string() } else { format!("{sizes:?}") };
    let batch = context.map_or(format!("{sequences} examples"), |it| format!("{sequences} x {it}"));
    if let Some(tokens) = tokens {
        heading += &format!("\n{tokens:.3e} tokens, of which a node takes {batch} in a step");
    } else if sizes.len() > 1 {
        heading += &format!("\nA node takes {batch} in a step");
    }
    if let Some(card) = assumed_accelerator {
        heading += &format!(
            "\nA step of {batch} is timed on one {card} in each {}; `cluster.accelerator` or `cluster.step_time` gives yours",
            machine(&rows[0])
        );
    }
    if let Planned { stages, stage_utilisation: busy @ Some(_), .. } = &rows[0] {
        let busy = output::percent(*busy);
        heading += &format!("\nEach node has {stages} stages, which compute for {busy} of a step");
    }
    heading += &about_all_reduce(&rows[0], setting("cluster.all_reduce"));
    let has_links_between_sites = has_matrix[..2].iter().any(|key| setting(key).is_some());
    if rows[0].all_reduce == AllReduce::Butterfly
        && has_links_between_sites
        && setting("cluster.site_uplink").is_none()
    {
        heading += "\nEach pair of nodes gets the whole rate between its sites; if a site has one way out, set `cluster.site_uplink`";
    }
    heading
}

/// What has accelerators and memory of its own.
fn machine(row: &Planned) -> &'static str {
    if row.stages > 1 { "stage" } else { "node" }
}

/// Says so if the plan has not taken the algorithm that `train` would.
fn about_all_reduce(row: &Planned, usual: Option<String>) -> String {
    let chosen = all_reduce_name(row);
    // The settings have the default of `train`, or the one that was set.
    usual.filter(|usual| *usual != chosen).map_or_else(String::new, |usual| {
        format!(
            "\nThe all-reduce is {chosen}, which is quicker here than {usual}; `train` needs `cluster.all_reduce={chosen}` for it"
        )
    })
}

/// A column is left out unless some strategy has a cell for it. Bytes and time include the collection.
fn table(rows: &[Planned]) -> String {
    let is_sweep = rows.iter().any(|it| !it.swept.is_empty());
    let is_long = rows.iter().any(|it| it.days >= 1.0);
    let has_sites = rows.iter().any(|it| it.estimate.cross_site_bytes != it.estimate.bytes_sent);
    let has_collection = rows.iter().any(|it| it.estimate.collection_bytes > 0.0);
    let has_stages = rows.iter().any(|it| it.stages > 1 && it.memory.is_some());
    let memory_title = if has_stages { "memory per stage" } else { "memory per node" };
    let steps_differ = rows.iter().any(|it| it.steps != rows[0].steps);
    let rounded_tokens = |row: &Planned| row.tokens.map(|tokens| format!("{tokens:.3e}"));
    let tokens_differ = rows.iter().any(|it| rounded_tokens(it) != rounded_tokens(&rows[0]));
    let cells = |row: &Planned| {
        let Planned { steps, hours, days, cost, memory, estimate, .. } = row;
        let memory_bytes =
            memory.map_or(estimate.memory_per_node_bytes, |it| it.memory_with_activations_bytes);
        let fits = memory.and_then(|it| it.fits);
        let across_sites = estimate.cross_site_bytes + estimate.collection_cross_site_bytes;
        [
            ("strategy", Some(label(row))),
            ("step", is_sweep.then(|| output::duration(estimate.step_seconds))),
            ("all-reduce", is_sweep.then(|| all_reduce_name(row))),
            ("steps", steps_differ.then(|| steps.to_string())),
            ("tokens", rounded_tokens(row).filter(|_| tokens_differ)),
            ("bytes sent", Some(bytes(estimate.total_bytes()))),
            ("across sites", has_sites.then(|| bytes(across_sites))),
            (memory_title, Some(format_bytes(memory_bytes))),
            ("fits", fits.map(|fits| if fits { "yes" } else { "no" }.into())),
            ("exchange", Some(output::duration(estimate.sync_seconds))),
            ("collection", has_collection.then(|| output::duration(estimate.collection_seconds))),
            ("utilisation", Some(output::percent(estimate.utilisation))),
            (
                "hours",
                Some(if *hours < 1.0 { format!("{hours:.4}") } else { format!("{hours:.1}") }),
            ),
            ("days", is_long.then(|| format!("{days:.1}"))),
            ("cost", cost.map(money)),
        ]
    };
    let titles =
        cells(&rows[0]).into_iter().filter_map(|(title, cell)| cell.map(|_| title.to_owned()));
    let line = |row| cells(row).into_iter().filter_map(|(_, cell)| cell).collect();
    output::table([titles.collect()].into_iter().chain(rows.iter().map(line)), 1)
}

/// A line for each strategy that would not run as its settings say.
fn problems(Plans { rows, refusals, settings, .. }: &Plans) -> String {
    let of_row = |row: &Planned| Some(format!("{} {}.", label(row), row.problem.as_ref()?));
    let round = |row: &Planned| {
        let (real, pace) = row.estimate.round_steps.zip(row.estimate.pace)?;
        let wanted = pace.wanted_steps;
        (real.round() > wanted)
            .then(|| format!("{} gets rounds of {real:.0} steps, not {wanted}.", label(row)))
    };
    let refused = refusals.iter().map(|(name, why)| format!("{name} cannot run: {why}."));
    let is_priced_by_node =
        rows[0].cost.is_some() && lookup(settings, "cluster.accelerator").is_none();
    let price = is_priced_by_node
        .then(|| format!("The cost is that of one accelerator in each {}.", machine(&rows[0])));
    let of_rows = rows.iter().filter_map(round).chain(rows.iter().filter_map(of_row));
    Vec::from_iter(of_rows.chain(refused).chain(price)).join("\n")
}

fn bytes(count: f64) -> String {
    if count < 1e18 { format_bytes(count as u64) } else { format!("{:.1} EB", count / 1e18) }
}

fn about_memory(rows: &[Planned]) -> String {
    let parts: Vec<_> = rows.iter().filter_map(|it| Some(it.memory?.micro_batches)).collect();
    let has_stages = rows.iter().any(|it| it.stages > 1);
    match (parts.iter().min(), parts.iter().max()) {
        (Some(least), Some(most)) if has_stages => {
            let parts = if least == most { most.to_string() } else { format!("{least} to {most}") };
            format!("Memory is that of the fullest stage, with `data.micro_batches` at {parts}.")
        }
        (Some(1), Some(1)) => "Memory counts the activations of a whole batch.".into(),
        (Some(least), Some(most)) if least == most => {
            format!("Memory counts the activations of one of {most} micro-batches.")
        }
        (Some(least), Some(most)) => format!(
            "Memory counts the activations of one of {least} to {most} micro-batches, the fewest that fit."
        ),
        _ => "Memory leaves out activations.".into(),
    }
}

/// The card that is assumed only times the step, so its user must not take it to hold the model.
fn about_fit(row: &Planned) -> String {
    let is_checked = row.memory.is_some_and(|it| it.fits.is_some());
    row.assumed_accelerator.filter(|_| !is_checked).map_or_else(String::new, |card| {
        format!(" It may not fit one {card}: set `cluster.accelerator` or `memory` to check.")
    })
}
