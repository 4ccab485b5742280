//! Taking some rows to their device and back.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;

use burn::tensor::{DType, Tensor, TensorData};

use super::Rows;
use super::segment::Move;
use super::values::Values;
use super::waiting::Waiting;
use crate::hardware::is_cpu;
use crate::{Error, Result};

/// Where the values of [`Rows`] lie. That is the engine's choice, which no strategy sees.
///
/// Every operation also takes rows that [wait](Waiting) off their device, and streams them through it in
/// pieces. What is made from such rows waits too, unless it has only one column.
pub trait Storage: Sized {
    /// Where they wait, if they do.
    fn waiting(&self) -> Option<&Waiting>;

    /// This one row so many times, as rows that wait and are stored once.
    fn repeated(&self, rows: usize, waiting: &Waiting) -> Result<Self>;

    /// Stores each of these rows once with the row before it, if they wait and have the same bits.
    fn share_equal(&mut self, rows: Range<usize>) -> Result<()>;

    /// Some rows, on the device. On the CPU their norms have the bits that they have here.
    fn fetch(&self, rows: Range<usize>) -> Result<Self>;

    /// As [`fetch`](Self::fetch), but rows that wait go on waiting, and nothing of them is copied.
    fn part(&self, rows: Range<usize>) -> Result<Self>;

    /// Overwrites the rows from `first_row` on with `part`. If both wait, nothing is copied.
    fn store(&mut self, first_row: usize, part: &Self) -> Result<()>;

    /// The values of a rectangle, row after row. Those that wait do not pass through the device.
    fn read_rectangle(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>>;

    /// The way back.
    fn write_rectangle(
        &mut self,
        rows: Range<usize>,
        columns: Range<usize>,
        values: Vec<f32>,
    ) -> Result<()>;

    /// Without values: the most floats that the buffers which were made from it, and have another number of
    /// rows, have held at one time. [`Rows::most_columns_held`] counts the rest.
    fn most_other_values_held(&self) -> Option<u64>;
}

impl Storage for Rows {
    fn waiting(&self) -> Option<&Waiting> {
        if let Values::Waiting(slots) = &self.values { Some(&slots.waiting) } else { None }
    }

    fn repeated(&self, rows: usize, waiting: &Waiting) -> Result<Self> {
        if self.rows != 1 {
            return Err(Error::mismatch("repeat", "one row", self.rows));
        }
        let row = waiting.admit(self)?;
        let mut repeated = row.zeros_like(rows)?;
        (0..rows).try_for_each(|place| repeated.store(place, &row)).map(|()| repeated)
    }

    fn share_equal(&mut self, rows: Range<usize>) -> Result<()> {
        let Values::Waiting(slots) = &mut self.values else { return Ok(()) };
        for row in rows.start.max(1)..rows.end.min(self.rows) {
            if slots.are_equal([row - 1, row])? {
                slots.share(row - 1, row);
            }
        }
        Ok(())
    }

    fn fetch(&self, rows: Range<usize>) -> Result<Self> {
        self.check_rows("fetch", &rows)?;
        let mut fetched = match &self.values {
            Values::Absent(_) => return self.zeros_like(rows.len()),
            Values::OnDevice(_) if rows.len() == self.rows => return Ok(self.clone()),
            Values::OnDevice(own) if is_cpu(&self.device) => {
                let segments = own.iter().map(|it| it.reusable_copy(rows.clone())).collect();
                let fetched = self.holding(rows.len(), self.width, Values::OnDevice(segments))?;
                return Ok(Self { peers: self.peers, ..fetched });
            }
            _ => Self::zeros(rows.len(), self.width, &self.device)?,
        };
        let moved = Move { from: rows.start, to: 0, rows: rows.len() };
        fetched.segments_mut().iter_mut().try_for_each(|it| self.values.copy_to(it, moved))?;
        Ok(Self { peers: self.peers, ..fetched })
    }

