//! PPO with actors and learners.

use std::fs;

use manynode::burn::nn::{Linear, LinearConfig};
use manynode::environments::{Actions, Classic, Environment, SimpleSpread, Spec};
use manynode::prelude::*;
use manynode::rl::{Actor, ActorCritic, ActorCriticConfig, Agent, Networks, Ppo, PpoSettings};
use manynode::server::{ParameterServer, PolicySpec};
use manynode::{Key, Placement, Precision, RunFolder, Weights, burn};
use manynode_rl::{Step, advantages};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::assert_refused;
use crate::recordings::flat_params;
use crate::reference::{assert_matches, list, median, number, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: two_updates_a_restore_and_two_more_equal_four;
        Cpu: advantages_match_stable_baselines,
        cartpole_is_solved_by_one_learner_by_four_and_with_half_precision_actors,
        actors_pay_for_what_they_pull_and_send,
        an_actor_pulls_each_version_of_each_table_once,
        each_model_has_its_own_optimizer_and_its_state_can_be_placed,
        a_restore_is_all_or_nothing_and_a_policy_needs_only_weights,
        a_users_networks_learn_within_masks_and_across_time_limits;
        Gpu: learners_on_a_gpu_match_the_cpu,
    ]
}

fn advantages_match_stable_baselines(_: &Device) {
    let recorded = read("rl/gae");
    for (case, env) in
        list(&recorded["cases"]).iter().flat_map(|case| (0..4).map(move |env| (case, env)))
    {
        let step = |time: usize| {
            let [reward, value, next_value] = ["rewards", "values", "next_values"]
                .map(|key| number(&recorded[key][time][env]) as f32);
            let [terminated, truncated] =
                ["terminated", "truncated"].map(|key| recorded[key][time][env] == true);
            Step { reward, value, next_value, terminated, truncated }
        };
        let estimates = advantages(
            &Vec::from_iter((0..12).map(step)),
            number(&case["gamma"]) as f32,
            number(&case["gae_lambda"]) as f32,
        );
        for (time, estimate) in estimates.into_iter().enumerate() {
            assert_matches("advantage", &[estimate], &case["advantages"][time][env], 1e-5);
            assert_matches(
                "return",
                &[estimate + step(time).value],
                &case["returns"][time][env],
                1e-5,
            );
        }
    }
}

fn cartpole_is_solved_by_one_learner_by_four_and_with_half_precision_actors(_: &Device) {
    for (learners, precision) in [(1, Precision::F32), (4, Precision::F32), (4, Precision::F16)] {
        let solve = |seed| {
            let networks =
                ActorCriticConfig::default().init(Classic::CartPole.spec(), seed).unwrap();
            let mut settings = PpoSettings::default();
            settings.envs /= learners;
            let ppo = Ppo::new(Classic::CartPole, networks, Ddp::new())
                .settings(settings)
                .learners(learners)
                .actor_precision(precision);
            ppo.env_steps(40_000).seed(seed).train().unwrap().eval_return
        };
        let returns = [0, 1, 2].map(solve);
        assert!(median(returns) >= 475.0, "{learners} learners, {precision:?}: {returns:?}");
    }
}

/// Four updates of three learners under DiLoCo, whose rounds end in the middle of updates.
pub(crate) fn small(env: impl Environment + 'static) -> Ppo<ActorCritic> {
    let mut config = ActorCriticConfig::default();
    let mut settings = PpoSettings::default();
    settings.envs = 2;
    settings.horizon = 16;
    settings.epochs = 2;
    settings.minibatches = 2;
    settings.normalise_observations = true;
    settings.entropy_weight = 0.01;
    settings.central_critic = env.spec().players > 1;
    config.hidden = vec![8];
    config.has_central_critic = settings.central_critic;
    let networks = config.init(env.spec(), 0).unwrap();
    Ppo::new(env, networks, Diloco::new(3)).settings(settings).learners(3).env_steps(4 * 3 * 32)
}

