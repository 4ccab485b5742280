//! The ask-and-tell optimizers against recordings of other libraries.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use manynode::evolution::{
    Ars, CmaEs, Evolution, Function, Lineage, Noise, Nsga2, Objective, OpenEs, Search,
};
use manynode::prelude::*;
use manynode::{Result, Rows};
use manynode_evolution::pareto;
use manynode_testkit::{Test, tests};
use rayon::prelude::*;
use serde_json::Value;

use crate::reference::{assert_matches, floats, list, matrix, median, number, numbers, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: open_es_and_ars_take_the_recorded_steps;
        Cpu: sorting_crowding_and_hypervolume_match_pymoo, cma_es_needs_about_as_many_evaluations_as_pycma, nsga2_finds_the_fronts_of_zdt,
    ]
}

/// The recorded generations' noise.
struct Recorded(Value);

impl Recorded {
    fn term(
        &self,
        lineage: &Lineage,
        (direction, factor): (usize, f32),
    ) -> impl Iterator<Item = f32> {
        floats(&self.0[lineage.generation as usize]["noise"][direction])
            .into_iter()
            .map(move |it| factor * it)
    }
}

impl Noise for Recorded {
    fn perturb(&self, lineage: &Lineage, centre: &Rows, terms: &[(usize, f32)]) -> Result<Rows> {
        let values = centre.to_vec()?;
        let members = terms.iter().flat_map(|&term| {
            self.term(lineage, term).zip(&values).map(|(step, value)| value + step)
        });
        Ok(Rows::from_values(terms.len(), &Vec::from_iter(members), centre.device())?)
    }

    fn recombine(&self, lineage: &Lineage, terms: &[(usize, f32)]) -> Result<Rows> {
        let add = |sum: Vec<f32>, &term| {
            self.term(lineage, term).zip(sum).map(|(step, sum)| sum + step).collect()
        };
        Ok(Rows::from_values(
            1,
            &terms.iter().fold(vec![0.0; lineage.initial.width()], add),
            lineage.initial.device(),
        )?)
    }
}

/// Gives each member the recorded fitness of the recorded member that it is.
fn replay(case: &Value, search: impl Search + 'static, first_sigma: f64, device: &Device) {
    let generations = list(&case["generations"]);
    let at = Arc::new(AtomicUsize::new(0));
    let recorded = case.clone();
    let now = at.clone();
    let fitness = move |params: &[f64]| {
        let at = now.load(Ordering::Relaxed);
        let generations = &recorded["generations"];
        let mean = numbers(if at == 0 {
            &recorded["initial_mean"]
        } else {
            &generations[at - 1]["mean_after"]
        });
        let sigma = at
            .checked_sub(1)
            .and_then(|last| generations[last]["sigma_after"].as_f64())
            .unwrap_or(first_sigma);
        let is_it = |noise: &Vec<f64>| {
            (0..mean.len()).all(|it| (mean[it] + sigma * noise[it] - params[it]).abs() < 1e-5)
        };
        vec![
            matrix(&generations[at]["noise"])
                .iter()
                .position(is_it)
                .map_or(f64::NAN, |member| number(&generations[at]["fitness"][member])),
        ]
    };
    let problem =
        Function::new(numbers(&case["initial_mean"]), [Objective::maximise("fitness")], fitness);
    let mut evolving =
        Evolution::new(problem, search).population(8).device(device.clone()).start().unwrap();
    for (generation, expected) in generations.iter().enumerate() {
        at.store(generation, Ordering::Relaxed);
        evolving.step().unwrap();
        assert_eq!(evolving.history().last("nan_members"), Some(0.0), "{}", case["name"]);
        assert_matches(
            &case["name"].to_string(),
            &evolving.centre().unwrap(),
            &expected["mean_after"],
            1e-5,
        );
    }
}

fn open_es_and_ars_take_the_recorded_steps(device: &Device) {
    let recorded = read("rl/es_updates");
    let ranks_ties_by_index = |case: &&Value| {
        case["tie_rule"] == "by_index"
            && ["ties", "equal"].iter().any(|it| case["name"].as_str().unwrap().contains(it))
    };
    let cases: Vec<_> =
        list(&recorded["openes"]).iter().filter(|case| !ranks_ties_by_index(case)).collect();
    assert_eq!(cases.len(), 9);
    for case in cases {
        let [[lr, last_lr, decay], [sigma, last_sigma, _]] = ["learning_rate", "sigma"]
            .map(|key| ["init", "final", "decay"].map(|it| number(&case[key][it])));
        let search = OpenEs::new(sigma, lr)
            .mirrored(case["mirrored"] == true)
            .annealed(decay, last_lr, last_sigma)
            .noise(Recorded(case["generations"].clone()));
        let search = match (number(&case["weight_decay"]), case["optimizer"] == "sgd") {
            (decay, true) => search.optimizer(Sgd::new(lr).weight_decay(decay)),
            (decay, false) => search.optimizer(Adam::new(lr).weight_decay(decay)),
        };
        replay(case, search, sigma, device);
    }
    for case in list(&recorded["ars"]) {
        let search = Ars::new(0.1, number(&case["learning_rate"]))
            .elites(number(&case["elite_directions"]) as usize);
        replay(case, search.noise(Recorded(case["generations"].clone())), 0.1, device);
    }
}