    fn part(&self, rows: Range<usize>) -> Result<Self> {
        self.check_rows("take a part", &rows)?;
        let Values::Waiting(slots) = &self.values else { return self.fetch(rows) };
        let values = Values::Waiting(slots.part(rows.clone()));
        Ok(Self { peers: self.peers, ..self.holding(rows.len(), self.width, values)? })
    }

    fn store(&mut self, first_row: usize, part: &Self) -> Result<()> {
        let moved = Move { from: 0, to: first_row, rows: part.rows };
        self.check_like("store", part, part.rows)?;
        self.check_rows("store", &moved.targets())?;
        // A row that is shared would otherwise be copied before it is overwritten.
        self.discard(moved.targets());
        match (&mut self.values, &part.values) {
            (Values::Waiting(own), Values::Waiting(slots)) => {
                own.of_rows[moved.targets()].clone_from_slice(&slots.of_rows);
                Ok(())
            }
            (Values::OnDevice(own), values) => {
                own.iter_mut().try_for_each(|segment| values.copy_to(segment, moved))
            }
            (own, _) => part.segments().iter().try_for_each(|it| own.copy_from(it, moved)),
        }
    }

    fn read_rectangle(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>> {
        let Values::Waiting(slots) = &self.values else {
            return self.view(rows, columns)?.try_into_vec_as().map_err(Error::execution);
        };
        self.check_inside("read", &rows, &columns)?;
        let mut values = vec![0.0; rows.len() * columns.len()];
        let mut runs = rows.zip(values.chunks_mut(columns.len()));
        runs.try_for_each(|(row, run)| slots.read(row, columns.start, run)).map(|()| values)
    }

    fn write_rectangle(
        &mut self,
        rows: Range<usize>,
        columns: Range<usize>,
        values: Vec<f32>,
    ) -> Result<()> {
        self.check_inside("write", &rows, &columns)?;
        if values.len() != rows.len() * columns.len() {
            return Err(Error::mismatch("write", rows.len() * columns.len(), values.len()));
        }
        if let Values::Waiting(slots) = &mut self.values {
            let mut runs = rows.zip(values.chunks(columns.len()));
            return runs.try_for_each(|(row, run)| slots.write(row, columns.start, run));
        }
        let data = TensorData::new(values, [rows.len(), columns.len()]);
        self.assign(rows.start, columns.start, Tensor::from_data(data, (&self.device, DType::F32)))
    }

    fn most_other_values_held(&self) -> Option<u64> {
        let Values::Absent(claim) = &self.values else { return None };
        Some(claim.most_other_values())
    }
}

impl Rows {
    /// The sets of rows that are stored once, in the order of their first rows.
    pub(crate) fn identical_rows(&self) -> Vec<Vec<usize>> {
        sets_by(self.rows, |row| Some(self.values.address(row)))
    }

    /// Says that these rows are about to be overwritten, so that those which wait need no room meanwhile.
    pub(crate) fn discard(&mut self, rows: impl IntoIterator<Item = usize>) {
        if let Values::Waiting(slots) = &mut self.values {
            rows.into_iter().for_each(|row| slots.of_rows[row] = None);
        }
    }

    fn check_rows(&self, operation: &'static str, rows: &Range<usize>) -> Result<()> {
        if rows.is_empty() || rows.end > self.rows {
            let expected = format!("some of {} rows", self.rows);
            return Err(Error::mismatch(operation, expected, format!("{rows:?}")));
        }
        Ok(())
    }
}

/// The rows that have the same key, in the order of their first rows. Those without one are in no set.
pub(super) fn sets_by<K: Hash + Eq>(
    rows: usize,
    key_of: impl Fn(usize) -> Option<K>,
) -> Vec<Vec<usize>> {
    let mut sets = HashMap::<K, Vec<usize>>::new();
    for row in 0..rows {
        if let Some(key) = key_of(row) {
            sets.entry(key).or_default().push(row);
        }
    }
    let mut sets = Vec::from_iter(sets.into_values());
    sets.sort_unstable();
    sets
}
