use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorData};
use manynode_base::Result;
use manynode_base::settings::{Description, SearchRange, Section, check};
use manynode_kernels::{RowStep, newton_schulz};

use crate::model::hidden_matrices;
use crate::optimizer::Needs;
use crate::{Adam, Columns, Decay, Layout, Optimizer, Span, Update, row_blocks, setters};

/// The momentum of a run in the classic form.
const CLASSIC_VELOCITY: &str = "matrix_velocity";
/// The momentum of a run in any other form.
const VELOCITY: &str = "muon_velocity";

/// Muon (Jordan et al., 2024) for matrices, and another optimizer for the rest. A tensor of more than
/// two dimensions is a matrix of its first against all the others. By default:
///
/// ```text
/// b ← μ·b + g;  O ← orthogonalise(g + μ·b);  θ ← (1 − lr·wd)·θ − lr·√max(1, outputs/inputs)·O
/// ```
#[derive(Clone)]
pub struct Muon {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
    form: Form,
    rest: Arc<dyn Optimizer>,
}

/// The choices in which implementations of Muon differ.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    matrices: MuonMatrices,
    nesterov: bool,
    scale: MuonScale,
    polynomial: MuonPolynomial,
}

const CLASSIC: Form = Form {
    matrices: MuonMatrices::All,
    nesterov: true,
    scale: MuonScale::AtLeastOne,
    polynomial: MuonPolynomial::Classic,
};

/// The tensors that [`Muon`] steps itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MuonMatrices {
    /// Every tensor of two or more dimensions.
    All,
    /// The same without embedding tables and the output layer.
    ///
    /// A table is an `Embedding`, or has `embed` in its name. The output layer is a module named
    /// `lm_head`, `head`, `output` or `classifier`, or else the last matrix. There is none if the model
    /// has a table and that matrix lies in a numbered block, such as `blocks.1.down`: its head is tied.
    Hidden,
}

/// The factor on [`Muon`]'s step for a matrix that is not square.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MuonScale {
    /// `√max(1, outputs/inputs)`.
    AtLeastOne,
    /// `√(outputs/inputs)`.
    Spectral,
}

/// The coefficients of [`Muon`]'s five Newton-Schulz iterations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MuonPolynomial {
    /// Jordan's, which are the same in every iteration.
    Classic,
    /// Those of MuLoCo's code, which differ by iteration and end closer to 1.
    Tuned,
}

manynode_base::choices!(MuonMatrices { "all" => All, "hidden" => Hidden });
manynode_base::choices!(MuonScale { "at-least-one" => AtLeastOne, "spectral" => Spectral });
manynode_base::choices!(MuonPolynomial { "classic" => Classic, "tuned" => Tuned });

impl Default for Muon {
    /// A rate of 0.02, and otherwise as [`Muon::new`].
    fn default() -> Self {
        let rest = Arc::new(Adam::default().with_decoupled_decay());
        Self { lr: 0.02, momentum: 0.95, weight_decay: 0.0, form: CLASSIC, rest }
    }
}

impl Muon {
    /// Muon with momentum 0.95 and no weight decay, and AdamW at 1e-3 for the rest.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    /// Reads `[optimizer]`, with its own values as the defaults.
    pub(crate) fn read(mut self, section: &mut Section) -> Self {
        self.lr = section.get("lr", self.lr);
        self.weight_decay = section.get("weight_decay", self.weight_decay);
        let decay = section.field("decay", Decay::default());
        let adamw_lr = section.get("adamw_lr", self.rest.learning_rate());
        section.tune("adamw_lr", SearchRange::log(1e-4, 1e-1));
        section.keep_error(check::non_negative(&section.dotted("adamw_lr"), adamw_lr));
        let rest = Adam::decoupled(adamw_lr).weight_decay(self.weight_decay).decay(decay);
        self = self.rest(rest).read_form(section, "nesterov");
        self.momentum = section.get("momentum", self.momentum);
        self
    }

    /// Reads the choices in which implementations differ.
    pub(crate) fn read_form(self, section: &mut Section, nesterov_key: &'static str) -> Self {
        let form = Form {
            matrices: section.field("matrices", self.form.matrices),
            nesterov: section.field(nesterov_key, self.form.nesterov),
            scale: section.field("scale", self.form.scale),
            polynomial: section.field("polynomial", self.form.polynomial),
        };
        Self { form, ..self }
    }

