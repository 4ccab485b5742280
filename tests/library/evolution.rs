//! The workflow of evolution: nodes, resuming, edge cases, and a user's own parts.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use manynode::burn::nn::{Linear, LinearConfig};
use manynode::environments::{Actions, Classic, Environment, Spec};
use manynode::evolution::{
    Ars, CmaEs, Episodes, Evolution, Evolved, Fitness, Function, Lineage, Members, Nsga2,
    Objective, OpenEs, Policy, Search,
};
use manynode::models::{Activation, Mlp, MlpConfig};
use manynode::prelude::*;
use manynode::{Failure, Key, Normaliser, Result, RunFolder, Weights, burn};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::assert_refused;
use crate::reference::median;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: results_do_not_depend_on_the_nodes_or_a_resume;
        Cpu: cartpole_is_solved_within_fifty_generations,
        the_kernel_plays_as_the_environment_does,
        every_member_is_scored_once_and_only_fitness_is_paid_for,
        nan_ranks_last_and_all_nan_stops_the_run,
        equal_fitness_moves_nothing,
        scores_that_are_kept_stay_comparable,
        a_users_environment_policy_fitness_and_search_work_together,
    ]
}

fn policy(env: Classic, hidden: &[usize], seed: u64) -> Mlp {
    let mut config = MlpConfig::new(env.spec().observations, hidden, env.spec().actions.outputs());
    config.activation = Activation::Tanh;
    config.init(seed, &Device::flex()).unwrap()
}

pub(crate) fn searches() -> [Arc<dyn Search>; 5] {
    [
        Arc::new(OpenEs::new(0.1, 0.03)),
        Arc::new(Ars::new(0.1, 0.05)),
        Arc::new(CmaEs::new(0.3)),
        Arc::new(CmaEs::diagonal(0.3)),
        Arc::new(Nsga2::new(-1.0, 1.0)),
    ]
}

/// Six generations of 21 members, which no number of nodes here but 1 and 3 divides.
pub(crate) fn small(search: &Arc<dyn Search>) -> Evolution {
    let problem = Episodes::new(Classic::CartPole, policy(Classic::CartPole, &[5], 0))
        .unwrap()
        .episodes(2)
        .normalise(!search.keeps_scores());
    Evolution::with_search(problem, search.clone()).population(21).generations(6).eval_every(2)
}

/// All that must not depend on the nodes.
pub(crate) fn essence(it: &Evolved) -> String {
    let history = (0..it.history.len()).flat_map(|row| {
        it.history.row(row).filter(|(name, _)| !["bytes_sent", "sim_seconds"].contains(name))
    });
    format!(
        "{:?}",
        (
            &it.centre,
            &it.normaliser,
            &it.best,
            &it.front,
            it.eval_return,
            it.env_steps,
            it.episodes,
            Vec::from_iter(history)
        )
    )
}

fn results_do_not_depend_on_the_nodes_or_a_resume(device: &Device) {
    for search in searches() {
        let evolution = |nodes| small(&search).nodes(nodes).device(device.clone());
        let [one, three, eight] = [1, 3, 8].map(|nodes| evolution(nodes).run().unwrap());
        assert!(essence(&one) == essence(&three) && essence(&one) == essence(&eight));
        assert_eq!(
            (one.episodes, one.bytes_sent, three.bytes_sent),
            (6 * 21 * 2, 0, 6 * 3 * 2 * 7 * if search.keeps_scores() { 1 } else { 1 + 9 } * 8)
        );

        let folder = tempfile::tempdir().unwrap();
        let run_until = |stop| {
            RunFolder::new(folder.path())
                .stop_after(stop)
                .run(&mut evolution(3).start().unwrap())
                .unwrap()
        };
        let [_, _, resumed] = [1, 4, 6].map(run_until);
        assert!(essence(&resumed) == essence(&three) && resumed.history == three.history);
        let saved = Weights::read(folder.path().join("model.safetensors")).unwrap();
        assert_eq!(Normaliser::saved_with(&saved, "observations"), three.normaliser);
    }
}

