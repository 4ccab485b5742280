//! Some columns of a row that lies on the host.

use std::ops::Range;

/// Runs of columns in rising order, which do not overlap.
pub(super) struct Selection(Vec<Range<usize>>);

impl Selection {
    /// The columns that are in any of `runs`.
    pub(super) fn union(mut runs: Vec<Range<usize>>) -> Self {
        runs.sort_by_key(|run| run.start);
        let mut joined: Vec<Range<usize>> = Vec::new();
        for run in runs {
            match joined.last_mut() {
                Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
                _ => joined.push(run),
            }
        }
        Self(joined)
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// These columns of `row`, end to end.
    pub(super) fn of(&self, row: &[f32]) -> Vec<f32> {
        Vec::from_iter(self.0.iter().map(|run| &row[run.clone()])).concat()
    }

    /// A row with `values` in these columns, and zeros in all others.
    pub(super) fn spread(&self, values: &[f32], width: usize) -> Vec<f32> {
        let mut row = vec![0.0; width];
        let mut rest = values;
        for run in &self.0 {
            let (own, later) = rest.split_at(run.len());
            row[run.clone()].copy_from_slice(own);
            rest = later;
        }
        row
    }
}
