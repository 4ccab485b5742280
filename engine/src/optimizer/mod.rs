//! Update rules. The built-in ones follow PyTorch's definitions and defaults.

use std::sync::Arc;

use manynode_kernels::{Guard, OuterSgd, RowStep, Rule, Step, optimizer_step};

use crate::{Layout, Result, Rows, Scope, Span, require};

/// Turns gradients into new weights, for all rows at once. It serves as the inner optimizer of the
/// nodes and as the outer optimizer of DiLoCo.
pub trait Optimizer: Send + Sync {
    /// The learning rate, before any schedule.
    fn learning_rate(&self) -> f64;

    /// Changes `update.params`. What must last until the next step goes in `update.state`.
    fn update(&self, update: Update) -> Result<()>;

    /// Refuses settings that cannot work. Keys in errors start with `section`.
    fn check(&self, _section: &str) -> Result<()> {
        Ok(())
    }

    /// Itself, if it is [`Sgd`], which an outer step can fuse with its all-reduce.
    fn as_sgd(&self) -> Option<&Sgd> {
        None
    }

    /// Whether its kernel clips, and obeys the guard and the per-row steps, on its own.
    #[doc(hidden)]
    fn is_fused(&self) -> bool {
        false
    }

    /// Whether it leaves alone the rows that take no step, which must otherwise be copied and put back.
    #[doc(hidden)]
    fn skips_idle_rows(&self) -> bool {
        self.is_fused()
    }

    /// The memory that it takes for a node with `params` parameters. Without a layout, the least that
    /// any model of that size takes.
    #[doc(hidden)]
    fn needs(&self, params: usize, _layout: Option<&Layout>) -> Needs {
        // A user's own optimizer is taken to have two moments, and to make a copy in each step.
        Needs { state: params.saturating_mul(2), scratch: params }
    }
}

/// The values that an optimizer holds for one node.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// Those that last from step to step.
    pub(crate) state: usize,
    /// Those that it holds only during a step.
    pub(crate) scratch: usize,
}

impl Optimizer for Arc<dyn Optimizer> {
    fn learning_rate(&self) -> f64 {
        (**self).learning_rate()
    }

    fn update(&self, update: Update) -> Result<()> {
        (**self).update(update)
    }

    fn check(&self, section: &str) -> Result<()> {
        (**self).check(section)
    }

    fn as_sgd(&self) -> Option<&Sgd> {
        (**self).as_sgd()
    }

    fn is_fused(&self) -> bool {
        (**self).is_fused()
    }

    fn skips_idle_rows(&self) -> bool {
        (**self).skips_idle_rows()
    }

    fn needs(&self, params: usize, layout: Option<&Layout>) -> Needs {
        (**self).needs(params, layout)
    }
}

/// What an [`Optimizer`] works on in one step.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The weights to change.
    pub params: &'a mut Rows,
    /// Their gradients, clipped if the run clips.
    pub gradients: &'a Rows,
    /// The optimizer's own buffers.
    pub state: Scope<'a>,
    /// The learning rate, after the schedule.
    pub lr: f64,
    /// The number of this step, counted from 1.
    pub count: u64,
    /// How many leading columns belong to tensors of two or more dimensions.
    pub matrix_columns: usize,
    /// The tensors in a row, if they are known.
    pub spans: &'a [Span],
    /// What the schedule has made of the learning rate.
    pub(crate) lr_factor: f64,
    pub(crate) guard: Option<&'a Guard>,
    /// Each row's own step, where they differ.
    pub(crate) rows: Option<&'a [Option<RowStep>]>,
}

impl<'a> Update<'a> {
    /// Step number `count` for all rows, with every column counted as part of a matrix.
    pub fn new(
        params: &'a mut Rows,
        gradients: &'a Rows,
        state: Scope<'a>,
        lr: f64,
        count: u64,
    ) -> Self {
        let matrix_columns = params.width();
        Self {
            params,
            gradients,
            state,
            lr,
            count,
            matrix_columns,
            spans: &[],
            lr_factor: 1.0,
            guard: None,
            rows: None,
        }
    }

