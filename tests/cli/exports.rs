//! An export is the model that was trained, with all that its base had.

use std::fs;

use burn::tensor::Device;
use manynode::Weights;
use manynode::data::Tokenizer;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::json;

use crate::inputs::{Inputs, assert_loss};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: an_export_has_the_template_and_the_generation_settings_of_its_base,
        the_model_and_its_tokenizer_mark_texts_as_the_run_did,
        a_gpt2_keeps_all_of_its_positions,
        a_llama_with_biases_keeps_its_own_tokenizer,
        an_adapter_names_the_base_on_which_it_is_right,
        the_mean_of_lora_runs_is_that_of_their_models,
        only_the_unedited_files_of_an_export_are_replaced,
    ]
}

fn an_export_has_the_template_and_the_generation_settings_of_its_base(_: &Device) {
    let inputs = Inputs::cases("lm");
    let base = |file: &str| format!("models/llama/{file}");
    let template = inputs.text(&base("chat_template.jinja"));
    let generation = inputs.read_json(&base("generation_config.json"));
    inputs.write(&base("additional_chat_templates/tools.jinja"), "tools");
    let first = inputs.train("steps=2 --stop-after 1").folder;
    // The run must have kept them, though it had only a checkpoint.
    fs::remove_file(inputs.path(&format!("{first}/model.safetensors"))).unwrap();
    fs::remove_file(inputs.path(&base("generation_config.json"))).unwrap();
    inputs.output(&format!("resume {first}"));
    fs::remove_dir_all(inputs.path("models/llama")).unwrap();
    let second = inputs.train(&format!("model.init={first}")).folder;

    for run in [first, second] {
        inputs.output(&format!("export {run} --out {run}-out"));
        let exported = |file: &str| format!("{run}-out/{file}");
        assert_eq!(inputs.text(&exported("chat_template.jinja")), template);
        assert_eq!(inputs.text(&exported("additional_chat_templates/tools.jinja")), "tools");
        assert_eq!(inputs.read_json(&exported("generation_config.json")), generation);
        let config = inputs.read_json(&exported("config.json"));
        assert_eq!(["bos", "eos", "pad"].map(|it| &config[format!("{it}_token_id")]), [1, 2, 0]);
    }
}

