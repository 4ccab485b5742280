use manynode_base::Result;
use manynode_experiment::{Registry, SavedRun, Scores};

use crate::cli::args::EvalArgs;
use crate::cli::output::{self, row};

pub(in crate::cli) fn run(args: &EvalArgs, registry: &Registry, json: bool) -> Result<()> {
    let mut run = SavedRun::open(&args.dir, registry)?;
    for assignment in &args.set {
        run = run.set(assignment);
    }
    let run = run.set(&format!("device={}", args.device));
    let scores = run.evaluate()?;
    if let Some(file) = &args.save_policy {
        run.save_policy(file)?;
        output::note(format!("wrote {}", file.display()));
    }
    output::result(&scores, json, describe)
}

fn describe(scores: &Scores) -> String {
    let rows = match *scores {
        Scores::Training {
            examples, val_loss, val_accuracy, client_accuracy, ref metrics, ..
        } => {
            let mut rows = vec![
                row!["examples", examples],
                row!["validation loss", output::loss(val_loss)],
                row!["accuracy", output::percent(val_accuracy)],
            ];
            rows.extend(client_accuracy.map(output::client_accuracy));
            rows.extend(
                metrics.iter().filter_map(|(name, &loss)| output::source_loss(name, Some(loss))),
            );
            rows
        }
        Scores::Policy { episodes, eval_return, .. } => {
            vec![row!["return", format!("{eval_return:.1} over {episodes} fresh episodes")]]
        }
        Scores::League { nash_conv, value, .. } => vec![
            row!["NashConv", output::loss(Some(nash_conv))],
            row!["value to seat 0", output::loss(Some(value))],
        ],
        ref other => vec![row![format!("{other:?}")]],
    };
    output::table(rows, 2)
}
