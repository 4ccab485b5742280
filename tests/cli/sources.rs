//! `data.sources`: several corpora with weights.

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};

use crate::inputs::Inputs;
use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: each_source_has_the_validation_loss_that_it_has_alone,
        the_weights_decide_what_is_learnt_and_may_differ_by_node,
        a_mixture_resumes_after_a_move_and_not_after_a_change,
        what_is_wrong_with_a_source_is_named,
    ]
}

/// Two corpora that have no character in common, and `mixed/run.toml` with these weights for them.
fn with_weights(letters: &str, digits: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("mixed/letters.txt", "abcdefg".repeat(100));
    sandbox.write("mixed/digits.jsonl", "{\"content\": \"0123456\"}\n".repeat(100));
    let settings = format!(
        "nodes = 2
        steps = 40
        strategy.kind = 'ddp'
        optimizer.lr = 0.02
        model = {{ kind = 'gpt', layers = 1, width = 16, heads = 2, context = 8 }}
        data.batch_size = 4
        data.sources = [
            {{ path = 'letters.txt', weight = {letters} }},
            {{ path = 'digits.jsonl', weight = {digits}, field = 'content' }},
        ]"
    );
    sandbox.write("mixed/run.toml", settings);
    sandbox
}

fn each_source_has_the_validation_loss_that_it_has_alone(_: &Device) {
    let inputs = Inputs::cases("lm");
    inputs.write(
        "models/llama/chat_template.jinja",
        include_str!("../reference/conversations/turns.jinja"),
    );
    inputs.write("chats.jsonl", include_str!("../reference/conversations/chats.jsonl"));
    let alone = |file: &str| {
        let trained =
            inputs.train(&format!("data.path={file} data.validation={file} model.context=64"));
        trained.summary["val_loss"].as_f64().unwrap()
    };
    let expected = [alone("docs.jsonl"), alone("chats.jsonl")];

    let entry = |file| format!("{{path='{file}',validation='{file}'}}");
    let sources = format!("data.sources=[{},{}]", entry("docs.jsonl"), entry("chats.jsonl"));
    let mixed = inputs.train(&format!("{sources} data.validation=0.1 model.context=64"));
    let scores = inputs.json(&format!("eval {}", mixed.folder));
    for (column, expected) in ["val_loss_docs", "val_loss_chats"].into_iter().zip(expected) {
        let logged = inputs.column(&format!("{}/metrics.csv", mixed.folder), column).pop().unwrap();
        let losses = [
            logged.parse().unwrap(),
            mixed.summary["metrics"][column].as_f64().unwrap(),
            scores["metrics"][column].as_f64().unwrap(),
        ];
        assert_close(column, &losses, &[expected; 3], 1e-5);
    }

    // A file in `data.validation` is the one set for all.
    let common = inputs.train(&format!("{sources} model.context=64"));
    common.assert_loss(expected[0]);
    assert!(common.summary["metrics"]["val_loss_docs"].is_null());

    let tokens = Inputs::cases("ids");
    let twice = "data.sources=[{path='tokens.npy',validation='tokens.npy'},{path='tokens.npy'}]";
    let trained = tokens.train(&format!("{twice} data.validation=0.2"));
    trained.assert_says(&["`tokens-2` trains on", "the `validation` of `tokens`"]);
    let summary = trained.summary;
    assert_close(
        "tokens",
        &[summary["metrics"]["val_loss_tokens"].as_f64().unwrap()],
        &[6.0478],
        1e-4,
    );
    assert!(summary["metrics"]["val_loss_tokens-2"].is_number());
}

fn the_weights_decide_what_is_learnt_and_may_differ_by_node(_: &Device) {
    let is_learnt = |letters, digits| {
        let summary = with_weights(letters, digits).json("train mixed/run.toml");
        ["val_loss_letters", "val_loss_digits"]
            .map(|key| summary["metrics"][key].as_f64().unwrap() < 1.0)
    };
    assert_eq!(is_learnt("1", "0"), [true, false]);
    assert_eq!(is_learnt("[1, 0]", "[0, 1]"), [true, true]);

    // Apart, the first node knows only its own source.
    let apart = "train mixed/run.toml strategy.kind=diloco strategy.sync_every=1000 eval.every=20 --out apart";
    let sandbox = with_weights("[1, 0]", "[0, 1]");
    sandbox.output(apart);
    let together = with_weights("1", "1");
    together.output(apart);
    let own_loss = |sandbox: &Sandbox| {
        let losses = sandbox.column("apart/metrics.csv", "local_val_loss");
        losses.iter().rev().find_map(|loss| loss.parse::<f64>().ok()).unwrap()
    };
    assert!(own_loss(&sandbox) > 2.0 && own_loss(&together) < 1.0);
}

fn a_mixture_resumes_after_a_move_and_not_after_a_change(_: &Device) {
    let sandbox = with_weights("[3, 1]", "1");
    let train = "eval.every=5 checkpoint.every=10";
    sandbox.output(&format!("train mixed/run.toml {train} --out whole"));
    sandbox.output(&format!("train mixed/run.toml {train} --stop-after 20 --out run"));
    std::fs::rename(sandbox.path("mixed"), sandbox.path("moved")).unwrap();
    let resume = |weight: &str| {
        let letters = format!("{{path='moved/letters.txt',weight={weight}}}");
        format!("resume run data.sources=[{letters},{{path='moved/digits.jsonl',field='content'}}]")
    };

    sandbox.assert_fails(&resume("[2,1]"), 2, &["`data.sources` has changed"]);
    sandbox.write("moved/letters.txt", "gfedcba".repeat(100));
    sandbox.assert_fails(&resume("[3,1]"), 2, &["checksum of the data"]);
    sandbox.write("moved/letters.txt", "abcdefg".repeat(100));
    sandbox.output(&resume("[3,1]"));
    sandbox.assert_same_run("whole", "run");
}

fn what_is_wrong_with_a_source_is_named(_: &Device) {
    for (letters, more, expected) in [
        ("1, wieght = 2", "", &["entry 1", "did you mean `weight`"][..]),
        ("'much'", "", &["entry 1", "`weight` must be a number"]),
        ("-1", "", &["`letters`", "0 or more"]),
        ("[1, 2, 3]", "", &["`letters`", "each of 2 nodes"]),
        ("[1, 0]", "", &["node 1 no weight"]),
        ("1, name = 'a,b'", "", &["entry 1", "`name`"]),
        ("1", "data.client=user", &["`data.client`", "`data.sources`"]),
        ("1", "model.context=200", &["letters.txt", "`model.context`"]),
        ("1", "--nodes 200", &["`letters`", "too few"]),
        ("1", "data.sources=[] data.kind=text", &["`data.sources` must be a list"]),
    ] {
        let sandbox = with_weights(letters, "0");
        sandbox.assert_fails(&format!("train mixed/run.toml {more}"), 2, expected);
    }
    let sandbox = with_weights("1", "1");
    let summary = sandbox.json("train mixed/run.toml data.path=mixed/letters.txt --steps 1");
    assert!(summary["metrics"]["val_loss_letters"].is_null());
    sandbox
        .write("both.toml", sandbox.text("mixed/run.toml") + "\ndata.path = 'mixed/letters.txt'");
    sandbox.assert_fails("train both.toml", 2, &["`data.path` cannot be set together"]);
}
