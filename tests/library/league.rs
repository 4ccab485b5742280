//! Games, their solvers, and leagues.

use manynode::games::{Game, Kuhn, Turn};
use manynode::prelude::*;
use manynode::rl::{League, MetaSolver, Oracle};
use manynode::server::ServerError;
use manynode::{Key, RunFolder};
use manynode_rl::GameTree;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use crate::fixtures::assert_refused;
use crate::reference::{assert_matches, list, matrix, number, numbers, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: kuhn_values_match_openspiel,
        matrix_games_are_solved,
        tables_with_nearly_equal_payoffs_are_solved,
        exact_responses_reach_the_equilibrium,
        learned_responses_come_near_it_and_resume,
        a_users_game_is_solved_or_refused_with_the_reason,
    ]
}

fn policy(bets: &Value) -> Vec<f64> {
    let states = ["", "p", "b", "pb"]
        .into_iter()
        .flat_map(|moves| (0..3).map(move |card| format!("{card}{moves}")));
    states.flat_map(|state| [1.0 - number(&bets[&state]), number(&bets[&state])]).collect()
}

fn kuhn_values_match_openspiel(_: &Device) {
    let recorded = read("rl/kuhn_and_matrix_games");
    let tree = GameTree::of(&Kuhn).unwrap();
    let check = |case: &Value, mixtures: [&[(f64, &[f64])]; 2]| {
        let value = tree.value(mixtures);
        let gains = [
            tree.best_response(0, mixtures[1]).1 - value,
            tree.best_response(1, mixtures[0]).1 + value,
        ];
        assert_matches("value", &[value], &case["first_player_value"], 1e-9);
        assert_matches("gains", &gains, &case["best_response_gain"], 1e-9);
        assert_matches("NashConv", &[tree.nash_conv(mixtures)], &case["nash_conv"], 1e-9);
        let response = tree.best_response(0, mixtures[1]).0;
        assert_close(
            "response",
            &[tree.value([&[(1.0, &response)], mixtures[1]])],
            &[value + gains[0]],
            1e-12,
        );
    };
    for case in list(&recorded["policies"]) {
        check(case, [&[(1.0, &policy(&case["bet_probability"])[..])]; 2]);
    }
    for case in list(&recorded["mixtures"]) {
        let members: Vec<_> = list(&case["members"]).iter().map(policy).collect();
        let [first, second] = [0, 1].map(|seat| {
            Vec::from_iter(
                numbers(&case["weights"][seat]).into_iter().zip(members.iter().map(Vec::as_slice)),
            )
        });
        check(case, [&first, &second]);
        let table = members.iter().flat_map(|row| {
            members.iter().map(|column| tree.value([&[(1.0, row)], &[(1.0, column)]]))
        });
        assert_matches("payoffs", &Vec::from_iter(table), &case["payoff_table"], 1e-9);
    }
}

fn matrix_games_are_solved(_: &Device) {
    for case in list(&read("rl/kuhn_and_matrix_games")["matrix_games"]) {
        let payoffs = matrix(&case["payoff"]);
        let largest = payoffs.iter().flatten().fold(1.0, |largest, it| it.abs().max(largest));
        for (solver, tolerance) in
            [(MetaSolver::Exact, 1e-9), (MetaSolver::FictitiousPlay(200_000), 1e-2 * largest)]
        {
            let solution = solver.solve(&payoffs).unwrap();
            let [assured, conceded] = guarantees(&payoffs, &solution.weights);
            assert_close(
                &case["name"].to_string(),
                &[solution.value, assured, conceded],
                &[number(&case["value"]); 3],
                tolerance,
            );
        }
    }
    assert_refused(MetaSolver::Exact.solve(&[vec![1.0], vec![]]), "a table of finite numbers");
}

/// The least that the rows' weights win, and the most that the columns' lose.
fn guarantees(payoffs: &[Vec<f64>], [rows, columns]: &[Vec<f64>; 2]) -> [f64; 2] {
    let assured = (0..columns.len())
        .map(|column| payoffs.iter().zip(rows).map(|(row, weight)| row[column] * weight).sum())
        .fold(f64::MAX, f64::min);
    let conceded = payoffs
        .iter()
        .map(|row| row.iter().zip(columns).map(|(payoff, weight)| payoff * weight).sum())
        .fold(f64::MIN, f64::max);
    [assured, conceded]
}

