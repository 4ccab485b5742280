//! The forms in which a buffer keeps its values, and the way into and out of each.

use super::segment::{Move, Segment};
use super::slots::Slots;
use super::tally::Claim;
use crate::Result;

#[derive(Clone, Debug)]
pub(super) enum Values {
    OnDevice(Vec<Segment>),
    Waiting(Slots),
    /// The buffer has only a shape.
    Absent(Claim),
}

impl Values {
    /// It is the same for the rows that are stored once.
    pub(super) fn address(&self, row: usize) -> usize {
        if let Self::Waiting(slots) = self { slots.address(row) } else { row }
    }

    /// Copies the columns that `target` has to it.
    pub(super) fn copy_to(&self, target: &mut Segment, moved: Move) -> Result<()> {
        match self {
            Self::OnDevice(own) => own.iter().for_each(|it| target.copy_from(it, moved)),
            Self::Waiting(slots) => slots.copy_to(target, moved)?,
            Self::Absent(_) => {}
        }
        Ok(())
    }

    /// Overwrites the columns that `source` has.
    pub(super) fn copy_from(&mut self, source: &Segment, moved: Move) -> Result<()> {
        match self {
            Self::OnDevice(own) => own.iter_mut().for_each(|it| it.copy_from(source, moved)),
            Self::Waiting(slots) => slots.copy_from(source, moved)?,
            Self::Absent(_) => {}
        }
        Ok(())
    }
}
