//! Counts the memory that buffers without values would take.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The columns of the buffers that have so many rows.
#[derive(Debug)]
struct Tally {
    rows: usize,
    held: AtomicUsize,
    peak: AtomicUsize,
}

/// One buffer's part in a tally, for as long as it lives. A clone counts too, since a write would copy it.
#[derive(Debug)]
pub(crate) struct Claim {
    tally: Arc<Tally>,
    columns: usize,
}

impl Claim {
    /// Starts a tally of the buffers with as many rows as this one.
    pub(crate) fn first(rows: usize, width: usize) -> Self {
        let tally = Tally { rows, held: width.into(), peak: width.into() };
        Self { tally: Arc::new(tally), columns: width }
    }

    /// That of another buffer in the same tally.
    pub(crate) fn another(&self, rows: usize, width: usize) -> Self {
        let columns = if rows == self.tally.rows { width } else { 0 };
        let held = self.tally.held.fetch_add(columns, Relaxed) + columns;
        self.tally.peak.fetch_max(held, Relaxed);
        Self { tally: self.tally.clone(), columns }
    }

    pub(crate) fn peak(&self) -> usize {
        self.tally.peak.load(Relaxed)
    }
}

impl Clone for Claim {
    fn clone(&self) -> Self {
        self.another(self.tally.rows, self.columns)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.tally.held.fetch_sub(self.columns, Relaxed);
    }
}
