//! The forms in which a buffer keeps its values, and the way into and out of each.

use super::segment::{Move, Segment};
use super::slots::Slots;
use super::tally::Claim;
use super::waiting::Waiting;
use crate::Result;

#[derive(Clone, Debug)]
pub(super) enum Values {
    OnDevice(Vec<Segment>),
    Waiting(Slots),
    /// Rows that wait and are all the same. That one row stays on the device until one of them is written.
    Repeated {
        row: Vec<Segment>,
        waiting: Waiting,
    },
    /// The buffer has only a shape.
    Absent(Claim),
}

impl Values {
    pub(super) fn waiting(&self) -> Option<&Waiting> {
        match self {
            Self::Waiting(Slots { waiting, .. }) | Self::Repeated { waiting, .. } => Some(waiting),
            Self::OnDevice(_) | Self::Absent(_) => None,
        }
    }

    /// It is the same for the rows that are stored once.
    pub(super) fn address(&self, row: usize) -> usize {
        match self {
            Self::OnDevice(_) | Self::Absent(_) => row,
            Self::Waiting(slots) => slots.address(row),
            Self::Repeated { .. } => 0,
        }
    }

    /// Copies the columns that `target` has to it.
    pub(super) fn copy_to(&self, target: &mut Segment, moved: Move) -> Result<()> {
        match self {
            Self::OnDevice(segments) => segments.iter().for_each(|it| target.copy_from(it, moved)),
            Self::Waiting(slots) => slots.copy_to(target, moved)?,
            Self::Repeated { row, .. } => {
                for to in moved.targets() {
                    row.iter().for_each(|it| target.copy_from(it, Move { from: 0, to, rows: 1 }));
                }
            }
            Self::Absent(_) => {}
        }
        Ok(())
    }
}

/// The values of a buffer that is about to be written.
pub(super) enum Writable<'a> {
    /// Without values there are no segments.
    OnDevice(&'a mut [Segment]),
    Waiting(&'a mut Slots),
}

impl Writable<'_> {
    /// Overwrites the columns that `source` has.
    pub(super) fn copy_from(&mut self, source: &Segment, moved: Move) -> Result<()> {
        match self {
            Self::OnDevice(own) => own.iter_mut().for_each(|it| it.copy_from(source, moved)),
            Self::Waiting(slots) => slots.copy_from(source, moved)?,
        }
        Ok(())
    }
}
