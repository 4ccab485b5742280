use std::collections::BTreeMap;

use manynode::Result;
use manynode_engine::settings::table::flatten;
use manynode_engine::{Footprint, format_bytes};
use manynode_report::Folder;
use serde::Serialize;

use crate::cli::args::InspectArgs;
use crate::cli::config::{Config, Registry, Source};
use crate::cli::job::Job;
use crate::cli::output::{self, row};

#[derive(Serialize)]
struct Description {
    settings: toml::Table,
    /// With running statistics.
    total_params: usize,
    trainable_params: usize,
    layers: BTreeMap<String, usize>,
    train_examples: usize,
    validation_examples: usize,
    /// Weights, gradients and optimizer state.
    memory_per_node_bytes: u64,
    memory_bytes: u64,
    checkpoints: Vec<u64>,
}

pub(in crate::cli) fn run(args: &InspectArgs, json: bool) -> Result<()> {
    let folder = (!args.dir.is_file()).then(|| Folder::of_run(&args.dir)).transpose()?;
    let source = match &folder {
        Some(folder) => Source::of_run(folder, &[])?,
        None => Source::new(Some(&args.dir), &[])?,
    };
    let mut config = Config::new(&source, &Registry::default())?;
    config.device = "cpu".into();
    let job = Job::load(&config)?;
    let (nodes, placement, strategy) =
        (config.trainer.nodes, config.trainer.optimizer_state, config.strategy.clone());
    let optimizer = config.optimizer.clone();
    let run = job.start(&config.for_one_node(), None)?;
    let (weights, layers) = (run.weights()?, run.layers()?);
    let footprint = Footprint::of_layout(nodes, &run.layout(), &optimizer, placement, &strategy);
    let description = Description {
        settings: config.resolved,
        total_params: weights.tensors.values().map(|tensor| tensor.num_elements()).sum(),
        trainable_params: run.params(),
        layers,
        train_examples: job.data.train_examples,
        validation_examples: job.data.validation_examples,
        memory_per_node_bytes: footprint.bytes_per_node(),
        memory_bytes: footprint.bytes(),
        checkpoints: folder.map(|folder| folder.checkpoint_steps()).unwrap_or_default(),
    };
    output::result(&description, json, describe)
}

fn describe(it: &Description) -> String {
    let list = |items: Vec<String>| if items.is_empty() { "none".into() } else { items.join(", ") };
    let facts = [
        row![
            "parameters",
            format!("{}, of which {} are trainable", it.total_params, it.trainable_params)
        ],
        row![
            "layers",
            list(it.layers.iter().map(|(name, count)| format!("{count} {name}")).collect())
        ],
        row![
            "examples",
            format!(
                "{} for training, {} for validation",
                it.train_examples, it.validation_examples
            )
        ],
        row![
            "memory",
            format!(
                "{} per node, {} in all, without activations",
                format_bytes(it.memory_per_node_bytes),
                format_bytes(it.memory_bytes)
            )
        ],
        row![
            "checkpoints",
            list(it.checkpoints.iter().map(|step| format!("step {step}")).collect())
        ],
    ];
    let settings = flatten(&it.settings).into_iter().map(|(key, value)| row![key, value]);
    format!("{}\n\n{}", output::table(facts, 2), output::table(settings, 2))
}
