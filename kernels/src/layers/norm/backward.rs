use cubecl::ir::ElemType;
use cubecl::prelude::*;
use pulp::Simd;

use super::{Form, Statistics, centred, row_statistics};
use crate::cpu::line::{Lines, for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Gpu, Kernel, Lanes, THREADS};
use crate::matrices::Grid;
use crate::ops::dropout::{DeviceMasks, Masks};
use crate::team::Teams;

/// Computes the gradient of the stream, and from it that of the branch. It also leaves each row's
/// statistics, which the gradient of the gain needs.
///
/// With `g` the upstream gradient times the gain and `x` the standardised row, the gradient is
/// `scale · (g - mean(g) - x · mean(g · x))`. RMSNorm has no `mean(g)`.
pub(super) struct Backward {
    pub(super) form: Form,
    pub(super) gains: Grid,
    pub(super) masks: Masks,
    /// Whether the stream's gradient already holds what came from later layers.
    pub(super) add: bool,
    pub(super) has_branch: bool,
}

impl Backward {
    #[inline(always)]
    fn of_row<S: Simd>(
        &self,
        lines: Lines<S>,
        gradient: &mut [f32],
        upstream: &[f32],
        row: &[f32],
        gains: &[f32],
    ) -> Statistics {
        let width = row.len() as f32;
        let mean = self.form.mean(lines, row);
        let [mut squares, mut sums, mut dots] = [lines.splat(0.0); 3];
        for_lines!(at in row.len() => {
            let centred = centred(lines, &row[at], mean);
            let gained = lines.read(&upstream[at]) * lines.read(&gains[at]);
            squares = centred.mul_add(centred, squares);
            sums = sums + gained;
            dots = gained.mul_add(centred, dots);
        });
        let scale = self.form.scale(squares);
        let shift = lines.splat(if self.form.is_centred { sums.sum() / width } else { 0.0 });
        let along = lines.splat(dots.sum() * scale * scale / width);
        for_lines!(at in row.len() => {
            let gained = lines.read(&upstream[at]) * lines.read(&gains[at]);
            let own = lines.splat(scale) * (gained - shift - centred(lines, &row[at], mean) * along);
            let total = if self.add { lines.read(&gradient[at]) + own } else { own };
            total.write(&mut gradient[at]);
        });
        Statistics { mean, scale }
    }
}

impl Kernel<3, 3> for Backward {
    fn cpu(
        &self,
        [of_branch, of_stream, statistics]: [&mut [f32]; 3],
        [upstream, stream, gains]: [&[f32]; 3],
    ) {
        let grid = self.form.grid;
        let statistics = statistics.as_chunks_mut().0;
        with_lines!(|lines| {
            for node in 0..grid.nodes {
                let gains = &gains[self.gains.row(node, 0)];
                for row in 0..grid.rows {
                    let at = grid.row(node, row);
                    let gradient = &mut of_stream[at.clone()];
                    let Statistics { mean, scale } = self.of_row(
                        lines,
                        gradient,
                        &upstream[at.clone()],
                        &stream[at.clone()],
                        gains,
                    );
                    statistics[node * grid.rows + row] = [mean, scale];
                    if self.has_branch {
                        let masked = &mut of_branch[at.clone()];
                        masked.copy_from_slice(gradient);
                        self.masks.apply_on_host(at.start, masked);
                    }
                }
            }
        });
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [of_branch, of_stream, statistics]: [BufferArg; 3],
        [upstream, stream, gains]: [BufferArg; 3],
    ) {
        let teams = self.form.teams();
        let (count, dim) = teams.threads(gpu);
        let [branch_type, _, _, upstream_type] = gpu.types();
        // SAFETY: the kernel stays inside both grids, writes two statistics for each row, and
        // touches the branch's gradient only if there is one.
        unsafe {
            norm_gradient_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                vector_size(self.gains.sizes()),
                of_branch,
                of_stream,
                statistics,
                upstream,
                stream,
                gains,
                self.form.grid.arg(),
                self.gains.arg(),
                teams.arg(),
                self.masks.arg(0),
                self.form.eps,
                u32::from(self.add),
                self.form.is_centred,
                self.has_branch,
                [branch_type, upstream_type],
            );
        }
    }
}

#[cube(launch_unchecked)]
fn norm_gradient_kernel<B: Float, U: Float, N: Size>(
    of_branch: &mut [Vector<B, N>],
    of_stream: &mut [Vector<f32, N>],
    saved_statistics: &mut [f32],
    upstream: &[Vector<U, N>],
    stream: &[Vector<f32, N>],
    gains: &[Vector<f32, N>],
    grid: &Grid,
    gain_grid: &Grid,
    teams: &Teams,
    masks: &DeviceMasks,
    eps: f32,
    add: u32,
    #[comptime] is_centred: bool,
    #[comptime] has_branch: bool,
    #[define(B, U)] _types: [ElemType; 2],
) {
    let start = teams.row() * grid.columns;
    let columns = teams.columns(grid.columns);
    let gain_start = gain_grid.row_start(teams.row() / grid.rows, 0usize);
    let mut shared = Shared::<[f32]>::new_slice(THREADS);
    let statistics = row_statistics(stream, grid.columns, eps, teams, &mut shared, is_centred);
    if teams.first_column() == 0 && columns > 0 {
        saved_statistics[2 * teams.row()] = statistics.mean;
        saved_statistics[2 * teams.row() + 1] = statistics.scale;
    }
    let mean = Lanes::new(statistics.mean);
    let scale = Lanes::new(statistics.scale);

    let mut sum = Lanes::new(0.0f32);
    let mut dot = Lanes::new(0.0f32);
    for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
        let gain = load(gains, gain_start, column, columns);
        let gained = load(upstream, start, column, columns) * gain;
        sum += gained;
        dot += gained * (load(stream, start, column, columns) - mean) * scale;
    }
    let along = teams.sum(dot.vector_sum(), &mut shared) / grid.columns as f32;
    let mut shift = 0.0f32;
    if is_centred {
        shift = teams.sum(sum.vector_sum(), &mut shared) / grid.columns as f32;
    }

    let mask = masks.of_run(start);
    for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
        let gain = load(gains, gain_start, column, columns);
        let gained = load(upstream, start, column, columns) * gain;
        let standard = (load(stream, start, column, columns) - mean) * scale;
        let mut gradient = scale * (gained - Lanes::new(shift) - standard * Lanes::new(along));
        if add != 0 {
            gradient += load(&*of_stream, start, column, columns);
        }
        store(of_stream, start, column, columns, gradient);
        if has_branch {
            store(of_branch, start, column, columns, masks.apply(&mask, column, gradient));
        }
    }
}
