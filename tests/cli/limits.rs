//! Large records under a cap on memory.

use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::inputs::Inputs;
use crate::sandbox::gzip;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_record_within_its_limit_takes_a_small_multiple_of_its_size,
        a_record_past_its_limit_is_refused_before_it_is_unpacked,
    ]
}

#[track_caller]
fn assert_ends_under_cap(inputs: &Inputs, settings: &str, status: i32, expected: &str) {
    let capped = ["sh", "-c", "ulimit -v 1000000; exec \"$0\" \"$@\""];
    let mut command = inputs.under(&capped, &format!("train {settings} --steps 1"));
    let output = command.env("RAYON_NUM_THREADS", "1").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && message.contains(expected),
        "{settings}: {message}"
    );
}

fn a_record_within_its_limit_takes_a_small_multiple_of_its_size(_: &Device) {
    let inputs = Inputs::cases("text");
    let numbers = gzip(&b"0,".repeat(1 << 19)).repeat(60);
    let end = gzip(format!("0], \"text\": \"a\"}}\n{}", inputs.text("docs.jsonl")).as_bytes());
    inputs.write("wide.jsonl.gz", [gzip(b"{\"numbers\": ["), numbers, end].concat());
    assert_ends_under_cap(&inputs, "text.toml data.path=wide.jsonl.gz", 0, "");
}

fn a_record_past_its_limit_is_refused_before_it_is_unpacked(_: &Device) {
    let inputs = Inputs::cases("text");
    assert_ends_under_cap(&inputs, "text.toml data.path=long-row.parquet", 2, "longer than 64 MiB");

    let row = [gzip(&b"a,".repeat(1 << 19)).repeat(15), gzip(b"y\n")].concat();
    inputs.write("wide.csv.gz", row.repeat(2));
    assert_ends_under_cap(&inputs, "data.path=wide.csv.gz", 2, "of memory");
}
