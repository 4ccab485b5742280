use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::sandbox::{Sandbox, TINY_GPT, gzip, utf16};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: text_gives_the_same_run_however_it_was_saved,
        token_files_of_both_widths_give_the_same_run,
        idx_images_train_a_cnn_gzipped_or_not,
    ]
}

fn text_gives_the_same_run_however_it_was_saved(_: &Device) {
    let sandbox = Sandbox::new();
    let text = "Zwölf Boxkämpfer jagen\nViktor 🦀 quer\n".repeat(30);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let forms = [
        text.clone().into_bytes(),
        windows.clone().into_bytes(),
        utf16(&windows, u16::to_le_bytes),
        gzip(text.as_bytes()),
    ];
    for (index, bytes) in forms.into_iter().enumerate() {
        sandbox.write("text", bytes);
        sandbox.output(&format!(
            "train {TINY_GPT} data.kind=text data.path=text --steps 3 --out run{index}"
        ));
        sandbox.assert_same_run("run0", &format!("run{index}"));
    }
    sandbox.write("text", b"one\ntw\xf6\n");
    sandbox.assert_fails(
        "train data.kind=text data.path=text",
        2,
        &["line 2 is not UTF-8", "`data.encoding`"],
    );
    sandbox.write("text", utf16(&text, u16::to_be_bytes));
    sandbox.assert_fails("train data.kind=text data.path=text", 2, &["line 1 is not UTF-8"]);
    sandbox.output(&format!(
        "train {TINY_GPT} data.kind=text data.path=text data.encoding=utf-16be --steps 3 --out named"
    ));
    assert_eq!(sandbox.read("run0/metrics.csv"), sandbox.read("named/metrics.csv"));
    sandbox.write("text", "short");
    sandbox.assert_fails(
        "train data.kind=text data.path=text",
        2,
        &["`model.context`", "training tokens"],
    );
}

fn token_files_of_both_widths_give_the_same_run(_: &Device) {
    let sandbox = Sandbox::new();
    let tokens = (0..2000u32).map(|at| at * 7 % 300);
    sandbox.write(
        "u16",
        tokens.clone().flat_map(|token| (token as u16).to_le_bytes()).collect::<Vec<_>>(),
    );
    sandbox.write("u32", tokens.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    let train = format!("train {TINY_GPT} data.kind=tokens --steps 3");
    for width in ["u16", "u32"] {
        sandbox.output(&format!(
            "{train} data.path={width} data.token_type={width} --out run-{width}"
        ));
    }
    sandbox.assert_same_run("run-u16", "run-u32");
    assert_eq!(
        sandbox.json("sample run-u16 --prompt 7,14 --tokens 3")["tokens"].as_array().unwrap().len(),
        3
    );

    sandbox.assert_fails(&format!("{train} data.path=u32"), 2, &["looks like four-byte tokens"]);
    sandbox.assert_fails(
        &format!("{train} data.path=u16 data.token_type=u32"),
        2,
        &["data.token_type = \"u16\""],
    );
    sandbox.assert_fails(
        &format!("{train} data.path=u16 data.vocab=299"),
        2,
        &["holds the token 299"],
    );
    sandbox.write("odd", [1, 2, 3]);
    sandbox.assert_fails(&format!("{train} data.path=odd"), 2, &["has 3 bytes"]);
}

fn idx(dims: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    [0, 0, 8, dims.len() as u8]
        .into_iter()
        .chain(dims.iter().flat_map(|dim| dim.to_be_bytes()))
        .chain(values)
        .collect()
}

fn idx_images_train_a_cnn_gzipped_or_not(_: &Device) {
    // Class 1 has a bright upper half.
    let images = idx(
        &[40, 4, 6],
        (0..40 * 24).map(|at| if at / 24 % 2 == 1 && at % 24 < 12 { 200 } else { (at % 7) as u8 }),
    );
    let sandbox = Sandbox::new();
    let labels = idx(&[40], (0..40).map(|image| image % 2));
    for set in ["train", "t10k"] {
        for (name, bytes) in [("images-idx3", &images), ("labels-idx1", &labels)] {
            sandbox.write(&format!("plain/{set}-{name}-ubyte"), bytes);
            sandbox.write(&format!("packed/{set}-{name}-ubyte.gz"), gzip(bytes));
        }
    }
    let train = "train model.kind=cnn data.kind=idx data.batch_size=5 --steps 40";
    for folder in ["plain", "packed"] {
        assert_eq!(
            sandbox.json(&format!("{train} data.path={folder} --out run-{folder}"))["val_accuracy"],
            1.0
        );
    }
    sandbox.assert_same_run("run-plain", "run-packed");

    let packed = gzip(&images);
    let faults = [
        (images[..500].to_vec(), "promises 960 values and holds 484"),
        (packed[..packed.len() / 2].to_vec(), "cut short"),
        (idx(&[u32::MAX; 3], []), "has a header that promises"),
        (idx(&[1_000_000, 28, 28], [0; 9]), "and holds 9"),
        (idx(&[39, 4, 6], [0; 39 * 24]), "has 40 labels for 39 images"),
        (labels, "with 3 dimensions"),
    ];
    for (bytes, expected) in faults {
        sandbox.write("plain/train-images-idx3-ubyte", bytes);
        sandbox.assert_fails(&format!("{train} data.path=plain"), 2, &[expected]);
    }
}
