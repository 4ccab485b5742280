use manynode_base::settings::{Description, Field, Section};
use manynode_base::{Error, Result, require};
use microlp::{ComparisonOp, OptimizationDirection, Problem};

use super::first_largest;

/// How a zero-sum matrix game is solved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MetaSolver {
    /// Exactly, by a linear program for each seat.
    Exact,
    /// By this many rounds in which each seat answers all the other's earlier choices.
    FictitiousPlay(u64),
}

impl Field for MetaSolver {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        let kinds = [("exact", Self::Exact), ("fictitious-play", Self::FictitiousPlay(100_000))];
        section.section(key, |solver| match solver.choice_or("kind", self, &kinds) {
            Self::FictitiousPlay(rounds) => Self::FictitiousPlay(solver.get("iterations", rounds)),
            exact => exact,
        })
    }

    fn describe(&self) -> Description {
        Description::value(format_args!("{self:?}"))
    }
}

/// How to play a matrix game.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Solution {
    /// The weights of the rows, and of the columns.
    pub weights: [Vec<f64>; 2],
    /// What the row player then wins.
    pub value: f64,
}

impl MetaSolver {
    /// Solves the game in which the column player pays `payoffs[row][column]` to the row player.
    pub fn solve(self, payoffs: &[Vec<f64>]) -> Result<Solution> {
        let columns = payoffs.first().map_or(0, Vec::len);
        let is_table = columns > 0
            && payoffs
                .iter()
                .all(|row| row.len() == columns && row.iter().all(|it| it.is_finite()));
        require(is_table, "payoffs", "a table of finite numbers", format!("{payoffs:?}"))?;
        let of_columns: Vec<_> =
            (0..columns).map(|column| payoffs.iter().map(|row| -row[column]).collect()).collect();
        let weights = match self {
            Self::Exact => [maximin(payoffs)?, maximin(&of_columns)?],
            Self::FictitiousPlay(rounds) => {
                require(
                    (1..=1 << 30).contains(&rounds),
                    "solver.iterations",
                    "from 1 to 2^30",
                    rounds,
                )?;
                fictitious_play([payoffs, &of_columns], rounds)
            }
        };
        let weights = weights.map(|weights| {
            Vec::from_iter(weights.iter().map(|weight| weight / weights.iter().sum::<f64>()))
        });
        let against_columns = |row: &Vec<f64>| {
            row.iter().zip(&weights[1]).map(|(payoff, weight)| payoff * weight).sum::<f64>()
        };
        Ok(Solution {
            value: payoffs
                .iter()
                .map(against_columns)
                .zip(&weights[0])
                .map(|(payoff, weight)| payoff * weight)
                .sum(),
            weights,
        })
    }
}

/// The weights of the rows whose worst column is best.
fn maximin(payoffs: &[Vec<f64>]) -> Result<Vec<f64>> {
    // The solver's tolerances are absolute, and it fails on tiny coefficients beside large ones, so
    // payoffs are brought to lie from 1 to 2.
    let [least, greatest] = [f64::min, f64::max]
        .map(|pick| payoffs.iter().flatten().copied().reduce(pick).unwrap_or(0.0));
    let scaled = |payoff: f64| 1.0 + (payoff - least) / (greatest - least).max(f64::MIN_POSITIVE);
    let mut problem = Problem::new(OptimizationDirection::Maximize);
    let value = problem.add_var(1.0, (0.0, 2.0));
    let weights = Vec::from_iter(payoffs.iter().map(|_| problem.add_var(0.0, (0.0, 1.0))));
    problem.add_constraint(weights.iter().map(|&weight| (weight, 1.0)), ComparisonOp::Eq, 1.0);
    for column in 0..payoffs[0].len() {
        let terms = weights.iter().zip(payoffs).map(|(&weight, row)| (weight, scaled(row[column])));
        problem.add_constraint(terms.chain([(value, -1.0)]), ComparisonOp::Ge, 0.0);
    }
    let failed =
        |why: String| Error::Contract(format!("the payoff table could not be solved: {why}"));
    let solution = problem
        .solve()
        .map_err(|error| failed(error.to_string()))?
        .into_solution()
        .map_err(|_| failed("it was interrupted".into()))?;
    Ok(weights.into_iter().map(|weight| solution.var_value(weight).max(0.0)).collect())
}

/// How often each seat made each choice. `payoffs[seat]` has a row for each of that seat's.
fn fictitious_play(payoffs: [&[Vec<f64>]; 2], rounds: u64) -> [Vec<f64>; 2] {
    let mut counts = payoffs.map(|rows| vec![0.0; rows.len()]);
    let mut winnings = counts.clone();
    for seat in (0..rounds).flat_map(|_| [0, 1]) {
        let choice = first_largest(&winnings[seat]);
        counts[seat][choice] += 1.0;
        winnings[1 - seat]
            .iter_mut()
            .zip(payoffs[1 - seat])
            .for_each(|(sum, row)| *sum += row[choice]);
    }
    counts
}
