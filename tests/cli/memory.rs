//! Commands under a real cap on memory, which `ulimit` sets.

use std::process::Command;

use burn::tensor::{Device, TensorData};
use manynode::Weights;
use manynode_testkit::{Test, tests};

use crate::sandbox::{Sandbox, TINY_GPT, gzip};

pub(crate) fn tests() -> Vec<Test> {
    if !cfg!(target_os = "linux") {
        return Vec::new();
    }
    tests![
        Cpu: training_fits_under_the_lowest_cap_that_it_accepts,
        so_does_resuming_under_a_cap_on_address_space,
        rl_fits_or_names_its_own_settings,
        evolution_fits_or_is_refused,
        large_files_are_read_or_refused_by_name,
        the_benchmark_of_a_kernel_fits_or_is_refused,
    ]
}

/// The flags of `ulimit` for the memory that a process can write to, and for its address space.
const DATA: &str = "-d";
const ADDRESS_SPACE: &str = "-v";

/// Raises a cap from `megabytes` until the command is no longer refused, and requires that it then
/// runs to its end. Returns the last refusal.
#[track_caller]
fn fit(sandbox: &Sandbox, line: &str, flag: &str, mut megabytes: u64) -> String {
    let uncapped = sandbox.command(line);
    let mut refusal = None;
    loop {
        let mut capped = Command::new("sh");
        capped.arg("-c").arg(format!(r#"ulimit {flag} {} && exec "$0" "$@""#, 1024 * megabytes));
        capped.arg(uncapped.get_program()).args(uncapped.get_args());
        capped.current_dir(sandbox.path(".")).env("RAYON_NUM_THREADS", "2");
        capped.env("MANYNODE_CACHE", sandbox.path("cache"));
        let output = capped.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr).into_owned();
        if output.status.success() {
            return refusal.unwrap_or_else(|| panic!("{line}: the first cap was not too low"));
        }
        let is_refused = output.status.code() == Some(2) && message.contains("memory");
        assert!(is_refused && megabytes < 2000, "{line} under {megabytes} MB: {message}");
        refusal = Some(message);
        megabytes += megabytes / 12;
    }
}

/// Eight nodes of half a million parameters, in matrices that are thin enough for Muon to be quick.
const FLEET: &str = "--nodes 8 model.hidden=[16384,16] data.kind=synthetic data.features=16 \
    data.batch_size=2 data.validation=0.002";

fn training_fits_under_the_lowest_cap_that_it_accepts(_: &Device) {
    let int8 = "strategy.compression={kind='int8',error_feedback=true}";
    for settings in [
        "--strategy muloco strategy.sync_every=1 cluster.failures={node=1,step=2}".into(),
        "--strategy sparse-loco strategy.sync_every=1".into(),
        "--strategy demo".into(),
        format!("--strategy noloco strategy.sync_every=1 {int8}"),
    ] {
        let refusal =
            fit(&Sandbox::new(), &format!("train {FLEET} --steps 2 {settings}"), DATA, 56);
        assert!(refusal.contains("the run needs"), "{refusal}");
    }
}

fn so_does_resuming_under_a_cap_on_address_space(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output(&format!("train {FLEET} --steps 2 --stop-after 1 --out run"));
    fit(&sandbox, "resume run", ADDRESS_SPACE, 350);
}

fn rl_fits_or_names_its_own_settings(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "rl env_steps=32768 ppo={envs=2048,horizon=16,epochs=1,minibatches=16}";
    let refusal = fit(&sandbox, line, DATA, 60);
    assert!(refusal.contains("`ppo.envs`") && !refusal.contains("data."), "{refusal}");
    sandbox.assert_fails(&format!("{line} memory=20MB"), 2, &["`memory` of 20.0 MB", "`ppo.envs`"]);
}

fn evolution_fits_or_is_refused(_: &Device) {
    for kind in ["sep-cma-es", "nsga2"] {
        let line = format!(
            "evolve --steps 2 population=16 episodes=1 model.hidden=[250,250] optimizer.kind={kind}"
        );
        let refusal = fit(&Sandbox::new(), &line, DATA, 50);
        assert!(refusal.contains("`population`"), "{refusal}");
    }
}

fn large_files_are_read_or_refused_by_name(_: &Device) {
    let sandbox = Sandbox::new();
    let mut weights = Weights::default();
    weights.tensors.insert("values".into(), TensorData::new(vec![1f32; 3_000_000], [3_000_000]));
    weights.write(sandbox.path("model.safetensors")).unwrap();
    let refusal = fit(&sandbox, "average model.safetensors model.safetensors --out mean", DATA, 30);
    assert!(refusal.contains("model.safetensors"), "{refusal}");

    sandbox.write("text.gz", gzip("to be or not ".repeat(600_000).as_bytes()));
    let line =
        format!("train {TINY_GPT} --steps 1 data={{kind='text',path='text.gz',validation=0}}");
    let refusal = fit(&sandbox, &line, DATA, 30);
    assert!(refusal.contains("text.gz") || refusal.contains("the run needs"), "{refusal}");
}

fn the_benchmark_of_a_kernel_fits_or_is_refused(_: &Device) {
    let refusal = fit(&Sandbox::new(), "bench --device cpu --only norm --seconds 0.01", DATA, 300);
    assert!(refusal.contains("`--only`"), "{refusal}");
}
