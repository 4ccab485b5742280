//! How threads write their sums, where no copy engine does.

use cubecl::prelude::*;

use super::jobs::Job;
use super::{Finish, Multiply};
use crate::lanes::{load, store};
use crate::launch::{LANES, Lanes};
use crate::matrices::Grid;
use crate::ops::activation::values_and_slopes;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Results {
    grid: Grid,
    /// It has no columns if there is no bias.
    bias: Grid,
    /// One to add to what is there, and zero to overwrite it.
    add: u32,
    #[cube(comptime)]
    finish: Finish,
}

/// A place in a job's tile.
#[derive(CubeType)]
pub(super) struct InTile {
    pub(super) row: usize,
    pub(super) column: usize,
}

impl Multiply {
    pub(super) fn results(&self) -> ResultsLaunch {
        let bias = self.bias.unwrap_or(Grid::dense(0, 0, 0)).arg();
        ResultsLaunch::new(self.out.arg(), bias, self.add.into(), self.finish)
    }
}

#[cube]
impl Results {
    /// Writes four sums at a place, unless they lie past an edge.
    pub(super) fn write<O: Float>(
        &self,
        out: &mut [Vector<O, Const<LANES>>],
        slopes: &mut [Vector<O, Const<LANES>>],
        bias: &[Lanes],
        job: &Job,
        in_tile: InTile,
        sums: Lanes,
    ) {
        let row = job.top + in_tile.row;
        let column = job.first_column + in_tile.column;
        let columns = select(row < job.end_row, self.grid.columns, 0usize);
        let start = self.grid.row_start(job.matrix, row);
        let mut values = sums;
        if self.bias.columns > 0 {
            values += load(bias, self.bias.row_start(job.node, 0usize), column, self.bias.columns);
        }
        if comptime!(self.finish == Finish::TimesSlopes) {
            values *= load(&*slopes, start, column, columns);
        } else if comptime!(self.finish != Finish::Nothing) {
            let (results, own_slopes) =
                values_and_slopes(values, comptime!(self.finish.function().unwrap()));
            store(slopes, start, column, columns, own_slopes);
            values = results;
        } else if self.add != 0 {
            values += load(&*out, start, column, columns);
        }
        store(out, start, column, columns, values);
    }
}
