//! How the CPU reduces many rows, or some positions of any rows: a run of places at a time.
//!
//! Results go to lines that were read a moment ago, which needs no memory. So that the memory does not idle
//! meanwhile, those of one run are written while the next is read. Writes that pass the cache by are no
//! faster on Zen 5, and several times slower on Zen 3.

use std::cell::Cell;

use super::Group;
use crate::cpu::prefetch_at;

/// The rows that are read at a time. As many are written.
const AT_ONCE: usize = 4;
/// The places that are asked for before they are read.
const LEAD: usize = 64;

/// A row may be read and written in the same loop.
type Row<'a> = &'a [Cell<f32>];

/// Some columns of all rows, which one thread reduces group by group.
pub(in crate::ops) struct Strip<'a> {
    pub(super) rows: Vec<Row<'a>>,
    /// Those of the latest group. They are kept for their memory.
    sources: Vec<Source<'a>>,
    targets: Vec<Row<'a>>,
}

impl<'a> Strip<'a> {
    pub(in crate::ops) fn new(rows: Vec<&'a mut [f32]>) -> Self {
        let rows = rows.into_iter().map(|row| Cell::from_mut(row).as_slice_of_cells()).collect();
        Self { rows, sources: Vec::new(), targets: Vec::new() }
    }
}

#[derive(Clone, Copy)]
struct Source<'a> {
    row: Row<'a>,
    weight: f32,
}

/// The columns at which the places of a run start.
#[derive(Clone, Copy)]
struct Run<const RUN: usize> {
    columns: [usize; RUN],
    len: usize,
}

impl Group {
    /// Reduces `places` of `WIDTH` columns each, `RUN` at a time. `finish` may change the results of a run,
    /// given the number of its first place. The group must not be sparse.
    #[inline(always)]
    pub(in crate::ops) fn apply_in_runs<const WIDTH: usize, const RUN: usize>(
        &self,
        Strip { rows, sources, targets }: &mut Strip,
        places: usize,
        column_of: impl Fn(usize) -> usize,
        mut finish: impl FnMut(usize, &mut [[f32; WIDTH]]),
    ) {
        sources.clear();
        sources.extend(self.sources.iter().map(|&(row, weight)| Source { row: rows[row], weight }));
        targets.clear();
        targets.extend(self.targets.iter().map(|&row| rows[row]));
        let end_of_turns = sources.len().next_multiple_of(AT_ONCE);
        let run_at = |first: usize| {
            let mut run = Run { columns: [0; RUN], len: places.saturating_sub(first).min(RUN) };
            (0..run.len).for_each(|place| run.columns[place] = column_of(first + place));
            run
        };
        let mut to_write = run_at(places);
        let mut to_read = run_at(0);
        let mut results = [[0.0; WIDTH]; RUN];
        for first in (0..places + RUN).step_by(RUN) {
            let next = run_at(first + RUN);
            let mut sums = [[0.0; WIDTH]; RUN];
            for index in (0..sources.len().max(targets.len())).step_by(AT_ONCE) {
                let later = index + LEAD / RUN;
                let is_last = later >= end_of_turns;
                let turn = Turn {
                    sources: few_from(sources, index),
                    to_read: &to_read,
                    targets: few_from(targets, index),
                    to_write: &to_write,
                    later_sources: few_from(
                        sources,
                        if is_last { later - end_of_turns } else { later },
                    ),
                    to_read_later: if is_last { &next } else { &to_read },
                };
                turn.take(&mut sums, &results);
            }
            sums.as_flattened_mut().iter_mut().for_each(|sum| *sum /= self.divisor);
            finish(first, &mut sums[..to_read.len]);
            results = sums;
            to_write = to_read;
            to_read = next;
        }
    }
}

#[inline(always)]
fn few_from<T>(all: &[T], first: usize) -> &[T] {
    &all[first.min(all.len())..(first + AT_ONCE).min(all.len())]
}

/// A visit to a few rows.
#[derive(Clone, Copy)]
struct Turn<'a, const RUN: usize> {
    sources: &'a [Source<'a>],
    to_read: &'a Run<RUN>,
    targets: &'a [Row<'a>],
    to_write: &'a Run<RUN>,
    /// Those of a turn that is soon to come.
    later_sources: &'a [Source<'a>],
    to_read_later: &'a Run<RUN>,
}

impl<const RUN: usize> Turn<'_, RUN> {
    #[inline(always)]
    fn take<const WIDTH: usize>(
        self,
        sums: &mut [[f32; WIDTH]; RUN],
        results: &[[f32; WIDTH]; RUN],
    ) {
        let whole = (
            self.sources.first_chunk(),
            self.targets.first_chunk(),
            self.later_sources.first_chunk(),
        );
        if let (Some(&sources), Some(&targets), Some(&later_sources)) = whole {
            // A known number of rows stays in registers.
            let [sources, later_sources]: [[Source; AT_ONCE]; 2] = [sources, later_sources];
            let targets: [Row; AT_ONCE] = targets;
            let turn = Turn {
                sources: &sources,
                targets: &targets,
                later_sources: &later_sources,
                ..self
            };
            turn.visit(sums, results);
        } else {
            self.visit(sums, results);
        }
    }

    #[inline(always)]
    fn visit<const WIDTH: usize>(
        self,
        sums: &mut [[f32; WIDTH]; RUN],
        results: &[[f32; WIDTH]; RUN],
    ) {
        for place in 0..RUN {
            for Source { row, .. } in self.later_sources {
                prefetch_at(row.as_ptr().wrapping_add(self.to_read_later.columns[place]).cast());
            }
            if place < self.to_read.len {
                let column = self.to_read.columns[place];
                let mut sum = sums[place];
                for Source { row, weight } in self.sources {
                    let values = place_at::<WIDTH>(row, column).get();
                    (0..WIDTH).for_each(|lane| sum[lane] += weight * values[lane]);
                }
                sums[place] = sum;
            }
            if place < self.to_write.len {
                let column = self.to_write.columns[place];
                let result = results[place];
                for row in self.targets {
                    place_at(row, column).set(result);
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn place_at<const WIDTH: usize>(row: Row<'_>, column: usize) -> &Cell<[f32; WIDTH]> {
    // SAFETY: cells in a row have the layout of one cell with all their values.
    unsafe { &*row[column..column + WIDTH].as_ptr().cast() }
}