    /// Says that the rows hold a model with this layout.
    #[must_use]
    pub fn of_model(self, layout: &'a Layout) -> Self {
        Self { matrix_columns: layout.matrix_columns(), spans: layout.spans(), ..self }
    }

    fn apply(mut self, rule: Rule, names: &[&str], weight_decay: f64, decay: Decay) -> Result<()> {
        let same = vec![Some(RowStep { lr: self.lr, count: self.count }); self.params.rows()];
        let decayed = match decay {
            Decay::All => self.params.width(),
            Decay::Matrices => self.matrix_columns,
        };
        let step = Step {
            rule,
            weight_decay,
            decayed,
            rows: self.rows.unwrap_or(&same),
            guard: self.guard,
        };
        let mut moments = self.state.buffer_list(&names[..rule.moments()], self.params)?;
        Ok(optimizer_step(self.params, self.gradients, &mut moments, step)?)
    }
}

/// Which parameters weight decay applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// All of them.
    #[default]
    All,
    /// Those of two or more dimensions: not biases and gains.
    Matrices,
}

/// Stochastic gradient descent: `g += wd·θ; b = μ·b + g; θ -= lr·b`, or `θ -= lr·(g + μ·b)` with
/// Nesterov's momentum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
    decay: Decay,
}

/// Adam (arXiv 1412.6980) and AdamW (arXiv 1711.05101): `θ -= lr·m̂ / (√v̂ + eps)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adam {
    lr: f64,
    betas: [f64; 2],
    eps: f64,
    decoupled: bool,
    weight_decay: f64,
    decay: Decay,
}

/// RMSprop: `v = α·v + (1 − α)·g²; θ -= lr·g / (√v + eps)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RmsProp {
    lr: f64,
    alpha: f64,
    eps: f64,
    weight_decay: f64,
    decay: Decay,
}

/// Adagrad: `v += g²; θ -= lr·g / (√v + eps)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adagrad {
    lr: f64,
    eps: f64,
    weight_decay: f64,
    decay: Decay,
}

/// Defines a builder method for each named field.
macro_rules! setters {
    ($($field:ident: $type:ty = $doc:literal),+) => {$(
        #[doc = $doc]
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )+};
    (with decay $(, $($rest:tt)+)?) => {
        setters!(
            weight_decay: f64 = "Sets the weight decay.",
            decay: Decay = "Sets which parameters decay."
            $(, $($rest)+)?
        );
    };
}

impl Sgd {
    /// Plain SGD, with no momentum or weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, nesterov: false, weight_decay: 0.0, decay: Decay::All }
    }

    setters!(
        with decay,
        momentum: f64 = "Sets the momentum μ.",
        nesterov: bool = "Sets whether the momentum is Nesterov's."
    );

    fn rule(&self) -> Rule {
        Rule::Sgd { momentum: self.momentum, nesterov: self.nesterov }
    }

    pub(crate) fn as_outer(&self) -> OuterSgd {
        let [lr, momentum, weight_decay] =
            [self.lr, self.momentum, self.weight_decay].map(|it| it as f32);
        OuterSgd { lr, momentum, nesterov: self.nesterov, weight_decay }
    }
}

impl Adam {
    /// Adam, with betas 0.9 and 0.999, eps 1e-8 and no weight decay.
    pub fn new(lr: f64) -> Self {
        let (betas, eps) = ([0.9, 0.999], 1e-8);
        Self { lr, betas, eps, decoupled: false, weight_decay: 0.0, decay: Decay::All }
    }

    /// AdamW, whose weight decay (0.01) shrinks the weights and stays out of the moments.
    pub fn decoupled(lr: f64) -> Self {
        Self { decoupled: true, weight_decay: 0.01, ..Self::new(lr) }
    }

    setters!(with decay, betas: [f64; 2] = "Sets how slowly the moments move.", eps: f64 = "Sets eps.");

