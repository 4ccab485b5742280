//! Text in the forms that other tools write, its tokenizers, and the cache of its tokens.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use burn::tensor::Device;
use manynode::Key;
use manynode::data::Tokenizer;
use manynode_base::text;
use manynode_testkit::{Test, tests};
use serde_json::json;

use crate::inputs::Inputs;
use crate::sandbox::{gzip, utf16};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: every_form_of_the_records_gives_the_same_bits,
        a_folder_leaves_out_hidden_validation_and_other_files,
        what_is_no_record_is_named_with_its_place,
        a_damaged_file_is_refused_and_never_panics,
        input_past_a_limit_is_refused,
        a_fixed_alphabet_numbers_the_characters,
        records_get_the_tokens_that_python_gives,
        the_end_of_text_is_found_beside_the_tokenizer,
        a_tokenizer_gives_its_text_back,
        a_long_text_gets_the_tokens_of_the_whole,
        a_long_text_is_decoded_as_a_whole,
        the_cache_is_used_until_the_corpus_or_tokenizer_changes,
        runs_that_start_together_share_one_cache,
    ]
}

/// For runs of which only the data matters.
const ONE_STEP: &str = "steps=1 data.validation=0";

fn every_form_of_the_records_gives_the_same_bits(_: &Device) {
    let inputs = Inputs::new("text");
    let clean = inputs.train("");
    let lines = inputs.text("text/records.jsonl");
    let windows = format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n \r\n"));
    let (first, second) = lines.as_bytes().split_at(500);
    inputs.write("windows.JSONL", &windows);
    inputs.write("wide.jsonl", utf16(&windows, u16::to_le_bytes));
    inputs.write("old-mac.ndjson", lines.trim_end().replace('\n', "\r"));
    inputs.write("c4.json.gz", [gzip(first), gzip(second)].concat());
    inputs.write("unnamed", &lines);
    inputs.write("misnamed.txt", &lines);
    for path in [
        "text/records.jsonl",
        "text/content.jsonl data.field=content",
        "text/records.parquet",
        "text/parts",
        "windows.JSONL",
        "wide.jsonl",
        "old-mac.ndjson",
        "c4.json.gz",
        "unnamed",
        "misnamed.txt",
        "formats/frames.jsonl.zst",
        "formats/none.parquet",
        "formats/gzip.parquet",
        "formats/brotli.parquet",
        "formats/lz4.parquet",
        "formats/zstd.parquet",
    ] {
        let trained = inputs.assert_same_bits(&format!("data.path={path}"), &clean);
        assert_eq!(trained.checksum, clean.checksum, "{path}");
    }
    let with_nulls = "data.path=formats/nested-nulls.parquet data.field=meta.body";
    inputs.assert_same_bits(with_nulls, &clean).assert_says(&["null in 2 of the records"]);
}

fn a_folder_leaves_out_hidden_validation_and_other_files(_: &Device) {
    let inputs = Inputs::new("text");
    let clean = inputs.train("data.validation=text/records.jsonl");
    inputs.write("text/parts/.cache/notes.txt", "HIDDEN");
    inputs.write("text/parts/README.md", "# ABOUT");
    inputs.write("text/parts/dataset_info.json", "{\n  \"text\": \"ABOUT\"\n}");
    inputs.write("text/parts/test/0.parquet", inputs.read("text/records.parquet"));
    let trained =
        inputs.assert_same_bits("data.path=text/parts data.validation=text/parts/test", &clean);
    assert_eq!(trained.checksum, clean.checksum);
    trained.assert_says(&["README.md and 1 more", "left out"]);

    inputs.train("data.path=text/parts").assert_says(&["0.parquet is left out"]);
    let same = inputs.train("data.validation=text/../text/plain.txt");
    same.assert_says(&["warning: `data.validation` is `data.path`"]);
    inputs.write("empty/.hidden", "");
    inputs.assert_refused("data.path=empty", &["holds no files"]);
}

fn what_is_no_record_is_named_with_its_place(_: &Device) {
    let inputs = Inputs::new("text");
    inputs.assert_refused("data.path=text/content.jsonl", &["line 1", "`data.field`", "`content`"]);
    inputs.assert_refused(
        "data.path=text/records.parquet data.field=body",
        &["`data.field`", "`text`"],
    );
    inputs.assert_refused("data.path=text/records.parquet data.field=id", &["column of strings"]);
    inputs.assert_refused("data.path=tokens/array.npy", &["is a .npy file"]);
    for (content, expected) in [
        ("{\"text\": \"a\"}\n\n{\"text\": \"b", "line 3 is not a whole JSON object"),
        ("{\"text\": \"a\"}\n{\"text\": [\"b\"]}\n", "line 2 has no text in `text`"),
        ("[\n  {\"text\": \"a\"}\n]\n", "JSON array"),
        ("{\n  \"text\": \"a\"\n}\n", "each record must be on one line"),
        ("\n\n", "is empty"),
    ] {
        inputs.write("bad.json", content);
        inputs.assert_refused("data.path=bad.json", &["bad.json", expected]);
    }
}

