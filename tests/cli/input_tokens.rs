//! Token files in the forms that other tools write.

use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::inputs::Inputs;
use crate::sandbox::gzip;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: every_form_of_the_tokens_gives_the_same_bits,
        a_file_of_another_kind_or_width_is_named,
        a_header_that_does_not_fit_its_file_is_refused,
        a_folder_leaves_out_hidden_and_validation_files,
        a_tokenizer_gives_the_vocabulary_of_tokens,
    ]
}

fn widened(tokens: &[u8], width: usize) -> Vec<u8> {
    tokens.chunks(2).flat_map(|token| [token, &vec![0; width - 2]].concat()).collect()
}

fn every_form_of_the_tokens_gives_the_same_bits(_: &Device) {
    let inputs = Inputs::new("tokens");
    let clean = inputs.train("");
    let four_bytes = widened(&inputs.read("tokens/plain.bin"), 4);
    let mut header = [20_240_801, 7, 640].map(u32::to_le_bytes).concat();
    header.resize(1024, 0);
    inputs.write("llama3.bin", [header, four_bytes.clone()].concat());
    inputs.write("int32.bin", four_bytes);
    for name in ["megatron.bin", "megatron.idx"] {
        inputs.write(&format!("megatron/{name}"), inputs.read(&format!("tokens/{name}")));
    }
    for path in [
        "tokens/llmc.bin",
        "llama3.bin",
        "tokens/int64.bin data.token_type=i64",
        "int32.bin data.token_type=i32",
        "tokens/array.npy",
        "formats/rows.npy",
        "tokens/megatron.idx",
        "tokens/megatron.bin",
        "tokens/megatron",
        "megatron",
        "tokens/shards",
    ] {
        let trained = inputs.assert_same_bits(&format!("data.path={path}"), &clean);
        assert_eq!(trained.summary["val_loss"], clean.summary["val_loss"], "{path}");
    }
}

fn a_file_of_another_kind_or_width_is_named(_: &Device) {
    let inputs = Inputs::new("tokens");
    let tokens = inputs.read("tokens/plain.bin");
    inputs.write("packed.bin", gzip(&tokens));
    inputs.write("labels.bin", [widened(&tokens, 4), (-100_i32).to_le_bytes().into()].concat());
    inputs.write("alone.idx", inputs.read("tokens/megatron.idx"));
    inputs.write("accents.txt", "\u{feff}déjà vu, 日本語\r\n".repeat(9));
    for (path, expected) in [
        ("tokens/int64.bin", "\"i64\""),
        ("tokens/int64.bin data.token_type=u32", "\"i64\""),
        ("weights/tokens.bin data.token_type=u32 steps=1", "\"u16\""),
        ("tokens/plain.bin data.token_type=i64", "\"u16\""),
        ("labels.bin data.token_type=i32", "negative"),
        ("tokens/archive.npz", "archive"),
        ("packed.bin", "gzipped"),
        ("formats/frames.jsonl.zst", "Zstandard"),
        ("text/plain.txt", "is text"),
        ("accents.txt", "is text"),
        ("text/records.parquet", "Parquet"),
        ("formats/floats.npy", "floats"),
        ("formats/big-endian.npy", "big-endian"),
        ("formats/columns.npy", "column by column"),
        ("alone.idx", "no .bin file"),
    ] {
        inputs.assert_refused(&format!("data.path={path}"), &[expected]);
    }
}

fn a_header_that_does_not_fit_its_file_is_refused(_: &Device) {
    let inputs = Inputs::new("tokens");
    for name in ["llmc.bin", "array.npy", "megatron.bin", "megatron.idx"] {
        let path = format!("tokens/{name}");
        let whole = inputs.read(&path);
        for length in [20, whole.len() / 2] {
            inputs.write(&path, &whole[..length]);
            inputs.assert_refused(&format!("data.path={path}"), &[name, "cut short"]);
        }
        inputs.write(&path, whole);
    }
    inputs.write("huge.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{");
    inputs.assert_refused("data.path=huge.npy", &["at most 64 KiB"]);
}

fn a_folder_leaves_out_hidden_and_validation_files(_: &Device) {
    let inputs = Inputs::new("tokens");
    let clean = inputs.train("data.validation=weights/tokens.bin");
    inputs.write("tokens/shards/.shard-0.bin", [9; 200]);
    inputs.write("tokens/shards/README.md", "Three shards");
    inputs.write("tokens/shards/fineweb_val_0.bin", inputs.read("weights/tokens.bin"));
    let settings = "data.path=tokens/shards data.validation=tokens/shards/fineweb_val_0.bin";
    let trained = inputs.assert_same_bits(settings, &clean);
    assert_eq!(trained.checksum, clean.checksum);
    trained.assert_says(&["README.md", "left out"]);
    assert!(!trained.remarks.contains("warning"), "{}", trained.remarks);

    assert_eq!(inputs.train("data.path=tokens/shards").checksum, clean.checksum);
    let same = inputs.train("data.path=tokens/megatron.idx data.validation=tokens/megatron.bin");
    same.assert_says(&["warning: `data.validation` is `data.path`"]);
}

fn a_tokenizer_gives_the_vocabulary_of_tokens(_: &Device) {
    let inputs = Inputs::new("tokens");
    let schema = inputs.train("data.tokenizer=tokenizers/gpt2.json").schema();
    assert_eq!((&schema["outputs"], &schema["end_of_text"]), (&360.into(), &0.into()));
    inputs.assert_refused("data.tokenizer=bytes", &["holds the token 299"]);
}