    /// `√(1 − β₂ᵗ)/(1 − β₁ᵗ)`: both bias corrections of step `count`, as one factor on the rate.
    #[doc(hidden)]
    pub fn bias_correction(&self, count: u64) -> f64 {
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powf(count as f64));
        second.sqrt() / first
    }

    fn rule(&self) -> Rule {
        Rule::Adam { betas: self.betas, eps: self.eps, decoupled: self.decoupled }
    }
}

impl RmsProp {
    /// RMSprop with α 0.99, eps 1e-8 and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, alpha: 0.99, eps: 1e-8, weight_decay: 0.0, decay: Decay::All }
    }

    setters!(with decay, alpha: f64 = "Sets α.", eps: f64 = "Sets eps.");

    fn rule(&self) -> Rule {
        Rule::RmsProp { alpha: self.alpha, eps: self.eps }
    }
}

impl Adagrad {
    /// Adagrad with eps 1e-10 and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, eps: 1e-10, weight_decay: 0.0, decay: Decay::All }
    }

    setters!(with decay, eps: f64 = "Sets eps.");

    fn rule(&self) -> Rule {
        Rule::Adagrad { eps: self.eps }
    }
}

/// Refuses any of `sizes` that is negative or not finite, and any of `shares` outside `[0, 1)`.
pub(crate) fn check_ranges(
    section: &str,
    sizes: &[(&str, f64)],
    shares: &[(&str, f64)],
) -> Result<()> {
    for &(key, value) in sizes {
        let fits = (0.0..=f32::MAX.into()).contains(&value);
        require(fits, &format!("{section}.{key}"), "a finite number, 0 or more", value)?;
    }
    for &(key, value) in shares {
        let fits = (0.0..1.0).contains(&value);
        require(fits, &format!("{section}.{key}"), "at least 0 and below 1", value)?;
    }
    Ok(())
}

/// The methods that all built-in optimizers answer alike.
macro_rules! built_in {
    () => {
        fn learning_rate(&self) -> f64 {
            self.lr
        }

        fn is_fused(&self) -> bool {
            true
        }

        fn needs(&self, params: usize, _: Option<&Layout>) -> Needs {
            Needs { state: params.saturating_mul(self.rule().moments()), scratch: 0 }
        }
    };
}

impl Optimizer for Sgd {
    built_in!();

    fn update(&self, update: Update) -> Result<()> {
        update.apply(self.rule(), &["velocity"], self.weight_decay, self.decay)
    }

    fn check(&self, section: &str) -> Result<()> {
        let sizes = [("lr", self.lr), ("weight_decay", self.weight_decay)];
        check_ranges(section, &sizes, &[("momentum", self.momentum)])
    }

    fn as_sgd(&self) -> Option<&Sgd> {
        (self.decay == Decay::All).then_some(self)
    }
}

impl Optimizer for Adam {
    built_in!();

    fn update(&self, update: Update) -> Result<()> {
        update.apply(self.rule(), &["mean", "square"], self.weight_decay, self.decay)
    }

    fn check(&self, section: &str) -> Result<()> {
        let sizes = [("lr", self.lr), ("eps", self.eps), ("weight_decay", self.weight_decay)];
        check_ranges(section, &sizes, &self.betas.map(|beta| ("betas", beta)))
    }
}

impl Optimizer for RmsProp {
    built_in!();

    fn update(&self, update: Update) -> Result<()> {
        update.apply(self.rule(), &["square"], self.weight_decay, self.decay)
    }

    fn check(&self, section: &str) -> Result<()> {
        let sizes = [("lr", self.lr), ("eps", self.eps), ("weight_decay", self.weight_decay)];
        check_ranges(section, &sizes, &[("alpha", self.alpha)])
    }
}

impl Optimizer for Adagrad {
    built_in!();

    fn update(&self, update: Update) -> Result<()> {
        update.apply(self.rule(), &["square"], self.weight_decay, self.decay)
    }

    fn check(&self, section: &str) -> Result<()> {
        let sizes = [("lr", self.lr), ("eps", self.eps), ("weight_decay", self.weight_decay)];
        check_ranges(section, &sizes, &[])
    }
}
