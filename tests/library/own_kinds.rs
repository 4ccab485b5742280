//! A user's own strategy, model and data under the keys of a configuration.

use manynode::data::{DataKind, DataRequest, Loaded, Schema, Table};
use manynode::models::{Mlp, MlpConfig, ModelKind};
use manynode::prelude::*;
use manynode::settings::check;
use manynode::{Experiment, Moment, Registry, Result, SavedRun};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{INPUTS, OUTPUTS, assert_refused, final_params, regression, trainer};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: own_models_and_data_take_keys_and_resume, an_own_key_that_is_set_displaces_one_of_the_file, a_strategy_reaches_the_moments_by_type]
}

manynode::settings! {
    struct Deep {
        depth: usize = 1, check check::at_least_one;
    }
}

impl ModelKind for Deep {
    type Model = Mlp;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Mlp> {
        MlpConfig::new(data.inputs, &vec![3; self.depth], data.outputs).init(seed, device)
    }
}

manynode::settings! {
    struct Random {
        rows: u64 = 40;
        dozens: Option<u64> = None, displaces ["rows"];
    }
}

impl DataKind for Random {
    type Set = Table;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Table>> {
        let mut schema = Schema::default();
        schema.inputs = INPUTS;
        schema.outputs = OUTPUTS;
        let train = regression(0..self.dozens.map_or(self.rows, |it| 12 * it), &run.device);
        Ok(Loaded::new(train, Some(regression(90..99, &run.device)), schema))
    }
}

fn own_models_and_data_take_keys_and_resume(_: &Device) {
    let root = tempfile::tempdir().unwrap();
    let registry =
        Registry::default().model("deep", Deep::default()).data("random", Random::default());
    let read = |model: &str| {
        let text = format!("device = 'cpu'\nsteps = 6\ndata.kind = 'random'\n[model]\n{model}");
        Experiment::from_toml_with(&text, &registry)
    };
    let experiment = read("kind = 'deep'\ndepth = 2").unwrap();
    let whole = experiment.run_in(root.path().join("whole")).unwrap();
    assert_eq!(whole.params, (INPUTS + 1) * 3 + 4 * 3 + 4 * OUTPUTS);

    let parts = root.path().join("parts");
    assert_eq!(experiment.clone().stop_after(2).run_in(&parts).unwrap().status, "stopped");
    let changed = experiment.set("data.rows=41").unwrap();
    assert_refused(changed.run_in(&parts), "`data.rows` has changed from 40 to 41");
    assert_refused(SavedRun::open(&parts, &Registry::default()).unwrap().resume(), "not `deep`");
    assert_eq!(
        SavedRun::open(&parts, &registry).unwrap().resume().unwrap().val_loss,
        whole.val_loss
    );

    assert_refused(read("kind = 'deep'\ndepth = 0"), "`model.depth` must be 1 or more");
    assert_refused(read("kind = 'deep'\ndept = 2"), "did you mean `model.depth`");
    assert_refused(read("kind = 'gpt'").unwrap().inspect(), "does not fit `data.kind`");
}

fn an_own_key_that_is_set_displaces_one_of_the_file(_: &Device) {
    let registry = Registry::default().data("random", Random::default());
    let read = |more| {
        Experiment::from_toml_with(&format!("[data]\nkind = 'random'\nrows = 7\n{more}"), &registry)
            .unwrap()
    };
    let rows = |experiment: Experiment| experiment.settings().unwrap()["data"]["rows"].as_integer();
    assert_eq!(rows(read("dozens = 2")), Some(7));
    assert_eq!(rows(read("").set("data.dozens=2").unwrap()), Some(40));
}

fn a_strategy_reaches_the_moments_by_type(device: &Device) {
    struct Forget(Moment);

    impl Communication for Forget {
        fn is_due(&self, _: u64) -> bool {
            true
        }

        fn communicate(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
            let zeros = fleet.params.zeros_like(1)?;
            Ok(fleet.moment(self.0)?.copy_from(&zeros)?)
        }
    }

    let sgd = Sgd::new(0.1);
    let forgetful =
        final_params(trainer(Forget(Moment::Velocity), device).optimizer(sgd.momentum(0.9)));
    let plain = final_params(trainer(FedAvg::new(100), device).optimizer(sgd));
    assert_close("without its velocity", &forgetful, &plain, 1e-6);
    let lacking = trainer(Forget(Moment::First), device).optimizer(sgd);
    assert_refused(lacking.train(), "`optimizer` must keep the moment `First`");
}
