//! What a search makes as small as it can.

use manynode_base::{Error, Result, require};
use manynode_report::{Report, tailor};

/// How the names of two objectives start.
const TIME_TO: &str = "the time to a loss of ";
const LOSS_WITHIN: &str = "the loss within ";

/// What a search makes as small as it can.
#[derive(Clone, Copy, Debug)]
pub(super) enum Objective {
    /// The validation loss after all steps.
    FinalLoss,
    /// The simulated time until the validation loss is this low.
    TimeTo(f64),
    /// The validation loss after as many steps as fit.
    LossWithin(Budget),
}

/// What a run may cost. A bound that is not given is infinite.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub(super) seconds: f64,
    pub(super) bytes: f64,
}

impl Objective {
    pub(super) fn new(
        target: Option<f64>,
        seconds: Option<f64>,
        bytes: Option<f64>,
    ) -> Result<Self> {
        for (flag, bound) in [("--time-budget", seconds), ("--byte-budget", bytes)] {
            if let Some(bound) = bound {
                require(bound > 0.0 && bound.is_finite(), flag, "above 0 and finite", bound)?;
            }
        }
        let has_budget = seconds.is_some() || bytes.is_some();
        match target {
            Some(_) if has_budget => {
                Err(Error::setting("--target-loss", "cannot be given together with a budget"))
            }
            Some(loss) => {
                require(loss.is_finite(), "--target-loss", "a finite number", loss)?;
                Ok(Self::TimeTo(loss))
            }
            None if has_budget => Ok(Self::LossWithin(Budget {
                seconds: seconds.unwrap_or(f64::INFINITY),
                bytes: bytes.unwrap_or(f64::INFINITY),
            })),
            None => Ok(Self::FinalLoss),
        }
    }

    /// Lets a report rank its runs by the objective that a journal has under this `name`.
    pub(super) fn rank_by(name: &str, report: Report) -> Report {
        match name.strip_prefix(TIME_TO).and_then(|loss| loss.parse().ok()) {
            Some(loss) => report.target_loss(loss),
            None if name.starts_with(LOSS_WITHIN) => tailor::sharing_a_budget(report),
            None => report,
        }
    }

    /// Whether more traffic has a price, so that the settings which decide it are worth searching.
    pub(super) fn counts_traffic(self) -> bool {
        !matches!(self, Self::FinalLoss)
    }

    /// The steps between evaluations. A time is only as fine as they are.
    pub(super) fn eval_every(self, steps: u64) -> u64 {
        steps.div_ceil(if matches!(self, Self::TimeTo(_)) { 30 } else { 12 })
    }
}

impl std::fmt::Display for Objective {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::FinalLoss => write!(formatter, "the final loss"),
            Self::TimeTo(loss) => write!(formatter, "{TIME_TO}{loss}"),
            Self::LossWithin(Budget { seconds, bytes }) => {
                let bounds =
                    [(seconds, "s"), (bytes, "B")].into_iter().filter(|it| it.0.is_finite());
                let bounds: Vec<_> =
                    bounds.map(|(bound, unit)| format!("{bound} {unit}")).collect();
                write!(formatter, "{LOSS_WITHIN}{}", bounds.join(" and "))
            }
        }
    }
}
