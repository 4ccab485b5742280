use manynode_base::{Error, Result};
use manynode_experiment::{Command, Registry, Request};
use manynode_search::{Compared, Comparison, compare};

use crate::cli::args::CompareArgs;
use crate::cli::{output, progress};

pub(in crate::cli) fn run(args: &CompareArgs, registry: &Registry, json: bool) -> Result<()> {
    let Compared { runs, report, page, is_complete, .. } =
        compare(&comparison(args, registry)?, args.run.out.as_deref())?;
    let advice = if is_complete {
        ""
    } else {
        "; the same command without --overwrite continues the comparison"
    };
    output::note(format!("wrote {}{advice}", page.display()));
    output::result(&runs, json, |_| report.to_string())?;
    if runs.iter().all(|run| run.summary.error.is_some()) {
        return Err(Error::Contract("every run failed".into()));
    }
    Ok(())
}

fn comparison(args: &CompareArgs, registry: &Registry) -> Result<Comparison> {
    let source = args.run.settings.source(Command::Train)?;
    let controls = progress::controls(args.run.stop_after);
    let comparison =
        Comparison::new(Request::new(Command::Train, source, registry, controls).into_experiment())
            .strategies(&args.strategies)
            .seeds(args.seeds)
            .total_batch(args.total_batch)
            .target_loss(args.target.target_loss)
            .overwrite(args.run.overwrite);
    Ok(args.sweep.iter().fold(comparison, |comparison, values| comparison.sweep(values)))
}
