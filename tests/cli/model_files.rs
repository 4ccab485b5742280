use burn::tensor::{Device, TensorData};
use manynode::Weights;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, TINY_GPT};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_saved_model_evaluates_and_starts_a_run_as_it_ended,
        a_model_keeps_its_labels_and_normalisation,
        a_gpt_continues_the_text_that_it_learned,
        files_are_averaged_with_their_integers_intact,
        inspect_describes_the_run,
    ]
}

fn a_saved_model_evaluates_and_starts_a_run_as_it_ended(_: &Device) {
    let sandbox = Sandbox::new();
    for kind in ["mlp", "cnn"] {
        let trained = sandbox.json(&format!("train model.kind={kind} --steps 25 --out {kind}"));
        let scores = sandbox.json(&format!("eval {kind}"));
        assert_eq!(
            (&scores["val_accuracy"], &scores["examples"]),
            (&trained["val_accuracy"], &359.into())
        );
        assert_close(
            "loss",
            &[scores["val_loss"].as_f64().unwrap()],
            &[trained["val_loss"].as_f64().unwrap()],
            1e-6,
        );
    }
    let restarted = sandbox.json("train model.init=mlp/model.safetensors optimizer.lr=0 --steps 1");
    assert_eq!(restarted["val_loss"], sandbox.json("eval mlp")["val_loss"]);
    sandbox.assert_fails(
        "train model.init=cnn/model.safetensors",
        2,
        &["`convs.0.weight` is not in the model", "`layers.0.weight` has the shape"],
    );
    sandbox.write("cut.safetensors", &sandbox.read("mlp/model.safetensors")[..5000]);
    sandbox.assert_fails(
        "train model.init=cut.safetensors",
        2,
        &["is not a whole safetensors file"],
    );
}

fn a_model_keeps_its_labels_and_normalisation(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("train.csv", format!("size,kind\n{}", "100,猫\n300,собака\n".repeat(20)));
    sandbox.write("test.csv", "kind,size\n猫,190\nсобака,210\n猫,90\n");
    sandbox
        .output("train data.kind=csv data.path=train.csv data.validation=0 --steps 100 --out run");
    let note = Weights::read(sandbox.path("run/model.safetensors")).unwrap().note.unwrap();
    let data = &serde_json::from_str::<Value>(&note).unwrap()["data"];
    assert_eq!(
        [&data["labels"], &data["mean"], &data["deviation"]],
        [&json!(["собака", "猫"]), &json!([200.0]), &json!([100.0])]
    );

    sandbox.assert_fails("eval run", 2, &["nothing to evaluate on"]);
    sandbox.write("far.csv", "size,kind\n50,猫\n350,собака\n");
    let expected = sandbox.json("eval run data.validation=far.csv");
    assert_eq!(expected["val_accuracy"], 1.0);
    // Other training rows would standardise otherwise; the model's own statistics must win.
    let moved =
        sandbox.json("eval run data.path=test.csv data.target=kind data.validation=far.csv");
    assert_close(
        "loss",
        &[moved["val_loss"].as_f64().unwrap()],
        &[expected["val_loss"].as_f64().unwrap()],
        1e-6,
    );

    sandbox.write("other.csv", format!("size,kind\n{}", "100,a\n300,b\n".repeat(20)));
    sandbox.assert_fails(
        "train data.kind=csv data.path=other.csv model.init=run/model.safetensors",
        2,
        &["other labels"],
    );
}

fn a_gpt_continues_the_text_that_it_learned(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("text", "abcdéfg".repeat(100));
    sandbox.output(&format!("train {TINY_GPT} data.kind=text data.path=text optimizer.lr=0.01 --strategy ddp --steps 60 --out run"));
    std::fs::remove_file(sandbox.path("text")).unwrap();
    for greedy in ["--temperature 0", "--top-k 1 --temperature 9"] {
        assert_eq!(
            sandbox.output(&format!("sample run --prompt cd --tokens 12 {greedy}")),
            "cdéfgabcdéfgab\n"
        );
    }
    let [first, again, other] =
        [1, 1, 2].map(|seed| sandbox.output(&format!("sample run --temperature 9 --seed {seed}")));
    assert!(first == again && first != other);
    sandbox.assert_fails("sample run --prompt xyz", 2, &["'x'"]);
    sandbox.assert_fails("sample run --temperature -1", 2, &["temperature"]);
}

fn files_are_averaged_with_their_integers_intact(_: &Device) {
    let sandbox = Sandbox::new();
    let large = (1i64 << 60) + 1;
    let write = |name: &str, weight: TensorData, count: i64| {
        let mut weights = Weights::default();
        weights.tensors.extend([
            ("weight".into(), weight),
            ("counts".into(), TensorData::from([large, count])),
        ]);
        weights.write(sandbox.path(name)).unwrap();
    };
    write("a", TensorData::from([1.0f32, -3.0]), 10);
    write("b", TensorData::from([2.0f32, 4.0]), 13);
    write("c", TensorData::from([2.0f32]), 0);
    sandbox.output("average a b --out mean");
    let mean = Weights::read(sandbox.path("mean")).unwrap().tensors;
    assert_eq!(
        (&mean["weight"], &mean["counts"]),
        (&TensorData::from([1.5f32, 0.5]), &TensorData::from([large, 11]))
    );
    sandbox.assert_fails("average a b --out mean", 2, &["exists already"]);
    sandbox.assert_fails("average a c --out other", 2, &["`weight` is floats of shape [1] here"]);
}

fn inspect_describes_the_run(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output("train model.kind=cnn --steps 2 --out run");
    let it = sandbox.json("inspect run");
    let trainable = 9 * 16 + 9 * 16 * 32 + 2 * 48 + 129 * 64 + 65 * 10;
    assert_eq!(
        [&it["trainable_params"], &it["total_params"], &it["memory_per_node_bytes"]],
        [trainable, trainable + 96, 16 * trainable]
    );
    assert_eq!(it["layers"], json!({ "BatchNorm": 2, "Conv2d": 2, "Linear": 2 }));
    assert_eq!([&it["train_examples"], &it["settings"]["nodes"]], [1438, 4]);
    assert!(sandbox.output("inspect run").contains("2 Conv2d"));
}
