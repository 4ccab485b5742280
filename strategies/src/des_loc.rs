use std::ops::Range;

use manynode_base::settings::{Description, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::{Collectives, Communication, Exchange, Fleet, Moment};

use crate::parts::periods::{MOMENT_ROUNDS, all_ended_by, check_period, moment_periods};
use crate::parts::{refuse_deadline, round_lengths};

settings! {
    /// DES-LOC (Iacob et al., arXiv 2505.22549). Each node steps with its own Adam, whose moments are mₖ
    /// and vₖ. After step t:
    ///
    /// ```text
    /// if H divides t:   θₖ ← mean θⱼ
    /// if H₁ divides t:  mₖ ← mean mⱼ
    /// if H₂ divides t:  vₖ ← mean vⱼ
    /// ```
    ///
    /// As in its first author's code, the means follow the step, and there is no outer optimizer.
    ///
    /// The paper suggests H₂ = 2·H₁. But if m is averaged without v, a node that has had no gradient for
    /// some weight divides the others' m by eps alone. So by default both are averaged together.
    #[derive(Copy, Debug)]
    pub struct DesLoc {
        /// Sets H, the period of the weights.
        pub sync_every: u64 = 20, check check::at_least_one, tune round_lengths();
        /// Sets H₁, which is otherwise 3·H.
        pub first_moment_every: Option<u64> = None,
            check check_period, takes u64, tune moment_periods();
        /// Sets H₂, which is otherwise H₁.
        pub second_moment_every: Option<u64> = None,
            check check_period, takes u64, tune moment_periods();
    }
}

impl DesLoc {
    /// Averages the weights every `sync_every` steps, and the moments a third as often.
    pub fn new(sync_every: u64) -> Self {
        Self::default().sync_every(sync_every)
    }

    /// H, H₁ and H₂.
    fn periods(&self) -> [u64; 3] {
        let first =
            self.first_moment_every.unwrap_or(self.sync_every.saturating_mul(MOMENT_ROUNDS));
        [self.sync_every, first, self.second_moment_every.unwrap_or(first)]
    }
}

impl Communication for DesLoc {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        // These refuse an optimizer that lacks the moment.
        fleet.moment(Moment::First)?;
        fleet.moment(Moment::Second)?;
        refuse_deadline(fleet, "DES-LOC")
    }

    fn is_due(&self, step: u64) -> bool {
        self.periods().iter().any(|&period| step.is_multiple_of(period))
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let [weights_every, first_every, second_every] = self.periods();
        let step = fleet.step_number();
        let everyone = Exchange::everyone();

        if step.is_multiple_of(weights_every) {
            network.all_reduce(&mut fleet.params, &everyone)?;
            fleet.note_equal_weights();
            fleet.average_buffers(network, &everyone)?;
        }
        if step.is_multiple_of(first_every) {
            network.all_reduce(fleet.moment(Moment::First)?, &everyone)?;
        }
        if step.is_multiple_of(second_every) {
            network.all_reduce(fleet.moment(Moment::Second)?, &everyone)?;
        }
        Ok(())
    }

    fn description(&self) -> Description {
        self.describe_settings("des-loc")
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        all_ended_by(&self.periods(), steps)
    }
}
