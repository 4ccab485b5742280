//! A mixture of experts.
//!
//! The router chooses each token's experts. Each choice gets a row among those of its expert, one
//! product then serves all experts, and each token sums its rows. The host never learns the choices.

mod balance;
mod mixing;
mod router;
mod seating;
mod tally;

use burn::tensor::Tensor;
use cubecl::prelude::*;

pub use self::balance::Balance;
use self::mixing::{mix, spread};
use self::router::route;
use self::seating::Seating;
use super::linear::{grouped_linear, linear_transposed};
use super::{Weight, swiglu};
use crate::ops::product::GroupBounds;

/// SwiGLU MLPs, of which a router chooses a few for each token, as in Mixtral and Qwen3-MoE.
///
/// With `p = softmax(router · x)`, the result is the sum of `p[e] · down[e] · swiglu(gate_and_up[e] · x)`
/// over the `active` experts `e` with the largest `p`. Of two that tie, the first is taken. An expert
/// takes any number of tokens.
#[derive(Clone, Debug)]
pub struct Experts {
    /// `[experts, width]`
    pub router: Weight,
    /// `[experts, 2 * hidden, width]`: each expert's gates, then the values that they multiply.
    pub gate_and_up: Weight,
    /// `[experts, width, hidden]`
    pub down: Weight,
    /// The experts that each token goes to.
    pub active: usize,
    /// Whether the chosen probabilities are divided by their sum.
    pub renormalises: bool,
}

#[derive(Clone, Copy, Debug, CubeLaunch, CubeType)]
struct Sizes {
    nodes: usize,
    /// Of each node.
    tokens: usize,
    experts: usize,
    active: usize,
    width: usize,
}

impl Sizes {
    fn all_tokens(self) -> usize {
        self.nodes * self.tokens
    }

    fn all_choices(self) -> usize {
        self.all_tokens() * self.active
    }

    fn arg(self) -> SizesLaunch {
        SizesLaunch::new(self.nodes, self.tokens, self.experts, self.active, self.width)
    }
}

impl Experts {
    /// The most experts. One thread of a GPU goes through all of them for each that it chooses.
    pub const MOST: usize = 1024;
    /// The most that a token can go to.
    pub const MOST_ACTIVE: usize = 32;

    /// The result, in the experts' precision. The router's choices are reported to `balance`.
    ///
    /// # Shapes
    /// - `input` and result: `[.., width]`
    pub fn apply<const D: usize>(&self, input: Tensor<D>, balance: Option<&Balance>) -> Tensor<D> {
        let shape = input.dims();
        let sizes = self.sizes(&shape);
        let Weight { dtype, precision, .. } = self.gate_and_up;
        let bounds = GroupBounds::new(
            sizes.experts,
            sizes.tokens * sizes.active,
            sizes.tokens,
            precision.with_factors_in(dtype),
            &input.device(),
        );

        let logits = linear_transposed(input.clone(), self.router.clone());
        let routes = route(logits, sizes, self.renormalises, balance.cloned());
        let seating = Seating::new(&routes.choices, sizes, bounds);
        if let Some(balance) = balance {
            balance.report(routes.probabilities, &routes.choices, &seating.loads, sizes);
        }
        let rows = spread(input, &seating, dtype);
        let hidden = swiglu(grouped_linear(rows, self.gate_and_up.clone(), &seating.groups));
        let rows = grouped_linear(hidden, self.down.clone(), &seating.groups);
        mix(rows, routes.gates, seating, shape)
    }

    fn sizes(&self, input: &[usize]) -> Sizes {
        let [experts, width] = self.router.shape("experts");
        let down @ [_, _, hidden] = self.down.shape("experts");
        assert_eq!(input.last(), Some(&width), "experts: the input's last dimension");
        assert_eq!(down, [experts, width, hidden], "experts: the shape of `down`");
        assert_eq!(
            self.gate_and_up.shape("experts"),
            [experts, 2 * hidden, width],
            "experts: the shape of `gate_and_up`"
        );
        let nodes = self.router.nodes();
        assert_eq!([self.gate_and_up.nodes(), self.down.nodes()], [nodes; 2], "experts: the nodes");
        let active = self.active;
        assert!(
            experts <= Self::MOST && (1..=experts.min(Self::MOST_ACTIVE)).contains(&active),
            "experts: {active} of {experts} cannot be chosen"
        );
        let all_tokens = input[..input.len() - 1].iter().product();
        let tokens = self.router.rows_per_node("experts", all_tokens);
        Sizes { nodes, tokens, experts, active, width }
    }
}