fn cartpole_is_solved_within_fifty_generations(_: &Device) {
    let solve = |seed| {
        let problem =
            Episodes::new(Classic::CartPole, policy(Classic::CartPole, &[16, 16], seed)).unwrap();
        Evolution::new(problem, OpenEs::new(0.1, 0.03))
            .population(256)
            .generations(50)
            .seed(seed)
            .run()
            .unwrap()
            .eval_return
            .unwrap()
    };
    assert!(median((0..3).map(solve)) >= 475.0);
}

/// The built-in MLP under another type, which no kernel plays.
#[derive(Module, Debug)]
struct Disguised {
    mlp: Mlp,
}

impl Policy for Disguised {
    fn act(&self, observations: Tensor<2>) -> Tensor<2> {
        self.mlp.act(observations)
    }
}

fn the_kernel_plays_as_the_environment_does(_: &Device) {
    fn figures(env: Classic, policy: impl Policy) -> Vec<f64> {
        let effort = |_: &[f32], rollouts: &[manynode::evolution::Rollout]| {
            vec![rollouts.iter().map(|it| it.reward - it.effort).sum()]
        };
        let problem = Episodes::new(env, policy)
            .unwrap()
            .episodes(2)
            .normalise(true)
            .fitness([Objective::maximise("net")], effort);
        let it = Evolution::new(problem, OpenEs::new(0.1, 0.03))
            .population(10)
            .generations(2)
            .run()
            .unwrap();
        let normaliser = it.normaliser.unwrap();
        let mean = it.history.last("mean_fitness").unwrap();
        [&[it.env_steps as f64, mean / 100.0], normaliser.mean(), normaliser.deviation()].concat()
    }
    for env in [Classic::CartPole, Classic::MountainCar] {
        assert_close(
            &format!("{env:?}"),
            &figures(env, policy(env, &[5], 1)),
            &figures(env, Disguised { mlp: policy(env, &[5], 1) }),
            1e-3,
        );
    }
}

fn function(
    score: impl Fn(&[f64]) -> f64 + Send + Sync + 'static,
    search: &Arc<dyn Search>,
) -> Evolution {
    Evolution::with_search(
        Function::new(vec![0.25; 3], [Objective::minimise("f")], move |x| vec![score(x)]),
        search.clone(),
    )
    .eval_every(0)
}

fn every_member_is_scored_once_and_only_fitness_is_paid_for(_: &Device) {
    for (population, nodes) in [(7, 3), (5, 8), (16, 4)] {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let noted = seen.clone();
        let note = move |x: &[f64]| {
            noted.lock().map(|mut seen| seen.push(x[0].to_bits())).map_or(0.0, |()| x[0])
        };
        let cluster = Cluster::default().bandwidth(8.0).latency(0.5).step_time(2.0);
        let mut evolving = function(note, &searches()[0])
            .population(population)
            .nodes(nodes)
            .cluster(cluster)
            .start()
            .unwrap();
        evolving.step().unwrap();
        let seen = seen.lock().unwrap();
        assert_eq!(
            (seen.len(), std::collections::BTreeSet::from_iter(&*seen).len()),
            (population, population)
        );
        let share = population.div_ceil(nodes) as f64;
        let others = nodes as f64 - 1.0;
        let figures = ["env_steps", "bytes_sent", "sim_seconds"]
            .map(|name| evolving.history().last(name).unwrap());
        assert_eq!(
            figures,
            [
                population as f64,
                nodes as f64 * others * 8.0 * share,
                2.0 * share + others * (0.5 + share)
            ]
        );
    }
    let failing =
        function(|_| 0.0, &searches()[0]).cluster(Cluster::default().failure(Failure::new(0, 2)));
    assert_refused(failing.start(), "every node always takes part");
}

fn nan_ranks_last_and_all_nan_stops_the_run(_: &Device) {
    for search in searches() {
        let cliff = |x: &[f64]| {
            if x[0] > 0.3 { f64::NAN } else { x.iter().map(|&it| (it + 0.5).powi(2)).sum() }
        };
        let evolved = function(cliff, &search).run().unwrap();
        assert!(
            evolved.nan_members > 0 && evolved.eval_fitness[0] < 0.02,
            "{:?}",
            evolved.eval_fitness
        );
        assert_refused(function(|_| f64::NAN, &search).run(), "every member of generation 1");
        let infinite = function(|x| if x[0] > 0.25 { f64::INFINITY } else { x[1] }, &search)
            .generations(5)
            .run()
            .unwrap();
        assert!(infinite.centre.iter().all(|it| it.is_finite()));
    }
}

