//! Baselines, multiple choice and chats, against what lm-evaluation-harness and `transformers` give in
//! `tests/reference/scoring`.

use std::path::Path;

use burn::tensor::Device;
use manynode::{LanguageModel, Registry};
use manynode_testkit::{Test, assert_close, gpu_name, tests};
use serde_json::{Value, json};

use crate::inputs::Inputs;
use crate::resuming::copy_folder;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: choices_are_scored_as_the_harness_scores_them;
        Cpu: a_published_model_has_the_loss_that_a_run_logs_at_step_0,
        step_0_is_logged_once_however_a_run_is_resumed,
        a_report_draws_step_0_and_takes_no_target_from_it,
        a_run_logs_the_scores_of_its_choices,
        a_malformed_question_is_refused_with_its_line,
        a_chat_is_answered_as_transformers_answers_it,
        the_generation_settings_of_a_model_are_the_defaults,
    ]
}

const SCORES: [&str; 3] = ["accuracy", "accuracy_norm", "gold_loss"];
const GENERATION: &str = "models/llama/generation_config.json";
const CHAT: &str = "sample models/llama --chat --prompt cat";
const LEARNING: &str = "nodes=2 steps=4 optimizer.lr=0.01 eval.every=2";

/// The tiny models and the questions.
fn with_questions() -> Inputs {
    let inputs = Inputs::cases("lm");
    let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference");
    copy_folder(&reference.join("scoring"), &inputs.path("."));
    let template = std::fs::read(reference.join("conversations/turns.jinja")).unwrap();
    inputs.write("models/llama/chat_template.jinja", template);
    inputs
}

fn recorded(inputs: &Inputs, name: &str) -> Value {
    inputs.read_json("recorded.json")[name].take()
}

#[track_caller]
fn assert_scores(actual: [f64; 3], expected: &Value) {
    assert_close("scores", &actual, &scores_in(expected, ""), 1e-5);
}

fn scores_in(object: &Value, prefix: &str) -> [f64; 3] {
    SCORES.map(|name| object[format!("{prefix}{name}")].as_f64().unwrap())
}

fn choices_are_scored_as_the_harness_scores_them(device: &Device) {
    let inputs = with_questions();
    let device = if *device == Device::flex() { "cpu".into() } else { gpu_name() };
    let cut = "models/llama model.context=20";
    for (model, name) in
        [("models/llama", "llama"), (cut, "cut"), ("models/start-token", "started")]
    {
        let scores =
            inputs.json(&format!("eval {model} --choices questions.jsonl --device {device}"));
        assert_scores(scores_in(&scores, ""), &recorded(&inputs, name));
        assert_eq!(scores["questions"], 60);
    }
    let remarks = inputs.stderr(&format!("eval {cut} --choices questions.jsonl"));
    assert!(remarks.contains("of 60 queries lost their start"), "{remarks}");
}

fn a_published_model_has_the_loss_that_a_run_logs_at_step_0(_: &Device) {
    let inputs = with_questions();
    let untrained = inputs.train("").summary["val_loss"].as_f64().unwrap();
    let eval = "eval models/llama data.validation=docs.jsonl model.context=16";
    assert_eq!(inputs.stderr(eval), "");
    assert_close("loss", &[inputs.json(eval)["val_loss"].as_f64().unwrap()], &[untrained], 1e-6);
    let both = inputs.json(&format!("{eval} model.context=20 --choices questions.jsonl"));
    assert!(both["val_loss"].is_number());
    assert_scores(scores_in(&both, ""), &recorded(&inputs, "cut"));

    for strategy in ["ddp", "diloco", "async-diloco"] {
        let trained = inputs.train(&format!("{LEARNING} --strategy {strategy}"));
        let column = |name| inputs.column(&format!("{}/metrics.csv", trained.folder), name);
        assert_eq!(column("step"), ["0", "2", "4"]);
        assert_close("loss", &[column("val_loss")[0].parse::<f64>().unwrap()], &[untrained], 1e-6);
        let first =
            ["train_loss", "sim_seconds", "collection_bytes"].map(|it| column(it).remove(0));
        assert_eq!(first, ["", "0", "0"]);
    }
    // Of a data set, only the held-out split is read, which may also lie alone.
    inputs.write("set/test-0.jsonl", inputs.read("docs.jsonl"));
    let of_folder = eval.replace("docs.jsonl", "set");
    assert_eq!(inputs.json(&of_folder), inputs.json(eval));
    inputs.write("set/train-0.jsonl", "{\"text\": \"never read\"}\nbroken");
    assert_eq!(inputs.json(&of_folder), inputs.json(eval));
    inputs.assert_fails("eval models/llama", 2, &["data.validation=FILE", "--choices"]);
    inputs.assert_fails("eval corpora", 2, &["config.json"]);
    inputs.write("short.txt", "the cat");
    inputs.assert_fails("eval models/llama data.validation=short.txt", 2, &["validation tokens"]);
}

