use manynode::{Result, Summary};
use manynode_engine::settings::table::{merge, nest};
use manynode_runs::{AnyRun, RunWriter};

use super::runs::{Launch, closing_rows, name_last_checkpoint};
use crate::cli::config::{Config, Registry};
use crate::cli::job::Job;
use crate::cli::output::{self, row};

pub(in crate::cli) fn run(launch: Launch, json: bool) -> Result<()> {
    let config = Config::new(&launch.source, &Registry::default())?;
    launch.require_room(&config)?;
    let job = Job::load(&config)?;
    let mut run =
        if launch.has_checkpoint() { job.start(&config, None)? } else { job.start_anew(&config)? };
    let (writer, checkpoints) =
        launch.file(config.strategy_name, &config, &job.device_info.name)?;
    let folder = writer.folder.clone();
    let trained = for_training(writer, &job, &config, &*run).train(&mut *run, checkpoints, &mut []);
    let summary = trained.inspect_err(|_| name_last_checkpoint(&folder))?;
    warn(&summary, &config);
    output::result(&summary, json, describe)
}

/// Adds what is known only once the data has been read and the run set up.
pub(super) fn for_training(
    mut writer: RunWriter,
    job: &Job,
    config: &Config,
    run: &dyn AnyRun,
) -> RunWriter {
    merge(&mut writer.settings, nest("data.micro_batches", (run.micro_batches() as i64).into()));
    writer.identity.settings.insert("data.micro_batches".into(), run.micro_batches().to_string());
    writer
        .identity
        .settings
        .insert("checksum of the data".into(), format!("{:08x}", job.data.checksum));
    writer.identity.description = run.describe();
    RunWriter { model_note: serde_json::to_string(&job.note(config)).ok(), ..writer }
}

pub(super) fn warn(summary: &Summary, config: &Config) {
    if summary.skipped_steps > 0 && config.trainer.skip_non_finite {
        output::note(format!(
            "warning: {} of {} steps were not finite, and were skipped",
            summary.skipped_steps, summary.steps
        ));
    }
    if summary.val_loss.is_some_and(|loss| !loss.is_finite()) {
        output::note("warning: the validation loss is NaN or infinite");
    }
}

fn describe(summary: &Summary) -> String {
    let Summary { strategy, nodes, steps, params, device, skipped_steps, .. } = summary;
    let mut rows = vec![
        row!["run", format!("{strategy} on {nodes} nodes, {params} parameters, {device}")],
        row!["steps", steps],
        row!["training loss", output::loss(summary.train_loss)],
        row!["validation loss", output::loss(summary.val_loss)],
        row!["accuracy", output::percent(summary.val_accuracy)],
    ];
    rows.extend((*skipped_steps > 0).then(|| row!["skipped steps", skipped_steps]));
    rows.extend(summary.staleness.map(|staleness| row!["staleness", format!("{staleness:.2}")]));
    output::table(rows.into_iter().chain(closing_rows(&serde_json::json!(summary))), 2)
}