fn sorting_crowding_and_hypervolume_match_pymoo(_: &Device) {
    for case in list(&read("rl/nsga2_sorting")["cases"]) {
        let name = case["name"].as_str().unwrap();
        let points = matrix(&case["objectives"]);
        let ranks = pareto::ranks(&points);
        assert_matches(
            name,
            &Vec::from_iter(ranks.iter().map(|&rank| rank as f64)),
            &case["rank"],
            0.0,
        );
        assert_matches(name, &pareto::crowding(&points, &ranks), &case["crowding"], 1e-9);
        assert_matches(
            name,
            &[pareto::hypervolume(&points, &numbers(&case["reference_point"]))],
            &case["hypervolume"],
            1e-9,
        );
    }
    let points = [vec![f64::NAN, 0.0], vec![1.0, f64::INFINITY], vec![2.0, 1.0], vec![3.0, 0.0]];
    assert_eq!(pareto::ranks(&points), [1, 0, 0, 0]);
    assert!(!pareto::crowding(&points, &[1, 0, 0, 0]).iter().any(|room| room.is_nan()));
}

fn benchmark(name: &str, params: &[f64]) -> f64 {
    let x = |at: usize| params[at];
    match name {
        "sphere" => (0..10).map(|at| x(at).powi(2)).sum(),
        "ellipsoid" => (0..10).map(|at| 10f64.powf(6.0 * at as f64 / 9.0) * x(at).powi(2)).sum(),
        _ => (0..9)
            .map(|at| 100.0 * (x(at + 1) - x(at).powi(2)).powi(2) + (1.0 - x(at)).powi(2))
            .sum(),
    }
}

fn cma_es_needs_about_as_many_evaluations_as_pycma(_: &Device) {
    let mut ratios = Vec::new();
    for case in list(&read("rl/cmaes_evaluations")["results"]) {
        let evaluations = |seed| {
            let name = case["function"].as_str().unwrap().to_owned();
            let problem = Function::new(
                vec![number(&case["x0"]); 10],
                [Objective::minimise("f")],
                move |x| vec![benchmark(&name, x)],
            );
            let search =
                if case["covariance"] == "full" { CmaEs::new(0.5) } else { CmaEs::diagonal(0.5) };
            let mut evolving = Evolution::new(problem, search.active(case["active"] == true))
                .population(10)
                .nodes(1)
                .eval_every(0)
                .seed(seed)
                .start()
                .unwrap();
            let solved = (1..=number(&case["budget"]) as u64 / 10).find(|_| {
                evolving.step().unwrap();
                evolving.history().last("best_fitness").unwrap() <= 1e-8
            });
            solved.map_or(f64::INFINITY, |generations| 10.0 * generations as f64)
        };
        let ours = median((1000..1011u64).into_par_iter().map(evaluations).collect::<Vec<_>>());
        println!(
            "{} {} active={}: {ours} for pycma's {}",
            case["function"], case["covariance"], case["active"], case["median_evaluations"]
        );
        ratios.push(ours / number(&case["median_evaluations"]));
    }
    assert!(ratios.iter().all(|&ratio| ratio <= 1.25), "{ratios:?}");
}

fn zdt(name: &str, params: &[f64]) -> Vec<f64> {
    let x = params[0];
    let g = 1.0 + 9.0 * params[1..].iter().sum::<f64>() / 29.0;
    let shape = match name {
        "zdt1" => (x / g).sqrt(),
        "zdt2" => (x / g).powi(2),
        _ => (x / g).sqrt() + x / g * (10.0 * std::f64::consts::PI * x).sin(),
    };
    vec![x, g * (1.0 - shape)]
}

fn nsga2_finds_the_fronts_of_zdt(_: &Device) {
    for case in list(&read("rl/nsga2_zdt")["results"]) {
        let quality = |seed| {
            let name = case["problem"].as_str().unwrap().to_owned();
            let problem =
                Function::new(vec![0.5; 30], ["f1", "f2"].map(Objective::minimise), move |x| {
                    zdt(&name, x)
                });
            let evolved = Evolution::new(problem, Nsga2::new(0.0, 1.0))
                .population(100)
                .generations(250)
                .reference(vec![1.1, 1.1])
                .seed(seed)
                .run()
                .unwrap();
            let gap = |point: &Vec<f64>| {
                evolved
                    .front
                    .iter()
                    .map(|it| (it.fitness[0] - point[0]).hypot(it.fitness[1] - point[1]))
                    .fold(f64::MAX, f64::min)
            };
            let truth = matrix(&case["true_front"]);
            (truth.iter().map(gap).sum::<f64>() / truth.len() as f64, evolved.hypervolume.unwrap())
        };
        let (distances, volumes): (Vec<_>, Vec<_>) =
            (1000..1005u64).into_par_iter().map(quality).unzip();
        let distance = median(distances);
        let volume = median(volumes);
        println!("{}: IGD {distance:.5}, hypervolume {volume:.4}", case["problem"]);
        assert!(
            distance <= 0.0065 && (volume - number(&case["median_hypervolume"])).abs() < 0.003,
            "{distance} and {volume}"
        );
    }
}