fn step_0_is_logged_once_however_a_run_is_resumed(_: &Device) {
    let inputs = with_questions();
    let train = format!("train lm.toml {LEARNING} eval.choices=questions.jsonl");
    inputs.output(&format!("{train} --out whole"));
    for folder in ["stopped", "killed"] {
        inputs.output(&format!("{train} --stop-after 1 --out {folder}"));
    }
    // A kill before the first checkpoint leaves the row of step 0, and nothing to go on from.
    for file in ["summary.json", "model.safetensors"] {
        std::fs::remove_file(inputs.path("killed").join(file)).unwrap();
    }
    for entry in inputs.path("killed/checkpoints").read_dir().unwrap().map(Result::unwrap) {
        if !entry.file_name().to_string_lossy().starts_with('.') {
            let path = entry.path();
            std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).unwrap();
        }
    }
    let questions = inputs.text("questions.jsonl");
    inputs.write("questions.jsonl", questions.replacen("cat", "dog", 1));
    inputs.assert_fails("resume stopped", 2, &["checksum of eval.choices"]);
    inputs.write("questions.jsonl", questions);
    for folder in ["stopped", "killed"] {
        inputs.output(&format!("resume {folder}"));
        inputs.assert_same_run("whole", folder);
    }
}

fn a_report_draws_step_0_and_takes_no_target_from_it(_: &Device) {
    let inputs = with_questions();
    // At this rate no step is as good as the start.
    let folder = inputs.train("steps=2 eval.every=1 optimizer.lr=1").folder;
    let metrics = format!("{folder}/metrics.csv");
    let losses = inputs.column(&metrics, "val_loss");
    let losses = Vec::from_iter(losses.iter().map(|loss| loss.parse::<f64>().unwrap()));
    assert!(losses[0] < losses[1].min(losses[2]));
    let report = || {
        let table = inputs.output(&format!("report {folder} --out report.html"));
        (table, inputs.text("report-files/loss-steps.svg"))
    };
    let (table, plot) = report();
    let rows = inputs.text(&metrics);
    let later_rows = rows.split_inclusive('\n').filter(|row| !row.starts_with("0,"));
    inputs.write(&metrics, String::from_iter(later_rows));
    let (table_without, plot_without) = report();
    assert_eq!(table, table_without);
    assert_ne!(plot, plot_without);
}

fn a_run_logs_the_scores_of_its_choices(_: &Device) {
    let inputs = with_questions();
    let settings = "eval.choices=questions.jsonl data.validation=0 model.lora.rank=2";
    let trained = inputs.train(&format!("{LEARNING} {settings} --strategy diloco"));
    let logged = |row: usize| {
        let metrics = format!("{}/metrics.csv", trained.folder);
        SCORES.map(|name| inputs.column(&metrics, &format!("choices_{name}"))[row].parse().unwrap())
    };
    assert_scores(logged(0), &recorded(&inputs, "llama"));
    let at_end = inputs.json(&format!("eval {} --choices questions.jsonl", trained.folder));
    assert_scores(logged(2), &at_end);
    assert_scores(scores_in(&trained.summary["metrics"], "choices_"), &at_end);
    assert_ne!(logged(0)[2], logged(2)[2]);
    inputs.assert_fails("train eval.choices=questions.jsonl", 2, &["`eval.choices`", "tokenizer"]);
}

