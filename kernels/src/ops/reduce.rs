//! Sums, means and broadcasts over rows.

use cubecl::prelude::*;
use rayon::prelude::*;

use super::reduction::{Form, Grid, Plan, Strip, TILE, gather, locate, scatter};
use crate::cpu::{TASK, strips, vectorised};
use crate::launch::{Gpu, Kernel, Lanes, dispatch, launch};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Reduction, Result, Rows};

/// Replaces each group's rows by their reduced value, in place. Other rows stay as they are.
pub fn all_reduce(rows: &mut Rows, reduction: &Reduction) -> Result<()> {
    reduction.check("all-reduce", rows.rows())?;
    let reach = |_: &[&Rows]| reduction.reach_in_place();
    for_pieces([rows], [], reach, |Piece { stride, .. }, rows, []| {
        launch(AllReduce { reduction: reduction.clone(), stride }, rows, []);
    })
}

/// The reduced value of each group, as a buffer with one row for each group.
pub fn reduce(rows: &Rows, reduction: &Reduction) -> Result<Rows> {
    reduction.check("reduce", rows.rows())?;
    let mut results = rows.zeros_like(reduction.groups.len())?;
    let each_result = || (0..reduction.groups.len()).map(|row| vec![row]).collect();
    let reach = |_: &[&Rows]| Reach::new(reduction.sources(), each_result());
    for_pieces([&mut results], [rows], reach, |Piece { stride, .. }, results, rows| {
        launch(Reduce { reduction: reduction.clone(), stride }, results, rows);
    })?;
    Ok(results)
}

impl Rows {
    /// The mean of the rows as one row, in which row `i` counts `weights[i]` times. A row of weight 0 is
    /// left out, even if it is not finite.
    pub fn weighted_mean(&self, weights: &[f64]) -> Result<Rows> {
        let members = (0..self.rows()).filter(|&row| weights.get(row) != Some(&0.0)).collect();
        reduce(self, &Reduction::weighted_mean(&[members], weights))
    }
}

struct AllReduce {
    reduction: Reduction,
    stride: usize,
}

impl Kernel<1, 0> for AllReduce {
    fn cpu(&self, [data]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        strips(data, self.stride).into_par_iter().for_each(|(_, rows)| {
            let mut strip = Strip::new(rows);
            for group in self.reduction.groups.iter() {
                vectorised!({ group.apply(&mut strip, |_, _| ()) });
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], []: [BufferArg; 0]) {
        let Plan { threads, table, grid, form } = self.reduction.plan(gpu, self.stride);
        // SAFETY: the groups were checked against the rows, and `locate` bounds the columns.
        unsafe { dispatch!(gpu, threads, all_reduce_kernel(data, table, grid, form)) }
    }
}

#[cube(launch_unchecked)]
fn all_reduce_kernel(data: &mut [Lanes], table: &[u32], grid: &Grid, #[comptime] form: Form) {
    let place = locate(grid, form);
    let value = gather(&*data, table, grid, &place, form);
    scatter(data, table, grid, &place, value, form);
}

struct Reduce {
    reduction: Reduction,
    stride: usize,
}

impl Kernel<1, 1> for Reduce {
    fn cpu(&self, [results]: [&mut [f32]; 1], [data]: [&[f32]; 1]) {
        self.reduction.groups.par_iter().zip(results.par_chunks_mut(self.stride)).for_each(
            |(group, result)| {
                let task = (TASK / group.sources.len()).next_multiple_of(TILE);
                result.par_chunks_mut(task).enumerate().for_each(|(index, result)| {
                    vectorised!({
                        for (tile, out) in result.chunks_exact_mut(TILE).enumerate() {
                            let start = index * task + tile * TILE;
                            out.copy_from_slice(
                                &group.tile(|row| &data[row * self.stride + start..]),
                            );
                        }
                    });
                });
            },
        );
    }

    fn gpu(&self, gpu: &Gpu, [results]: [BufferArg; 1], [data]: [BufferArg; 1]) {
        let Plan { threads, table, grid, form } = self.reduction.plan(gpu, self.stride);
        // SAFETY: as above, and `results` has a row of this stride for each group.
        unsafe { dispatch!(gpu, threads, reduce_kernel(results, data, table, grid, form)) }
    }
}

#[cube(launch_unchecked)]
fn reduce_kernel(
    results: &mut [Lanes],
    data: &[Lanes],
    table: &[u32],
    grid: &Grid,
    #[comptime] form: Form,
) {
    let place = locate(grid, form);
    let value = gather(data, table, grid, &place, form);
    if place.is_inside && place.member == 0 {
        results[place.group * grid.vectors + place.column] = value;
    }
}
