//! The loss that spreads tokens evenly over the experts.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::{DType, Tensor};

use super::Sizes;
use crate::launch::Buffer;
use crate::layers::tape::Tape;
use crate::matrices::{Grid, Matrices};
use crate::ops::column_sums::column_sums;

/// Gathers what the routers of one forward pass have chosen. Its clones are the same balance.
///
/// The loss is that of the Switch Transformer, with all layers' tokens pooled as in `transformers`:
/// `experts · Σ f[e] · p[e]`, where `f[e]` is the share of a node's tokens that went to expert `e`,
/// and `p[e]` is their mean probability for it. An even load makes it the number of active experts.
/// Every token counts, even one that only fills up a window.
///
/// Reading it ends the pass, so a block that is computed again in the backward pass counts once.
#[derive(Clone, Debug, Default)]
pub struct Balance(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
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
        let Sizes { tokens, active, .. } = layers[0].sizes;
        Some(stack(&layers, |layer| &layer.loads) / (tokens * active) as f64)
    }

    pub(super) fn report(&self, probabilities: Buffer, loads: &Buffer, sizes: Sizes) {
        if self.lock().has_ended {
            return;
        }
        let probabilities = sum_rows(probabilities, [sizes.nodes, sizes.tokens, sizes.experts]);
        let report = Report { sizes, loads: loads.clone(), probabilities: probabilities.buffer };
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

    fn end(&self) -> Option<Vec<Report>> {
        let mut state = self.lock();
        state.has_ended = true;
        (!state.layers.is_empty()).then(|| state.layers.clone())
    }

    fn measure(&self) -> Option<Loss> {
        let layers = self.end()?;
        let Sizes { nodes, tokens, experts, .. } = layers[0].sizes;
        let total = |of: fn(&Report) -> &Buffer| {
            let stacked = Buffer::flat(stack(&layers, of));
            sum_rows(stacked, [nodes, layers.len(), experts]).buffer.take()
        };
        let all_tokens = (layers.len() * tokens) as f64;
        let slopes = total(|layer| &layer.loads) * (experts as f64 / all_tokens.powi(2));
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
    column_sums(sums.target(), &Matrices::new(values, Grid::dense(nodes, rows, columns)), None);
    sums
}
