//! A model of real size, whose step is far too long to take here, in training and in a plan.

use manynode::data::{Examples, Schema};
use manynode::models::{Mlp, MlpConfig, ModelKind};
use manynode::prelude::*;
use manynode::{Experiment, Registry, Result, SavedRun};
use manynode_testkit::{Test, assert_close, tests};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: training_takes_the_step_that_its_plan_assumes]
}

/// A small model that claims the operations of a large one.
#[derive(Module, Debug)]
struct Boastful {
    mlp: Mlp,
}

impl Model for Boastful {
    type Batch = Examples;

    fn loss(&self, batch: Examples, pass: &Pass) -> Tensor<1> {
        self.mlp.loss(batch, pass)
    }

    fn flops_per_example(&self) -> Option<f64> {
        Some(1e14)
    }
}

manynode::settings! {
    struct Large {
        width: usize = 2;
    }
}

impl ModelKind for Large {
    type Model = Boastful;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Boastful> {
        Ok(Boastful {
            mlp: MlpConfig::new(data.inputs, &[self.width], data.outputs).init(seed, device)?,
        })
    }
}

fn training_takes_the_step_that_its_plan_assumes(_: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let registry = Registry::default().model("large", Large::default());
    let settings = "device = 'cpu'\nnodes = 1\nsteps = 4\nmodel.kind = 'large'";
    let experiment = Experiment::from_toml_with(settings, &registry).unwrap();
    let planned = experiment.plan(&["diloco".into()], None).unwrap().rows.remove(0);
    let stopped = experiment.stop_after(1).run_in(folder.path()).unwrap();
    assert_eq!(stopped.assumed_accelerator.as_deref(), Some("h100"));
    let trained = SavedRun::open(folder.path(), &registry).unwrap().resume().unwrap();
    // An H100 has 989 TFLOP/s, of which training reaches 40 %.
    let expected = 4.0 * 32.0 * 1e14 / (0.4 * 989e12);
    assert_close(
        "seconds",
        &[planned.estimate.sim_seconds, trained.sim_seconds],
        &[expected; 2],
        1e-9,
    );
}
