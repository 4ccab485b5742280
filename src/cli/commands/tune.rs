use manynode_base::settings::table::plain;
use manynode_base::{Error, Result, listener};
use manynode_experiment::{Command, Request};
use manynode_search::{Tuned, TunedStrategy, Tuning, tune};

use crate::cli::args::TuneArgs;
use crate::cli::caller::Caller;
use crate::cli::output::{duration, loss, row, table};

pub(in crate::cli) fn run(args: &TuneArgs, caller: &Caller) -> Result<()> {
    let Tuned { strategies, report, folder, is_complete, .. } =
        tune(&tuning(args, caller)?, args.out.as_deref())?;
    caller.wrote(&folder.join("report.html"));
    let folder = folder.display();
    if !is_complete {
        listener::status(format!(
            "wrote {folder}; the same command without --overwrite continues the search"
        ));
        return Ok(());
    }
    let Some(report) = report else {
        caller.result(&strategies, |rows| searches(rows, args))?;
        return Err(Error::Contract(format!("no trial has a result; see {folder}/trials.csv")));
    };
    listener::status(format!(
        "wrote {folder}, with report.html and a configuration for each strategy"
    ));
    caller.result(&strategies, |rows| format!("{report}\n\n{}", searches(rows, args)))?;
    if strategies.iter().all(|row| row.val_loss.is_none()) {
        return Err(Error::Contract("every confirming run failed".into()));
    }
    Ok(())
}

fn tuning(args: &TuneArgs, caller: &Caller) -> Result<Tuning> {
    let source = caller.source(&args.settings, Command::Train)?;
    let request = Request::new(Command::Train, source, caller.registry, caller.controls(None));
    let tuning = Tuning::new(request.into_experiment())
        .strategies(&args.strategies)
        .trials(args.trials)
        .seeds(args.seeds)
        .target_loss(args.target_loss)
        .time_budget(args.time_budget)
        .byte_budget(args.byte_budget)
        .overwrite(args.overwrite);
    Ok(args.range.iter().fold(tuning, |tuning, range| tuning.range(range)))
}

/// What each search has found, and how.
fn searches(strategies: &[TunedStrategy], args: &TuneArgs) -> String {
    let result = |value: Option<f64>, seconds: Option<f64>| match seconds {
        Some(seconds) if args.target_loss.is_some() => {
            format!("{} at {}", loss(value), duration(seconds))
        }
        _ => loss(value),
    };
    let header = row![
        "strategy",
        "best settings",
        "trials",
        "stopped",
        "diverged",
        "first trial",
        "best trial"
    ];
    let line = |it: &TunedStrategy| {
        let settings: Vec<_> =
            it.settings.iter().map(|(key, it)| format!("{key}={}", plain(it))).collect();
        row![
            it.strategy,
            if it.config.is_some() { settings.join(" ") } else { format!("[{}]", it.status) },
            it.trials,
            it.stopped_early,
            it.diverged,
            result(it.first_trial_val_loss, it.first_trial_seconds),
            result(it.best_trial_val_loss, it.best_trial_seconds)
        ]
    };
    table([header].into_iter().chain(strategies.iter().map(line)), 2)
}
