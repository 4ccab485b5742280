//! An AdamW with several first moments, as MT-DAO has it.

use std::sync::Arc;

use manynode_base::{Error, Result};
use manynode_kernels::{Rows, Rule};

use super::{Fleet, INNER};
use crate::{Adam, Decay, Moment, Optimizer, Update};

/// A first moment `u ← β·u + (1 − β)·g`; see [`Fleet::use_timescales`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timescale {
    /// β.
    pub beta: f64,
    /// Its weight ω in the step.
    pub weight: f64,
}

struct TimescaleAdam {
    adam: Adam,
    weight_decay: f64,
    decay: Decay,
    timescales: Vec<Timescale>,
}

impl Optimizer for TimescaleAdam {
    fn learning_rate(&self) -> f64 {
        self.adam.learning_rate()
    }

    /// The step is a sum over the moments, so each takes a pass. The first also has the gradient's share,
    /// the second moment and the weight decay.
    fn update(&self, mut update: Update) -> Result<()> {
        let ([_, second_beta], eps) = self.adam.betas_and_eps();
        let gradient_weight = 1.0 - self.timescales.iter().map(|it| it.weight).sum::<f64>();
        for (index, &Timescale { beta, weight }) in self.timescales.iter().enumerate() {
            let is_first = index == 0;
            let rule = Rule::Timescale {
                betas: [beta, second_beta],
                eps,
                of_gradient: if is_first { gradient_weight } else { 0.0 },
                of_mean: weight,
                is_first,
            };
            let weight_decay = if is_first { self.weight_decay } else { 0.0 };
            let moments = [&name_of(index), Moment::Second.name()];
            update.apply(rule, &moments, weight_decay, self.decay)?;
        }
        Ok(())
    }

    fn moments(&self) -> &[Moment] {
        &[Moment::Second]
    }

    fn as_adam(&self) -> Option<&Adam> {
        Some(&self.adam)
    }

    fn is_fused(&self) -> bool {
        true
    }
}

fn name_of(index: usize) -> String {
    format!("{}.{index}", Moment::First.name())
}

impl Fleet {
    /// Gives the nodes' AdamW these first moments uⱼ in place of its one, for [`crate::Strategy::start`].
    /// It then steps along `((1 − Σωⱼ)·g + Σωⱼ·ûⱼ) / (√v̂ + eps)`, where a hat marks Adam's bias correction.
    pub fn use_timescales(&mut self, timescales: Vec<Timescale>) -> Result<()> {
        if timescales.is_empty() {
            return Err(Error::Contract("an Adam needs at least one time scale".into()));
        }
        let refusal = || {
            let problem = "must be AdamW, or Adam without weight decay, under a strategy that gives it several first moments";
            Error::setting("optimizer", problem)
        };
        let adam = *self.inner.optimizer.as_adam().ok_or_else(refusal)?;
        let (weight_decay, decay) = adam.decoupled_decay().ok_or_else(refusal)?;
        // This refuses state that does not lie in whole rows on the device.
        self.moment(Moment::Second)?;
        for index in 0..timescales.len() {
            self.state.scope(INNER).buffers([&name_of(index)], &self.params)?;
        }
        self.inner.optimizer = Arc::new(TimescaleAdam { adam, weight_decay, decay, timescales });
        Ok(())
    }

    /// The first moment at this place among those of [`use_timescales`](Self::use_timescales).
    pub fn timescale_moment(&mut self, index: usize) -> Result<&mut Rows> {
        self.state.get_mut(&format!("{INNER}.{}", name_of(index)))
    }
}
