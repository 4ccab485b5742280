//! The command line: arguments in, an exit status out, and never a panic.

mod args;
mod commands;
mod config;
mod folder;
mod job;
mod output;
mod progress;

use std::process::ExitCode;

use clap::Parser;

use self::args::{Args, Command};
use self::commands::{average, bench, compare, devices, eval, inspect, sample, train};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const INTERRUPTED: u8 = 130;

pub(crate) fn main() -> ExitCode {
    let Args { command, json } = Args::parse();
    std::panic::set_hook(Box::new(|panic| {
        let cause = panic.payload_as_str().unwrap_or("no message");
        output::note(format!("error: an internal failure ended the run: {cause}"));
        // The panic may be on a device's thread, for which the main one would wait forever.
        std::process::exit(FAILED.into());
    }));
    // With this thread in the pool, no kernel starts by waking another. Without, all still works.
    let _ = rayon::ThreadPoolBuilder::new().use_current_thread().build_global();

    let result = match command {
        Command::Train(args) => train::train(&args, json),
        Command::Compare(args) => compare::run(&args, json),
        Command::Resume(args) => train::resume(&args, json),
        Command::Eval(args) => eval::run(&args, json),
        Command::Sample(args) => sample::run(&args, json),
        Command::Inspect(args) => inspect::run(&args, json),
        Command::Average(args) => average::run(&args, json),
        Command::Devices => devices::run(json),
        Command::Bench(args) => bench::run(&args, json),
    };
    match result {
        Ok(()) if progress::is_interrupted() => INTERRUPTED.into(),
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format!("error: {error}"));
            if error.is_bad_input() { BAD_INPUT } else { FAILED }.into()
        }
    }
}
