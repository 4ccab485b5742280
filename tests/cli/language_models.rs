//! The Llama, half precision, and `check`.

use std::fs;
use std::path::Path;

use manynode::Weights;
use manynode::prelude::Device;
use manynode_testkit::{Test, assert_close, gpu_name, tests};
use serde_json::Value;

use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_llama_learns_a_text_resumes_and_samples,
        released_gpts_resume_with_their_dropout_and_loss_scale,
        bench_gives_a_language_models_tokens_share_and_memory;
        Gpu: check_names_the_device_and_its_product_kernel, a_family_of_kernels_can_be_forced,
    ]
}

fn a_llama_learns_a_text_resumes_and_samples(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", "one two three four ".repeat(200));
    sandbox.write(
        "run.toml",
        r#"nodes = 2
        steps = 60
        precision = "bf16"
        recompute = true
        model = { kind = "llama", layers = 1, width = 16, kv_heads = 2, context = 16, tie_embeddings = false }
        data = { kind = "text", path = "text.txt", batch_size = 4 }
        optimizer = { lr = 0.01 }
        strategy = { sync_every = 20, outer = { lr = 1.0, momentum = 0.0, nesterov = false } }"#,
    );
    let summary = sandbox.json("train run.toml --out whole");
    assert!(summary["val_loss"].as_f64().unwrap() < 0.3, "{summary}");
    assert_eq!(summary["precision"], "bf16");
    let ratio = summary["tokens_per_second"].as_f64().unwrap()
        / summary["node_steps_per_second"].as_f64().unwrap();
    assert_close("tokens in a node-step", &[ratio], &[64.0], 1e-9);

    sandbox.output("train run.toml --out broken --stop-after 25");
    sandbox.output("resume broken");
    sandbox.assert_same_run("whole", "broken");
    let tensors = Weights::read(sandbox.path("whole")).unwrap().tensors;
    assert_eq!(tensors["model.layers.0.self_attn.k_proj.weight"].shape().as_slice(), [8, 16]);
    assert_eq!(
        sandbox.json("sample whole --prompt thr --tokens 7 --temperature 0")["text"],
        "three four"
    );

    sandbox.assert_fails("train run.toml model.kv_heads=3", 2, &["`model.kv_heads`"]);
    sandbox.assert_fails("train run.toml precision=tf32", 2, &["`precision`", "f32, f16, bf16"]);
}

/// The fixtures must never be regenerated: they stand for the runs that users have on their disks.
fn released_gpts_resume_with_their_dropout_and_loss_scale(_: &Device) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/gpt");
    let sandbox = Sandbox::new();
    // Half precision now rounds in fewer places than the release did.
    for (precision, tolerance) in [("f32", 1e-5), ("f16", 2e-3), ("bf16", 2e-2)] {
        copy_folder(&fixtures.join(precision), &sandbox.path(precision));
        let summary = sandbox.json(&format!("resume {precision}"));
        let released = fs::read(fixtures.join(format!("{precision}.json"))).unwrap();
        let released: Value = serde_json::from_slice(&released).unwrap();
        for key in ["steps", "skipped_steps", "train_loss", "val_loss"] {
            let [actual, expected] = [&summary, &released].map(|it| [it[key].as_f64().unwrap()]);
            assert_close(&format!("{precision} {key}"), &actual, &expected, tolerance);
        }
    }
    assert!(sandbox.text("bf16/metrics.csv").lines().last().unwrap().contains(",65536"));
}

fn bench_gives_a_language_models_tokens_share_and_memory(_: &Device) {
    let sandbox = Sandbox::new();
    let report = sandbox.json("bench --device cpu --only gpt-tiny --nodes 1 --seconds 0.01");
    let result = &report["workloads"][0];
    let [tokens, steps] = ["tokens_per_second", "node_steps_per_second"]
        .map(|key| result[key]["median"].as_f64().unwrap());
    assert_close("tokens in a node-step", &[tokens / steps], &[8.0 * 64.0], 1e-6);
    assert!(result["nodes"] == 1 && result["share_of_peak"].as_f64().unwrap() > 0.0);
    assert!(result["peak_bytes"].as_u64().unwrap() > 16 * result["params"].as_u64().unwrap());
    sandbox.assert_fails("bench --device cpu --precision f8", 2, &["`precision`"]);
}

fn check_names_the_device_and_its_product_kernel(_: &Device) {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("check --device {} --only finite,outer", gpu_name()));
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.len() == 2 && checks.iter().all(|check| check["passed"] == true), "{report}");
    assert!(report["device"]["driver"].is_string() && report["products"][0]["kernel"].is_string());
    sandbox.assert_fails("check --device cpu --only nothing", 2, &["`--only`"]);
}

fn a_family_of_kernels_can_be_forced(_: &Device) {
    let sandbox = Sandbox::new();
    let check = |family: &str| {
        let line = format!("check --json --device {} --only finite", gpu_name());
        sandbox.command(&line).env("MANYNODE_KERNELS", family).output().unwrap()
    };
    let report: serde_json::Value = serde_json::from_slice(&check("Plain").stdout).unwrap();
    let products = report["products"].as_array().unwrap();
    assert!(
        products.iter().all(|it| it["kernel"] == "plain tiles, without tensor cores"),
        "{report}"
    );
    let refused = check("fast");
    let message = String::from_utf8_lossy(&refused.stderr);
    assert!(refused.status.code() == Some(2) && message.contains("no kernels `fast`"), "{message}");
}