fn a_malformed_question_is_refused_with_its_line(_: &Device) {
    let inputs = with_questions();
    let good = json!({"query": "", "choices": ["a", "b"], "gold": 1});
    let with = |key: &str, value: Value| {
        let mut record = good.clone();
        record[key] = value;
        record.to_string()
    };
    let eval = "eval models/llama --choices bad.jsonl";
    for (record, cause) in [
        (r#"{"query": "a", "choices": ["#.into(), "not a whole JSON object"),
        (r#"{"query": "a", "choices": ["a", "b"]}"#.into(), "has no `gold`"),
        (with("query", json!(7)), "`query` that is not text"),
        (with("choices", json!("a")), "two or more texts"),
        (with("choices", json!(["a"])), "two or more texts"),
        (with("choices", json!(["a", null])), "entry 1 of `choices` that is not text"),
        (with("choices", json!(["", "b"])), "entry 0 of `choices` that is empty"),
        (with("choices", json!(["a", "cat ".repeat(200)])), "the model takes 128"),
        (with("gold", json!(2)), "no index from 0 to 1"),
        (with("gold", json!(-1)), "no index from 0 to 1"),
        (with("gold", json!("1")), "`gold` \"1\""),
    ] {
        inputs.write("bad.jsonl", format!("{good}\n\n{record}\n{good}\n"));
        inputs.assert_fails(eval, 2, &["bad.jsonl", "line 3", cause]);
    }
    inputs.assert_refused("eval.choices=bad.jsonl", &["bad.jsonl", "line 3"]);
    inputs.write("bad.jsonl", "\n");
    inputs.assert_fails(eval, 2, &["bad.jsonl", "no questions"]);
}

fn a_chat_is_answered_as_transformers_answers_it(_: &Device) {
    let inputs = with_questions();
    let greedy = format!("{CHAT} --tokens 24 --temperature 0");
    let answer = recorded(&inputs, "answer");
    assert_eq!(inputs.json(&greedy)["tokens"], answer);
    let penalised = inputs.json(&format!("{greedy} --repetition-penalty 1.5"));
    assert_eq!(penalised["tokens"], recorded(&inputs, "penalised"));

    inputs.write(GENERATION, json!({"eos_token_id": [2, answer[3]]}).to_string());
    let ended = inputs.json(CHAT);
    assert_eq!(ended["tokens"].as_array().unwrap()[..], answer.as_array().unwrap()[..4]);
    assert_eq!(ended["has_ended"], true);
    assert_eq!(ended["text"], inputs.json(&format!("{CHAT} --tokens 3"))["text"]);
    assert_eq!(inputs.json(&format!("{greedy} --ignore-end"))["tokens"], answer);

    // A run keeps the template and the settings.
    let run = inputs.train("").folder;
    std::fs::remove_dir_all(inputs.path("models/llama")).unwrap();
    let model =
        LanguageModel::open(inputs.path(&run), &["device=cpu"], &Registry::default()).unwrap();
    assert_eq!(json!(model.chat("cat", 24, &model.chat_sampling().unwrap()).unwrap()), ended);
    inputs.assert_fails("sample models/sharded --chat --prompt cat", 2, &["`--chat`", "template"]);
}

fn the_generation_settings_of_a_model_are_the_defaults(_: &Device) {
    let inputs = with_questions();
    let own = json!({"do_sample": true, "temperature": 0.5, "top_k": 40, "top_p": 0.5, "max_new_tokens": 30});
    inputs.write(GENERATION, own.to_string());
    let by_default = inputs.json(CHAT);
    assert_eq!(by_default["tokens"].as_array().unwrap().len(), 30);
    for flag in ["--temperature 0.01", "--top-k 300", "--top-p 1", "--seed 1"] {
        assert_ne!(inputs.json(&format!("{CHAT} {flag}")), by_default, "{flag}");
    }
    inputs.write(GENERATION, "{}");
    let flags = "--temperature 0.5 --top-k 40 --top-p 0.5 --tokens 30";
    assert_eq!(inputs.json(&format!("{CHAT} {flags}")), by_default);
    let greedy = inputs.json(&format!("{CHAT} --tokens 24"));
    assert_eq!(greedy["tokens"], recorded(&inputs, "answer"));
    assert_ne!(inputs.json(&format!("{CHAT} --tokens 24 --seed 0")), greedy);

    inputs.assert_fails(&format!("{CHAT} --top-p 1.5"), 2, &["`top-p`", "from 0 to 1"]);
    inputs.write(GENERATION, r#"{"top_p": "high"}"#);
    inputs.assert_fails(CHAT, 2, &["generation_config.json", "`top_p`"]);
    inputs.write(GENERATION, r#"{"num_beams": 4}"#);
    assert!(inputs.stderr(&format!("{CHAT} --tokens 1")).contains("`num_beams`"));
}
