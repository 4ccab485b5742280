use manynode::{Error, Result};
use manynode_engine::settings::table::lookup;
use manynode_report::Folder;
use serde::Serialize;

use crate::cli::args::EvalArgs;
use crate::cli::config::{Config, Registry, Source};
use crate::cli::job::{Job, ModelNote};
use crate::cli::output::{self, row};

#[derive(Serialize)]
struct Scores {
    examples: usize,
    val_loss: Option<f64>,
    val_accuracy: Option<f64>,
}

pub(in crate::cli) fn run(args: &EvalArgs, json: bool) -> Result<()> {
    let folder = Folder::of_run(&args.dir)?;
    let path = folder.existing_model()?;
    let source =
        Source::new(Some(&folder.config()), &args.set)?.with(&format!("device={}", args.device))?;
    let config = Config::new(&source, &Registry::default())?;
    let trained = Config::new(&Source::new(Some(&folder.config()), &[])?, &Registry::default())?;
    let [held_out, asked] = [&trained, &config]
        .map(|it| lookup(&it.resolved, "data.validation").and_then(|it| it.as_float()));
    if asked.is_some() && asked != held_out {
        return Err(Error::setting(
            "data.validation",
            "can be changed only to a file: another fraction would score training rows",
        ));
    }
    let mut job = Job::load(&config)?;
    if job.data.validation_examples == 0 {
        return Err(Error::setting(
            "data.validation",
            "is 0, so there is nothing to evaluate on; give a file with --set",
        ));
    }
    let weights = job.read_weights(&path, &config)?;
    if let Some(note) = ModelNote::of(&weights) {
        job.data
            .standardise_as(&note.data, &job.device)
            .map_err(|problem| Error::input(&path, problem))?;
    }
    let evaluation = job.start(&config.for_one_node(), Some(weights))?.evaluate()?;
    let scores = Scores {
        examples: job.data.validation_examples,
        val_loss: evaluation.val_loss,
        val_accuracy: evaluation.val_accuracy,
    };
    output::result(&scores, json, |scores| {
        let rows = [
            row!["examples", scores.examples],
            row!["validation loss", output::loss(scores.val_loss)],
            row!["accuracy", output::percent(scores.val_accuracy)],
        ];
        output::table(rows, 2)
    })
}
