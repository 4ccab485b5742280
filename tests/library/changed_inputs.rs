//! A run's folder notices when the run would start from something else.

use manynode::data::Windows;
use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::{Result, RunFolder, Sweep};
use manynode_testkit::{Test, tests};

use crate::fixtures::{assert_refused, mlp_config, regression};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_sweep_and_a_folder_refuse_other_weights_or_data,
        the_checksum_of_windows_covers_the_last_target,
    ]
}

/// The seed of the weights, and the first row of each set.
#[derive(Clone, Copy)]
struct Inputs {
    weights: u64,
    train: u64,
    validation: u64,
}

impl Inputs {
    fn trainer(self, device: &Device) -> Result<Trainer<Mlp>> {
        let model = mlp_config().init(self.weights, device)?;
        let train = regression(self.train..self.train + 40, device);
        let validation = regression(self.validation..self.validation + 10, device);
        Ok(Trainer::new(model, train, Ddp::new()).validation(validation).steps(4))
    }
}

fn a_sweep_and_a_folder_refuse_other_weights_or_data(device: &Device) {
    let root = tempfile::tempdir().unwrap();
    let sweep = |inputs: Inputs| {
        Sweep::new(root.path().join("sweep")).case("ddp", |_| inputs.trainer(device)).run()
    };
    let alone = |inputs: Inputs| {
        RunFolder::new(root.path().join("alone")).train("ddp", inputs.trainer(device)?, &mut [])
    };
    let first = Inputs { weights: 0, train: 0, validation: 50 };
    for _ in 0..2 {
        assert_eq!(sweep(first).unwrap().standings()[0].loss, alone(first).unwrap().val_loss);
    }
    let changes = [
        (Inputs { weights: 1, ..first }, "checksum of the initial weights"),
        (Inputs { train: 1, ..first }, "checksum of the data"),
        (Inputs { validation: 51, ..first }, "checksum of the data"),
    ];
    for (inputs, expected) in changes {
        assert_refused(sweep(inputs), expected);
        assert_refused(alone(inputs), expected);
    }
}

fn the_checksum_of_windows_covers_the_last_target(device: &Device) {
    let checksum = |last| Windows::new(vec![0, 1, 2, 3, last], 2, device).unwrap().checksum();
    assert_ne!(checksum(4), checksum(5));
}
