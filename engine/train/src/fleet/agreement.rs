//! Whether the nodes hold one model. A plan has no values to compare, so strategies say.

use super::Fleet;

/// The last steps after which all live nodes had the same of each.
#[derive(Clone, Copy, Default)]
pub(crate) struct Agreed {
    pub(super) weights: u64,
    pub(super) statistics: u64,
}

/// In what the live nodes differ.
#[derive(Clone, Copy)]
pub(crate) struct Differences {
    pub(crate) weights: bool,
    pub(crate) statistics: bool,
}

impl Fleet {
    /// Notes that this step leaves all live nodes with the same weights, so that their mean costs nothing
    /// to form. An evaluation compares the weights themselves, but a plan has only this to go by.
    pub fn note_equal_weights(&mut self) {
        self.agreed.weights = self.step;
    }

    /// Going by what the strategy has noted.
    pub(crate) fn noted_differences(&self) -> Differences {
        Differences {
            weights: self.agreed.weights != self.step,
            statistics: self.agreed.statistics != self.step && self.buffers.width() > 0,
        }
    }

    /// The trained values and running statistics of a node.
    pub(crate) fn model_values(&self) -> usize {
        self.params.width() + self.buffers.width()
    }

    /// The values that must be averaged to form the model that is scored. A server holds its weights.
    pub(crate) fn values_to_collect(&self, differences: Differences, has_server: bool) -> usize {
        match differences {
            Differences { statistics: true, .. } if has_server => self.buffers.width(),
            Differences { weights, statistics } if !has_server && (weights || statistics) => {
                self.model_values()
            }
            _ => 0,
        }
    }
}
