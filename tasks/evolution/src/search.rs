use std::collections::BTreeMap;
use std::ops::Range;

use manynode_base::settings::Description;
use manynode_base::{Error, Key, Result, require};
use manynode_train::{Rows, State};

use crate::{Fitness, Objective};

/// An optimizer that is asked for a population and told its fitness.
///
/// It has no mutable state of its own. What it must remember goes in the [`Lineage`], and its randomness
/// comes from there. Every node runs it alike, which is why no parameters need to travel.
pub trait Search: Send + Sync {
    /// Refuses settings that cannot work, and creates state.
    fn start(&self, lineage: &mut Lineage) -> Result<()>;

    /// Some members of this generation. A member must not depend on which others are
    /// asked for with it.
    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members>;

    /// Learns from the fitness of the whole generation, in which at least one member is not NaN.
    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()>;

    /// The parameters that it would settle for now.
    fn centre(&self, lineage: &Lineage) -> Result<Vec<f64>>;

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// Whether it compares scores of different generations, which then all play from the same starts.
    fn keeps_scores(&self) -> bool {
        false
    }

    /// If it keeps members: each one's parameters and [costs](Fitness::costs).
    fn survivors(&self, _lineage: &Lineage) -> Vec<(Vec<f64>, Vec<f64>)> {
        Vec::new()
    }

    /// About the most bytes that it holds at once beyond a few copies of the parameters, from which
    /// memory is planned.
    fn memory_bytes(&self, _params: usize, _population: usize) -> u64 {
        0
    }
}

/// What a [`Search`] knows and keeps. Whatever is kept here is checkpointed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lineage {
    /// The parameters to start from.
    pub start: Vec<f64>,
    /// The same as one row on the run's device.
    pub initial: Rows,
    /// The members in a generation.
    pub population: usize,
    /// What they are scored on.
    pub objectives: Vec<Objective>,
    /// The generations that it has been told of.
    pub generation: u64,
    /// Buffers on the device.
    pub state: State,
    /// Numbers on the host.
    pub values: BTreeMap<String, Vec<f64>>,
    pub(crate) key: Key,
}

impl Lineage {
    /// The randomness of this generation, which all nodes share.
    pub fn key(&self) -> Key {
        self.key.at(self.generation)
    }

    /// The numbers under this name.
    pub fn get(&self, name: &str) -> Result<&[f64]> {
        let missing = || Error::Contract(format!("the lineage has no values named `{name}`"));
        self.values.get(name).map(Vec::as_slice).ok_or_else(missing)
    }

    pub(crate) fn put(&mut self, name: &str, values: impl IntoIterator<Item = f64>) {
        self.values.insert(name.into(), values.into_iter().collect());
    }

    pub(crate) fn require_one_objective(&self) -> Result<()> {
        require(
            self.objectives.len() == 1,
            "objectives",
            "one, unless the optimizer is NSGA-II",
            self.objectives.len(),
        )
    }

    /// One row on the device, as the host's numbers.
    pub(crate) fn read(&self, name: &str) -> Result<Vec<f64>> {
        Members::Rows(self.state.get(name)?.clone()).values()
    }
}

/// The parameters of some members.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Members {
    /// A row for each, on the run's device.
    Rows(Rows),
    /// On the host, member after member. A plain function sees them with all their digits.
    Values(Vec<f64>),
}

impl Members {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Rows(rows) => rows.rows() * rows.width(),
            Self::Values(values) => values.len(),
        }
    }

    pub(crate) fn values(self) -> Result<Vec<f64>> {
        match self {
            Self::Rows(rows) => Ok(rows.to_vec()?.into_iter().map(f64::from).collect()),
            Self::Values(values) => Ok(values),
        }
    }

    /// As rows with the width and device of `like`.
    pub(crate) fn rows(self, like: &Rows) -> Result<Rows> {
        match self {
            Self::Rows(rows) => Ok(rows),
            Self::Values(values) => Ok(Rows::from_values(
                values.len() / like.width(),
                &singles(&values),
                like.device(),
            )?),
        }
    }
}

pub(crate) fn singles(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

/// Refuses a setting of the optimizer that is not a usable size above 0.
pub(crate) fn require_size(key: &str, size: f64) -> Result<()> {
    require((1e-20..=1e20).contains(&size), key, "from 1e-20 to 1e20", size)
}
