//! The families beside the Llama and the GPT, against recordings of `transformers`.

use std::path::Path;

use manynode::Weights;
use manynode::burn::tensor::DType;
use manynode::prelude::Device;
use manynode_testkit::{Test, assert_close, gpu_name, tests};
use serde_json::{Value, json};

use crate::pretrained::assert_same_tensors;
use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: each_dense_family_trains_and_writes_as_in_transformers,
        each_mixture_trains_and_writes_as_in_transformers;
        Cpu: each_family_trains_from_scratch_and_with_lora,
        a_mixture_repeats_to_the_bit_and_recomputes,
        a_mixture_is_planned_by_its_active_parameters_and_sends_all,
        a_frozen_base_stays_in_bf16_where_the_run_is,
        plans_and_inspections_count_two_bytes_for_a_base_that_stays_in_bf16,
        an_export_can_be_in_bf16_and_in_shards,
        what_a_family_cannot_be_is_refused_by_name,
    ]
}

/// The folders of the recordings, which are named by `model_type`.
const DENSE: [&str; 6] = ["qwen3", "mistral", "gemma3_text", "phi3", "olmo2", "smollm3"];
const MIXTURES: [&str; 2] = ["qwen3_moe", "mixtral"];

/// Two nodes take all four windows in each step, as the recording does.
const SETTINGS: &str = r#"nodes = 2
    steps = 4
    model = { context = 12 }
    data = { kind = "tokens", path = "tokens.npy", validation = "same.npy", batch_size = 2 }
    optimizer = { kind = "adamw", lr = 0.01, weight_decay = 0.1 }
    strategy = { kind = "ddp" }
    log = { every = 1 }"#;

fn with_models() -> Sandbox {
    let sandbox = Sandbox::new();
    let recorded = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/families");
    copy_folder(&recorded, &sandbox.path(""));
    sandbox.write("same.npy", sandbox.read("tokens.npy"));
    sandbox.write("run.toml", SETTINGS);
    sandbox
}