    setters! {
        /// Sets the learning rate of the matrices.
        lr: f64,
        /// Sets the momentum μ.
        momentum: f64,
        /// Sets the weight decay of the matrices.
        weight_decay: f64,
    }

    /// Sets the tensors that it steps; by default all matrices.
    #[must_use]
    pub fn matrices(mut self, matrices: MuonMatrices) -> Self {
        self.form.matrices = matrices;
        self
    }

    /// Sets whether it orthogonalises `g + μ·b`, as by default, or `b`.
    #[must_use]
    pub fn nesterov(mut self, nesterov: bool) -> Self {
        self.form.nesterov = nesterov;
        self
    }

    /// Sets how a matrix's shape scales its step.
    #[must_use]
    pub fn scale(mut self, scale: MuonScale) -> Self {
        self.form.scale = scale;
        self
    }

    /// Sets the coefficients of the orthogonalisation.
    #[must_use]
    pub fn polynomial(mut self, polynomial: MuonPolynomial) -> Self {
        self.form.polynomial = polynomial;
        self
    }

    /// Sets the optimizer of the other tensors. It follows the same schedule.
    #[must_use]
    pub fn rest(self, rest: impl Optimizer + 'static) -> Self {
        Self { rest: Arc::new(rest), ..self }
    }

    fn update_matrices(&self, form: Form, matrices: &[&Span], update: &mut Update) -> Result<()> {
        let mut directions = Columns::of(matrices.iter().copied()).gather(update.gradients)?;
        let is_idle = |row: usize| update.rows.is_some_and(|steps| steps[row].is_none());
        let idle: Vec<_> = (0..directions.rows()).map(is_idle).collect();
        let name = if form == CLASSIC { CLASSIC_VELOCITY } else { VELOCITY };
        let [velocity] = update.state.buffers([name], &directions)?;
        let momentum = self.momentum as f32;
        velocity.combine_rows(&by_row(&idle, [momentum, 1.0], [1.0, 0.0]), &directions)?;
        let factors = if form.nesterov { [1.0, momentum] } else { [0.0, 1.0] };
        // A direction of zero gives a step of zero.
        directions.combine_rows(&by_row(&idle, factors, [0.0, 0.0]), velocity)?;

        let shrinks = by_row(&idle, (1.0 - update.lr * self.weight_decay) as f32, 1.0);
        let shrinks = TensorData::new(shrinks, [directions.rows(), 1]);
        let shrinks = Tensor::<2>::from_data(shrinks, (directions.device(), DType::F32));
        let mut start = 0;
        for span in matrices {
            let len = span.columns.len();
            let [height, width] = span.matrix_shape();
            let rate = update.lr * form.scale.of(span);
            for rows in row_blocks(&directions, len) {
                let direction = directions.view(rows.clone(), start..start + len)?;
                let direction =
                    direction.reshape([rows.len() * span.matrix_count(), height, width]);
                let step = form.polynomial.orthogonalise(direction).reshape([rows.len(), len]);
                let shrink = shrinks.clone().narrow(0, rows.start, rows.len());
                let shrunk = update.params.view(rows.clone(), span.columns.clone())? * shrink;
                update.params.assign(rows.start, span.columns.start, shrunk - step * rate)?;
            }
            start += len;
        }
        Ok(())
    }

    fn update_rest(&self, columns: &Columns, update: Update) -> Result<()> {
        let mut params = columns.gather(update.params)?;
        let gradients = columns.gather(update.gradients)?;
        let rate = |lr: f64| {
            let factor = if self.lr > 0.0 { lr / self.lr } else { update.lr_factor };
            factor * self.rest.learning_rate()
        };
        let at_own_rate =
            |row: &Option<RowStep>| row.map(|step| RowStep { lr: rate(step.lr), ..step });
        let rows: Option<Vec<_>> = update.rows.map(|rows| rows.iter().map(at_own_rate).collect());
        let mut rest =
            Update::new(&mut params, &gradients, update.state, rate(update.lr), update.count);
        rest.matrix_columns = columns.count_below(update.matrix_columns);
        rest.rows = rows.as_deref();
        self.rest.update(rest)?;
        columns.scatter(&params, update.params)
    }
}

