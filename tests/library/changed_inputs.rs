//! A run's folder notices when the run would start from something else.

use manynode::data::Windows;
use manynode::environments::{Classic, Environment};
use manynode::evolution::{Episodes, Evolution, OpenEs};
use manynode::models::{Activation, Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::rl::{ActorCriticConfig, Ppo, PpoSettings};
use manynode::{Compression, Partition, Result, RunFolder, Sweep};
use manynode_testkit::{Test, tests};

use crate::fixtures::{assert_refused, mlp_config, regression, trainer};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_sweep_and_a_folder_refuse_other_weights_or_data,
        a_sweep_names_any_setting_that_has_changed,
        a_sweep_says_what_it_cannot_compare,
        a_folder_names_a_changed_setting_of_evolution_or_rl,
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

fn a_sweep_names_any_setting_that_has_changed(device: &Device) {
    let root = tempfile::tempdir().unwrap();
    let sweep =
        |make: &dyn Fn() -> Trainer<Mlp>| Sweep::new(root.path()).case("a", |_| Ok(make())).run();
    let refused = |key: &str, make: &dyn Fn() -> Trainer<Mlp>| {
        assert_refused(sweep(make), &format!("`{key}` has changed"));
    };
    let base = || trainer(Diloco::new(4), device);
    let first = sweep(&base).unwrap().standings();

    refused("optimizer.lr", &|| base().optimizer(Adam::decoupled(0.03)));
    refused("optimizer.kind", &|| base().optimizer(Sgd::new(0.02)));
    refused("optimizer_for", &|| base().optimizer_for("layers.0", Sgd::new(0.1)));
    refused("optimizer.clip_norm", &|| base().clip_norm(1.0));
    refused("schedule.kind", &|| base().schedule(Schedule::cosine(0.0)));
    refused("data.partition", &|| base().partition(Partition::Contiguous));
    refused("data.micro_batches", &|| base().micro_batches(2));
    refused("data.micro_batches", &|| base().auto_micro_batches());
    refused("cluster.latency", &|| base().cluster(Cluster::default().latency(1.0)));
    refused("eval.every", &|| base().eval_every(2));
    refused("strategy.kind", &|| trainer(FedAvg::new(4), device));
    refused("strategy.sync_every", &|| trainer(Diloco::new(3), device));
    let outer = Sgd::new(0.6).momentum(0.9).nesterov(true);
    refused("strategy.outer.lr", &|| trainer(Diloco::new(4).outer(outer), device));
    let compressed = || Diloco::new(4).compression(Compression::f16());
    refused("strategy.compression.kind", &|| trainer(compressed(), device));
    refused("model.activation", &|| {
        let mut config = mlp_config();
        config.activation = Activation::Relu;
        let model = config.init(0, device).unwrap();
        let trainer = Trainer::new(model, regression(0..60, device), Diloco::new(4));
        trainer.nodes(3).steps(12).batch_size(4).optimizer(Adam::decoupled(0.02))
    });

    let again = sweep(&base).unwrap();
    assert_eq!(again.standings(), first);
    assert!(again.notes().is_empty(), "{:?}", again.notes());
}

fn a_sweep_says_what_it_cannot_compare(device: &Device) {
    struct Alone;

    impl Strategy for Alone {
        fn step(&self, fleet: &mut Fleet, _: &mut dyn Collectives) -> Result<()> {
            fleet.local_step()
        }
    }

    let root = tempfile::tempdir().unwrap();
    let sweep =
        || Sweep::new(root.path()).case("alone", |_| Ok(trainer(Alone, device))).run().unwrap();
    assert!(sweep().notes().is_empty());
    let notes = sweep().notes().to_vec();
    assert!(
        notes.len() == 1 && notes[0].starts_with("alone: `strategy` does not describe"),
        "{notes:?}"
    );

    // A folder of version 0.1.0 has no inventory.
    std::fs::remove_file(root.path().join("alone/seed-0/checkpoints/.inventory.json")).unwrap();
    for _ in 0..2 {
        assert!(sweep().notes()[0].contains("did not record all of its settings"));
    }
}

fn a_folder_names_a_changed_setting_of_evolution_or_rl(device: &Device) {
    let root = tempfile::tempdir().unwrap();
    let evolve = |sigma: f64| {
        let problem =
            Episodes::new(Classic::CartPole, MlpConfig::new(4, &[2], 2).init(0, device)?)?;
        let evolution =
            Evolution::new(problem, OpenEs::new(sigma, 0.03)).population(4).generations(1);
        RunFolder::new(root.path().join("evolve")).run(&mut evolution.start()?)
    };
    assert_eq!(evolve(0.1).unwrap().centre, evolve(0.1).unwrap().centre);
    assert_refused(evolve(0.2), "`optimizer.sigma` has changed from 0.1 to 0.2");

    let learn = |gamma: f64| {
        let mut settings = PpoSettings::default();
        settings.horizon = 4;
        settings.epochs = 1;
        settings.gamma = gamma;
        let spec = Classic::CartPole.spec();
        let networks = ActorCriticConfig::default().init(spec, 0)?;
        let ppo =
            Ppo::new(Classic::CartPole, networks, Ddp::new()).settings(settings).env_steps(32);
        RunFolder::new(root.path().join("rl")).run(&mut ppo.start()?)
    };
    assert_eq!(learn(0.9).unwrap().eval_return, learn(0.9).unwrap().eval_return);
    assert_refused(learn(0.8), "`ppo.gamma` has changed from 0.9 to 0.8");
}

fn the_checksum_of_windows_covers_the_last_target(device: &Device) {
    let checksum = |last| Windows::new(vec![0, 1, 2, 3, last], 2, device).unwrap().checksum();
    assert_ne!(checksum(4), checksum(5));
}