fn weights(sandbox: &Sandbox, path: &str) -> Weights {
    Weights::read(sandbox.path(path)).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn loss_of(sandbox: &Sandbox, model: &str) -> f64 {
    number(
        &sandbox.json(&format!("train run.toml model.init={model} optimizer.lr=0 steps=1"))["val_loss"],
    )
}

/// Trains into the folder `FAMILY-run`.
fn compare_with_recording(sandbox: &Sandbox, family: &str, settings: &str, device: &Device) {
    let recorded = &sandbox.read_json("run.json")[family];
    let device = if *device == Device::flex() { "cpu".into() } else { gpu_name() };
    let line = format!(
        "train run.toml model.init={family} {settings} --device {device} --out {family}-run"
    );
    let trained_loss = number(&sandbox.json(&line)["val_loss"]);
    let losses = sandbox.column(&format!("{family}-run/metrics.csv"), "train_loss");
    let losses: Vec<f64> = losses.iter().filter_map(|it| it.parse().ok()).collect();
    let expected: Vec<_> =
        recorded["train_losses"].as_array().unwrap().iter().map(number).collect();
    assert_close(family, &losses, &expected, 1e-5);
    assert_close(family, &[trained_loss], &[number(&recorded["trained_loss"])], 1e-5);

    let eval = format!("eval {family} data.validation=same.npy model.context=12 --device {device}");
    let at_start = sandbox.column(&format!("{family}-run/metrics.csv"), "val_loss").remove(0);
    let at_start: f64 = at_start.parse().unwrap();
    assert_close(family, &[number(&sandbox.json(&eval)["val_loss"])], &[at_start], 1e-6);

    sandbox.output(&format!("export {family}-run --out {family}-out"));
    let expected = weights(sandbox, &format!("{family}/trained.safetensors"));
    assert_same_tensors(&weights(sandbox, &format!("{family}-out")), &expected, 2e-5);
    assert_close(family, &[loss_of(sandbox, &format!("{family}-out"))], &[trained_loss], 1e-5);

    let prompt = recorded["prompt"].to_string().replace(['[', ']'], "");
    let line =
        format!("sample {family} --prompt {prompt} --tokens 10 --temperature 0 --device {device}");
    assert_eq!(sandbox.json(&line)["tokens"], recorded["greedy"], "{family}");
}

fn each_dense_family_trains_and_writes_as_in_transformers(device: &Device) {
    let sandbox = with_models();
    for family in DENSE {
        compare_with_recording(&sandbox, family, "", device);
    }
}

fn each_mixture_trains_and_writes_as_in_transformers(device: &Device) {
    let sandbox = with_models();
    compare_with_recording(&sandbox, "mixtral", "", device);
    // This one has a balancing loss, which each node takes over its own batch.
    compare_with_recording(&sandbox, "qwen3_moe", "nodes=1 data.batch_size=4", device);
    for column in ["expert_load_max", "expert_load_min"] {
        let logged = sandbox.column("qwen3_moe-run/metrics.csv", column).pop().unwrap();
        let expected = number(&sandbox.read_json("run.json")["qwen3_moe"][column]);
        assert_close(column, &[logged.parse::<f64>().unwrap()], &[expected], 1e-5);
    }
}

fn each_family_trains_from_scratch_and_with_lora(_: &Device) {
    let sandbox = with_models();
    for family in DENSE.into_iter().chain(MIXTURES) {
        let kind = family.replace("_text", "").replace('_', "-");
        let settings = format!("run.toml model.kind={kind} model.width=16 model.mlp_width=8");
        let summary = sandbox.json(&format!("train {settings} --out {family}-new"));
        let loss = number(&summary["val_loss"]);
        assert!(loss < 20f64.ln() - 0.1, "{family}: {loss}");
        sandbox.output(&format!("export {family}-new --out {family}-new-out"));
        assert_close(family, &[loss_of(&sandbox, &format!("{family}-new-out"))], &[loss], 1e-6);

        let line =
            format!("train run.toml model.init={family} model.lora.rank=2 --out {family}-lora");
        let loss = number(&sandbox.json(&line)["val_loss"]);
        assert!(
            loss < number(&sandbox.read_json("run.json")[family]["loss"]) - 0.01,
            "{family}: {loss}"
        );
        sandbox.output(&format!("export {family}-lora --out {family}-merged"));
        assert_close(family, &[loss_of(&sandbox, &format!("{family}-merged"))], &[loss], 1e-5);
    }
}

fn a_mixture_repeats_to_the_bit_and_recomputes(_: &Device) {
    let sandbox = with_models();
    let train = "train run.toml model.init=qwen3_moe model.balance_loss=0.5";
    sandbox.output(&format!("{train} --out whole"));
    sandbox.output(&format!("{train} --stop-after 2 --out resumed"));
    sandbox.output("resume resumed");
    sandbox.assert_same_run("whole", "resumed");
    sandbox.output(&format!("{train} recompute=true --out recomputed"));
    assert_same_tensors(&weights(&sandbox, "recomputed"), &weights(&sandbox, "whole"), 1e-5);
}

fn a_mixture_is_planned_by_its_active_parameters_and_sends_all(_: &Device) {
    let sandbox = Sandbox::new();
    let plan = |name: &str, config: &Value| {
        sandbox.write(&format!("{name}/config.json"), config.to_string());
        let line = format!(
            "plan {name}/config.json --nodes 2 --steps 1 --strategies ddp cluster.accelerator=h100"
        );
        sandbox.json(&line)[0].clone()
    };
    let mut config = json!({
        "model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "vocab_size": 32000, "sliding_window": null,
    });
    let mixture = plan("mixture", &config);
    config["model_type"] = "mistral".into();
    config["intermediate_size"] = (2 * 14336).into();
    let dense = plan("dense", &config);
    // Each of two nodes sends the whole gradient once, and Mixtral 8x7B has this many parameters.
    assert_eq!(number(&mixture["bytes_sent"]), 2.0 * 4.0 * 46_702_792_704.0);
    let ratio = number(&mixture["step_seconds"]) / number(&dense["step_seconds"]);
    assert!(ratio > 1.0 && ratio < 1.001, "{ratio}");
}

fn a_frozen_base_stays_in_bf16_where_the_run_is(_: &Device) {
    let sandbox = with_models();
    let untrained = number(&sandbox.read_json("run.json")["mixtral"]["loss"]);
    for (precision, dtype) in [("bf16", DType::BF16), ("f32", DType::F32)] {
        let line =
            format!("train run.toml model.init=mixtral model.lora.rank=2 precision={precision}");
        // Evaluation is in `f32` either way.
        let loss = number(&sandbox.json(&format!("{line} optimizer.lr=0"))["val_loss"]);
        assert_close(precision, &[loss], &[untrained], 1e-5);
        let loss = number(&sandbox.json(&format!("{line} --out {precision}"))["val_loss"]);
        assert!(loss < untrained - 0.01);
        for (name, tensor) in weights(&sandbox, precision).tensors {
            let is_frozen_matrix = tensor.rank() > 1 && !name.contains(".lora.");
            assert_eq!(tensor.dtype(), if is_frozen_matrix { dtype } else { DType::F32 }, "{name}");
        }
        sandbox.output(&format!("export {precision} --out {precision}-out"));
        assert_close(precision, &[loss_of(&sandbox, &format!("{precision}-out"))], &[loss], 1e-5);
    }
}

fn plans_and_inspections_count_two_bytes_for_a_base_that_stays_in_bf16(_: &Device) {
    let sandbox = with_models();
    let base = weights(&sandbox, "mixtral").tensors;
    let values = base.values().map(|tensor| tensor.num_elements()).sum::<usize>() as f64;
    let adapted = SETTINGS.replace("context = 12", "context = 12, init = 'mixtral', lora.rank = 2");
    let saved_by_bf16 = |line: &str, figure: &str| {
        let [wide, narrow] = ["f32", "bf16"].map(|precision| {
            sandbox.write("run.toml", format!("precision = '{precision}'\n{adapted}"));
            number(sandbox.json(line).pointer(figure).unwrap())
        });
        wide - narrow
    };
    let planned = || saved_by_bf16("plan run.toml --strategies ddp", "/0/memory_per_node_bytes");
    let mut config = sandbox.read_json("mixtral/config.json");
    for (dtype, expected) in [("float32", 0.0), ("bfloat16", 2.0 * values)] {
        config["dtype"] = dtype.into();
        sandbox.write("mixtral/config.json", config.to_string());
        assert_eq!(planned(), expected, "{dtype}");
    }
    assert!(saved_by_bf16("inspect run.toml", "/memory_bytes") > 1.9 * values);
}

fn an_export_can_be_in_bf16_and_in_shards(_: &Device) {
    let sandbox = with_models();
    sandbox.output("train run.toml model.init=mixtral optimizer.lr=0 --out run");
    let files = &sandbox.json("export run --out out --dtype bf16 --shard-size 2kB")["files"];
    let names = files.as_array().unwrap().iter().filter_map(Value::as_str);
    let shards: Vec<_> = names.filter(|name| name.ends_with(".safetensors")).collect();
    assert!(shards.len() > 2);
    assert_eq!(shards[0], format!("model-00001-of-{:05}.safetensors", shards.len()));
    for shard in &shards {
        let tensors = weights(&sandbox, &format!("out/{shard}")).tensors;
        assert!(tensors.values().map(|it| it.as_bytes().len()).sum::<usize>() <= 2000);
    }
    assert_eq!(weights(&sandbox, "out").tensors, weights(&sandbox, "mixtral").tensors);
    assert_eq!(sandbox.read_json("out/config.json")["torch_dtype"], "bfloat16");

    sandbox.output("export run --out out --overwrite");
    assert!(!sandbox.path(&format!("out/{}", shards[0])).exists());
    assert!(weights(&sandbox, "out").tensors.values().all(|it| it.dtype() == DType::F32));
    sandbox.assert_fails("export run --out other --dtype tf32", 2, &["--dtype"]);
}

fn what_a_family_cannot_be_is_refused_by_name(_: &Device) {
    let sandbox = with_models();
    for (settings, key) in [
        ("model.kind=qwen3 model.head_dim=7", "`model.head_dim`"),
        ("model.kind=qwen3 model.qkv_bias=true", "`model.qkv_bias`"),
        (
            "model.kind=qwen3 model.sliding_window=4 model.sliding_layers=[2]",
            "`model.sliding_layers`",
        ),
        ("model.kind=mistral model.sliding_window=0", "`model.sliding_window`"),
        ("model.kind=gemma3 model.yarn.factor=2", "`model.yarn`"),
        ("model.kind=phi3 model.rotary_share=0.2", "`model.rotary_share`"),
        ("model.kind=mixtral model.active_experts=9", "`model.active_experts`"),
        ("model.kind=mixtral model.lora.targets=[gate]", "`model.lora.targets`"),
        ("model.init=mistral model.sliding_window=6", "`model.sliding_window` is 6"),
        ("model.init=phi3 model.context=33", "at most 32"),
    ] {
        sandbox.assert_fails(&format!("train run.toml {settings}"), 2, &[key]);
    }
    for (family, key, value) in [
        ("qwen3", "attention_bias", json!(true)),
        ("qwen3", "layer_types", json!(["full_attention"])),
        ("gemma3_text", "final_logit_softcapping", json!(30.0)),
        ("gemma3_text", "use_bidirectional_attention", json!(true)),
        ("smollm3", "no_rope_layers", json!([1])),
    ] {
        let mut config = sandbox.read_json(&format!("{family}/config.json"));
        config[key] = value;
        sandbox.write("changed/config.json", config.to_string());
        sandbox.assert_fails("plan changed/config.json", 2, &["config.json", key]);
    }
    let missing = "model.layers.1.block_sparse_moe.experts.2.w3.weight";
    let mut incomplete = weights(&sandbox, "mixtral");
    incomplete.tensors.remove(missing);
    incomplete.write(sandbox.path("mixtral/model.safetensors")).unwrap();
    sandbox.assert_fails("train run.toml model.init=mixtral", 2, &["experts.2.w3.weight"]);
}