fn updated(mut agent: Agent<ActorCritic>, updates: usize) -> Agent<ActorCritic> {
    (0..updates).for_each(|_| agent.update().unwrap());
    agent
}

fn params(agent: &Agent<ActorCritic>) -> Vec<f32> {
    flat_params(&agent.networks().unwrap())
}

fn two_updates_a_restore_and_two_more_equal_four(device: &Device) {
    let half =
        || small(Classic::CartPole).precision(Precision::F16).actor_precision(Precision::F16);
    let cases: [&dyn Fn() -> Ppo<ActorCritic>; 3] =
        [&|| small(Classic::Pendulum), &|| small(SimpleSpread), &half];
    for ppo in &cases[..if *device == Device::flex() { 3 } else { 1 }] {
        let folder = tempfile::tempdir().unwrap();
        let start = || ppo().device(device.clone()).start().unwrap();
        updated(start(), 2).save(folder.path()).unwrap();
        // It has gone its own way before it is restored.
        let mut restored = updated(start(), 1);
        restored.restore(folder.path()).unwrap();
        let [restored, whole] = [updated(restored, 2), updated(start(), 4)];
        assert!(params(&restored) == params(&whole) && params(&whole) != params(&start()));
        assert_eq!(
            (restored.history(), restored.evaluate(3).unwrap()),
            (whole.history(), whole.evaluate(3).unwrap())
        );
    }
}

fn learners_on_a_gpu_match_the_cpu(device: &Device) {
    let [gpu, cpu] = [device.clone(), Device::flex()].map(|device| {
        params(&updated(small(Classic::Pendulum).device(device).start().unwrap(), 2))
    });
    assert_close("weights", &gpu, &cpu, 1e-4);
}

fn actors_pay_for_what_they_pull_and_send(_: &Device) {
    for (precision, bytes) in [(Precision::F32, 4), (Precision::F16, 2)] {
        let learned = small(Classic::CartPole).actor_precision(precision).train().unwrap();
        // A sample has four observations, a one-hot action, its log-probability, an advantage and a return.
        let pulled = bytes * learned.params as u64;
        let samples = 32 * 4 * (4 + 2 + 3);
        let outer_steps = 5 * 2 * 2 * 4 * learned.params as u64;
        let tallies = 4 * 3 * 2 * 8 * (9 + 3);
        assert_eq!((learned.actor_bytes, learned.env_steps), (4 * 3 * (pulled + samples), 384));
        assert_eq!(learned.bytes_sent, learned.actor_bytes + outer_steps + tallies);
    }
}

fn an_actor_pulls_each_version_of_each_table_once(device: &Device) {
    let server = ParameterServer::new(device);
    let networks = [0, 1]
        .map(|seed| ActorCriticConfig::default().init(Classic::CartPole.spec(), seed).unwrap());
    let tables =
        server.create_tables(&PolicySpec::new("pool", [("a", 0.5), ("b", 0.5)]).unwrap()).unwrap();
    let mut actor = Actor::new(networks[1].clone(), Precision::F32);
    for (table, networks) in tables.iter().zip(&networks) {
        server.set(table, &Weights::of(networks).unwrap()).unwrap();
        let bytes = [(); 2].map(|()| actor.pull(&server, table).unwrap());
        assert_eq!(
            (bytes, flat_params(actor.networks())),
            ([4 * flat_params(networks).len() as u64, 0], flat_params(networks))
        );
    }
}

fn each_model_has_its_own_optimizer_and_its_state_can_be_placed(_: &Device) {
    let ppo = || {
        small(Classic::CartPole)
            .strategy(Ddp::new())
            .learners(2)
            .optimizer_for("policy", Sgd::new(0.0))
    };
    let before = params(&ppo().start().unwrap());
    let after = flat_params(&ppo().train().unwrap().networks);
    let policy = 4 * 8 + 8 + 8 * 2 + 2;
    assert!(before[..policy] == after[..policy] && before[policy..] != after[policy..]);
    for placement in [Placement::Host, Placement::Sharded] {
        let learned = ppo().optimizer_state(placement).train().unwrap();
        assert!(
            flat_params(&learned.networks) == after && learned.optimizer_bytes_saved_per_node > 0
        );
    }
}

