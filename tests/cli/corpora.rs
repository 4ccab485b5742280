//! Which files of a folder are its corpus, and which of those are held out.

use std::fs;
use std::path::Path;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};

use crate::inputs::Inputs;
use crate::resuming::copy_folder;
use crate::sandbox::gzip;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: what_lies_beside_the_data_is_not_trained_on,
        a_shard_beside_its_copy_counts_once,
        held_out_splits_are_never_trained_on,
        a_validation_split_is_the_validation_set,
        an_unclear_corpus_is_refused_with_what_was_found,
        a_partition_names_the_client,
        the_path_chooses_the_kind_of_data,
        stored_runs_resume_on_the_data_that_they_began_with,
    ]
}

const OTHER_RECORDS: &str = "{\"text\": \"words that no training text has, many times over\"}\n";

fn what_lies_beside_the_data_is_not_trained_on(_: &Device) {
    let inputs = Inputs::cases("text");
    let clean = inputs.train("");
    clean.assert_loss(5.4658);
    inputs.write("mess/docs.jsonl", inputs.read("docs.jsonl"));
    for name in
        ["README.txt", "NOTICE-third-party.txt", "_SUCCESS", "more.jsonl.part", "a.tmp.jsonl"]
    {
        inputs.write(&format!("mess/{name}"), OTHER_RECORDS);
    }
    for path in ["corpora/licence", "corpora/unfinished", "mess"] {
        inputs.assert_same_bits(&format!("data.path={path}"), &clean).assert_says(&["left out"]);
    }
    inputs.assert_same_bits("data.path=corpora/nulls", &clean).assert_says(&["is null in"]);
    inputs.assert_refused("data.path=corpora/pointer", &["b.txt", "git lfs pull"]);
    inputs.assert_refused("data.path=docs.csv", &["docs.csv", "is a table"]);

    // The licence is the only `.txt` here, and must not pass for the corpus.
    inputs.write("pages/a.md", inputs.read("docs.jsonl"));
    let pages = inputs.train("data.path=pages");
    inputs.write("pages/LICENSE.txt", "Permission is granted. ".repeat(99));
    inputs.assert_same_bits("data.path=pages", &pages);

    let inputs = Inputs::cases("tokens");
    let clean = inputs.train("");
    clean.assert_loss(5.3016);
    assert_eq!(inputs.assert_same_bits("data.path=megatron", &clean).summary["params"], 2456);
}

fn a_shard_beside_its_copy_counts_once(_: &Device) {
    let inputs = Inputs::cases("text");
    let clean = inputs.train("");
    inputs.assert_same_bits("data.path=corpora/twice", &clean).assert_says(&["docs.jsonl.gz"]);
    inputs.write("corpora/twice/docs (1).jsonl", inputs.read("docs.jsonl"));
    inputs.assert_same_bits("data.path=corpora/twice", &clean);

    inputs.write("corpora/twice/docs.jsonl.gz", gzip(OTHER_RECORDS.as_bytes()));
    inputs.assert_refused("data.path=corpora/twice", &["docs.jsonl.gz", "holds something else"]);

    inputs.write("apart/raw/docs.jsonl", inputs.read("docs.jsonl"));
    inputs.write("apart/packed/Docs.jsonl.gz", gzip(&inputs.read("docs.jsonl")));
    inputs.assert_same_bits("data.path=apart", &clean).assert_says(&["Docs.jsonl.gz"]);

    // Nor is a copy of the validation set trained on.
    inputs.write("named/docs.jsonl", inputs.read("docs.jsonl"));
    inputs.write("named/kept.jsonl", OTHER_RECORDS);
    let settings = "data.path=named data.validation=named/kept.jsonl";
    let clean = inputs.train(settings);
    inputs.write("named/kept.jsonl.gz", gzip(OTHER_RECORDS.as_bytes()));
    assert_eq!(inputs.train(settings).checksum, clean.checksum);
}

fn held_out_splits_are_never_trained_on(_: &Device) {
    let inputs = Inputs::cases("text");
    let clean = inputs.train("");
    inputs.write("splits/train.jsonl", inputs.read("docs.jsonl"));
    for name in ["test.jsonl", "eval-00.jsonl", "Evaluation/0.jsonl", "wiki.testing.jsonl"] {
        inputs.write(&format!("splits/{name}"), OTHER_RECORDS);
    }
    assert_eq!(inputs.assert_same_bits("data.path=splits", &clean).checksum, clean.checksum);
    for name in ["dev.jsonl", "val_0.jsonl", "validation/0.jsonl"] {
        inputs.write(&format!("splits/{name}"), OTHER_RECORDS);
    }
    let trained = inputs.train("data.path=splits data.validation=0.1");
    assert_eq!(trained.checksum, clean.checksum);
    trained.assert_says(&["6 more are left out, as held-out data"]);
}

