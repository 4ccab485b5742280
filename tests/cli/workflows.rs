//! `evolve`, `rl` and `league`.

use burn::tensor::Device;
use manynode::Weights;
use manynode_testkit::{Test, assert_close, tests};

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: each_command_resumes_repeats_and_reports,
        the_defaults_solve_the_quick_tasks,
        nsga2_exports_its_front,
        a_saved_policy_starts_another_run,
        a_policy_is_saved_without_its_critic,
        bad_settings_are_refused_before_any_work,
        a_build_without_mpi_refuses_to_run_copies,
        every_shell_has_completions,
    ]
}

fn each_command_resumes_repeats_and_reports(_: &Device) {
    let lines = [
        "evolve env=pendulum generations=5 population=10 optimizer.kind=cma-es model.hidden=4",
        "rl env=simple-spread env_steps=6400 --nodes 2 --strategy diloco strategy.sync_every=7 optimizer.critic.lr=0.01",
        "rl env=mountain-car env_steps=16384 model.shared=true precision=bf16",
        "league rounds=4 solver.kind=fictitious-play",
    ];
    for line in lines {
        let sandbox = Sandbox::new();
        let command = line.split(' ').next().unwrap();
        let summary = sandbox.json(&format!("{line} --out whole"));
        let keys = if command == "league" {
            &["nash_conv"][..]
        } else {
            &["eval_return", "env_steps", "env_steps_per_second", "bytes_sent", "sim_seconds"]
        };
        assert!(
            keys.iter().all(|key| summary[key].is_number()) && summary["status"] == "finished",
            "{summary}"
        );
        assert_eq!(
            sandbox.json(&format!("{line} --out parts --stop-after 2"))["status"],
            "stopped"
        );
        sandbox.assert_fails("resume parts seed=1", 2, &["`seed` has changed"]);
        sandbox.output("resume parts");
        sandbox.assert_same_run("whole", "parts");
        sandbox.output(&format!("{command} whole/config.toml --out again"));
        sandbox.assert_same_run("whole", "again");
        assert_eq!(sandbox.json("resume whole"), summary);
        sandbox.assert_fails("train whole/config.toml", 2, &[&format!("is \"{command}\"")]);
        assert_eq!(sandbox.json("report whole parts")[0]["seeds"], 1);

        let score = |summary: &serde_json::Value| summary[keys[0]].as_f64().unwrap();
        assert_close(line, &[score(&sandbox.json("eval whole"))], &[score(&summary)], 1e-6);
        let inspected = sandbox.json("inspect whole");
        assert_eq!(inspected["settings"]["command"], command);
        assert!(
            command == "league" || inspected["total_params"] == summary["params"],
            "{inspected}"
        );
    }
}

fn a_policy_is_saved_without_its_critic(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = "env=pendulum env_steps=256 ppo.horizon=16 ppo.epochs=1 model.hidden=4";
    let trained = sandbox.json(&format!("rl {settings} --out run"));
    sandbox.output("eval run --save-policy policy.safetensors");
    let policy = Weights::read(sandbox.path("policy.safetensors")).unwrap();
    let mut expected = Weights::read(sandbox.path("run/model.safetensors")).unwrap();
    expected.tensors.retain(|name, _| name.starts_with("policy.") || name == "log_deviation");
    assert!(policy.tensors == expected.tensors && policy.note == expected.note);
    sandbox.assert_fails("eval run --save-policy policy.safetensors", 2, &["exists already"]);
    sandbox.assert_fails("eval run model.activation=relu", 2, &["`model.activation` cannot be"]);

    sandbox.write("run/model.safetensors", sandbox.read("policy.safetensors"));
    assert_eq!(sandbox.json("eval run")["eval_return"], trained["eval_return"]);
}

fn the_defaults_solve_the_quick_tasks(_: &Device) {
    let sandbox = Sandbox::new();
    for (line, least) in [
        ("evolve", 475.0),
        ("evolve env=acrobot", -100.0),
        ("evolve env=mountain-car", 90.0),
        ("rl", 475.0),
        ("rl env=mountain-car", 90.0),
    ] {
        let summary = sandbox.json(line);
        assert!(summary["eval_return"].as_f64().unwrap() >= least, "{line}: {summary}");
    }
    assert!(sandbox.json("league")["nash_conv"].as_f64().unwrap() < 1e-6);
}

