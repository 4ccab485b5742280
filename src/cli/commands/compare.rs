use manynode_base::{Error, Result, listener};
use manynode_experiment::{Command, Request};
use manynode_search::{Compared, Comparison, compare};

use crate::cli::args::CompareArgs;
use crate::cli::caller::Caller;

pub(in crate::cli) fn run(args: &CompareArgs, caller: &Caller) -> Result<()> {
    let Compared { runs, report, page, is_complete, .. } =
        compare(&comparison(args, caller)?, args.run.out.as_deref())?;
    let advice = if is_complete {
        ""
    } else {
        "; the same command without --overwrite continues the comparison"
    };
    caller.wrote(&page);
    listener::status(format!("wrote {}{advice}", page.display()));
    caller.result(&runs, |_| report.to_string())?;
    if runs.iter().all(|run| run.summary.error.is_some()) {
        return Err(Error::Contract("every run failed".into()));
    }
    Ok(())
}

fn comparison(args: &CompareArgs, caller: &Caller) -> Result<Comparison> {
    let source = caller.source(&args.run.settings, Command::Train)?;
    let controls = caller.controls(args.run.stop_after);
    let request = Request::new(Command::Train, source, caller.registry, controls);
    let comparison = Comparison::new(request.into_experiment())
        .strategies(&args.strategies)
        .seeds(args.seeds)
        .total_batch(args.total_batch)
        .target_loss(args.target.target_loss)
        .overwrite(args.run.overwrite);
    Ok(args.sweep.iter().fold(comparison, |comparison, values| comparison.sweep(values)))
}
