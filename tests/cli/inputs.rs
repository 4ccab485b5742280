//! Runs on the files of `tests/inputs`, which are in the forms that other tools write.

use std::cell::Cell;
use std::ops::Deref;
use std::path::Path;

use manynode::Weights;
use manynode_testkit::assert_close;
use serde_json::Value;

use crate::resuming::copy_folder;
use crate::sandbox::Sandbox;

/// A copy of those files, with one of their configurations.
pub(crate) struct Inputs {
    sandbox: Sandbox,
    config: &'static str,
    runs: Cell<usize>,
}

/// A run that has ended.
pub(crate) struct Trained {
    pub(crate) folder: String,
    pub(crate) summary: Value,
    /// Its standard error.
    pub(crate) remarks: String,
    pub(crate) model: Weights,
    /// Of its data.
    pub(crate) checksum: String,
}

impl Deref for Inputs {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Inputs {
    pub(crate) fn new(config: &'static str) -> Self {
        Self::of("tests/inputs", config)
    }

    /// The same for the files whose right results `transformers`, PEFT and `datasets` have given.
    pub(crate) fn cases(config: &'static str) -> Self {
        Self::of("tests/reference/cases", config)
    }

    fn of(folder: &str, config: &'static str) -> Self {
        let sandbox = Sandbox::new();
        copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &sandbox.path("."));
        Self { sandbox, config, runs: Cell::new(0) }
    }

    #[track_caller]
    pub(crate) fn train(&self, settings: &str) -> Trained {
        let folder = format!("run-{}", self.runs.replace(self.runs.get() + 1));
        let output =
            self.run(&format!("train {}.toml {settings} --out {folder} --json", self.config));
        let remarks = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{settings}: {remarks}");
        let inventory = self.read(&format!("{folder}/checkpoints/.inventory.json"));
        let inventory: Value = serde_json::from_slice(&inventory).unwrap();
        Trained {
            summary: serde_json::from_slice(&output.stdout).unwrap(),
            remarks,
            model: Weights::read(self.path(&folder)).unwrap(),
            checksum: inventory["identity"]["checksum of the data"].as_str().unwrap().into(),
            folder,
        }
    }

    /// Checks that a run with `settings` ends with the tensors of `expected`, and returns it.
    #[track_caller]
    pub(crate) fn assert_same_bits(&self, settings: &str, expected: &Trained) -> Trained {
        let trained = self.train(settings);
        assert!(trained.model.tensors == expected.model.tensors, "{settings} gives other tensors");
        trained
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, settings: &str, expected: &[&str]) {
        self.assert_fails(&format!("train {}.toml {settings}", self.config), 2, expected);
    }
}

/// Checks a validation loss that is known to four decimals.
#[track_caller]
pub(crate) fn assert_loss(summary: &Value, expected: f64) {
    assert_close("loss", &[summary["val_loss"].as_f64().unwrap()], &[expected], 1e-4);
}

impl Trained {
    #[track_caller]
    pub(crate) fn assert_says(&self, expected: &[&str]) {
        let says_all = expected.iter().all(|part| self.remarks.contains(part));
        assert!(says_all, "{expected:?} are not all in: {}", self.remarks);
    }

    #[track_caller]
    pub(crate) fn assert_loss(&self, expected: f64) {
        assert_loss(&self.summary, expected);
    }

    /// What its model records of the data.
    pub(crate) fn schema(&self) -> Value {
        serde_json::from_str::<Value>(self.model.note.as_deref().unwrap()).unwrap()["data"].take()
    }
}