fn nsga2_exports_its_front(_: &Device) {
    let sandbox = Sandbox::new();
    let summary = sandbox.json("evolve env=pendulum optimizer.kind=nsga2 objectives=[return,effort] population=20 generations=10 model.hidden=3 --out run");
    let table = sandbox.text("run/pareto.csv");
    let rows: Vec<Vec<f64>> = table
        .lines()
        .skip(1)
        .map(|line| line.split(',').map(|cell| cell.parse().unwrap()).collect())
        .collect();
    assert!(
        table.starts_with("return,effort,param_0,") && rows.len() > 1 && rows[0].len() == 2 + 16,
        "{table}"
    );
    assert!(
        rows.windows(2).all(|pair| pair[0][0] <= pair[1][0] && pair[0][1] <= pair[1][1]),
        "more return must cost more effort"
    );
    assert!(
        summary["hypervolume"].as_f64().unwrap() > 0.0
            && sandbox.text("run/pareto.svg").contains("effort (less is better)")
    );
}

fn a_saved_policy_starts_another_run(_: &Device) {
    let sandbox = Sandbox::new();
    for (first, second) in [
        ("evolve normalize=true", "evolve normalize=true generations=1"),
        ("rl env_steps=40000", "rl env_steps=1024 optimizer.lr=0"),
    ] {
        sandbox.output(&format!("{first} --out first --overwrite"));
        let returns = ["", "model.init=first/model.safetensors"]
            .map(|init| sandbox.json(&format!("{second} {init}"))["eval_return"].as_f64().unwrap());
        assert!(returns[0] < 400.0 && returns[1] > 475.0, "{second}: {returns:?}");
    }
    sandbox.assert_fails(
        "rl model.init=first ppo.normalize_observations=true",
        2,
        &["`ppo.normalize_observations` to be false"],
    );
    sandbox.assert_fails(
        "rl model.init=first --out first --overwrite",
        2,
        &["--overwrite would delete it"],
    );
}

fn bad_settings_are_refused_before_any_work(_: &Device) {
    let sandbox = Sandbox::new();
    let cases = [
        ("evolve env=cart-pole", "did you mean `cartpole`"),
        ("evolve population=1", "`population` must be"),
        ("evolve generations=0", "`generations` must be"),
        ("evolve episodes=0", "`episodes` must be"),
        ("evolve --nodes 0", "`nodes` must be"),
        ("evolve optimizer.sigma=0", "`optimizer.sigma` must be"),
        ("evolve optimizer.kind=cma-es optimizer.lr=1", "`optimizer.lr` is not a setting"),
        ("evolve optimizer.kind=cma-es model.hidden=[128,128]", "sep-cma-es"),
        ("evolve objectives=[return,effort]", "NSGA-II"),
        ("evolve --strategy ddp", "`strategy` is not a setting"),
        ("rl env_steps=10", "`env_steps` must be at least the 1024"),
        ("rl ppo.minibatches=7", "a divisor"),
        ("rl ppo.gamma=2", "`ppo.gamma` must be"),
        ("rl --nodes 0", "`nodes` must be"),
        ("rl --nodes 2 --strategy diloco optimizer.state=sharded", "`optimizer.state`"),
        ("rl env=simple-spread model.shared=true", "central critic"),
        ("evolve optimizer.last_lr=nan", "`optimizer.last_lr` must be"),
        ("rl optimizer.critic.lr=-1", "`optimizer.critic.lr` must be"),
        ("rl model.shared=true optimizer.critic.lr=1", "`optimizer.critic` must be"),
        ("rl --strategy demo optimizer.critic.lr=1", "owns its update"),
        ("league game=leduc", "`game` must be one of kuhn"),
        ("league rounds=0", "`rounds` must be"),
        ("league oracle=learned env_steps=1", "`env_steps` must be"),
    ];
    cases.into_iter().for_each(|(line, expected)| sandbox.assert_fails(line, 2, &[expected]));
    assert!(!sandbox.path("runs").exists());
}

fn a_build_without_mpi_refuses_to_run_copies(_: &Device) {
    let sandbox = Sandbox::new();
    // With MPI, this is a launcher whose processes MPI does not join.
    let output = sandbox.command("train").env("SLURM_STEP_NUM_TASKS", "2").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    let expected = if cfg!(feature = "mpi") { "MPI joins 1" } else { "--features mpi" };
    assert!(
        output.status.code() == Some(2)
            && message.contains(expected)
            && !sandbox.path("runs").exists(),
        "{message}"
    );
}

fn every_shell_has_completions(_: &Device) {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        assert!(sandbox.output(&format!("completions {shell}")).contains("total-batch"));
    }
}
