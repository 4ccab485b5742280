//! Published models in and out: against `transformers` and PEFT, and in every form that they are saved in.

use std::fs;
use std::path::Path;

use manynode::Weights;
use manynode::prelude::Device;
use manynode_testkit::{Test, assert_close, gpu_name, tests};
use serde_json::{Value, json};

use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: each_family_has_the_loss_and_the_words_of_transformers,
        lora_trains_and_exports_as_peft_does,
        an_export_is_the_model_that_was_read,
        a_run_with_lora_resumes_only_from_its_own_base,
        a_saved_model_gives_its_shape_tokenizer_and_adapters,
        options_that_are_not_implemented_are_refused_by_name,
        a_name_is_looked_up_in_the_cache_of_hugging_face,
        a_run_resumes_by_its_own_settings,
        an_export_replaces_nothing_unasked;
        Gpu: a_llama_3_trains_with_lora_and_writes_as_on_the_cpu,
    ]
}

const FAMILIES: [&str; 3] = ["llama3", "qwen2", "gpt2"];

/// Two nodes take the text's eight windows in each step, as the recording does.
const SETTINGS: &str = r#"nodes = 2
    steps = 3
    model = { context = 16 }
    data = { path = "text.txt", validation = "same.txt", batch_size = 4 }
    optimizer = { kind = "sgd", lr = 0.1 }
    strategy = { kind = "ddp" }"#;

const GREEDY: [&str; 7] =
    ["--prompt", "the slow node", "--tokens", "20", "--temperature", "0", "--json"];

fn with_models() -> Sandbox {
    let sandbox = Sandbox::new();
    let recorded = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/published");
    copy_folder(&recorded, &sandbox.path(""));
    sandbox.write("same.txt", sandbox.read("text.txt"));
    sandbox.write("run.toml", SETTINGS);
    sandbox
}