impl Optimizer for Muon {
    fn describe(&self) -> Description {
        let Self { lr, momentum, weight_decay, form, rest } = self;
        let Form { matrices, nesterov, scale, polynomial } = form;
        Description::new("muon")
            .with("lr", lr)
            .with("momentum", momentum)
            .with("weight_decay", weight_decay)
            .with("matrices", matrices)
            .with("nesterov", nesterov)
            .with("scale", scale)
            .with("polynomial", polynomial)
            .part("rest", rest.describe())
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn update(&self, mut update: Update) -> Result<()> {
        if !update.params.has_values() {
            return Ok(());
        }
        if update.spans.is_empty() {
            // With no shapes to go by, every value counts as a vector's.
            update.matrix_columns = 0;
            return self.update_rest(&Columns::from(0..update.params.width()), update);
        }
        // `muloco` once gave the classic form, and a checkpoint of such a run goes on in it.
        let form = if update.state.contains(CLASSIC_VELOCITY) { CLASSIC } else { self.form };
        let (matrices, rest) = form.matrices.split(update.spans);
        if !matrices.is_empty() {
            self.update_matrices(form, &matrices, &mut update)?;
        }
        if !rest.is_empty() {
            self.update_rest(&Columns::of(rest), update)?;
        }
        Ok(())
    }

    fn check(&self, section: &str) -> Result<()> {
        check::non_negative(&format!("{section}.lr"), self.lr)?;
        check::non_negative(&format!("{section}.weight_decay"), self.weight_decay)?;
        check::below_one(&format!("{section}.momentum"), self.momentum)?;
        self.rest.check(&format!("{section}.rest"))
    }

    fn skips_idle_rows(&self) -> bool {
        self.rest.skips_idle_rows()
    }

    fn needs(&self, params: usize, layout: Option<&Layout>) -> Needs {
        let rest = layout
            .map_or(0, |layout| Columns::of(self.form.matrices.split(layout.spans()).1).width());
        let matrices = params - rest;
        Needs {
            state: matrices.saturating_add(self.rest.needs(rest, None).state),
            // The directions, and after them the weights and gradients of the rest.
            scratch: matrices.max(rest.saturating_mul(2)),
        }
    }
}

/// For each row, the value for one that steps or for one that is idle.
fn by_row<T: Copy>(is_idle: &[bool], stepping: T, idle: T) -> Vec<T> {
    is_idle.iter().map(|&is_idle| if is_idle { idle } else { stepping }).collect()
}

impl MuonMatrices {
    /// The tensors that Muon steps, and the others.
    fn split(self, spans: &[Span]) -> (Vec<&Span>, Vec<&Span>) {
        let matrices = match self {
            Self::All => spans.iter().filter(|span| span.dims.len() >= 2).collect(),
            Self::Hidden => hidden_matrices(spans),
        };
        let starts: Vec<_> = matrices.iter().map(|span| span.columns.start).collect();
        let rest = spans.iter().filter(|span| starts.binary_search(&span.columns.start).is_err());
        (matrices, rest.collect())
    }
}

impl MuonScale {
    fn of(self, matrix: &Span) -> f64 {
        let [height, width] = matrix.matrix_shape().map(|side| side as f64);
        let outputs_per_input = if matrix.is_transposed { width / height } else { height / width };
        match self {
            Self::AtLeastOne => outputs_per_input.max(1.0).sqrt(),
            Self::Spectral => outputs_per_input.sqrt(),
        }
    }
}

impl MuonPolynomial {
    /// For each iteration, the factors of the first, third and fifth power.
    fn coefficients(self) -> [[f32; 3]; 5] {
        match self {
            Self::Classic => [[3.4445, -4.7750, 2.0315]; 5],
            Self::Tuned => [
                [4.0848, -6.8946, 2.9270],
                [3.9505, -6.3029, 2.6377],
                [3.7418, -5.5913, 2.3037],
                [2.8769, -3.1427, 1.2046],
                [2.8366, -3.0525, 1.2012],
            ],
        }
    }

    /// Moves the singular values of each matrix close to 1.
    fn orthogonalise(self, matrices: Tensor<3>) -> Tensor<3> {
        let norms = matrices.clone().square().sum_dim(2).sum_dim(1).sqrt();
        let scaled = match self {
            Self::Classic => matrices / norms.clamp_min(1e-7),
            Self::Tuned => matrices / (norms + 1e-8),
        };
        newton_schulz(scaled, &self.coefficients())
    }
}