fn a_restore_is_all_or_nothing_and_a_policy_needs_only_weights(_: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let start = || small(Classic::Pendulum).start().unwrap();
    let trained = RunFolder::new(folder.path()).run(&mut start()).unwrap();
    let checkpoints = folder.path().join("checkpoints");
    let mut agent = updated(start(), 1);
    let before = (params(&agent), agent.history().clone());
    assert_refused(
        small(Classic::CartPole).start().unwrap().restore(&checkpoints),
        "belongs to another run",
    );
    fs::remove_file(checkpoints.join("step-00000004/state.safetensors")).unwrap();
    assert_refused(agent.restore(&checkpoints), "state.safetensors");
    assert_refused(agent.restore(folder.path().join("absent")), "holds no checkpoint");
    assert_refused(agent.load_policy(folder.path().join("absent")), "absent");
    assert_eq!((params(&agent), agent.history().clone()), before);

    agent.load_policy(folder.path()).unwrap();
    assert_close("return", &[agent.evaluate(100).unwrap()], &[trained.eval_return], 1e-2);
    let mut actor = Actor::new(start().networks().unwrap(), Precision::F16);
    actor.load_policy(folder.path()).unwrap();
    let mut seen = [0.6, 0.8, 1.0];
    let acted = actor.act(&seen).unwrap();
    trained.normaliser.unwrap().apply(&mut seen);
    assert_close(
        "action",
        &acted,
        &Actor::new(trained.networks, Precision::F32).act(&seen).unwrap(),
        1e-3,
    );
}

/// Action `n` earns `n`, but 2 is not allowed. It never terminates, and is cut off after three steps.
struct Lever;

impl Environment for Lever {
    fn spec(&self) -> Spec {
        Spec::new(1, 1, Actions::Discrete(3), 3)
    }

    fn reset(&self, _: &mut [f32], _: Key) {}

    fn observe(&self, _: &[f32], observations: &mut [f32]) {
        observations[0] = 1.0;
    }

    fn mask(&self, _: &[f32], allowed: &mut [bool]) {
        allowed[2] = false;
    }

    fn step(&self, _: &mut [f32], actions: &[f32], rewards: &mut [f32], _: Key) -> bool {
        assert!(actions[0] < 2.0);
        rewards[0] = actions[0];
        false
    }
}

#[derive(Module, Debug)]
struct Heads {
    logits: Linear,
    worth: Linear,
}

impl Networks for Heads {
    fn policy(&self, observations: Tensor<2>, _: &Pass) -> Tensor<2> {
        self.logits.forward(observations)
    }

    fn value(&self, inputs: Tensor<2>, _: &Pass) -> Tensor<2> {
        self.worth.forward(inputs)
    }
}

fn a_users_networks_learn_within_masks_and_across_time_limits(device: &Device) {
    let networks = Heads {
        logits: LinearConfig::new(1, 3).init(device),
        worth: LinearConfig::new(1, 1).init(device),
    };
    let mut settings = PpoSettings::default();
    settings.horizon = 8;
    settings.gamma = 0.8;
    settings.normalise_values = false;
    let learned = Ppo::new(Lever, networks, Ddp::new())
        .settings(settings)
        .learners(2)
        .optimizer(Adam::new(0.05))
        .env_steps(6400)
        .train()
        .unwrap();
    // Had the time limit counted as an end, the value would be below 2.5.
    let value: f32 =
        learned.networks.value(Tensor::ones([1, 1], device), &Pass::inference()).into_scalar();
    assert_close(
        "return and value",
        &[learned.eval_return, value.into()],
        &[3.0, 1.0 / (1.0 - 0.8)],
        0.05,
    );
}