/// Learned responses repeat earlier ones, but for rounding.
fn tables_with_nearly_equal_payoffs_are_solved(_: &Device) {
    for seed in 0..3000 {
        let key = Key::new(seed);
        let noise = 0.1f64.powi(3 + (seed % 14) as i32);
        let payoff = |row: u64, column: u64| {
            let repeated = key.at(row % 5).at(column % 7).normal().round() / 3.0;
            repeated + noise * key.at(100 + row).at(column).normal()
        };
        let payoffs =
            Vec::from_iter((0..20).map(|row| Vec::from_iter((0..20).map(|it| payoff(row, it)))));
        let solution = MetaSolver::Exact.solve(&payoffs).unwrap();
        let found = guarantees(&payoffs, &solution.weights);
        assert_close(&format!("seed {seed}"), &found, &[solution.value; 2], 1e-6);
    }
}

fn exact_responses_reach_the_equilibrium(_: &Device) {
    let mut season = League::new(&Kuhn).unwrap().start().unwrap();
    (0..15).for_each(|_| season.step().unwrap());
    let outcome = season.outcome().unwrap();
    assert!(outcome.nash_conv < 1e-6 && outcome.history.get(0, "nash_conv").unwrap() > 0.1);
    assert_close("value", &[outcome.value], &[-1.0 / 18.0], 1e-9);
    let server = season.server();
    let [rows, columns] = outcome.weights.map(|weights| weights.len());
    assert_eq!(
        (server.keys().len(), season.payoffs().iter().flatten().flatten().count()),
        (rows + columns, rows * columns)
    );
    let key = &server.keys()[0];
    assert!(matches!(
        server.set(key, &server.get(key).unwrap().weights().unwrap()),
        Err(ServerError::Frozen(_))
    ));
}

fn learned_responses_come_near_it_and_resume(_: &Device) {
    let league = |rounds, steps| {
        League::new(&Kuhn)
            .unwrap()
            .rounds(rounds)
            .oracle(Oracle::learned(move |ppo| ppo.env_steps(steps)))
    };
    let outcome = league(10, 40_960).run().unwrap();
    assert!(outcome.nash_conv <= 0.1 && outcome.env_steps == 20 * 40_960, "{}", outcome.nash_conv);

    let folder = tempfile::tempdir().unwrap();
    let [_, resumed] = [2, 4].map(|stop| {
        RunFolder::new(folder.path())
            .stop_after(stop)
            .run(&mut league(4, 4096).start().unwrap())
            .unwrap()
    });
    let whole = league(4, 4096).run().unwrap();
    assert_eq!((resumed.history, resumed.policies), (whole.history, whole.policies));
}

/// Rock, paper and scissors, in which a win by rock pays double. The field is seat 1's information state.
struct Hands(usize);

impl Game for Hands {
    fn actions(&self) -> usize {
        3
    }

    fn information_states(&self) -> usize {
        2
    }

    fn turn(&self, history: &[usize]) -> Turn {
        match *history {
            [first, second] => {
                Turn::End([[0.0, -1.0, 2.0], [1.0, 0.0, -1.0], [-2.0, 1.0, 0.0]][first][second])
            }
            _ => Turn::Player {
                seat: history.len(),
                information: history.len() * self.0,
                legal: vec![0, 1, 2],
            },
        }
    }
}

fn a_users_game_is_solved_or_refused_with_the_reason(_: &Device) {
    let outcome = League::new(&Hands(1)).unwrap().rounds(6).run().unwrap();
    let share = |action: usize| {
        outcome.weights[0]
            .iter()
            .zip(&outcome.policies[0])
            .map(|(weight, policy)| weight * policy[action])
            .sum::<f64>()
    };
    assert_close("equilibrium", &[0, 1, 2].map(share), &[0.25, 0.5, 0.25], 1e-9);
    assert_refused(League::new(&Hands(0)), "can tell apart");
    assert_refused(League::new(&Hands(2)), "impossible turn");
}
