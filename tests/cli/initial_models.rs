//! `model.init` is read as `transformers` reads it, or refused by the cause.

use std::fs;

use burn::tensor::Device;
use manynode_testkit::{Test, tests};
use serde_json::json;

use crate::inputs::Inputs;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: every_way_to_state_a_shape_gives_the_loss_of_transformers,
        documents_start_as_their_tokenizer_starts_a_text,
        a_tokenizer_has_the_tokens_that_its_settings_list,
        a_token_that_the_model_lacks_matters_only_in_a_text,
        weights_without_a_config_give_their_vocabulary,
        what_is_no_model_is_blamed_on_its_own_key,
    ]
}

fn every_way_to_state_a_shape_gives_the_loss_of_transformers(_: &Device) {
    let inputs = Inputs::cases("ids");
    let cases = [
        ("llama", 6.0478),
        ("gpt2-other-names", 6.2167),
        ("empty-scaling", 6.0468),
        ("context-beside", 6.0369),
        ("named-weights", 6.0837),
        ("head-differs model.tie_embeddings=false", 6.0477),
        ("with-adapter/model.safetensors", 6.0478),
    ];
    for (model, loss) in cases {
        inputs.train(&format!("model.init=models/{model}")).assert_loss(loss);
    }
    inputs.assert_refused("model.init=models/head-differs", &["`tie_word_embeddings`"]);
    inputs.assert_refused("model.init=models/with-adapter", &["adapter_config.json"]);
}

fn documents_start_as_their_tokenizer_starts_a_text(_: &Device) {
    let inputs = Inputs::cases("lm");
    inputs.train("").assert_loss(6.0807);
    inputs.train("model.init=models/start-token").assert_loss(6.1236);
    inputs.train("data.start_of_text=1").assert_loss(6.1236);
    let without = inputs.train("model.init=models/start-token data.start_of_text=false");
    without.assert_loss(6.0807);
    inputs.assert_refused("data.start_of_text=296", &["`data.start_of_text`"]);

    // A run hands its choice on to its prompts, and to the runs that start from it.
    inputs.train(&format!("model.init={}", without.folder)).assert_loss(6.0807);
    let sample = |model: &str| {
        inputs.json(&format!("sample {model} --prompt cat --temperature 0 --tokens 5"))
    };
    assert_eq!(sample(&without.folder), sample("models/llama"));
    assert_ne!(sample(&without.folder), sample("models/start-token"));
}

fn a_tokenizer_has_the_tokens_that_its_settings_list(_: &Device) {
    let inputs = Inputs::cases("lm");
    let tool =
        "model.init=models/token-in-settings data.path=tool.jsonl data.validation=tool.jsonl";
    inputs.train(tool).assert_loss(6.0839);

    let settings = "models/token-in-settings/tokenizer_config.json";
    let listed = inputs.text(settings);
    inputs.write(settings, json!({ "additional_special_tokens": ["<tool>"] }).to_string());
    inputs.train(tool).assert_loss(6.0839);
    inputs.write(settings, listed.replace("\"296\"", "\"298\""));
    inputs.assert_refused(tool, &["tokenizer_config.json", "`<tool>`"]);
}

fn a_token_that_the_model_lacks_matters_only_in_a_text(_: &Device) {
    let inputs = Inputs::cases("lm");
    inputs.train("model.init=models/spare-token").assert_loss(6.1135);
    inputs.write("docs.jsonl", inputs.text("docs.jsonl") + "{\"text\": \"[PAD]\"}\n");
    inputs.assert_refused("model.init=models/spare-token", &["docs.jsonl", "`[PAD]`"]);
}

fn weights_without_a_config_give_their_vocabulary(_: &Device) {
    let inputs = Inputs::cases("ids");
    let shape = "model.kind=llama model.layers=2 model.heads=2 model.kv_heads=1 model.width=16 \
        model.mlp_width=24 model.norm_eps=1e-6 model.tie_embeddings=false";
    fs::remove_file(inputs.path("models/llama/config.json")).unwrap();
    inputs.train(shape).assert_loss(6.0478);
    for file in ["config.json", "tokenizer.json"] {
        fs::remove_file(inputs.path(&format!("models/sharded/{file}"))).unwrap();
    }
    inputs.train(&format!("{shape} model.init=models/sharded")).assert_loss(6.0478);
}

fn what_is_no_model_is_blamed_on_its_own_key(_: &Device) {
    let inputs = Inputs::cases("lm");
    for more in ["", "model.kind=llama data.tokenizer=bytes", "data.kind=text"] {
        inputs.assert_refused(
            &format!("model.init=modles/llama {more}"),
            &["`model.init`", "modles"],
        );
    }
    inputs.write("adapter/adapter_config.json", "{}");
    inputs.assert_refused("model.init=adapter", &["`model.init`", "adapter: holds a PEFT adapter"]);

    inputs.write("config (1).json", inputs.read("models/llama/config.json"));
    let output = inputs.command("plan").arg("config (1).json").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("must be named config.json"));
}
