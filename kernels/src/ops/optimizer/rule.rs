//! The optimizers' formulas. They are compiled twice: as plain Rust, and by CubeCL.

use cubecl::prelude::*;

/// An update rule, as PyTorch defines it.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields have PyTorch's names")]
pub enum Rule {
    /// Keeps a velocity, unless `momentum` is 0.
    Sgd { momentum: f64, nesterov: bool },
    /// Keeps two moments. With `decoupled` weight decay it is AdamW.
    Adam { betas: [f64; 2], eps: f64, decoupled: bool },
    /// One time scale of an AdamW that has several first moments, and that steps along
    /// `(of_gradient·g + of_mean·m̂) / (√v̂ + eps)` for each. They share `v`, which only the first updates.
    Timescale { betas: [f64; 2], eps: f64, of_gradient: f64, of_mean: f64, is_first: bool },
    /// Keeps a running mean of squares.
    RmsProp { alpha: f64, eps: f64 },
    /// Keeps a sum of squares.
    Adagrad { eps: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Sgd,
    Momentum,
    Nesterov,
    Adam,
    AdamW,
    Timescale,
    /// RMSprop and Adagrad, which differ only in how they add up the squares.
    Squares,
}

impl Form {
    pub(super) fn moments(self) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Momentum | Self::Nesterov | Self::Squares => 1,
            Self::Adam | Self::AdamW | Self::Timescale => 2,
        }
    }
}

/// A moment becomes `keep * moment + add * gradient`, or the same with the gradient's square.
#[derive(Clone, Copy, Default, CubeLaunch, CubeType)]
pub(super) struct Coefficients {
    keep: f32,
    add: f32,
    keep_square: f32,
    add_square: f32,
    eps: f32,
    /// The weights of the gradient and of the mean in the step of a time scale.
    of_gradient: f32,
    of_mean: f32,
}

impl Rule {
    /// The number of buffers that it keeps between steps.
    pub fn moments(self) -> usize {
        self.form().moments()
    }

    pub(super) fn form(self) -> Form {
        match self {
            Self::Sgd { momentum: 0.0, .. } => Form::Sgd,
            Self::Sgd { nesterov: false, .. } => Form::Momentum,
            Self::Sgd { .. } => Form::Nesterov,
            Self::Adam { decoupled: false, .. } => Form::Adam,
            Self::Adam { .. } => Form::AdamW,
            Self::Timescale { .. } => Form::Timescale,
            Self::RmsProp { .. } | Self::Adagrad { .. } => Form::Squares,
        }
    }

    pub(super) fn coefficients(self) -> Coefficients {
        let of_means = |[first, second]: [f64; 2], eps: f64| Coefficients {
            keep: first as f32,
            add: (1.0 - first) as f32,
            keep_square: second as f32,
            add_square: (1.0 - second) as f32,
            // With no eps at all, a zero gradient would give 0 / 0.
            eps: (eps as f32).max(f32::MIN_POSITIVE),
            ..Default::default()
        };
        match self {
            Self::Sgd { momentum, .. } => {
                Coefficients { add: 1.0, ..of_means([momentum, 0.0], 0.0) }
            }
            Self::Adam { betas, eps, .. } => of_means(betas, eps),
            Self::Timescale { betas, eps, of_gradient, of_mean, is_first } => Coefficients {
                of_gradient: of_gradient as f32,
                of_mean: of_mean as f32,
                ..of_means([betas[0], if is_first { betas[1] } else { 1.0 }], eps)
            },
            Self::RmsProp { alpha, eps } => of_means([0.0, alpha], eps),
            Self::Adagrad { eps } => Coefficients { add_square: 1.0, ..of_means([0.0, 1.0], eps) },
        }
    }
}

impl Coefficients {
    pub(super) fn arg(self) -> CoefficientsLaunch {
        let Self { keep, add, keep_square, add_square, eps, of_gradient, of_mean } = self;
        CoefficientsLaunch::new(keep, add, keep_square, add_square, eps, of_gradient, of_mean)
    }
}

/// What differs between rows and between columns.
#[derive(CubeType)]
pub(super) struct Rates {
    pub(super) lr: f32,
    pub(super) weight_decay: f32,
    /// The factors that take the bias out of Adam's mean, and out of the root of its square.
    pub(super) unbias: f32,
    pub(super) unbias_root: f32,
}

/// The parameter and its two moments after a step. Moments that the form does not keep may be anything.
#[cube]
#[inline(always)]
pub(super) fn update(
    mut param: f32,
    mut first: f32,
    mut second: f32,
    mut gradient: f32,
    rule: &Coefficients,
    rates: &Rates,
    #[comptime] form: Form,
) -> (f32, f32, f32) {
    if comptime!(matches!(form, Form::AdamW | Form::Timescale)) {
        param *= 1.0f32 - rates.lr * rates.weight_decay;
    } else {
        gradient += rates.weight_decay * param;
    }
    if comptime!(form == Form::Squares) {
        first = rule.keep_square * first + rule.add_square * gradient * gradient;
    } else {
        first = rule.keep * first + rule.add * gradient;
        second = rule.keep_square * second + rule.add_square * gradient * gradient;
    }
    let root = second.sqrt() * rates.unbias_root + rule.eps;
    let change = match form {
        Form::Sgd => rates.lr * gradient,
        Form::Momentum => rates.lr * first,
        Form::Nesterov => rates.lr * (gradient + rule.keep * first),
        Form::Squares => rates.lr * gradient / (first.sqrt() + rule.eps),
        Form::Timescale => {
            rates.lr * (rule.of_gradient * gradient + rule.of_mean * rates.unbias * first) / root
        }
        _ => rates.lr * rates.unbias * first / root,
    };
    (param - change, first, second)
}