fn a_damaged_file_is_refused_and_never_panics(_: &Device) {
    let inputs = Inputs::new("text");
    for name in ["none.parquet", "zstd.parquet", "frames.jsonl.zst"] {
        let whole = inputs.read(&format!("formats/{name}"));
        inputs.write(name, &whole[..whole.len() - 9]);
        inputs.assert_refused(&format!("data.path={name}"), &[name, "cut short or damaged"]);
        for at in (0..whole.len()).step_by(whole.len() / 40) {
            let mut damaged = whole.clone();
            damaged[at] ^= 0x81;
            inputs.write(name, damaged);
            // The context is longer than the text, so a file that can still be read is refused too.
            inputs.assert_refused(&format!("data.path={name} model.context=9999"), &[]);
        }
    }
    let mut frames = inputs.read("formats/frames.jsonl.zst");
    *frames.last_mut().unwrap() ^= 1;
    inputs.write("sum.zst", frames);
    inputs.assert_refused("data.path=sum.zst", &["checksum does not match"]);

    // The crate panics on a normalizer whose table cannot be decoded.
    let table = r#""normalizer":{"type":"Precompiled","precompiled_charsmap":"AA=="}"#;
    inputs.write(
        "bad.json",
        inputs.text("tokenizers/gpt2.json").replace(r#""normalizer":null"#, table),
    );
    inputs
        .assert_refused("data.tokenizer=bad.json", &["bad.json", "is not a whole tokenizer.json"]);
    inputs.assert_refused("data.tokenizer=text", &["holds no tokenizer.json"]);
}

fn input_past_a_limit_is_refused(_: &Device) {
    let inputs = Inputs::new("text");
    let mebibyte = gzip(&[b'a'; 1 << 20]);
    inputs.write(
        "long.jsonl.gz",
        [gzip(b"{\"text\": \"a\"}\n{\"text\": \""), mebibyte.repeat(2000)].concat(),
    );
    inputs.assert_refused("data.path=long.jsonl.gz", &["line 2 is longer than 64 MiB"]);
    inputs.write("long.txt.gz", mebibyte.repeat(2000));
    let subwords = "data.path=long.txt.gz data.tokenizer=tokenizers/gpt2.json";
    inputs.assert_refused(subwords, &["more than 4 MiB without a break"]);
}

fn a_fixed_alphabet_numbers_the_characters(_: &Device) {
    let inputs = Inputs::new("text");
    inputs.write("abc.txt", "abcab".repeat(40));
    inputs.write("abc.bin", [2, 0, 3, 0, 0, 0, 2, 0, 3, 0].repeat(40));
    let expected = inputs.train("data.kind=tokens data.path=abc.bin data.vocab=6");
    let trained =
        inputs.assert_same_bits("data.path=abc.txt data.characters=céab data.vocab=6", &expected);
    assert_eq!(trained.schema()["vocabulary"], json!(["c", "é", "a", "b"]));
    inputs.assert_refused(
        "data.path=abc.txt data.characters=ab",
        &["abc.txt", "'c'", "`data.characters`"],
    );
    inputs.assert_refused("data.path=abc.txt data.characters=abca", &["'a' twice"]);
    inputs.assert_refused("data.path=abc.txt data.vocab=2", &["`data.vocab`", "3 tokens"]);
}

/// The tokenizer's file also asks for truncation, padding, dropout and a special token at the start.
fn records_get_the_tokens_that_python_gives(_: &Device) {
    let inputs = Inputs::new("text");
    let expected =
        inputs.train("data.kind=tokens data.path=tokenizers/gpt2-records.bin data.vocab=360");
    inputs.write("gpt2/tokenizer.json", inputs.read("tokenizers/gpt2.json"));
    for settings in [
        "data.path=text/records.jsonl data.tokenizer=tokenizers/gpt2.json",
        "data.path=text/records.parquet data.tokenizer=gpt2",
    ] {
        let settings = format!("{settings} data.start_of_text=false");
        assert_eq!(inputs.assert_same_bits(&settings, &expected).checksum, expected.checksum);
    }

    inputs.write("accents.jsonl", "{\"text\": \"\\u00e9\"}\n{\"text\": \"é\"}\n".repeat(30));
    inputs.write("accents.bin", [0xc3, 0, 0xa9, 0, b'\n', 0].repeat(60));
    let expected = inputs.train("data.kind=tokens data.path=accents.bin data.vocab=256");
    let bytes = inputs.assert_same_bits("data.path=accents.jsonl data.tokenizer=bytes", &expected);
    assert_eq!(bytes.schema()["tokenizer"], "bytes");
}

fn the_end_of_text_is_found_beside_the_tokenizer(_: &Device) {
    let inputs = Inputs::new("text");
    let records = "data.path=text/records.jsonl data.tokenizer=tokenizers/llama3.json";
    inputs.assert_refused(records, &["`data.end_of_text` is needed"]);
    inputs.assert_refused(&format!("{records} data.end_of_text=360"), &["`data.end_of_text`"]);
    assert_eq!(inputs.train(&format!("{records} data.end_of_text=7")).schema()["end_of_text"], 7);

    inputs.write("model/tokenizer.json", inputs.read("tokenizers/llama2.json"));
    let read = || Tokenizer::read(&inputs.path("model"), None).unwrap();
    assert_eq!(read().end_of_text(), Some(1));
    inputs.write("model/tokenizer_config.json", r#"{"model_max_length": 1024}"#);
    inputs.write("model/config.json", r#"{"eos_token_id": [5, 6]}"#);
    assert_eq!(read().end_of_text(), Some(5));
    inputs.write("model/special_tokens_map.json", r#"{"eos_token": {"content": "<unk>"}}"#);
    assert_eq!(read().end_of_text(), Some(0));
    inputs.write("model/tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
    assert_eq!(read().end_of_text(), Some(1));
    let files = read().files();
    assert_eq!(files.len(), 3);
    assert!(files.iter().all(|(name, bytes)| *bytes == inputs.read(&format!("model/{name}"))));
}

fn a_tokenizer_gives_its_text_back(_: &Device) {
    let inputs = Inputs::new("text");
    let text = "déjà vu<|endoftext|> 🦀";
    let alphabet = std::collections::BTreeSet::from_iter(text.chars());
    for tokenizer in [
        Tokenizer::characters(alphabet.into_iter().rev().collect()),
        Tokenizer::bytes(),
        Tokenizer::read(&inputs.path("tokenizers/gpt2.json"), None).unwrap(),
    ] {
        let tokens = tokenizer.encode(text).unwrap();
        assert_eq!(tokenizer.decode(&tokens).unwrap(), text, "{tokenizer:?}");
    }
}

/// About `bytes` of words, with the runs of spaces, digits and signs that a wrong cut would split.
fn awkward_text(inputs: &Inputs, bytes: usize) -> String {
    let plain = inputs.text("text/plain.txt");
    let words = Vec::from_iter(plain.split_inclusive(' '));
    let oddities = [
        " ",
        "\n",
        "1234567",
        "=",
        "it's",
        "日本語。\n",
        "e\u{301}",
        "<|endoftext|>",
        "</s>",
        "🦀",
    ];
    let mut text = String::new();
    let mut key = Key::new(0);
    let mut below = |bound: usize| {
        key = key.at(0);
        key.bits() as usize % bound
    };
    while text.len() < bytes {
        text += words[below(words.len())];
        let repeats = if below(300) == 0 { 150 } else { below(3) };
        text += &oddities[below(oddities.len())].repeat(repeats);
    }
    text
}

/// The checksum of the data of a run on these tokens.
fn checksum_of(inputs: &Inputs, tokens: &[u32]) -> String {
    inputs.write(
        "whole.bin",
        Vec::from_iter(tokens.iter().flat_map(|&it| (it as u16).to_le_bytes())),
    );
    inputs.train(&format!("{ONE_STEP} data.kind=tokens data.path=whole.bin")).checksum
}

fn a_long_text_gets_the_tokens_of_the_whole(_: &Device) {
    let inputs = Inputs::new("text");
    let text = awkward_text(&inputs, 400_000);
    inputs.write("long.txt", &text);
    inputs.write("long.jsonl", format!("{}\n", json!({ "text": text })));
    for family in ["gpt2", "llama3", "llama2", "t5", "bert"] {
        let path = format!("tokenizers/{family}.json");
        let tokenizer = Tokenizer::read(&inputs.path(&path), None).unwrap();
        let mut tokens = tokenizer.encode(&text).unwrap();
        let train =
            |corpus| inputs.train(&format!("{ONE_STEP} data.path={corpus} data.tokenizer={path}"));
        assert_eq!(train("long.txt").checksum, checksum_of(&inputs, &tokens), "{family}");
        if family == "llama2" {
            tokens.splice(..0, tokenizer.start_of_text());
            tokens.extend(tokenizer.end_of_text());
            assert_eq!(train("long.jsonl").checksum, checksum_of(&inputs, &tokens));
        }
    }
}

/// A unit of 15 bytes puts each of its bytes at the end of one of the first 15 parts of 64 KiB.
fn a_long_text_is_decoded_as_a_whole(_: &Device) {
    let inputs = Inputs::new("text");
    let unit = "a\r\né\r\r\n🦀\rbc";
    assert_eq!(unit.len(), 15);
    let text = unit.repeat(70_000);
    inputs.write("narrow.txt", &text);
    inputs.write("wide.txt", utf16(&format!("\u{feff}{text}"), u16::to_be_bytes));
    let whole = text::read(&inputs.path("narrow.txt"), u64::MAX).unwrap();
    let expected = checksum_of(&inputs, &Vec::from_iter(whole.bytes().map(u32::from)));
    for name in ["narrow.txt", "wide.txt"] {
        let trained = inputs.train(&format!("{ONE_STEP} data.path={name} data.tokenizer=bytes"));
        assert_eq!(trained.checksum, expected, "{name}");
    }
    inputs.write("late.txt", [text.as_bytes(), b"\xf6 and more"].concat());
    inputs.assert_refused("data.path=late.txt", &["line 210001 is not UTF-8"]);
}

fn cached_tokens(inputs: &Inputs) -> Vec<PathBuf> {
    let files = fs::read_dir(inputs.path("cache/tokens")).unwrap().map(|file| file.unwrap().path());
    files.filter(|path| path.extension().unwrap() != "lock").collect()
}

fn the_cache_is_used_until_the_corpus_or_tokenizer_changes(_: &Device) {
    let inputs = Inputs::new("text");
    let text = inputs.text("text/plain.txt").repeat(60);
    inputs.write("corpus/long.txt", &text);
    inputs.write("tokenizer.json", inputs.read("tokenizers/gpt2.json"));
    let train =
        || inputs.train(&format!("{ONE_STEP} data.path=corpus data.tokenizer=tokenizer.json"));
    let first = train().checksum;
    let [cached] = &cached_tokens(&inputs)[..] else { panic!("not one file in the cache") };
    let written = |path: &PathBuf| path.metadata().unwrap().modified().unwrap();
    let first_written = written(cached);
    assert_eq!((train().checksum, written(cached)), (first.clone(), first_written));

    let mut damaged = fs::read(cached).unwrap();
    damaged[100] ^= 1;
    fs::write(cached, damaged).unwrap();
    assert_eq!(train().checksum, first);

    // Neither the size nor the time of the file shows this change.
    let source = inputs.path("corpus/long.txt");
    let time = written(&source);
    inputs.write("corpus/long.txt", text.replacen("mi", "im", 1));
    fs::File::options().write(true).open(source).unwrap().set_modified(time).unwrap();
    let second = train().checksum;
    assert_ne!(second, first);
    assert_eq!(cached_tokens(&inputs).len(), 1);

    inputs.write("tokenizer.json", inputs.read("tokenizers/bert.json"));
    let third = train().checksum;
    assert_ne!(third, second);
    assert_eq!(fs::read_dir(inputs.path("corpus")).unwrap().count(), 1);

    fs::remove_dir_all(inputs.path("cache")).unwrap();
    inputs.write("cache", "a file, in which no folder can be made");
    let uncached = train();
    uncached.assert_says(&["tokens are not kept", "MANYNODE_CACHE"]);
    assert_eq!(uncached.checksum, third);
}

fn runs_that_start_together_share_one_cache(_: &Device) {
    let inputs = Inputs::new("text");
    inputs.write("long.txt", awkward_text(&inputs, 200_000));
    let runs = ["first", "second", "third"];
    let started = runs.map(|run| {
        let line = format!("train text.toml {ONE_STEP} data.path=long.txt data.tokenizer=tokenizers/gpt2.json --out {run}");
        inputs.command(&line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    });
    assert_eq!(started.map(|mut run| run.wait().unwrap().success()), [true; 3]);
    runs.iter().for_each(|run| inputs.assert_same_run("first", run));
    assert_eq!(cached_tokens(&inputs).len(), 1);
}