fn greedy(sandbox: &Sandbox, model: &str) -> Value {
    let output = sandbox.command(&format!("sample {model}")).args(GREEDY).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The loss of a model before any step has changed it.
fn untrained_loss(sandbox: &Sandbox, init: &str) -> f64 {
    let mut command =
        sandbox.command(&format!("train run.toml model.init={init} optimizer.lr=0 --steps 1"));
    let output = command.arg("--json").env("HF_HUB_CACHE", sandbox.path("hub")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["val_loss"].as_f64().unwrap()
}

#[track_caller]
fn assert_recorded(sandbox: &Sandbox, family: &str, key: &str, actual: f64) {
    let expected = sandbox.read_json("run.json")[family][key].as_f64().unwrap();
    assert_close(&format!("{family} {key}"), &[actual], &[expected], 1e-5);
}

#[track_caller]
pub(crate) fn assert_same_tensors(actual: &Weights, expected: &Weights, tolerance: f64) {
    assert_eq!(Vec::from_iter(actual.tensors.keys()), Vec::from_iter(expected.tensors.keys()));
    for (name, expected) in &expected.tensors {
        let actual = &actual.tensors[name];
        assert_eq!(actual.shape(), expected.shape(), "{name}");
        let [actual, expected] = [actual, expected].map(|it| Vec::from_iter(it.iter::<f64>()));
        assert_close(name, &actual, &expected, tolerance);
    }
}

fn each_family_has_the_loss_and_the_words_of_transformers(_: &Device) {
    let sandbox = with_models();
    let recorded = sandbox.read_json("run.json");
    for family in FAMILIES {
        assert_recorded(&sandbox, family, "loss", untrained_loss(&sandbox, family));
        let sample = greedy(&sandbox, family);
        assert_eq!(sample["tokens"], recorded[family]["tokens"], "{family}");
        assert_eq!(sample["text"], recorded[family]["text"], "{family}");
    }
}

/// Trains from PEFT's initial adapters into the folder `tuned`, and returns the summary.
fn train_with_lora(sandbox: &Sandbox, family: &str, flags: &str) -> Value {
    let mut weights = Weights::read(sandbox.path(family)).unwrap();
    let initial = sandbox.path(&format!("{family}-adapter-initial.safetensors"));
    for (name, data) in Weights::read(initial).unwrap().tensors {
        let renames = [
            ("base_model.model.", ""),
            ("lora_A.weight", "lora.a"),
            ("lora_B.weight", "lora.b"),
            ("transformer.h", "blocks"),
            ("attn.c_attn.", "qkv_"),
            ("attn.c_proj.", "projection_"),
            ("mlp.c_proj.", "down_"),
        ];
        let name = renames.iter().fold(name, |name, (theirs, ours)| name.replace(theirs, ours));
        weights.tensors.insert(name, data);
    }
    weights.write(sandbox.path(&format!("{family}/adapted.safetensors"))).unwrap();
    let targets = match family {
        "qwen2" => "model.lora.targets=all-linear",
        "gpt2" => "model.lora.targets=[c_attn,c_proj]",
        _ => "",
    };
    sandbox.json(&format!(
        "train run.toml model.init={family}/adapted.safetensors model.lora.rank=2 model.lora.alpha=3 {targets} --out tuned --overwrite {flags}"
    ))
}

fn lora_trains_and_exports_as_peft_does(_: &Device) {
    let sandbox = with_models();
    for (family, flags) in FAMILIES.into_iter().zip(["", "recompute=true", ""]) {
        let summary = train_with_lora(&sandbox, family, flags);
        assert_recorded(&sandbox, family, "tuned_loss", summary["val_loss"].as_f64().unwrap());

        let exported = sandbox.json(&format!("export tuned --adapter --out {family}-peft"));
        let read = |file: String| Weights::read(sandbox.path(&file)).unwrap();
        assert_same_tensors(
            &read(format!("{family}-peft/adapter_model.safetensors")),
            &read(format!("{family}-adapter-final.safetensors")),
            1e-5,
        );
        // Only the adapters are trained and travel: three all-reduces between two nodes.
        let params = exported["params"].as_u64().unwrap();
        assert_eq!([&summary["params"], &summary["bytes_sent"]], [params, 3 * 2 * 4 * params]);
        let config = sandbox.read_json(&format!("{family}-peft/adapter_config.json"));
        assert!(config["r"] == 2 && config["lora_alpha"] == 3.0, "{config}");

        sandbox.output(&format!("export tuned --out {family}-merged"));
        let merged = untrained_loss(&sandbox, &format!("{family}-merged"));
        assert_recorded(&sandbox, family, "tuned_loss", merged);
    }
}

fn a_llama_3_trains_with_lora_and_writes_as_on_the_cpu(_: &Device) {
    let sandbox = with_models();
    let device = format!("--device {}", gpu_name());
    let summary = train_with_lora(&sandbox, "llama3", &device);
    assert_recorded(&sandbox, "llama3", "tuned_loss", summary["val_loss"].as_f64().unwrap());
    let sample = greedy(&sandbox, &format!("llama3 {device}"));
    assert_eq!(sample["tokens"], sandbox.read_json("run.json")["llama3"]["tokens"]);
}

fn an_export_is_the_model_that_was_read(_: &Device) {
    let sandbox = with_models();
    for family in FAMILIES {
        sandbox.output(&format!(
            "train run.toml model.init={family} model.context=32 optimizer.lr=0 --out run --overwrite"
        ));
        let out = format!("{family}-again");
        sandbox.output(&format!("export run --out {out}"));
        let [exported, original] =
            [&out, family].map(|it| Weights::read(sandbox.path(it)).unwrap());
        assert_same_tensors(&exported, &original, 0.0);
        assert_eq!(greedy(&sandbox, &out), greedy(&sandbox, family));

        let [exported, original] =
            [&out, family].map(|it| sandbox.read_json(&format!("{it}/config.json")));
        for (key, value) in original.as_object().unwrap() {
            let is_ours = ["bos_token_id", "architectures"].contains(&key.as_str());
            let exported = exported.get(key).filter(|_| !is_ours).unwrap_or(value);
            let is_same_number = value.is_number() && exported.as_f64() == value.as_f64();
            assert!(exported == value || is_same_number, "{family}: {key}");
        }
    }
}

fn a_run_with_lora_resumes_only_from_its_own_base(_: &Device) {
    let sandbox = with_models();
    let train = "train run.toml model.init=gpt2 model.lora={} strategy.kind=diloco strategy.sync_every=2 --steps 5";
    sandbox.output(&format!("{train} --out whole"));
    sandbox.output(&format!("{train} --out broken --stop-after 3"));

    let mut other = Weights::read(sandbox.path("gpt2")).unwrap();
    let gains = other.tensors["transformer.ln_f.weight"].clone();
    other.tensors.insert("transformer.ln_f.bias".into(), gains);
    other.write(sandbox.path("other.safetensors")).unwrap();
    sandbox.assert_fails("resume broken model.init=other.safetensors", 2, &["model.init"]);

    sandbox.output("resume broken");
    sandbox.assert_same_run("whole", "broken");
    sandbox.assert_fails("eval whole model.lora.alpha=1", 2, &["`model.lora`"]);
    sandbox.assert_fails(&format!("{train} model.lora.targets=q_proj"), 2, &["c_attn", "`q_proj`"]);
    sandbox.assert_fails(&format!("{train} model.lora.rank=0"), 2, &["`model.lora.rank`"]);
}

fn a_saved_model_gives_its_shape_tokenizer_and_adapters(_: &Device) {
    let sandbox = with_models();
    train_with_lora(&sandbox, "llama3", "");
    fs::remove_dir_all(sandbox.path("llama3")).unwrap();
    assert_recorded(&sandbox, "llama3", "tuned_loss", untrained_loss(&sandbox, "tuned"));
    assert_eq!(greedy(&sandbox, "tuned/model.safetensors"), greedy(&sandbox, "tuned"));

    for rank in [2, 5] {
        let summary = sandbox.json(&format!(
            "train run.toml model.init=tuned model.lora.rank={rank} model.lora.alpha=3 optimizer.lr=0"
        ));
        assert_recorded(&sandbox, "llama3", "tuned_loss", summary["val_loss"].as_f64().unwrap());
    }
    let line = "train run.toml model.init=tuned data.tokenizer=gpt2";
    sandbox.assert_fails(line, 2, &["other `data.tokenizer`"]);
}

fn options_that_are_not_implemented_are_refused_by_name(_: &Device) {
    let sandbox = with_models();
    let cases = [
        ("llama3", "model_type", json!("gemma")),
        ("llama3", "hidden_act", json!("gelu")),
        ("llama3", "head_dim", json!("wide")),
        ("llama3", "attention_bias", json!(true)),
        ("llama3", "mlp_bias", json!(true)),
        ("llama3", "partial_rotary_factor", json!(0.5)),
        ("llama3", "quantization_config", json!({ "bits": 4 })),
        ("llama3", "num_hidden_layers", json!(-1)),
        ("qwen2", "rope_scaling", json!({ "type": "dynamic", "factor": 4.0 })),
        ("qwen2", "rope_parameters", json!({ "rope_type": "linear", "factor": 4.0 })),
        ("qwen2", "use_sliding_window", json!(true)),
        ("qwen2", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("gpt2", "activation_function", json!("swish")),
        ("gpt2", "layer_norm_epsilon", json!(1e-6)),
        ("gpt2", "scale_attn_weights", json!(false)),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("gpt2", "n_inner", json!(32)),
        ("gpt2", "tie_word_embeddings", json!(false)),
    ];
    for (family, key, value) in cases {
        let file = format!("{family}/config.json");
        let original = sandbox.read(&file);
        let mut config = sandbox.read_json(&file);
        config[key] = value;
        sandbox.write(&file, config.to_string());
        sandbox.assert_fails(
            &format!("train run.toml model.init={family}"),
            2,
            &["config.json", key],
        );
        sandbox.write(&file, original);
    }

    let train = "train run.toml model.init=llama3";
    sandbox.assert_fails(
        &format!("{train} model.kv_heads=2"),
        2,
        &["`model.kv_heads` is 2", "`num_key_value_heads`"],
    );
    sandbox.assert_fails(&format!("{train} model.kind=gpt"), 2, &["`model.kind`", "llama"]);
    sandbox.assert_fails(&format!("{train} model.context=4097"), 2, &["`model.context`", "4096"]);
    fs::remove_file(sandbox.path("llama3/tokenizer.json")).unwrap();
    sandbox.assert_fails(train, 2, &["`data.tokenizer` is needed"]);
    fs::remove_file(sandbox.path("llama3/model-00002-of-00002.safetensors")).unwrap();
    sandbox.assert_fails(&format!("{train} data.tokenizer=gpt2"), 2, &["model-00002-of-00002"]);
}

fn a_name_is_looked_up_in_the_cache_of_hugging_face(_: &Device) {
    let sandbox = with_models();
    sandbox.write("hub/models--maker--tiny/refs/main", "0123");
    copy_folder(&sandbox.path("qwen2"), &sandbox.path("hub/models--maker--tiny/snapshots/0123"));
    assert_recorded(&sandbox, "qwen2", "loss", untrained_loss(&sandbox, "hf:maker/tiny"));

    let mut absent = sandbox.command("train run.toml model.init=hf:maker/absent");
    absent.env("HF_HUB_CACHE", sandbox.path("hub")).env("HF_HUB_OFFLINE", "1");
    let output = absent.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2));
    assert!(
        message.contains("`hf download maker/absent`") && message.contains("config.json"),
        "{message}"
    );
}

fn a_run_resumes_by_its_own_settings(_: &Device) {
    let sandbox = with_models();
    sandbox.write("long.txt", sandbox.text("text.txt").repeat(30));
    let train = "train model.init=llama3 data.path=long.txt data.batch_size=1 --nodes 1 --steps 2";
    sandbox.output(&format!("{train} --out whole"));
    sandbox.output(&format!("{train} --out broken --stop-after 1"));
    let model = &sandbox.json("inspect broken")["settings"]["model"];
    assert_eq!([&model["context"], &model["max_context"], &model["heads"]], [256, 4096, 2]);

    sandbox.write("llama3/config.json", r#"{ "model_type": "bert" }"#);
    sandbox.output("resume broken");
    sandbox.assert_same_run("whole", "broken");
}

fn an_export_replaces_nothing_unasked(_: &Device) {
    let sandbox = with_models();
    sandbox.output("train run.toml data.kind=text model.width=16 --out run");
    sandbox.assert_fails("export run --out adapter --adapter", 2, &["`model.lora`"]);
    sandbox.assert_fails("export run --out run --overwrite", 2, &["holds a run"]);
    let before = sandbox.read("gpt2/model.safetensors");
    sandbox.assert_fails("export run --out gpt2 --overwrite", 2, &["config.json", "no export"]);
    assert!(before == sandbox.read("gpt2/model.safetensors") && !sandbox.path("adapter").exists());

    // It has characters for tokens, no biases and the exact GELU, and none of that is GPT-2's way.
    sandbox.output("export run --out own");
    let trained = sandbox.json("eval run")["val_loss"].as_f64().unwrap();
    assert_close("loss", &[untrained_loss(&sandbox, "own")], &[trained], 1e-6);
    assert_eq!(greedy(&sandbox, "own"), greedy(&sandbox, "run"));

    sandbox.output("train run.toml model.init=llama3 model.lora={} --out tuned");
    sandbox.assert_fails("export tuned --out llama3 --overwrite", 2, &["the run's `model.init`"]);
    sandbox.write("sharded/model.safetensors.index.json", "{}");
    sandbox.assert_fails("export tuned --out sharded --overwrite", 2, &["another model"]);

    sandbox.output("train --steps 1 --out classifier");
    sandbox.assert_fails("export classifier --out nothing", 2, &["no GPT or Llama"]);
}
