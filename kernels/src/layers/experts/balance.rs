//! The loss that spreads tokens evenly over the experts.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::{DType, Tensor};

use super::Sizes;
use super::tally::Tally;
use crate::launch::Buffer;
use crate::layers::tape::Tape;
use crate::matrices::{Grid, Matrices};
use crate::ops::column_sums::column_sums;

/// Gathers what the routers of one forward pass have chosen. Its clones are the same balance.
///
/// The loss is that of the Switch Transformer, with all layers' tokens pooled as in `transformers`:
/// `experts · Σ f[e] · p[e]`, where `f[e]` is the share of a node's tokens that went to expert `e`,
/// and `p[e]` is their mean probability for it. An even load makes it the number of active experts.
///
/// Reading it ends the pass, so a block that is computed again in the backward pass counts once.
#[derive(Clone, Debug, Default)]
pub struct Balance(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// `[nodes, tokens]`: 1 for a token that counts and 0 for padding, if there is any.
    mask: Option<Buffer>,
    layers: Vec<Report>,
    has_ended: bool,
    /// `[nodes, experts]`: the gradient of each token's probabilities, in any layer. It does not pass
    /// through Burn's graph, where a block that is computed again has only one result.
    slopes: Option<Buffer>,
}

/// One layer's sums over each node's tokens, as `[nodes, experts]`.
#[derive(Clone, Debug)]
struct Report {
    sizes: Sizes,
    loads: Buffer,
    probabilities: Buffer,
}

struct Loss {
    /// `[nodes]`
    values: Tensor<1>,
    /// By each token's probabilities: a row for each node.
    slopes: Matrices,
}

impl Balance {
    /// One that leaves out padding.
    ///
    /// # Shapes
    /// - `mask`: `[sequences, length]`, with 1 for each token that counts and 0 for the others
    pub fn masked(mask: Tensor<2>) -> Self {
        let mask = Some(Buffer::flat(mask).cast(DType::F32));
        Self(Arc::new(Mutex::new(State { mask, ..State::default() })))
    }

    /// Each node's loss plus `coefficient` times its balancing loss, whose gradient reaches the
    /// routers. The `losses` must follow from all layers that have reported.
    pub fn added_to(&self, losses: Tensor<1>, coefficient: f64) -> Tensor<1> {
        let Some(Loss { values, slopes }) = self.measure() else { return losses };
        let shape = losses.dims();
        assert_eq!(shape, values.dims(), "balance: one loss for each node");
        let mut tape = Tape::default();
        let losses = tape.input(losses);
        let sums = losses.values.cast(DType::F32).take() + values * coefficient;

        // The layers lie before the losses, so their backward passes run after this one.
        let balance = self.clone();
        tape.finish(Buffer::new(sums), shape, move |upstream, gradients| {
            let mut scaled = Matrices::scratch(slopes.grid, DType::F32, &upstream.device());
            scaled.target().copy_scaled(&slopes, &upstream, coefficient as f32);
            balance.lock().slopes = Some(scaled.buffer);
            gradients.of_input(losses.gradient, || upstream);
        })
    }

    /// Each node's balancing loss, without a gradient. None if no layer has reported.
    pub fn loss(&self) -> Option<Tensor<1>> {
        Some(self.measure()?.values)
    }

    /// `[nodes, layers, experts]`: each expert's share of the choices in its layer. None if no layer
    /// has reported.
    pub fn load(&self) -> Option<Tensor<3>> {
        let layers = self.end()?;
        let sizes = layers[0].sizes;
        let loads = stack(&layers, |layer| &layer.loads);
        Some(match self.counted(sizes) {
            Some(tokens) => loads / (tokens.unsqueeze_dim(2) * sizes.active as f64),
            None => loads / (sizes.tokens * sizes.active) as f64,
        })
    }

    pub(super) fn report(
        &self,
        probabilities: Buffer,
        choices: &Buffer,
        loads: &Buffer,
        sizes: Sizes,
    ) {
        if self.lock().has_ended {
            return;
        }
        let sum = |values| sum_rows(values, [sizes.nodes, sizes.tokens, sizes.experts]).buffer;
        let report = match self.mask() {
            Some(mask) => {
                let tally = Tally::new(&probabilities, choices, &mask, sizes);
                Report { sizes, loads: sum(tally.chosen), probabilities: sum(tally.probabilities) }
            }
            None => Report { sizes, loads: loads.clone(), probabilities: sum(probabilities) },
        };
        let shape = |sizes: Sizes| [sizes.nodes, sizes.tokens, sizes.experts, sizes.active];
        let layers = &mut self.lock().layers;
        assert!(
            layers.iter().all(|layer| shape(layer.sizes) == shape(sizes)),
            "balance: the layers differ in their tokens or experts"
        );
        layers.push(report);
    }

    /// None unless the backward pass has come through [`added_to`](Self::added_to).
    pub(super) fn slopes(&self) -> Option<Buffer> {
        self.lock().slopes.clone()
    }

    pub(super) fn mask(&self) -> Option<Buffer> {
        self.lock().mask.clone()
    }

    /// `[nodes, 1]`: each node's tokens without its padding, and at least one. None if all count.
    fn counted(&self, Sizes { nodes, tokens, .. }: Sizes) -> Option<Tensor<2>> {
        let sums = sum_rows(self.mask()?, [nodes, tokens, 1]).buffer.take();
        Some(sums.clamp_min(1.0).reshape([nodes, 1]))
    }

    fn end(&self) -> Option<Vec<Report>> {
        let mut state = self.lock();
        state.has_ended = true;
        (!state.layers.is_empty()).then(|| state.layers.clone())
    }

    fn measure(&self) -> Option<Loss> {
        let layers = self.end()?;
        let sizes @ Sizes { nodes, tokens, experts, .. } = layers[0].sizes;
        let total = |of: fn(&Report) -> &Buffer| {
            let stacked = Buffer::flat(stack(&layers, of));
            sum_rows(stacked, [nodes, layers.len(), experts]).buffer.take()
        };
        let loads = total(|layer| &layer.loads);
        let factor = |tokens: usize| experts as f64 / ((layers.len() * tokens) as f64).powi(2);
        let slopes = match self.counted(sizes) {
            Some(tokens) => {
                (loads.reshape([nodes, experts]) / (tokens.clone() * tokens)).flatten(0, 1)
                    * factor(1)
            }
            None => loads * factor(tokens),
        };
        let terms = slopes.clone() * total(|layer| &layer.probabilities);
        Some(Loss {
            values: sum_rows(Buffer::new(terms), [nodes, experts, 1]).buffer.take(),
            slopes: Matrices::new(Buffer::new(slopes), Grid::dense(nodes, 1, experts)),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `[nodes, layers, experts]`
fn stack(layers: &[Report], of: fn(&Report) -> &Buffer) -> Tensor<3> {
    let Sizes { nodes, experts, .. } = layers[0].sizes;
    let parts = layers.iter().map(|layer| of(layer).tensor().reshape([nodes, 1, experts]));
    Tensor::cat(parts.collect(), 1)
}

/// Unlike Burn's sums, these have a fixed order.
fn sum_rows(values: Buffer, [nodes, rows, columns]: [usize; 3]) -> Matrices {
    let mut sums = Matrices::scratch(Grid::dense(nodes, 1, columns), DType::F32, &values.device());
    column_sums(sums.target(), &Matrices::new(values, Grid::dense(nodes, rows, columns)));
    sums
}
