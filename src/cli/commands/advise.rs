use std::time::Duration;

use manynode_base::{Result, listener};
use manynode_experiment::{Command, Request};
use manynode_search::{Advisor, advise};

use crate::cli::args::AdviseArgs;
use crate::cli::caller::Caller;

pub(in crate::cli) fn run(args: &AdviseArgs, caller: &Caller) -> Result<()> {
    let source = caller.source(&args.settings, Command::Train)?;
    let request = Request::new(Command::Train, source, caller.registry, caller.controls(None));
    let budget = Duration::try_from_secs_f64(args.budget).unwrap_or(Duration::MAX);
    let advisor = Advisor::new(request.into_experiment(), budget)
        .strategies(&args.strategies)
        .params(args.params);
    let advice = advise(&advisor, args.out.as_deref())?;
    caller.wrote(&advice.page);
    listener::status(format!(
        "wrote {}, with advice.html and {} configurations; the same command refines the answer",
        advice.folder.display(),
        advice.ranking.len()
    ));
    if caller.json {
        advice.verdict().iter().chain(&advice.remarks).for_each(listener::status);
    }
    caller.result(&advice.ranking, |_| advice.to_string())
}
