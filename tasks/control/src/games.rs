//! Two-player zero-sum games with hidden information.

use manynode_base::settings::Description;

/// The rules of a game whose whole tree fits in memory, and in which players forget nothing.
pub trait Game {
    /// The most actions that a player ever has.
    fn actions(&self) -> usize;

    /// The situations that players can tell apart, those of both seats together.
    fn information_states(&self) -> usize;

    /// What happens after these outcomes of chance and actions of players, from the first on.
    fn turn(&self, history: &[usize]) -> Turn;

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }
}

/// What happens next in a [`Game`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Turn {
    /// An outcome is drawn with these probabilities.
    Chance(Vec<f64>),
    /// A player acts.
    Player {
        /// 0 or 1.
        seat: usize,
        /// The information state that it is in.
        information: usize,
        /// The actions that it may take.
        legal: Vec<usize>,
    },
    /// The game is over, and seat 1 pays this to seat 0.
    End(f64),
}

/// Kuhn poker: three cards, an ante of one, and one bet of one.
///
/// Action 0 passes or folds, and 1 bets or calls. The information state is the player's card (0 is the
/// lowest) plus three times what has happened: nothing (0), a pass (1), a bet (2), or a pass and a bet (3).
#[derive(Clone, Copy, Debug, Default)]
pub struct Kuhn;

impl Game for Kuhn {
    fn describe(&self) -> Description {
        Description::new("kuhn")
    }

    fn actions(&self) -> usize {
        2
    }

    fn information_states(&self) -> usize {
        12
    }

    fn turn(&self, history: &[usize]) -> Turn {
        let Some((deal, moves)) = history.split_first() else {
            return Turn::Chance(vec![1.0 / 6.0; 6]);
        };
        let cards = [deal / 2, (deal / 2 + 1 + deal % 2) % 3];
        let showdown = if cards[0] > cards[1] { 1.0 } else { -1.0 };
        let player = |seat: usize, situation: usize| Turn::Player {
            seat,
            information: cards[seat] + 3 * situation,
            legal: vec![0, 1],
        };
        match moves {
            [] => player(0, 0),
            [first] => player(1, 1 + first),
            [0, 1] => player(0, 3),
            [0, 0] => Turn::End(showdown),
            [1, 0] => Turn::End(1.0),
            [0, 1, 0] => Turn::End(-1.0),
            _ => Turn::End(2.0 * showdown),
        }
    }
}
