use manynode_base::{Result, listener};
use manynode_experiment::{LanguageModel, SavedRun, Scores, Source, evaluate};
use manynode_models::ChoiceScores;
use serde::Serialize;

use crate::cli::args::EvalArgs;
use crate::cli::caller::Caller;
use crate::cli::output::{self, row};

/// All that was asked for.
#[derive(Serialize)]
struct Scored {
    #[serde(flatten)]
    scores: Option<Scores>,
    #[serde(flatten)]
    choices: Option<ChoiceScores>,
}

pub(in crate::cli) fn run(args: &EvalArgs, caller: &Caller) -> Result<()> {
    let on_device = format!("device={}", args.device);
    let settings = Vec::from_iter(args.set.iter().chain([&on_device]).map(String::as_str));
    let wants_loss = args.choices.is_none() || Source::new(None, &args.set)?.has("data.validation");
    let scores = wants_loss.then(|| evaluate(&args.dir, &settings, caller.registry)).transpose()?;
    let choices = match &args.choices {
        Some(file) => {
            // The questions are all its data, and a reader of tokens would not know these keys.
            let is_of_reader = |setting: &str| {
                wants_loss && setting.starts_with("data.") && !setting.starts_with("data.tokenizer")
            };
            let of_model = Vec::from_iter(settings.iter().copied().filter(|it| !is_of_reader(it)));
            Some(LanguageModel::open(&args.dir, &of_model, caller.registry)?.score_choices(file)?)
        }
        None => None,
    };
    if let Some(file) = &args.save_policy {
        SavedRun::open(&args.dir, caller.registry)?.save_policy(file)?;
        listener::status(format!("wrote {}", file.display()));
    }
    caller.result(&Scored { scores, choices }, |Scored { scores, choices }| {
        let rows = scores.iter().flat_map(score_rows).chain(choices.iter().flat_map(choice_rows));
        output::table(rows, 2)
    })
}

fn choice_rows(scores: &ChoiceScores) -> Vec<Vec<String>> {
    let rows = scores.figures().map(|(column, value)| output::further_figure(column, Some(value)));
    [row!["questions", scores.questions]].into_iter().chain(rows.into_iter().flatten()).collect()
}

fn score_rows(scores: &Scores) -> Vec<Vec<String>> {
    match *scores {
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
                metrics.iter().filter_map(|(name, &loss)| output::further_figure(name, Some(loss))),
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
    }
}
