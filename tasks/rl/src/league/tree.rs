use manynode_base::{Error, Result};
use manynode_control::games::{Game, Turn};

/// The most positions in a game, and the most moves in a row.
const LARGEST: usize = 1 << 22;
const DEEPEST: usize = 512;

/// Every position of a game, from which values and best responses follow exactly.
///
/// A policy is a probability for each information state and action, state after state. A mixture is some
/// policies with weights, of which one is drawn for a whole game.
#[derive(Debug)]
pub struct GameTree {
    /// Each before those that it leads to.
    pub(super) positions: Vec<Position>,
    pub(super) actions: usize,
    /// The positions of each information state.
    states: Vec<Vec<usize>>,
    pub(super) depth: usize,
}

#[derive(Debug)]
pub(super) struct Position {
    pub(super) turn: Turn,
    /// Each outcome or action, with the position that it leads to.
    pub(super) next: Vec<(usize, usize)>,
}

type Mixture<'a> = &'a [(f64, &'a [f64])];

impl GameTree {
    /// Walks the whole game, and refuses one that breaks the rules of [`Game`].
    pub fn of(game: &impl Game) -> Result<Self> {
        let mut tree = Self {
            positions: Vec::new(),
            actions: game.actions(),
            states: vec![Vec::new(); game.information_states()],
            depth: 0,
        };
        tree.add(game, &mut Vec::new(), [None; 2], &mut vec![None; game.information_states()])
            .map(|_| tree)
    }

    /// `memories` has each seat's last information state and action, which all positions of a state share.
    fn add(
        &mut self,
        game: &impl Game,
        history: &mut Vec<usize>,
        memories: [Option<[usize; 2]>; 2],
        known: &mut [Option<Option<[usize; 2]>>],
    ) -> Result<usize> {
        let turn = game.turn(history);
        let at = self.positions.len();
        let broken =
            |what: &str| Err(Error::Contract(format!("the game {what}, after {history:?}")));
        let moves = match &turn {
            _ if at >= LARGEST || history.len() > DEEPEST => {
                return Err(Error::Contract("the game is too large to be solved exactly".into()));
            }
            Turn::Chance(odds)
                if odds.iter().all(|it| *it >= 0.0)
                    && (odds.iter().sum::<f64>() - 1.0).abs() < 1e-9 =>
            {
                (0..odds.len()).collect()
            }
            Turn::End(payoff) if payoff.is_finite() => Vec::new(),
            Turn::Player { seat: seat @ 0..2, information, legal }
                if *information < known.len()
                    && !legal.is_empty()
                    && legal.iter().all(|&it| it < self.actions) =>
            {
                let is_alike = self.states[*information]
                    .first()
                    .is_none_or(|&first| self.positions[first].turn == turn);
                if !is_alike
                    || *known[*information].get_or_insert(memories[*seat]) != memories[*seat]
                {
                    return broken(
                        "has one information state for situations that its player can tell apart",
                    );
                }
                self.states[*information].push(at);
                legal.clone()
            }
            _ => return broken(&format!("has the impossible turn {turn:?}")),
        };
        self.depth = self.depth.max(history.len());
        self.positions.push(Position { turn: turn.clone(), next: Vec::new() });
        for choice in moves {
            let mut memories = memories;
            if let Turn::Player { seat, information, .. } = turn {
                memories[seat] = Some([information, choice]);
            }
            history.push(choice);
            let next = self.add(game, history, memories, known)?;
            history.pop();
            self.positions[at].next.push((choice, next));
        }
        Ok(at)
    }

    pub(super) fn information_states(&self) -> usize {
        self.states.len()
    }

    /// The policy that `weigh` gives, which is asked for the weights of each state's legal actions.
    pub(super) fn policy(
        &self,
        mut weigh: impl FnMut(usize, &[usize]) -> Result<Vec<f64>>,
    ) -> Result<Vec<f64>> {
        let mut policy = vec![0.0; self.states.len() * self.actions];
        for (state, first) in self
            .states
            .iter()
            .enumerate()
            .filter_map(|(state, positions)| Some((state, *positions.first()?)))
        {
            let legal: Vec<_> = self.positions[first].next.iter().map(|next| next.0).collect();
            let weights = weigh(state, &legal)?;
            legal.iter().zip(&weights).for_each(|(action, weight)| {
                policy[state * self.actions + action] = weight / weights.iter().sum::<f64>()
            });
        }
        Ok(policy)
    }

    /// The probability with which `seat`'s own moves lead to each position, times that of chance's if asked.
    fn reach(&self, seat: usize, mixture: Mixture, with_chance: bool) -> Vec<f64> {
        let mut total = vec![0.0; self.positions.len()];
        for &(weight, policy) in mixture.iter().filter(|member| member.0 > 0.0) {
            let mut reach = vec![weight; self.positions.len()];
            for (at, Position { turn, next }) in self.positions.iter().enumerate() {
                for &(choice, next) in next {
                    reach[next] = reach[at]
                        * match turn {
                            Turn::Chance(odds) if with_chance => odds[choice],
                            Turn::Player { seat: mover, information, .. } if *mover == seat => {
                                policy
                                    .get(information * self.actions + choice)
                                    .copied()
                                    .unwrap_or(f64::NAN)
                            }
                            _ => 1.0,
                        };
                }
                total[at] += reach[at];
            }
        }
        total
    }

    /// Whether two policies lead `seat` to every position equally often.
    pub(super) fn plays_alike(&self, seat: usize, first: &[f64], second: &[f64]) -> bool {
        self.reach(seat, &[(1.0, first)], false) == self.reach(seat, &[(1.0, second)], false)
    }

    /// What seat 0 wins on average.
    pub fn value(&self, [first, second]: [Mixture; 2]) -> f64 {
        let reaches = self.reach(0, first, true).into_iter().zip(self.reach(1, second, false));
        self.positions
            .iter()
            .zip(reaches)
            .map(
                |(it, (first, second))| {
                    if let Turn::End(payoff) = it.turn { first * second * payoff } else { 0.0 }
                },
            )
            .sum()
    }

    /// The policy with which `seat` wins most against the other's mixture, and what it wins.
    pub fn best_response(&self, seat: usize, opponent: Mixture) -> (Vec<f64>, f64) {
        let reach = self.reach(1 - seat.min(1), opponent, true);
        let values = vec![None; self.positions.len()];
        let mut response =
            Response { tree: self, seat, reach, values, choices: vec![None; self.states.len()] };
        let value = response.value(0);
        let mut policy = vec![0.0; self.states.len() * self.actions];
        for (state, positions) in self.states.iter().enumerate() {
            if let Some(&first) = positions.first() {
                let is_own = matches!(self.positions[first].turn, Turn::Player { seat: mover, .. } if mover == seat);
                policy[state * self.actions
                    + self.positions[first].next
                        [if is_own { response.choice(state) } else { 0 }]
                    .0] = 1.0;
            }
        }
        (policy, value)
    }

    /// What both seats together would gain by their best responses; 0 in an equilibrium.
    pub fn nash_conv(&self, [first, second]: [Mixture; 2]) -> f64 {
        (self.best_response(0, second).1 + self.best_response(1, first).1).max(0.0)
    }
}

/// A best response that is being worked out.
struct Response<'a> {
    tree: &'a GameTree,
    seat: usize,
    /// By the opponent and chance.
    reach: Vec<f64>,
    /// Each weighted by its reach.
    values: Vec<Option<f64>>,
    /// As places among a state's legal actions.
    choices: Vec<Option<usize>>,
}

impl Response<'_> {
    fn value(&mut self, at: usize) -> f64 {
        if let Some(value) = self.values[at] {
            return value;
        }
        let Position { turn, next } = &self.tree.positions[at];
        let value = match *turn {
            Turn::End(payoff) => self.reach[at] * if self.seat == 0 { payoff } else { -payoff },
            Turn::Player { seat, information, .. } if seat == self.seat => {
                let choice = self.choice(information);
                self.value(next[choice].1)
            }
            _ => next.iter().map(|next| self.value(next.1)).sum(),
        };
        *self.values[at].insert(value)
    }

    fn choice(&mut self, state: usize) -> usize {
        if let Some(choice) = self.choices[state] {
            return choice;
        }
        let tree = self.tree;
        let positions = &self.tree.states[state];
        let worth = |choice: usize| {
            positions.iter().map(|&at| self.value(tree.positions[at].next[choice].1)).sum::<f64>()
        };
        let worths: Vec<_> = (0..tree.positions[positions[0]].next.len()).map(worth).collect();
        *self.choices[state].insert(super::first_largest(&worths))
    }
}
