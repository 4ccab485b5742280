use cubecl::ir::ElemType;
use cubecl::prelude::*;
use pulp::Simd;

use super::{Form, centred, row_statistics};
use crate::cpu::line::{Lines, for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Gpu, Kernel, Lanes, THREADS};
use crate::matrices::Grid;
use crate::ops::dropout::{DeviceMasks, Masks};
use crate::team::Teams;

/// Adds the masked branch to the stream, if there is one, and takes the norm of the sum.
pub(super) struct Forward {
    pub(super) form: Form,
    pub(super) gains: Grid,
    /// Without columns if there are none.
    pub(super) biases: Grid,
    pub(super) masks: Masks,
    pub(super) has_branch: bool,
}

impl Forward {
    /// For the row that starts at value number `start`.
    #[inline(always)]
    fn add_branch<S: Simd>(
        &self,
        lines: Lines<S>,
        sums: &mut [f32],
        stream: &[f32],
        branch: &[f32],
        start: usize,
    ) {
        if self.masks.nodes() > 0 {
            sums.copy_from_slice(branch);
            self.masks.apply_on_host(start, sums);
            return sums.iter_mut().zip(stream).for_each(|(sum, value)| *sum += value);
        }
        for_lines!(at in sums.len() => {
            (lines.read(&branch[at]) + lines.read(&stream[at])).write(&mut sums[at]);
        });
    }

    #[inline(always)]
    fn normalise<S: Simd>(
        &self,
        lines: Lines<S>,
        out: &mut [f32],
        row: &[f32],
        gains: &[f32],
        biases: &[f32],
    ) {
        let mean = self.form.mean(lines, row);
        let mut squares = lines.splat(0.0);
        for_lines!(at in row.len() => {
            let centred = centred(lines, &row[at], mean);
            squares = centred.mul_add(centred, squares);
        });
        let scale = lines.splat(self.form.scale(squares));
        for_lines!(at in row.len() => {
            let gained = centred(lines, &row[at], mean) * scale * lines.read(&gains[at]);
            let result = if biases.is_empty() { gained } else { gained + lines.read(&biases[at]) };
            result.write(&mut out[at]);
        });
    }
}

impl Kernel<2, 4> for Forward {
    fn cpu(&self, [normed, sums]: [&mut [f32]; 2], [branch, stream, gains, biases]: [&[f32]; 4]) {
        let grid = self.form.grid;
        with_lines!(|lines| {
            for node in 0..grid.nodes {
                let gains = &gains[self.gains.row(node, 0)];
                let biases = &biases[self.biases.row(node, 0)];
                for row in 0..grid.rows {
                    let row = grid.row(node, row);
                    let mut values = &stream[row.clone()];
                    if self.has_branch {
                        let sums = &mut sums[row.clone()];
                        self.add_branch(lines, sums, values, &branch[row.clone()], row.start);
                        values = sums;
                    }
                    self.normalise(lines, &mut normed[row], values, gains, biases);
                }
            }
        });
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [normed, sums]: [BufferArg; 2],
        [branch, stream, gains, biases]: [BufferArg; 4],
    ) {
        let teams = self.form.teams();
        let (count, dim) = teams.threads(gpu);
        let [normed_type, _, branch_type] = gpu.types();
        // SAFETY: the kernel stays inside the three grids, and touches the branch and the sums
        // only if there is a branch.
        unsafe {
            norm_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                vector_size([self.gains.sizes(), self.biases.sizes()].concat()),
                normed,
                sums,
                branch,
                stream,
                gains,
                biases,
                self.form.grid.arg(),
                self.gains.arg(),
                self.biases.arg(),
                teams.arg(),
                self.masks.arg(0),
                self.form.eps,
                self.form.is_centred,
                self.has_branch,
                [normed_type, branch_type],
            );
        }
    }
}

#[cube(launch_unchecked)]
fn norm_kernel<O: Float, B: Float, N: Size>(
    normed: &mut [Vector<O, N>],
    sums: &mut [Vector<f32, N>],
    branch: &[Vector<B, N>],
    stream: &[Vector<f32, N>],
    gains: &[Vector<f32, N>],
    biases: &[Vector<f32, N>],
    grid: &Grid,
    gain_grid: &Grid,
    bias_grid: &Grid,
    teams: &Teams,
    masks: &DeviceMasks,
    eps: f32,
    #[comptime] is_centred: bool,
    #[comptime] has_branch: bool,
    #[define(O, B)] _types: [ElemType; 2],
) {
    let node = teams.row() / grid.rows;
    let start = teams.row() * grid.columns;
    let columns = teams.columns(grid.columns);
    if has_branch {
        let mask = masks.of_run(start);
        for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
            let added = masks.apply(&mask, column, load(branch, start, column, columns));
            store(sums, start, column, columns, load(stream, start, column, columns) + added);
        }
    }
    // Each thread reads back only the sums that it wrote itself.
    let mut shared = Shared::<[f32]>::new_slice(THREADS);
    let statistics = if has_branch {
        row_statistics(&*sums, start, columns, grid.columns, eps, teams, &mut shared, is_centred)
    } else {
        row_statistics(stream, start, columns, grid.columns, eps, teams, &mut shared, is_centred)
    };
    for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
        let values = if has_branch {
            load(&*sums, start, column, columns)
        } else {
            load(stream, start, column, columns)
        };
        let standard = (values - Lanes::new(statistics.mean)) * Lanes::new(statistics.scale);
        let gain = load(gains, gain_grid.row_start(node, 0usize), column, columns);
        let bias = load(biases, bias_grid.row_start(node, 0usize), column, bias_grid.columns);
        store(normed, start, column, columns, standard * gain + bias);
    }
}
