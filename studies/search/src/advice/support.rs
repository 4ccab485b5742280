//! Whether a ladder is large enough for a forecast, and what would make it so.

use manynode_base::Result;
use manynode_figures::format::count;

use super::climb::{Ceiling, Climb};
use super::corpus::Corpus;
use super::rungs::LEAST_RUNGS;
use super::stand_in::to_digits;

/// Published runs have checked forecasts for this many times their largest size, and a little beyond.
const LONGEST_REACH: f64 = 100.0;

/// What a ladder lacks.
pub(super) struct Shortfall {
    /// `None` if more time would not help.
    pub(super) seconds: Option<f64>,
    pub(super) remark: String,
}

impl Shortfall {
    /// `None` if readings on the rungs `sizes` are enough for a model of `params`.
    pub(super) fn of(
        climb: &Climb,
        ceiling: Ceiling,
        sizes: &[usize],
        params: usize,
    ) -> Result<Option<Self>> {
        let rungs = climb.rungs;
        let reach = |rung: usize| params as f64 / rungs[rung].params as f64;
        let height = sizes.last().map_or(0, |top| top + 1);
        let missing = LEAST_RUNGS.saturating_sub(sizes.len());
        let is_enough =
            |rung: &usize| rung + 1 >= height + missing && reach(*rung) <= LONGEST_REACH;
        let needed = (0..rungs.len()).find(is_enough).unwrap_or(rungs.len() - 1);
        let lack = if missing > 0 {
            format!("it has {} of the {LEAST_RUNGS} sizes that a trend needs", sizes.len())
        } else if height <= needed {
            let times = to_digits(reach(height - 1), 2);
            format!("your model has {times} times the parameters of its largest")
        } else {
            return Ok(None);
        };
        let mut remark = format!("The ladder is too small to support a forecast: {lack}.");
        if height > 0 {
            remark += " The intervals lean on how other runs have scaled.";
        }

        let baseline = climb.evidence(&climb.stand_ins[0])?;
        let idle = baseline.height - baseline.sizes().len();
        if idle > 0 {
            remark += &format!(
                " At {idle} of the sizes, DDP gained nothing from more tokens of this corpus."
            );
        }

        let size = count(rungs[needed].params);
        let obstacle = match ceiling {
            Ceiling::Memory => {
                Some(format!("It needs a device with room for all nodes at {size} parameters."))
            }
            Ceiling::Model => Some("More time would not help.".into()),
            Ceiling::Budget | Ceiling::Corpus => None,
        };
        if let Some(obstacle) = obstacle {
            return Ok(Some(Self { seconds: None, remark: format!("{remark} {obstacle}") }));
        }
        let of_rung = |rung| climb.seconds_for(rung, Climb::climbers_on(rung));
        let seconds = (height..=needed).map(of_rung).sum();
        remark += &format!(
            " At the speed so far, a further budget of {} would be enough, for stand-ins of {size} parameters",
            budget(seconds)
        );
        let tokens = Corpus::needed_for(&rungs[needed]);
        if tokens > climb.lab.corpus.tokens && needed >= LEAST_RUNGS {
            let tokens = count(to_digits(tokens, 2) as usize);
            remark += &format!(", with a corpus of {tokens} letters or tokens");
        } else if ceiling == Ceiling::Corpus {
            remark += ", with a larger corpus";
        }
        let is_slow = climb.lab.corpus.is_on_cpu && seconds > 86_400.0;
        remark += if is_slow { ". That is work for a GPU." } else { "." };
        Ok(Some(Self { seconds: Some(seconds), remark }))
    }
}

fn budget(seconds: f64) -> String {
    match seconds {
        ..7200.0 => format!("{} min", (seconds / 60.0).ceil()),
        ..360_000.0 => format!("{} h", (seconds / 3600.0).ceil()),
        _ => format!("{} days", to_digits(seconds / 86_400.0, 2)),
    }
}
