//! `train`, `evolve`, `rl`, `league` and `resume`.

use manynode_base::Result;
use manynode_experiment::{Command, Destination, Request, SavedRun};

use crate::cli::args::{ResumeArgs, RunArgs};
use crate::cli::caller::Caller;
use crate::cli::summary;

pub(in crate::cli) fn start(command: Command, args: &RunArgs, caller: &Caller) -> Result<()> {
    let source = caller.source(&args.settings, command)?;
    let request = Request::new(command, source, caller.registry, caller.controls(args.stop_after));
    let destination = match args.out.clone() {
        None => Destination::Numbered,
        Some(folder) if args.overwrite => Destination::Replaced(folder),
        Some(folder) => Destination::New(folder),
    };
    summary::print(request.launch(destination)?, caller)
}

pub(in crate::cli) fn resume(args: &ResumeArgs, caller: &Caller) -> Result<()> {
    let mut run = SavedRun::open(&args.dir, caller.registry)?;
    for assignment in &args.set {
        run = run.set(assignment);
    }
    let shorthands = [
        ("device", &args.device),
        ("nodes", &args.nodes),
        ("steps", &args.steps),
        ("tokens", &args.tokens),
    ];
    for (key, value) in shorthands {
        if let Some(value) = value {
            run = run.set(&format!("{key}={value}"));
        }
    }
    summary::print(manynode_experiment::resume(&run, caller.controls(args.stop_after))?, caller)
}
