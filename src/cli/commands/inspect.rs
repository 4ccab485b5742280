use manynode_base::settings::table::flatten;
use manynode_base::{Result, format_bytes};
use manynode_experiment::{Experiment, Inspection, SavedRun, TrainingFacts};

use crate::cli::args::InspectArgs;
use crate::cli::caller::Caller;
use crate::cli::output::{self, row};

pub(in crate::cli) fn run(args: &InspectArgs, caller: &Caller) -> Result<()> {
    let inspection = if args.dir.is_file() {
        Experiment::from_file(&args.dir, caller.registry)?.inspect()?
    } else {
        SavedRun::open(&args.dir, caller.registry)?.inspect()?
    };
    caller.result(&inspection, describe)
}

fn describe(inspection: &Inspection) -> String {
    let mut facts = match (inspection.total_params, &inspection.training) {
        (Some(params), Some(training)) => training_rows(params, training),
        (Some(params), None) => vec![row!["parameters", params]],
        (None, _) => Vec::new(),
    };
    let checkpoints = inspection.checkpoints.iter().map(|step| format!("step {step}"));
    facts.push(row!["checkpoints", list(checkpoints.collect())]);
    let settings = flatten(&inspection.settings).into_iter().map(|(key, value)| row![key, value]);
    format!("{}\n\n{}", output::table(facts, 2), output::table(settings, 2))
}

fn training_rows(params: usize, facts: &TrainingFacts) -> Vec<Vec<String>> {
    let TrainingFacts { trainable_params, train_examples, validation_examples, .. } = facts;
    let layers = facts.layers.iter().map(|(name, count)| format!("{count} {name}"));
    let per_node = format_bytes(facts.memory_per_node_bytes);
    let in_all = format_bytes(facts.memory_bytes);
    let arrangement = facts.arrangement.as_ref().map(ToString::to_string);
    vec![
        row!["parameters", format!("{params}, of which {trainable_params} are trainable")],
        row!["layers", list(layers.collect())],
        row![
            "examples",
            format!("{train_examples} for training, {validation_examples} for validation")
        ],
        row!["memory", format!("{per_node} per node, {in_all} in all, without activations")],
        row!["here", arrangement.or_else(|| facts.refusal.clone()).unwrap_or_default()],
    ]
}

fn list(items: Vec<String>) -> String {
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
