use std::any::Any;
use std::sync::Arc;

use manynode_base::settings::{Description, SearchRange, Section, Settings, check};
use manynode_base::{Error, Key, Result};
use manynode_train::{Chain, Collectives, Communication, Exchange, Fleet, Mask, Rows};

use crate::Diloco;

/// The purpose of the key from which masks are drawn.
const MASKS: &str = "sparta";

/// SPARTA: after every step, nodes average a small share of their parameters.
///
/// ```text
/// θₖ[i] ← mean θⱼ[i], for each position i that the selector picks
/// ```
///
/// All nodes derive the positions from the seed, so only values travel. For SPARTA+DiLoCo, write
/// `Sparta::new(selector).then(Diloco::new(sync_every))`.
#[derive(Clone)]
pub struct Sparta {
    selector: Arc<dyn Selector>,
    /// Whether the selector is a [`Selection`].
    is_built_in: bool,
}

/// Decides which positions are averaged.
pub trait Selector: Send + Sync {
    /// The positions for `step`, which counts from 0. Any randomness must come from `key`, which is
    /// the same in every step.
    fn mask(&self, step: u64, key: Key) -> Mask;

    /// The share of the positions that it picks on average, if a plan should go by that and not by
    /// its masks.
    fn share(&self) -> Option<f64> {
        None
    }

    /// Refuses settings that cannot work.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }
}

/// The built-in selectors, each with the share `p` of positions that it picks in a step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Selection {
    /// Each position on its own, with probability `p`.
    Random(f64),
    /// One random order of the positions, cut into `⌈1/p⌉` slices that take turns.
    Shuffled(f64),
    /// The same, with a new order after each cycle.
    Partitioned(f64),
}

impl Sparta {
    /// Averages what `selector` picks.
    pub fn new(selector: impl Selector + 'static) -> Self {
        let is_built_in = (&selector as &dyn Any).is::<Selection>();
        Self { selector: Arc::new(selector), is_built_in }
    }

    /// The values that travel in a step, if this is a plan that goes by the selector's share. A user's
    /// selector may list positions, which fit only one model and take long to list for a large one.
    fn planned_values(&self, params: &Rows) -> Option<usize> {
        let share = self.selector.share().filter(|_| !self.is_built_in && !params.has_values())?;
        Some((share * params.width() as f64).round() as usize)
    }

    pub(crate) fn read(section: &mut Section) -> Self {
        let fraction = section.get("fraction", 0.05);
        section.tune("fraction", SearchRange::log(1e-3, 0.5).sets_traffic());
        let selectors = [
            ("random", Selection::Random(fraction)),
            ("shuffled", Selection::Shuffled(fraction)),
            ("partitioned", Selection::Partitioned(fraction)),
        ];
        Self::new(section.choice("selector", "random", &selectors))
    }
}

impl Communication for Sparta {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.selector.check()?;
        if fleet.has_faulty_nodes() {
            let problem = "cannot be set under SPARTA, which exchanges only some positions";
            return Err(Error::setting("cluster.faulty_nodes", problem));
        }
        crate::parts::refuse_deadline(fleet, "SPARTA's exchange")
    }

    fn is_due(&self, _: u64) -> bool {
        true
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if self.selector.share() == Some(1.0) {
            fleet.note_equal_weights();
        }
        if let Some(values) = self.planned_values(&fleet.params) {
            let mut picked = fleet.params.zeros_shaped(fleet.params.rows(), values)?;
            return network.all_reduce(&mut picked, &Exchange::everyone());
        }
        let mask = self.selector.mask(fleet.step_number() - 1, fleet.key(MASKS));
        network.all_reduce(&mut fleet.params, &Exchange::everyone().masked(mask))
    }

    fn description(&self) -> Description {
        Description::new("sparta").part("selector", self.selector.describe())
    }
}

pub(crate) fn read_with_diloco(section: &mut Section) -> Chain<Sparta, Diloco> {
    Sparta::read(section).then(Diloco::default().read_settings(section))
}

/// The margin keeps rounding from turning a share of exactly 1/n into n + 1 slices.
fn slices(share: f64) -> usize {
    ((1.0 / share - 1e-9).ceil() as usize).max(1)
}

impl Selector for Selection {
    fn share(&self) -> Option<f64> {
        Some(match *self {
            Self::Random(share) => share,
            Self::Shuffled(share) | Self::Partitioned(share) => 1.0 / slices(share) as f64,
        })
    }

    fn mask(&self, step: u64, key: Key) -> Mask {
        match *self {
            Self::Random(share) => Mask::random(key.at(step), share),
            Self::Shuffled(share) => Mask::slice(key, step, slices(share)),
            Self::Partitioned(share) => {
                Mask::slice(key.at(step / slices(share) as u64), step, slices(share))
            }
        }
    }

    fn check(&self) -> Result<()> {
        let (Self::Random(share) | Self::Shuffled(share) | Self::Partitioned(share)) = *self;
        check::positive_share("strategy.fraction", share)
    }

    fn describe(&self) -> Description {
        Description::value(format_args!("{self:?}"))
    }
}
