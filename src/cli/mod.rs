//! The command line: arguments in, an exit status out, and never a panic.

mod args;
mod call;
mod caller;
mod commands;
mod output;
mod progress;
mod summary;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use manynode_base::Result;
use manynode_experiment::{Command as Kind, Registry, job};
use manynode_train::World;
use manynode_train::world::Ranks;

use self::args::{Args, Command};
pub use self::call::Call;
use self::caller::Caller;
pub use self::caller::Reply;
use self::commands::{
    advise, average, bench, calibrate, check, compare, devices, eval, export, forecast, inspect,
    plan, report, run, sample, tune,
};
use self::progress::INTERRUPTED_STATUS;

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

/// The whole command line, with the strategies, models and data of `registry`.
///
/// Call it as all of `main`. It takes over the process: it reads its arguments, joins its MPI ranks, and
/// turns interrupts and panics into exit statuses.
pub fn main_with(registry: Registry) -> ExitCode {
    exit_status_of(std::env::args_os().collect(), &registry).into()
}

/// The same for a program that an interpreter has started, and whose own `arguments` therefore begin later.
pub fn exit_status_of(arguments: Vec<OsString>, registry: &Registry) -> u8 {
    output::name_program(arguments.first());
    let Args { command, json } = Args::parse_from(arguments);
    let caller = Caller::terminal(registry, json);
    manynode::listen(progress::Terminal);
    manynode_train::device::silence_display_probe();
    std::panic::set_hook(Box::new(|panic| {
        if manynode_train::panics::is_catching_panics() {
            return;
        }
        let cause = panic.payload_as_str().unwrap_or("no message");
        output::alarm(format!("error: an internal failure ended the run: {cause}"));
        // The panic may be on a device's thread, for which the main one would wait forever.
        std::process::exit(FAILED.into());
    }));
    // With this thread in the pool, no kernel starts by waking another. Without, all still works.
    let _ = rayon::ThreadPoolBuilder::new().use_current_thread().build_global();

    let (result, ranks) = match Ranks::join() {
        Ok(ranks) => (dispatch(command, &caller), Some(ranks)),
        Err(error) => (Err(error), None),
    };
    let Err(error) = result else {
        if let Some(ranks) = ranks {
            ranks.finish();
        }
        return if progress::is_interrupted() { INTERRUPTED_STATUS } else { 0 };
    };
    let status = if error.is_bad_input() { BAD_INPUT } else { FAILED };
    match World::of_process().rank() {
        0 => output::alarm(format!("error: {error}")),
        rank => {
            // If all ranks have this error, rank 0 says so and ends the others in the meantime.
            std::thread::sleep(std::time::Duration::from_secs(3));
            output::alarm(format!("error on rank {rank}: {error}"));
        }
    }
    if let Some(ranks) = ranks {
        ranks.abort(status);
    }
    status
}

fn dispatch(command: Command, caller: &Caller) -> Result<()> {
    if !matches!(
        command,
        Command::Train(_) | Command::Resume(_) | Command::Evolve(_) | Command::Rl(_)
    ) {
        World::of_process().require_alone(
            "manynode",
            "only its commands `train`, `evolve`, `rl` and `resume` have work to share out",
        )?;
    }
    match command {
        Command::Train(args) => run::start(Kind::Train, &args, caller),
        Command::Evolve(args) => run::start(Kind::Evolve, &args, caller),
        Command::Rl(args) => run::start(Kind::Rl, &args, caller),
        Command::League(args) => run::start(Kind::League, &args, caller),
        Command::Resume(args) => run::resume(&args, caller),
        Command::Compare(args) => compare::run(&args, caller),
        Command::Tune(args) => tune::run(&args, caller),
        Command::Report(args) => report::run(&args, caller),
        Command::Plan(args) => plan::run(&args, caller),
        Command::Forecast(args) => forecast::run(&args, caller),
        Command::Advise(args) => advise::run(&args, caller),
        Command::Calibrate(args) => calibrate::run(&args, caller),
        Command::Eval(args) => eval::run(&args, caller),
        Command::Sample(args) => sample::run(&args, caller),
        Command::Export(args) => export::run(&args, caller),
        Command::Inspect(args) => inspect::run(&args, caller),
        Command::Average(args) => average::run(&args, caller),
        Command::Devices => devices::run(caller),
        Command::Check(args) => check::run(&args, caller),
        Command::Bench(args) => bench::run(&args, caller),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), output::program(), &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}
