//! The command line: arguments in, an exit status out, and never a panic.

mod args;
mod commands;
mod config;
mod job;
mod output;
mod progress;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use manynode::{Ranks, Result};
use manynode_engine::world;

use self::args::{Args, Command};
use self::commands::runs::Launch;
use self::commands::{
    average, bench, check, compare, devices, eval, evolve, inspect, league, plan, report, rl, runs,
    sample, train,
};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const INTERRUPTED: u8 = 130;

pub(crate) fn main() -> ExitCode {
    let Args { command, json } = Args::parse();
    std::panic::set_hook(Box::new(|panic| {
        let cause = panic.payload_as_str().unwrap_or("no message");
        output::alarm(format!("error: an internal failure ended the run: {cause}"));
        // The panic may be on a device's thread, for which the main one would wait forever.
        std::process::exit(FAILED.into());
    }));
    // With this thread in the pool, no kernel starts by waking another. Without, all still works.
    let _ = rayon::ThreadPoolBuilder::new().use_current_thread().build_global();

    let (result, ranks) = match Ranks::join() {
        Ok(ranks) => (run(command, json), Some(ranks)),
        Err(error) => (Err(error), None),
    };
    let Err(error) = result else {
        ranks.into_iter().for_each(Ranks::finish);
        return if progress::is_interrupted() { INTERRUPTED.into() } else { ExitCode::SUCCESS };
    };
    let status = if error.is_bad_input() { BAD_INPUT } else { FAILED };
    match world::rank() {
        0 => output::alarm(format!("error: {error}")),
        rank => {
            // If all ranks have this error, rank 0 says so and ends the others in the meantime.
            std::thread::sleep(std::time::Duration::from_secs(3));
            output::alarm(format!("error on rank {rank}: {error}"));
        }
    }
    ranks.into_iter().for_each(|ranks| ranks.abort(status));
    status.into()
}

fn run(command: Command, json: bool) -> Result<()> {
    if !matches!(
        command,
        Command::Train(_) | Command::Resume(_) | Command::Evolve(_) | Command::Rl(_)
    ) {
        world::require_alone(
            "manynode",
            "only its commands `train`, `evolve`, `rl` and `resume` have work to share out",
        )?;
    }
    match command {
        Command::Train(args) => train::run(Launch::new(&args, "steps")?, json),
        Command::Evolve(args) => evolve::run(Launch::new(&args, "generations")?, json),
        Command::Rl(args) => rl::run(Launch::new(&args, "env_steps")?, json),
        Command::League(args) => league::run(Launch::new(&args, "rounds")?, json),
        Command::Resume(args) => runs::resume(&args, json),
        Command::Compare(args) => compare::run(&args, json),
        Command::Report(args) => report::run(&args, json),
        Command::Plan(args) => plan::run(&args, json),
        Command::Eval(args) => eval::run(&args, json),
        Command::Sample(args) => sample::run(&args, json),
        Command::Inspect(args) => inspect::run(&args, json),
        Command::Average(args) => average::run(&args, json),
        Command::Devices => devices::run(json),
        Command::Check(args) => check::run(&args, json),
        Command::Bench(args) => bench::run(&args, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "manynode", &mut script);
            output::result(&String::from_utf8_lossy(&script), false, |script| {
                script.trim_end().into()
            })
        }
    }
}
