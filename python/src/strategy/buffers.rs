//! The buffers that Python has handles to: those of the fleet, and those that it has made.

use std::borrow::Cow;
use std::collections::HashMap;
use std::mem::replace;
use std::ops::Range;

use manynode::{Error, Exchange, Fleet, Result, Rows};

/// The number of a handle within its session. None is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Slot(u64);

/// What a handle stands for.
pub(super) enum Place {
    Params,
    Gradients,
    State(String),
    Own(Rows),
    /// Some columns of a buffer that is itself whole.
    Columns {
        of: Slot,
        columns: Range<usize>,
    },
}

pub(super) struct Buffers<'a> {
    pub(super) fleet: &'a mut Fleet,
    places: HashMap<Slot, Place>,
    last: Slot,
    /// The exchange that has left all nodes with the same weights, unless they have been written since.
    pub(super) synchronised_by: Option<Exchange>,
    pub(super) has_averaged_statistics: bool,
}

impl<'a> Buffers<'a> {
    pub(super) fn new(fleet: &'a mut Fleet) -> Self {
        Self {
            fleet,
            places: HashMap::new(),
            last: Slot::default(),
            synchronised_by: None,
            has_averaged_statistics: false,
        }
    }

    pub(super) fn add(&mut self, place: Place) -> Slot {
        self.last.0 += 1;
        self.places.insert(self.last, place);
        self.last
    }

    pub(super) fn release(&mut self, slot: Slot) {
        self.places.remove(&slot);
    }

    pub(super) fn shape_at(&self, place: &Place) -> Result<(usize, usize)> {
        let whole = self.whole_at(place)?;
        match place {
            Place::Columns { columns, .. } => Ok((whole.rows(), columns.len())),
            _ => Ok((whole.rows(), whole.width())),
        }
    }

    /// These columns of what `slot` stands for.
    pub(super) fn columns_of(&self, slot: Slot, columns: Range<usize>) -> Result<Place> {
        let place = self.place(slot)?;
        let (_, width) = self.shape_at(place)?;
        if columns.is_empty() || columns.end > width {
            return Err(Error::Contract(format!("rows of {width} have no columns {columns:?}")));
        }
        let (of, first) = match place {
            Place::Columns { of, columns } => (*of, columns.start),
            _ => (slot, 0),
        };
        Ok(Place::Columns { of, columns: first + columns.start..first + columns.end })
    }

    pub(super) fn read(&self, slot: Slot) -> Result<Cow<'_, Rows>> {
        let place = self.place(slot)?;
        let whole = self.whole_at(place)?;
        Ok(match place {
            Place::Columns { columns, .. } => Cow::Owned(whole.columns(columns.clone())?),
            _ => Cow::Borrowed(whole),
        })
    }

    /// Lets `work` change a buffer while it uses the others.
    pub(super) fn change<T>(
        &mut self,
        slot: Slot,
        work: impl FnOnce(&mut Rows, &mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Place::Columns { of, columns } = self.place(slot)? {
            let (of, first) = (*of, columns.start);
            let mut part = self.read(slot)?.into_owned();
            let result = work(&mut part, self)?;
            self.whole_mut(of)?.set_columns(first, &part)?;
            return Ok(result);
        }
        let mut rows = replace(self.whole_mut(slot)?, Rows::without_values(1, 0)?);
        let result = work(&mut rows, self);
        *self.whole_mut(slot)? = rows;
        result
    }

    /// Lets `work` change one buffer and read another, which may be the same.
    pub(super) fn change_with(
        &mut self,
        slot: Slot,
        other: Slot,
        work: impl FnOnce(&mut Rows, &Rows) -> Result<()>,
    ) -> Result<()> {
        if self.overlap(slot, other) {
            let other = self.read(other)?.into_owned();
            return self.change(slot, |rows, _| work(rows, &other));
        }
        self.change(slot, |rows, buffers| work(rows, &*buffers.read(other)?))
    }

    /// Whether the two lie in one buffer.
    pub(super) fn overlap(&self, first: Slot, second: Slot) -> bool {
        let whole = |slot| self.place(slot).and_then(|place| self.whole_at(place)).ok();
        whole(first).zip(whole(second)).is_some_and(|(first, second)| std::ptr::eq(first, second))
    }

    /// Whether the two are the same columns of one buffer.
    pub(super) fn coincide(&self, first: Slot, second: Slot) -> bool {
        let columns = |slot| match self.places.get(&slot) {
            Some(Place::Columns { columns, .. }) => Some(columns),
            _ => None,
        };
        self.overlap(first, second) && columns(first) == columns(second)
    }

    /// Before a buffer of the fleet is replaced or removed, gives the other handles to it what it holds now.
    /// A name in Python does not follow an assignment to another either.
    pub(super) fn leave_to_others(&mut self, slot: Slot) -> Result<()> {
        let mut others: Vec<_> = self.places.keys().copied().collect();
        others.retain(|&other| other != slot && self.coincide(slot, other));
        for other in others {
            let rows = self.read(slot)?.into_owned();
            self.places.insert(other, Place::Own(rows));
        }
        Ok(())
    }

    /// Notes that `exchange` has given all nodes the same of this buffer.
    pub(super) fn note_synchronised(&mut self, slot: Slot, exchange: Exchange) {
        if matches!(self.places.get(&slot), Some(Place::Params)) {
            self.synchronised_by = Some(exchange);
        }
    }

    fn place(&self, slot: Slot) -> Result<&Place> {
        self.places.get(&slot).ok_or_else(gone)
    }

    fn whole_at<'b>(&'b self, place: &'b Place) -> Result<&'b Rows> {
        match place {
            Place::Params => Ok(&self.fleet.params),
            Place::Gradients => Ok(&self.fleet.gradients),
            Place::State(name) => self.fleet.state.get(name),
            Place::Own(rows) => Ok(rows),
            Place::Columns { of, .. } => self.whole_at(self.place(*of)?),
        }
    }

    fn whole_mut(&mut self, slot: Slot) -> Result<&mut Rows> {
        match self.places.get_mut(&slot) {
            Some(Place::Params) => {
                self.synchronised_by = None;
                Ok(&mut self.fleet.params)
            }
            Some(Place::Gradients) => Ok(&mut self.fleet.gradients),
            Some(Place::State(name)) => self.fleet.state.get_mut(name),
            Some(Place::Own(rows)) => Ok(rows),
            Some(Place::Columns { .. }) | None => Err(gone()),
        }
    }
}

fn gone() -> Error {
    Error::Contract("these rows have been freed".into())
}
