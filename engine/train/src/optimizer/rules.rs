//! The built-in optimizers, which follow PyTorch's definitions and defaults.

use manynode_base::Result;
use manynode_base::settings::check::{below_one, non_negative};
use manynode_base::settings::{Description, Settings, no_key};
use manynode_kernels::{OuterSgd, Rule};

use super::{Moment, Needs, Optimizer, Update};
use crate::Layout;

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

manynode_base::choices!(Decay { "all" => All, "matrices" => Matrices });

manynode_base::settings! {
    /// Stochastic gradient descent: `g += wd·θ; b = μ·b + g; θ -= lr·b`, or `θ -= lr·(g + μ·b)` with
    /// Nesterov's momentum.
    #[derive(Copy, Debug, PartialEq)]
    pub struct Sgd {
        /// Sets the learning rate.
        pub lr: f64 = 1e-3, check non_negative;
        /// Sets the weight decay.
        pub weight_decay: f64 = 0.0, check non_negative;
        /// Sets which parameters decay.
        pub decay: Decay = Decay::All;
        /// Sets the momentum μ.
        pub momentum: f64 = 0.0, check below_one;
        /// Sets whether the momentum is Nesterov's.
        pub nesterov: bool = false;
    }
}

manynode_base::settings! {
    /// Adam (arXiv 1412.6980) and AdamW (arXiv 1711.05101): `θ -= lr·m̂ / (√v̂ + eps)`.
    #[derive(Copy, Debug, PartialEq)]
    pub struct Adam {
        /// Sets the learning rate.
        pub lr: f64 = 1e-3, check non_negative;
        /// Sets the weight decay.
        pub weight_decay: f64 = 0.0, check non_negative;
        /// Sets which parameters decay.
        pub decay: Decay = Decay::All;
        /// Sets how slowly the moments move.
        pub betas: [f64; 2] = [0.9, 0.999],
            check |key, betas| betas.into_iter().try_for_each(|beta| below_one(key, beta));
        /// Sets eps.
        pub eps: f64 = 1e-8, check non_negative;
        /// Whether it is AdamW. In a file, `kind` says that.
        decouples_decay: bool = false, read no_key;
    }
}

manynode_base::settings! {
    /// RMSprop: `v = α·v + (1 − α)·g²; θ -= lr·g / (√v + eps)`.
    #[derive(Copy, Debug, PartialEq)]
    pub struct RmsProp {
        /// Sets the learning rate.
        pub lr: f64 = 1e-2, check non_negative;
        /// Sets the weight decay.
        pub weight_decay: f64 = 0.0, check non_negative;
        /// Sets which parameters decay.
        pub decay: Decay = Decay::All;
        /// Sets α.
        pub alpha: f64 = 0.99, check below_one;
        /// Sets eps.
        pub eps: f64 = 1e-8, check non_negative;
    }
}

manynode_base::settings! {
    /// Adagrad: `v += g²; θ -= lr·g / (√v + eps)`.
    #[derive(Copy, Debug, PartialEq)]
    pub struct Adagrad {
        /// Sets the learning rate.
        pub lr: f64 = 1e-2, check non_negative;
        /// Sets the weight decay.
        pub weight_decay: f64 = 0.0, check non_negative;
        /// Sets which parameters decay.
        pub decay: Decay = Decay::All;
        /// Sets eps.
        pub eps: f64 = 1e-10, check non_negative;
    }
}

impl Sgd {
    /// Plain SGD, with no momentum or weight decay.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    fn rule(&self) -> Rule {
        Rule::Sgd { momentum: self.momentum, nesterov: self.nesterov }
    }

    /// Its settings, for `Collectives::outer_step`.
    pub fn as_outer(&self) -> OuterSgd {
        OuterSgd {
            lr: self.lr as f32,
            momentum: self.momentum as f32,
            nesterov: self.nesterov,
            weight_decay: self.weight_decay as f32,
        }
    }
}

impl Adam {
    /// Adam, with betas 0.9 and 0.999, eps 1e-8 and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    /// AdamW, whose weight decay (0.01) shrinks the weights and stays out of the moments.
    pub fn decoupled(lr: f64) -> Self {
        Self::new(lr).with_decoupled_decay()
    }

    pub(crate) fn with_decoupled_decay(self) -> Self {
        self.decouples_decay(true).weight_decay(0.01)
    }

    /// Its weight decay and what that applies to, unless the decay goes into the moments.
    pub(crate) fn decoupled_decay(&self) -> Option<(f64, Decay)> {
        (self.decouples_decay || self.weight_decay == 0.0)
            .then_some((self.weight_decay, self.decay))
    }

    /// The betas and eps.
    pub fn betas_and_eps(&self) -> ([f64; 2], f64) {
        (self.betas, self.eps)
    }

    /// `√(1 − β₂ᵗ)/(1 − β₁ᵗ)`: both bias corrections of step `count`, as one factor on the rate.
    pub fn bias_correction(&self, count: u64) -> f64 {
        let [first, second] = self.betas.map(|beta| 1.0 - beta.powf(count as f64));
        second.sqrt() / first
    }

    fn rule(&self) -> Rule {
        Rule::Adam { betas: self.betas, eps: self.eps, decoupled: self.decouples_decay }
    }
}

impl RmsProp {
    /// RMSprop with α 0.99, eps 1e-8 and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    fn rule(&self) -> Rule {
        Rule::RmsProp { alpha: self.alpha, eps: self.eps }
    }
}

impl Adagrad {
    /// Adagrad with eps 1e-10 and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    fn rule(&self) -> Rule {
        Rule::Adagrad { eps: self.eps }
    }
}

/// The methods that all built-in optimizers answer alike.
macro_rules! built_in {
    ($kind:literal, $moments:expr) => {
        fn learning_rate(&self) -> f64 {
            self.lr
        }

        fn update(&self, mut update: Update) -> Result<()> {
            let moments: Vec<_> = self.moments().iter().map(|moment| moment.name()).collect();
            update.apply(self.rule(), &moments, self.weight_decay, self.decay)
        }

        fn check(&self, section: &str) -> Result<()> {
            self.check_settings(section)
        }

        fn describe(&self) -> Description {
            self.describe_settings($kind)
        }

        fn moments(&self) -> &[Moment] {
            // SGD without momentum keeps none.
            &$moments[..self.rule().moments()]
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
    built_in!("sgd", [Moment::Velocity]);

    fn as_sgd(&self) -> Option<&Sgd> {
        (self.decay == Decay::All).then_some(self)
    }
}

impl Optimizer for Adam {
    built_in!("adam", [Moment::First, Moment::Second]);

    fn as_adam(&self) -> Option<&Adam> {
        Some(self)
    }
}

impl Optimizer for RmsProp {
    built_in!("rmsprop", [Moment::Second]);
}

impl Optimizer for Adagrad {
    built_in!("adagrad", [Moment::Second]);
}
