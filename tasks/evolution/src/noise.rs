use std::ops::Range;
use std::sync::Arc;

use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section};
use manynode_train::{Rows, perturb, recombine};

use crate::Lineage;

/// The directions that [`OpenEs`](crate::OpenEs) and [`Ars`](crate::Ars) try. By default they are
/// Gaussian, and derived from the seed on the device each time that they are needed.
pub trait Noise: Send + Sync {
    /// A row `centre + scale · direction` for each of `terms`, which number this generation's directions.
    fn perturb(&self, lineage: &Lineage, centre: &Rows, terms: &[(usize, f32)]) -> Result<Rows>;

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// `Σ weight · direction`, as one row like `lineage.initial`.
    fn recombine(&self, lineage: &Lineage, terms: &[(usize, f32)]) -> Result<Rows>;
}

/// A [`Noise`] as a setting, which only a program can change.
#[derive(Clone)]
pub(crate) struct AnyNoise(pub(crate) Arc<dyn Noise>);

impl<N: Noise + 'static> From<N> for AnyNoise {
    fn from(noise: N) -> Self {
        Self(Arc::new(noise))
    }
}

impl Field for AnyNoise {
    fn read(self, _: &mut Section, _: &'static str) -> Self {
        self
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }
}

pub(crate) struct Gaussian;

fn keyed(lineage: &Lineage, terms: &[(usize, f32)]) -> Vec<(manynode_base::Key, f32)> {
    terms.iter().map(|&(direction, factor)| (lineage.key().at(direction as u64), factor)).collect()
}

impl Noise for Gaussian {
    fn describe(&self) -> Description {
        Description::new("gaussian")
    }

    fn perturb(&self, lineage: &Lineage, centre: &Rows, terms: &[(usize, f32)]) -> Result<Rows> {
        Ok(perturb(centre, &keyed(lineage, terms))?)
    }

    fn recombine(&self, lineage: &Lineage, terms: &[(usize, f32)]) -> Result<Rows> {
        Ok(recombine(&lineage.initial, &keyed(lineage, terms))?)
    }
}

/// The second half of a population mirrors the first. In an odd one, the last member is the centre.
pub(crate) fn mirrored(population: usize, members: Range<usize>, sigma: f64) -> Vec<(usize, f32)> {
    let pairs = population / 2;
    members.map(|member| (member % pairs, [sigma, -sigma, 0.0][member / pairs] as f32)).collect()
}