fn the_model_and_its_tokenizer_mark_texts_as_the_run_did(_: &Device) {
    let inputs = Inputs::cases("lm");
    inputs.write("models/llama/special_tokens_map.json", r#"{"eos_token": {"content": "</s>"}}"#);
    let export = |settings: &str| {
        let run = inputs.train(settings);
        inputs.output(&format!("export {} --out out --overwrite", run.folder));
        let again = inputs.train("model.init=out");
        assert_eq!(again.checksum, run.checksum, "{settings}");
        Tokenizer::read(&inputs.path("out"), None).unwrap()
    };
    assert_eq!(export("data.end_of_text=3").end_of_text(), Some(3));
    assert_eq!(inputs.read_json("out/config.json")["eos_token_id"], 3);
    assert_eq!(inputs.read_json("out/generation_config.json")["eos_token_id"], json!([3, 2]));
    assert_eq!(inputs.read_json("out/special_tokens_map.json")["eos_token"], "<|eot|>");

    assert_eq!(export("data.start_of_text=3").start_of_text(), Some(3));
    assert_eq!(inputs.read_json("out/config.json")["bos_token_id"], 3);
    assert_eq!(
        export("model.init=models/start-token data.start_of_text=false").start_of_text(),
        None
    );
    assert!(!inputs.path("out/chat_template.jinja").exists());
}

fn a_gpt2_keeps_all_of_its_positions(_: &Device) {
    let inputs = Inputs::cases("ids");
    let positions = |model: &str| {
        let weights = Weights::read(inputs.path(model)).unwrap();
        Vec::from_iter(weights.tensors["transformer.wpe.weight"].iter::<f32>())
    };
    let base = positions("models/gpt2-other-names");
    let trained = inputs.train("model.init=models/gpt2-other-names optimizer.lr=0.1 steps=2");
    let run = &trained.folder;
    inputs.output(&format!("export {run} --out out"));
    assert_eq!(inputs.read_json("out/config.json")["n_positions"], 32);
    let exported = positions("out");
    let half = base.len() / 2;
    assert!(exported[half..] == base[half..] && exported[..half] != base[..half]);
    inputs.train("model.init=out").assert_loss(trained.summary["val_loss"].as_f64().unwrap());
    assert_eq!(inputs.json(&format!("eval {run}"))["val_loss"], trained.summary["val_loss"]);

    let [from_run, from_export] =
        [run, "out"].map(|model| inputs.train(&format!("model.init={model} model.context=32")));
    assert_eq!(from_run.summary["val_loss"], from_export.summary["val_loss"]);
}

fn a_llama_with_biases_keeps_its_own_tokenizer(_: &Device) {
    let inputs = Inputs::cases("text");
    let trained = inputs.train("model.kind=llama model.qkv_bias=true data.validation=docs.jsonl");
    inputs.output(&format!("export {} --out out", trained.folder));
    let config = inputs.read_json("out/config.json");
    assert_eq!((&config["model_type"], &config["attention_bias"]), (&"llama".into(), &true.into()));
    let bias =
        &Weights::read(inputs.path("out")).unwrap().tensors["model.layers.0.self_attn.o_proj.bias"];
    assert_eq!(Vec::from_iter(bias.iter::<f32>()), [0.0; 8]);

    let again = inputs.json("train lm.toml model.init=out model.context=8 data.end_of_text=10");
    assert_loss(&again, trained.summary["val_loss"].as_f64().unwrap());
}

/// The base that the adapter in `out` names, with that adapter merged into it.
fn merged_adapter(inputs: &Inputs) -> Weights {
    let config = inputs.read_json("out/adapter_config.json");
    let scale = config["lora_alpha"].as_f64().unwrap() / config["r"].as_f64().unwrap();
    let mut base = Weights::read(config["base_model_name_or_path"].as_str().unwrap()).unwrap();
    let adapter = Weights::read(inputs.path("out/adapter_model.safetensors")).unwrap().tensors;
    let matrix = |data: &burn::tensor::TensorData| {
        burn::tensor::Tensor::<2>::from_data(data.clone(), &Device::flex())
    };
    for (name, weight) in &mut base.tensors {
        let factor = |letter| {
            adapter.get(&format!(
                "base_model.model.{}",
                name.replace(".weight", &format!(".lora_{letter}.weight"))
            ))
        };
        if let (Some(a), Some(b)) = (factor("A"), factor("B")) {
            *weight = (matrix(weight) + matrix(b).matmul(matrix(a)) * scale).into_data();
        }
    }
    base
}

fn an_adapter_names_the_base_on_which_it_is_right(_: &Device) {
    let inputs = Inputs::cases("lora");
    let first = inputs.train("").folder;
    let whole = inputs.json("train lm.toml optimizer.lr=0.1 --out whole")["folder"].take();
    let cases = [
        (format!("model.init={first}"), "models/llama"),
        (format!("model.init={first} model.lora.rank=2"), "out/base"),
        (format!("model.init={}", whole.as_str().unwrap()), "out/base"),
    ];
    for (number, (settings, base)) in cases.into_iter().enumerate() {
        let second = inputs.train(&format!("{settings} steps=10"));
        if number == 0 {
            second.assert_loss(5.2969);
        }
        inputs.output(&format!("export {} --adapter --out out --overwrite", second.folder));
        let named = inputs.read_json("out/adapter_config.json")["base_model_name_or_path"].take();
        assert!(named.as_str().unwrap().replace('\\', "/").ends_with(base), "{settings}: {named}");

        inputs.output(&format!("export {} --out merged --overwrite", second.folder));
        let expected = Weights::read(inputs.path("merged")).unwrap();
        for (name, tensor) in merged_adapter(&inputs).tensors {
            let [actual, expected] =
                [&tensor, &expected.tensors[&name]].map(|it| Vec::from_iter(it.iter::<f32>()));
            assert_close(&name, &actual, &expected, 1e-6);
        }
    }
}

fn the_mean_of_lora_runs_is_that_of_their_models(_: &Device) {
    let inputs = Inputs::cases("lora");
    let [first, other] = ["", "seed=1"].map(|settings| inputs.train(settings).folder);
    inputs.output(&format!("average {first} {other} --out mean.safetensors"));
    assert_loss(&inputs.json("train lm.toml model.init=mean.safetensors"), 5.3830);

    inputs.output(&format!("export {first} --adapter --out adapter"));
    let adapter = "adapter/adapter_model.safetensors";
    inputs.assert_fails(&format!("average {adapter} {adapter} --out other"), 2, &["PEFT adapter"]);
}

fn only_the_unedited_files_of_an_export_are_replaced(_: &Device) {
    let inputs = Inputs::cases("lm");
    let [first, second] = ["", "optimizer.lr=0.1"].map(|settings| inputs.train(settings).folder);
    let replace = format!("export {second} --out out --overwrite");
    inputs.write("out/config.json", "{\"my\": \"settings\"}");
    inputs.assert_fails(&replace, 2, &["config.json", "no export"]);
    assert_eq!(inputs.read_json("out/config.json")["my"], "settings");

    fs::rename(inputs.path("out/config.json"), inputs.path("out/mine.json")).unwrap();
    inputs.output(&format!("export {first} --out out"));
    inputs.assert_fails(&format!("export {second} --out out"), 2, &["pass --overwrite"]);
    let template = inputs.read("out/chat_template.jinja");
    let model = inputs.read("out/model.safetensors");
    inputs.write("out/chat_template.jinja", "edited");
    inputs.assert_fails(&replace, 2, &["chat_template.jinja", "edited since"]);
    assert!(inputs.read("out/model.safetensors") == model);

    inputs.write("out/chat_template.jinja", template);
    inputs.output(&replace);
    assert!(inputs.read("out/model.safetensors") != model);
    assert_eq!(inputs.read_json("out/mine.json")["my"], "settings");
}
