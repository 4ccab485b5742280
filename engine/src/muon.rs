use std::sync::Arc;

use burn::tensor::Tensor;
use manynode_kernels::RowStep;

use crate::optimizer::check_ranges;
use crate::{Adam, Optimizer, Result, Span, Update};

/// The coefficients of the Newton-Schulz iteration, and how often it is applied.
const POLYNOMIAL: [f32; 3] = [3.4445, -4.7750, 2.0315];
const ITERATIONS: usize = 5;

/// Muon (Jordan et al., 2024) for every tensor of two or more dimensions, and another optimizer for
/// the rest. A tensor of more dimensions is a matrix of its first against all the others.
///
/// ```text
/// b ← μ·b + g;  O ← orthogonalise(g + μ·b);  θ ← (1 − lr·wd)·θ − lr·√max(1, outputs/inputs)·O
/// ```
#[derive(Clone)]
pub struct Muon {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
    rest: Arc<dyn Optimizer>,
}

impl Muon {
    /// Muon with momentum 0.95 and no weight decay, and AdamW at 1e-3 for the rest.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.95, weight_decay: 0.0, rest: Arc::new(Adam::decoupled(1e-3)) }
    }

    /// Sets the momentum μ.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets the weight decay of the matrices.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets the optimizer of biases and gains. It follows the same schedule.
    #[must_use]
    pub fn rest(self, rest: impl Optimizer + 'static) -> Self {
        Self { rest: Arc::new(rest), ..self }
    }

    fn update_matrices(&self, update: &mut Update) -> Result<()> {
        let (nodes, mut momentum_rows) =
            (update.params.rows(), update.gradients.columns(0..update.matrix_columns)?);
        let [velocity] = update.state.buffers(["matrix_velocity"], &momentum_rows)?;
        velocity.combine(self.momentum as f32, 1.0, &momentum_rows)?;
        momentum_rows.combine(1.0, self.momentum as f32, velocity)?;

        for Span { dims, columns, is_transposed, .. } in
            update.spans.iter().filter(|span| span.dims.len() >= 2)
        {
            let (height, width) = (dims[0], columns.len() / dims[0]);
            let aspect = if *is_transposed {
                width as f64 / height as f64
            } else {
                height as f64 / width as f64
            };
            let direction =
                momentum_rows.view(0..nodes, columns.clone())?.reshape([nodes, height, width]);
            let step = orthogonalise(direction).reshape([nodes, columns.len()])
                * (update.lr * aspect.max(1.0).sqrt());
            let shrunk = update.params.view(0..nodes, columns.clone())?
                * (1.0 - update.lr * self.weight_decay);
            update.params.assign(0, columns.start, shrunk - step)?;
        }
        Ok(())
    }

    fn update_rest(&self, update: Update) -> Result<()> {
        let columns = update.matrix_columns..update.params.width();
        let (mut params, gradients) =
            (update.params.columns(columns.clone())?, update.gradients.columns(columns.clone())?);
        let rate =
            |lr: f64| if self.lr > 0.0 { lr / self.lr * self.rest.learning_rate() } else { 0.0 };
        let at_own_rate =
            |row: &Option<RowStep>| row.map(|step| RowStep { lr: rate(step.lr), ..step });
        let rows: Option<Vec<_>> = update.rows.map(|rows| rows.iter().map(at_own_rate).collect());
        let mut rest =
            Update::new(&mut params, &gradients, update.state, rate(update.lr), update.count);
        (rest.matrix_columns, rest.rows) = (0, rows.as_deref());
        self.rest.update(rest)?;
        Ok(update.params.set_columns(columns.start, &params)?)
    }
}

impl Optimizer for Muon {
    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn update(&self, mut update: Update) -> Result<()> {
        if update.spans.is_empty() {
            // With no shapes to go by, every value counts as one of the rest.
            update.matrix_columns = 0;
        }
        if update.matrix_columns > 0 {
            self.update_matrices(&mut update)?;
        }
        if update.matrix_columns < update.params.width() {
            self.update_rest(update)
        } else {
            Ok(())
        }
    }

    fn check(&self, section: &str) -> Result<()> {
        check_ranges(
            section,
            &[("lr", self.lr), ("weight_decay", self.weight_decay)],
            &[("momentum", self.momentum)],
        )?;
        self.rest.check(&format!("{section}.rest"))
    }
}

/// Moves the singular values of each matrix close to 1.
fn orthogonalise(matrices: Tensor<3>) -> Tensor<3> {
    let ([a, b, c], [_, height, width]) = (POLYNOMIAL, matrices.dims());
    let norms = matrices.clone().square().sum_dim(2).sum_dim(1).sqrt().clamp_min(1e-7);
    let mut x = matrices / norms;
    for _ in 0..ITERATIONS {
        // The Gram matrix is taken along the shorter side.
        let gram = if height <= width {
            x.clone().matmul(x.clone().transpose())
        } else {
            x.clone().transpose().matmul(x.clone())
        };
        let factor = gram.clone().matmul(gram.clone()) * c + gram * b;
        x = if height <= width { factor.matmul(x.clone()) } else { x.clone().matmul(factor) }
            + x * a;
    }
    x
}
