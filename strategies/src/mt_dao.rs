use std::ops::Range;

use manynode_base::settings::{Description, SearchRange, Section, Settings, check};
use manynode_base::{Result, require, settings};
use manynode_train::{Collectives, Communication, Exchange, Fleet, Moment, Timescale};

use crate::parts::periods::{MOMENT_ROUNDS, all_ended_by, check_period, moment_periods};
use crate::parts::{refuse_deadline, round_lengths};

settings! {
    /// MT-DAO (Iacob et al., arXiv 2510.05361). Each node's AdamW has several first moments uⱼ, of which
    /// the slow ones remember more than a round. Each is averaged at its own period:
    ///
    /// ```text
    /// uⱼ ← βⱼ·uⱼ + (1 − βⱼ)·g;  v ← β₂·v + (1 − β₂)·g²
    /// θₖ ← θₖ − lr·((1 − Σωⱼ)·g + Σωⱼ·ûⱼ) / (√v̂ + eps)
    /// every H steps:  θₖ ← its mean;  every Hⱼ steps:  uⱼ ← its mean;  every Hᵥ steps:  v ← its mean
    /// ```
    ///
    /// This reading follows `AggMoAdamW` in the first author's fork of torchtitan: the moments have Adam's
    /// bias correction and the gradient has none, v is not mixed with g², and the weight decay stays out
    /// of the moments. The means follow the step, as in [`DesLoc`](crate::DesLoc). The trainer's AdamW gives
    /// lr, β₂, eps and the weight decay; its β₁ is not used.
    #[derive(Debug)]
    pub struct MtDao {
        /// Sets H, the period of the weights.
        pub sync_every: u64 = 20, check check::at_least_one, tune round_lengths();
        /// Sets each βⱼ.
        pub betas: Vec<f64> = vec![0.999],
            check |key, betas| betas.into_iter().try_for_each(|beta| check::below_one(key, beta)),
            read tuned_if_single(SearchRange::near_one(0.9, 0.9999));
        /// Sets each ωⱼ. The gradient has what they leave of 1.
        pub weights: Vec<f64> = vec![0.95],
            check |key, weights| weights.into_iter().try_for_each(|it| check::share(key, it)),
            read tuned_if_single(SearchRange::near_one(0.3, 0.99));
        /// Sets each Hⱼ, or one for all. Otherwise they are 3·H.
        pub first_moment_every: Option<Vec<u64>> = None,
            check |key, periods| periods.into_iter().flatten().try_for_each(|it| check::at_least_one(key, it)),
            takes Vec<u64>, tune moment_periods();
        /// Sets Hᵥ, which is otherwise the least Hⱼ.
        pub second_moment_every: Option<u64> = None,
            check check_period, takes u64, tune moment_periods();
    }
}

impl MtDao {
    /// One slow moment, with β 0.999 and ω 0.95, and the periods of [`DesLoc::new`](crate::DesLoc::new).
    pub fn new(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }

    /// Each Hⱼ.
    fn first_periods(&self) -> Vec<u64> {
        match self.first_moment_every.as_deref() {
            None => vec![self.sync_every.saturating_mul(MOMENT_ROUNDS); self.betas.len()],
            Some(&[period]) => vec![period; self.betas.len()],
            Some(periods) => periods.to_vec(),
        }
    }

    /// Hᵥ.
    fn second_period(&self) -> u64 {
        let least_first = || self.first_periods().into_iter().min();
        self.second_moment_every.or_else(least_first).unwrap_or(self.sync_every)
    }

    fn periods(&self) -> Vec<u64> {
        [self.first_periods(), vec![self.sync_every, self.second_period()]].concat()
    }

    fn timescales(&self) -> Result<Vec<Timescale>> {
        let count = self.betas.len();
        require(count > 0, "strategy.betas", "one number or more", "none")?;
        let lengths = [
            ("strategy.weights", self.weights.len()),
            ("strategy.first_moment_every", self.first_periods().len()),
        ];
        for (key, length) in lengths {
            let allowed = format!("as many as `strategy.betas`, which are {count}");
            require(length == count, key, allowed, length)?;
        }
        // The margin lets through decimals that add up to 1.
        let total: f64 = self.weights.iter().sum();
        require(total <= 1.0 + 1e-9, "strategy.weights", "at most 1 in sum", total)?;
        let pairs = self.betas.iter().zip(&self.weights);
        Ok(pairs.map(|(&beta, &weight)| Timescale { beta, weight }).collect())
    }
}

impl Communication for MtDao {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        fleet.use_timescales(self.timescales()?)?;
        refuse_deadline(fleet, "MT-DAO")
    }

    fn is_due(&self, step: u64) -> bool {
        self.periods().iter().any(|&period| step.is_multiple_of(period))
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let step = fleet.step_number();
        let everyone = Exchange::everyone();

        if step.is_multiple_of(self.sync_every) {
            network.all_reduce(&mut fleet.params, &everyone)?;
            fleet.note_equal_weights();
            fleet.average_buffers(network, &everyone)?;
        }
        for (index, period) in self.first_periods().into_iter().enumerate() {
            if step.is_multiple_of(period) {
                network.all_reduce(fleet.timescale_moment(index)?, &everyone)?;
            }
        }
        if step.is_multiple_of(self.second_period()) {
            network.all_reduce(fleet.moment(Moment::Second)?, &everyone)?;
        }
        Ok(())
    }

    fn description(&self) -> Description {
        self.describe_settings("mt-dao")
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        all_ended_by(&self.periods(), steps)
    }
}

/// Reads a list, or one number for a list of one. A search draws one number, so only that has a range.
fn tuned_if_single(
    range: SearchRange,
) -> impl FnOnce(Vec<f64>, &mut Section, &'static str) -> Vec<f64> {
    move |default, section, key| match default[..] {
        [single] if section.peek(key).is_none_or(|given| !given.is_array()) => {
            section.tune(key, range);
            vec![section.get(key, single)]
        }
        _ => section.get(key, default),
    }
}
