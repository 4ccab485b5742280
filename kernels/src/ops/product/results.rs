//! How threads write their sums, where no copy engine does.

use cubecl::prelude::*;

use super::Multiply;
use super::jobs::Job;
use crate::lanes::{load, store};
use crate::launch::{LANES, Lanes};
use crate::matrices::Grid;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Results {
    grid: Grid,
    /// It has no columns if there is no bias.
    bias: Grid,
    /// One to add to what is there, and zero to overwrite it.
    add: u32,
}

impl Multiply {
    pub(super) fn results(&self) -> ResultsLaunch {
        let bias = self.bias.unwrap_or(Grid::dense(0, 0, 0)).arg();
        ResultsLaunch::new(self.out.arg(), bias, self.add.into())
    }
}

#[cube]
impl Results {
    /// Writes four sums at a row and a column of the job's tile, unless they lie past an edge.
    pub(super) fn write<O: Float>(
        &self,
        out: &mut [Vector<O, Const<LANES>>],
        bias: &[Lanes],
        job: &Job,
        row_in_tile: usize,
        column_in_tile: usize,
        sums: Lanes,
    ) {
        let row = job.top + row_in_tile;
        let column = job.first_column + column_in_tile;
        let columns = select(row < job.end_row, self.grid.columns, 0usize);
        let start = self.grid.row_start(job.matrix, row);
        let mut values = sums;
        if self.bias.columns > 0 {
            values += load(bias, self.bias.row_start(job.node, 0usize), column, self.bias.columns);
        }
        if self.add != 0 {
            values += load(&*out, start, column, columns);
        }
        store(out, start, column, columns, values);
    }
}
