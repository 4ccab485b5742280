//! The library against the command, and a command line with a strategy of one's own.

use std::process::{Command, ExitCode, Output};

use assert_cmd::assert::OutputAssertExt;
use burn::tensor::Device;
use manynode::{Collectives, Communication, Comparison, Experiment, Fleet, Registry, Result};
use manynode_testkit::{Test, tests};
use serde_json::Value;

use crate::sandbox::Sandbox;

#[path = "../../examples/own_command.rs"]
mod own_command;

/// With this variable set, the test binary is a command line with the strategy that it names.
const AS_OWN_COMMAND: &str = "MANYNODE_TEST_AS_OWN_COMMAND";

manynode::settings! {
    /// Takes it for granted that rows have values, as they do in training.
    struct Unwrapping {
        /// The steps between two looks at the weights.
        every: u64 = 1;
    }
}

impl Communication for Unwrapping {
    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.every)
    }

    fn communicate(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
        fleet.params.to_vec().unwrap();
        Ok(())
    }
}

/// Runs that command line, if the test binary has been started as one.
pub(crate) fn main_if_asked() -> Option<ExitCode> {
    if std::env::var(AS_OWN_COMMAND).ok()? == "elastic" {
        return Some(own_command::main());
    }
    let registry = Registry::default().strategy("unwrapping", Unwrapping::default());
    Some(manynode::cli::main_with(registry))
}

fn run_with(strategy: &str, sandbox: &Sandbox, line: &str) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(sandbox.command(line).get_args()).env(AS_OWN_COMMAND, strategy);
    command.current_dir(sandbox.path("")).output().unwrap()
}

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: an_experiment_gives_the_files_of_the_command,
        a_comparison_gives_the_files_of_the_command,
        an_own_strategy_has_every_command,
        an_own_strategy_that_unwraps_values_trains_a_model_whose_memory_is_measured,
    ]
}

fn an_experiment_gives_the_files_of_the_command(_: &Device) {
    let runs = [
        ("train", "steps = 25\nmodel.dropout = 0.1\nstrategy.compression.kind = 'int4'"),
        ("league", "command = 'league'\nrounds = 2"),
    ];
    for (command, settings) in runs {
        let sandbox = Sandbox::new();
        let text = format!("device = 'cpu'\n{settings}");
        sandbox.write("run.toml", &text);
        let printed = sandbox.json(&format!("{command} run.toml --out command"));
        let summary =
            Experiment::from_toml(&text).unwrap().run_in(sandbox.path("library")).unwrap();
        sandbox.assert_same_run("command", "library");
        assert_eq!(sandbox.text("command/config.toml"), sandbox.text("library/config.toml"));
        assert_eq!(summary.val_loss, printed["val_loss"].as_f64());
        assert_eq!(
            summary.metrics.get("nash_conv").copied().flatten(),
            printed["nash_conv"].as_f64()
        );
    }
}

fn a_comparison_gives_the_files_of_the_command(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output("compare --strategies ddp,fedavg --steps 6 --out command");
    let experiment = Experiment::from_toml("device = 'cpu'\nsteps = 6").unwrap();
    let comparison = Comparison::new(experiment).strategies(["ddp", "fedavg"]);
    assert!(comparison.run_in(sandbox.path("library")).unwrap().is_complete);
    sandbox.assert_same_run("command/ddp/seed-0", "library/ddp/seed-0");
    sandbox.assert_same_run("command/fedavg/seed-0", "library/fedavg/seed-0");
}

fn an_own_strategy_has_every_command(_: &Device) {
    let sandbox = Sandbox::new();
    let own = |line: &str| run_with("elastic", &sandbox, line);
    let json = |line: &str| -> Value {
        serde_json::from_slice(
            &own(&format!("{line} --json")).assert().success().get_output().stdout,
        )
        .unwrap()
    };
    let settings = "--steps 12 strategy.sync_every=4 strategy.pull=0.9";
    let compared = json(&format!("compare --strategies elastic,diloco {settings} --out all"));
    assert_eq!(compared[0]["strategy"], "elastic");

    json(&format!("train --strategy elastic {settings} eval.every=2 --out parts --stop-after 5"));
    let refusal = own("resume parts strategy.pull=0.8");
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("`strategy.pull` has changed"));
    json("resume parts");
    sandbox.assert_same_run("all/elastic/seed-0", "parts");
    assert!(sandbox.text("parts/config.toml").contains("pull = 0.9"));

    let planned = json(&format!("plan --strategy elastic {settings}"));
    for key in ["bytes_sent", "sim_seconds"] {
        assert_eq!(planned[0][key].as_f64(), compared[0][key].as_f64(), "{key}");
    }
    let refusal = own("train --strategy elastic strategy.pull=2");
    assert_eq!(refusal.status.code(), Some(2));
    assert!(
        String::from_utf8_lossy(&refusal.stderr).contains("`strategy.pull` must be from 0 to 1")
    );
}

fn an_own_strategy_that_unwraps_values_trains_a_model_whose_memory_is_measured(_: &Device) {
    let line = "train --strategy unwrapping --steps 1 --nodes 16 model.hidden=[1024]";
    run_with("unwrapping", &Sandbox::new(), line).assert().success();
}
