//! Means that a few bad contributions cannot ruin.

use manynode_base::Result;
use manynode_base::settings::{Description, Field, Section, check};
use manynode_kernels::{Rows, trimmed_mean};

/// How the nodes' contributions become one.
///
/// All but the mean need every contribution in one place, so they are charged as an all-gather unless a
/// server takes them. They count every node alike, since a faulty one could claim any weight.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Aggregation {
    /// The mean.
    #[default]
    Mean,
    /// The median at each position (Yin et al., arXiv 1803.01498).
    Median,
    /// The mean at each position, without so many of the least values and so many of the greatest. If
    /// that would leave none, it is the median.
    TrimmedMean(usize),
    /// The mean, after each contribution has been scaled down to at most this norm, or else to the
    /// median of their norms.
    ClippedMean(Option<f64>),
}

impl Aggregation {
    /// Whether it is the plain mean.
    pub fn is_mean(self) -> bool {
        self == Self::Mean
    }

    /// Combines the rows of `members` into one.
    pub fn of(self, rows: &Rows, members: &[usize]) -> Result<Rows> {
        let mut weights = vec![0.0; rows.rows()];
        members.iter().for_each(|&row| weights[row] = 1.0);
        Ok(match self {
            _ if !rows.has_values() => rows.zeros_like(1)?,
            Self::Mean => rows.weighted_mean(&weights)?,
            Self::Median => trimmed_mean(rows, members, members.len())?,
            Self::TrimmedMean(trim) => trimmed_mean(rows, members, trim)?,
            Self::ClippedMean(max_norm) => {
                let limit = match max_norm {
                    Some(norm) => Rows::from_values(1, &[norm as f32], rows.device())?,
                    None => Self::Median.of(&rows.norms()?, members)?,
                };
                let mut clipped = rows.clone();
                clipped.clip_norms(&limit)?;
                clipped.weighted_mean(&weights)?
            }
        })
    }

    fn kind(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::Median => "median",
            Self::TrimmedMean(_) => "trimmed-mean",
            Self::ClippedMean(_) => "clipped-mean",
        }
    }

    fn read_table(self, section: &mut Section) -> Self {
        let defaults = [Self::Mean, Self::Median, Self::TrimmedMean(1), Self::ClippedMean(None)];
        let kinds =
            defaults.map(|it| (it.kind(), if it.kind() == self.kind() { self } else { it }));
        match section.choice_or("kind", self, &kinds) {
            Self::TrimmedMean(trim) => Self::TrimmedMean(section.get("trim", trim)),
            Self::ClippedMean(max_norm) => Self::ClippedMean(section.field("max_norm", max_norm)),
            other => other,
        }
    }
}

impl Field for Aggregation {
    fn read(self, section: &mut Section, key: &'static str) -> Self {
        section.section(key, |table| self.read_table(table))
    }

    fn describe(&self) -> Description {
        let description = Description::new(self.kind());
        match self {
            Self::TrimmedMean(trim) => description.with("trim", trim),
            Self::ClippedMean(max_norm) => description.with("max_norm", max_norm),
            Self::Mean | Self::Median => description,
        }
    }

    fn check(&self, key: &str) -> Result<()> {
        let Self::ClippedMean(Some(max_norm)) = *self else { return Ok(()) };
        let key = format!("{key}.max_norm");
        check::non_negative(&key, max_norm)?;
        manynode_base::require(max_norm > 0.0, &key, "above 0", max_norm)
    }
}
