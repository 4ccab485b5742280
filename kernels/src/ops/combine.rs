//! Linear combinations of two buffers, row by row.

use std::sync::Arc;

use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::{TASK, vectorised};
use crate::launch::{Gpu, Kernel, LANES, Lanes, dispatch, launch, thread};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Result, Rows};

impl Rows {
    /// A copy of one row.
    pub fn row(&self, row: usize) -> Result<Rows> {
        crate::reduce(self, &crate::Reduction::copy(row, &[]))
    }

    /// Sets this buffer to `keep * self + add * other`. If `other` has one row, it serves every row.
    pub fn combine(&mut self, keep: f32, add: f32, other: &Rows) -> Result<()> {
        self.combine_rows(&vec![[keep, add]; self.rows()], other)
    }

    /// Overwrites this buffer with `other`. If `other` has one row, every row becomes that one.
    pub fn copy_from(&mut self, other: &Rows) -> Result<()> {
        self.combine(0.0, 1.0, other)
    }

    /// As [`copy_from`](Self::copy_from), for some rows only.
    pub fn copy_into(&mut self, rows: &[usize], other: &Rows) -> Result<()> {
        let first = rows.iter().copied().min().unwrap_or(0);
        let last = rows.iter().copied().max().unwrap_or(0);
        if last >= self.rows() {
            return Err(Error::mismatch("copy", format!("rows below {}", self.rows()), last));
        }
        let mut factors = vec![[1.0, 0.0]; last + 1 - first];
        rows.iter().for_each(|row| factors[row - first] = [0.0, 1.0]);
        self.combine_from(first, &factors, other)
    }

    /// As [`combine`](Self::combine), with a `[keep, add]` for each row. A term whose factor is 0 is
    /// left out, even if it is not finite.
    pub fn combine_rows(&mut self, factors: &[[f32; 2]], other: &Rows) -> Result<()> {
        let height = self.rows();
        if factors.len() != height || !factors.as_flattened().iter().all(|it| it.is_finite()) {
            let expected = format!("finite factors for {height} rows");
            return Err(Error::mismatch("combine", expected, format!("{factors:?}")));
        }
        self.combine_from(0, factors, other)
    }

    /// Touches only the rows from `first` on that have factors, which must lie inside the buffer.
    fn combine_from(&mut self, first: usize, factors: &[[f32; 2]], other: &Rows) -> Result<()> {
        let is_shared = other.rows() == 1;
        self.check_like("combine", other, if is_shared { 1 } else { self.rows() })?;
        let factors: Arc<[_]> = factors.into();
        let rows = (first..).zip(factors.iter());
        // Rows that all become the same one are then stored once.
        self.discard(rows.filter(|(_, [keep, _])| *keep == 0.0).map(|(row, _)| row));
        let treatment = |row: usize| {
            let factors = factors.get(row.checked_sub(first)?)?;
            (*factors != [1.0, 0.0]).then(|| factors.map(f32::to_bits))
        };
        let reach = |operands: &[&Rows]| Reach::by_row(operands, treatment);
        for_pieces([self], [other], reach, |Piece { stride, .. }, own, other| {
            let other_stride = if is_shared { 0 } else { stride };
            launch(Combine { first, factors: factors.clone(), stride, other_stride }, own, other);
        })
    }
}

struct Combine {
    /// The row that the first factors are for.
    first: usize,
    factors: Arc<[[f32; 2]]>,
    stride: usize,
    other_stride: usize,
}

impl Kernel<1, 1> for Combine {
    fn cpu(&self, [data]: [&mut [f32]; 1], [other]: [&[f32]; 1]) {
        let data = &mut data[self.first * self.stride..][..self.factors.len() * self.stride];
        let other = &other[self.first * self.other_stride..];
        let rows = data.par_chunks_mut(self.stride).enumerate().with_min_len(TASK / self.stride);
        rows.filter(|&(row, _)| self.factors[row] != [1.0, 0.0]).for_each(|(row, data)| {
            let [keep, add] = self.factors[row];
            let other = &other[row * self.other_stride..];
            data.par_chunks_mut(TASK).zip(other.par_chunks(TASK)).for_each(|(data, other)| {
                vectorised!({
                    for (value, other) in data.iter_mut().zip(other) {
                        let kept = if keep == 0.0 { 0.0 } else { keep * *value };
                        *value = if add == 0.0 { kept } else { kept + add * other };
                    }
                });
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], [other]: [BufferArg; 1]) {
        let rows = self.factors.len();
        let vectors = self.stride / LANES;
        let factors = gpu.upload(self.factors.as_flattened());
        let other_vectors = self.other_stride / LANES;
        // SAFETY: the kernel stays below `first + rows` and `vectors`, and `other` has a row for each or one.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(rows * vectors),
                combine_kernel(data, other, factors, self.first, rows, vectors, other_vectors)
            )
        }
    }
}

#[cube(launch_unchecked)]
fn combine_kernel(
    data: &mut [Lanes],
    other: &[Lanes],
    factors: &[f32],
    first: usize,
    rows: usize,
    vectors: usize,
    other_vectors: usize,
) {
    let at = first * vectors + thread();
    let row = at / vectors;
    if row < first + rows {
        let keep = factors[2 * (row - first)];
        let add = factors[2 * (row - first) + 1];
        let mut value = Lanes::new(0.0f32);
        if keep != 0.0f32 {
            value = Lanes::new(keep) * data[at];
        }
        if add != 0.0f32 {
            value += Lanes::new(add) * other[row * other_vectors + at % vectors];
        }
        data[at] = value;
    }
}
