//! `train`, `evolve`, `rl`, `league` and `resume`.

use manynode_base::Result;
use manynode_experiment::{Command, Destination, Registry, Request, SavedRun};

use crate::cli::args::{ResumeArgs, RunArgs};
use crate::cli::{progress, summary};

pub(in crate::cli) fn start(
    command: Command,
    args: &RunArgs,
    registry: &Registry,
    json: bool,
) -> Result<()> {
    let source = args.settings.source(command)?;
    let request = Request::new(command, source, registry, progress::controls(args.stop_after));
    let destination = match args.out.clone() {
        None => Destination::Numbered,
        Some(folder) if args.overwrite => Destination::Replaced(folder),
        Some(folder) => Destination::New(folder),
    };
    summary::print(request.launch(destination)?, json)
}

pub(in crate::cli) fn resume(args: &ResumeArgs, registry: &Registry, json: bool) -> Result<()> {
    let mut run = SavedRun::open(&args.dir, registry)?;
    for assignment in &args.set {
        run = run.set(assignment);
    }
    for (key, value) in [("device", &args.device), ("steps", &args.steps), ("tokens", &args.tokens)]
    {
        if let Some(value) = value {
            run = run.set(&format!("{key}={value}"));
        }
    }
    summary::print(manynode_experiment::resume(&run, progress::controls(args.stop_after))?, json)
}