fn equal_fitness_moves_nothing(_: &Device) {
    for search in &searches()[..4] {
        assert_eq!(function(|_| 7.0, search).generations(3).run().unwrap().centre, [0.25; 3]);
    }
    let flat =
        Function::new(vec![0.0; 2], ["x", "flat"].map(Objective::maximise), |x| vec![x[0], 1.0]);
    let evolved = Evolution::new(flat, Nsga2::new(0.0, 1.0)).generations(30).run().unwrap();
    assert!(evolved.centre[0] > 0.999 && evolved.hypervolume.unwrap() > 0.0);
}

fn scores_that_are_kept_stay_comparable(_: &Device) {
    // Within these bounds all policies act alike, so only other starts could give another return.
    let evolution = |normalise| {
        let problem = Episodes::new(Classic::Pendulum, policy(Classic::Pendulum, &[2], 0))
            .unwrap()
            .normalise(normalise);
        Evolution::new(problem, Nsga2::new(0.0, 1e-12)).population(4).generations(3)
    };
    let history = evolution(false).run().unwrap().history;
    assert_close(
        "returns",
        &[1, 2].map(|row| history.get(row, "best_fitness").unwrap()),
        &[history.get(0, "best_fitness").unwrap(); 2],
        1e-3,
    );
    assert_refused(evolution(true).start(), "`normalize` must be false");
}

/// A point on a line that should be pushed to zero.
struct Homing;

impl Environment for Homing {
    fn spec(&self) -> Spec {
        Spec::new(1, 1, Actions::Continuous(1, 1.0), 5)
    }

    fn reset(&self, state: &mut [f32], key: Key) {
        state[0] = key.normal() as f32 / 3.0;
    }

    fn observe(&self, state: &[f32], observations: &mut [f32]) {
        observations[0] = state[0];
    }

    fn step(&self, state: &mut [f32], actions: &[f32], rewards: &mut [f32], _: Key) -> bool {
        state[0] += actions[0];
        rewards[0] = -state[0].abs();
        false
    }
}

#[derive(Module, Debug)]
struct Gain {
    layer: Linear,
}

impl Policy for Gain {
    fn act(&self, observations: Tensor<2>) -> Tensor<2> {
        self.layer.forward(observations)
    }
}

/// Moves to the best of some points around where it is.
struct Climb;

impl Search for Climb {
    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        lineage.values.insert("here".into(), vec![0.0]);
        Ok(())
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        Ok(Members::Values(members.map(|member| point(lineage, member)).collect()))
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        lineage.values.insert("here".into(), vec![point(lineage, fitness.order()[0])]);
        Ok(())
    }

    fn centre(&self, lineage: &Lineage) -> Result<Vec<f64>> {
        Ok(lineage.get("here")?.to_vec())
    }
}

fn point(lineage: &Lineage, member: usize) -> f64 {
    lineage.values["here"][0] + 0.2 * lineage.key().at(member as u64).normal()
}

fn a_users_environment_policy_fitness_and_search_work_together(device: &Device) {
    let problem = Episodes::new(
        Homing,
        Gain { layer: LinearConfig::new(1, 1).with_bias(false).init(device) },
    )
    .unwrap()
    .episodes(3);
    let problem = problem.fitness([Objective::minimise("worst miss")], |_, rollouts| {
        vec![rollouts.iter().map(|it| -it.reward).fold(0.0, f64::max)]
    });
    let evolved = Evolution::new(problem, Climb).generations(10).run().unwrap();
    assert_close("gain", &evolved.centre, &[-1.0], 0.02);
    assert_eq!(
        (evolved.env_steps, evolved.weights.tensors.keys().next().unwrap().as_str()),
        (10 * 64 * 3 * 5, "layer.weight")
    );
}