fn a_validation_split_is_the_validation_set(_: &Device) {
    let inputs = Inputs::cases("text");
    let folder = "corpora/with-dev";
    // Both sets are then long enough to be kept in the cache.
    for name in ["train", "dev"] {
        let path = format!("{folder}/{name}.jsonl");
        inputs.write(&path, inputs.text(&path).repeat(400));
    }
    let named = format!("data.path={folder}/train.jsonl data.validation={folder}/dev.jsonl");
    let clean = inputs.train(&named);
    for settings in
        [format!("data.path={folder}"), format!("data.path={folder} data.validation={folder}")]
    {
        let trained = inputs.assert_same_bits(&settings, &clean);
        assert_eq!(trained.checksum, clean.checksum);
        assert!(!trained.remarks.contains("warning"), "{}", trained.remarks);
        let scores = inputs.json(&format!("eval {}", trained.folder));
        assert_eq!(scores["val_loss"], clean.summary["val_loss"]);
    }
}

fn an_unclear_corpus_is_refused_with_what_was_found(_: &Device) {
    let inputs = Inputs::cases("text");
    inputs.write("cut/all.jsonl", inputs.read("docs.jsonl"));
    inputs.write("cut/val.jsonl", OTHER_RECORDS);
    inputs.assert_refused("data.path=cut", &["all.jsonl", "the whole corpus"]);

    let cases: [&[&str]; 5] = [
        &["test.txt", "dev.txt"],
        &["train.txt", "test.txt", "all.txt"],
        &["docs.jsonl", "urls.txt"],
        &["docs.jsonl", "docs.ndjson"],
        &["notes.txt", "wiki_00", "wiki_01"],
    ];
    for (number, names) in cases.into_iter().enumerate() {
        for name in names {
            let content = if name.contains("json") { OTHER_RECORDS } else { "Some plain text." };
            inputs.write(&format!("case-{number}/{name}"), content);
        }
        let listed = [names[0], names[names.len() - 1], "name the file or subfolder"];
        inputs.assert_refused(&format!("data.path=case-{number} data.validation=0"), &listed);
    }
}

fn a_partition_names_the_client(_: &Device) {
    let inputs = Inputs::cases("text");
    let settings = "data.path=corpora/by-user data.client=user";
    let trained = inputs.train(settings);
    assert_eq!(trained.summary["nodes"], 3);
    let user = |name| inputs.path(&format!("corpora/by-user/user={name}"));
    fs::rename(user("c"), user("dev")).unwrap();
    inputs.assert_same_bits(settings, &trained);
}

fn the_path_chooses_the_kind_of_data(_: &Device) {
    let inputs = Inputs::cases("text");
    inputs.write("table.csv", format!("a,b,label\n{}", "1,2,x\n3,4,y\n".repeat(10)));
    inputs.write("unknown.dat", "1 2 3");
    let cases = [
        ("docs.jsonl", "text", "gpt"),
        ("corpora/licence", "text", "gpt"),
        ("tokens.npy model.context=8", "tokens", "gpt"),
        ("megatron model.context=8", "tokens", "gpt"),
        ("megatron/news_text_document model.context=8", "tokens", "gpt"),
        ("table.csv", "csv", "mlp"),
        ("tokens.npy model.init=models/llama model.context=8", "tokens", "llama"),
    ];
    for (path, data, model) in cases {
        inputs.output(&format!("train data.path={path} --nodes 1 --steps 1 --out run --overwrite"));
        let settings = &inputs.json("inspect run")["settings"];
        assert_eq!(
            [&settings["data"]["kind"], &settings["model"]["kind"]],
            [data, model],
            "{path}"
        );
    }
    inputs.assert_fails("train data.path=unknown.dat", 2, &["`data.kind` is needed"]);
    inputs.assert_fails("train data.path=docs.csv model.init=models/llama", 2, &["is a table"]);
}

/// The fixtures were stopped halfway by a version that trained on every file and column, and the losses
/// are those with which it ended them.
fn stored_runs_resume_on_the_data_that_they_began_with(_: &Device) {
    let inputs = Inputs::cases("text");
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/first-edition");
    copy_folder(&fixtures, &inputs.path("stored"));
    let runs = [
        ("folder", 4.987568),
        ("start-token", 5.433386),
        ("listed-token", 5.422743),
        ("tokens", 5.991419),
        ("table", 0.709759),
    ];
    for (run, expected) in runs {
        inputs.output(&format!("eval stored/{run}"));
        inputs.output(&format!("resume stored/{run} --stop-after 7"));
        let loss = inputs.json(&format!("resume stored/{run}"))["val_loss"].as_f64().unwrap();
        assert_close(run, &[loss], &[expected], 1e-5);
    }
    let scored = "eval stored/folder data.validation=stored/corpus/dev.jsonl";
    inputs.assert_fails(scored, 2, &["dev.jsonl", "was trained on"]);
}
