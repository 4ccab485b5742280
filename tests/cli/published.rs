//! Replays the runs of published code in `tests/reference/methods`.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use burn::tensor::{Device, TensorData};
use manynode::Weights;
use manynode_testkit::{On, Test, assert_close, gpu_name};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::sandbox::Sandbox;

const TOLERANCE: f64 = 1e-5;
const NAMES: &[&str] = &[
    "fedadam",
    "fedprox",
    "muloco",
    "noloco",
    "power-sgd",
    "sparse-loco",
    "sparse-loco-f32",
    "streaming-diloco",
];

pub(crate) fn tests() -> Vec<Test> {
    let test = |&name: &&'static str| Test {
        name: format!("{}::{name}", module_path!()),
        on: On::Both,
        body: Arc::new(move |device| replay(&Recording::read(name), device)),
    };
    let mut tests =
        manynode_testkit::tests![Cpu: muloco_has_its_authors_muon_and_muon_alone_has_jordans];
    tests.extend(NAMES.iter().map(test));
    tests
}

#[derive(Deserialize)]
struct Recording {
    settings: Map<String, Value>,
    proposed_settings: Map<String, Value>,
    inputs: usize,
    outputs: usize,
    rows: Vec<Vec<f32>>,
    initial: Tensors,
    #[serde(rename = "final")]
    last: Tensors,
}

type Tensors = std::collections::BTreeMap<String, Array>;

#[derive(Deserialize)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Recording {
    fn read(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/methods");
        serde_json::from_slice(&fs::read(folder.join(format!("{name}.json"))).unwrap()).unwrap()
    }

    fn targets(&self) -> Vec<String> {
        (0..self.outputs).map(|column| format!("y{column}")).collect()
    }

    fn table(&self) -> String {
        let header = (0..self.inputs).map(|column| format!("x{column}")).chain(self.targets());
        let mut lines = vec![Vec::from_iter(header).join(",")];
        for row in &self.rows {
            lines.push(Vec::from_iter(row.iter().map(f32::to_string)).join(","));
        }
        lines.join("\n")
    }

    fn initial_weights(&self) -> Weights {
        let mut weights = Weights::default();
        for (name, Array { shape, values }) in &self.initial {
            weights.tensors.insert(name.clone(), TensorData::new(values.clone(), shape.clone()));
        }
        weights
    }

    fn config(&self) -> String {
        let settings = self.settings.iter().chain(&self.proposed_settings);
        let settings: String = settings.map(|(key, value)| format!("{key} = {value}\n")).collect();
        let targets = self.targets();
        format!(
            r#"{settings}
            model.init = "initial.safetensors"
            data.kind = "csv"
            data.path = "table.csv"
            data.target = {targets:?}
            data.task = "regression"
            data.normalize = false
            data.validation = 0
            data.partition = "contiguous"
            data.shuffle = false"#
        )
    }
}

fn replay(recording: &Recording, device: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", recording.config());
    sandbox.write("table.csv", recording.table());
    recording.initial_weights().write(sandbox.path("initial.safetensors")).unwrap();
    let device = if *device == Device::flex() { "cpu".into() } else { gpu_name() };
    sandbox.output(&format!("train run.toml --device {device} --out run"));

    let trained = Weights::read(sandbox.path("run")).unwrap();
    assert_eq!(trained.tensors.len(), recording.last.len());
    for (name, expected) in &recording.last {
        let actual = trained.tensors[name].as_slice::<f32>().unwrap();
        assert_close(name, actual, &expected.values, TOLERANCE);
    }
}

fn muloco_has_its_authors_muon_and_muon_alone_has_jordans(device: &Device) {
    replay(&Recording { proposed_settings: Map::new(), ..Recording::read("muloco") }, device);

    let sandbox = Sandbox::new();
    let form = |settings: &str| {
        sandbox.write("run.toml", settings);
        let optimizer = &sandbox.json("inspect run.toml")["settings"]["optimizer"];
        ["matrices", "nesterov", "scale", "polynomial"]
            .map(|key| optimizer[key].to_string())
            .join(" ")
    };
    assert_eq!(form("strategy.kind = 'muloco'"), r#""hidden" false "spectral" "tuned""#);
    assert_eq!(form("optimizer.kind = 'muon'"), r#""all" true "at-least-one" "classic""#);
}
