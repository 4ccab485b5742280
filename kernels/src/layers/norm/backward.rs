use burn::tensor::DType;
use cubecl::ir::ElemType;
use cubecl::prelude::*;
use pulp::Simd;

use super::{Form, centred, row_statistics};
use crate::cpu::line::{Lines, for_lines, with_lines};
use crate::hardware::is_gpu;
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, LOOP_TURNS, Lanes, THREADS, launch};
use crate::matrices::{Grid, Matrices};
use crate::ops::dropout::{DeviceMasks, Masks};
use crate::team::Teams;

/// The fewest rows whose gradients for the weights a workgroup adds up, so that those take little memory.
const ROWS_OF_WORKGROUP: usize = 16;
/// A thread with more vectors than this keeps their sums in memory.
const VECTORS_IN_REGISTERS: usize = 16;

/// Computes the gradient of the stream, and from it that of the branch. On the way, it sums those of the weights.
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
    /// The gain, or that and a bias.
    pub(super) weights: usize,
}

impl Backward {
    /// Returns some rows for each node, whose sum has the gradients of the weights side by side.
    pub(super) fn run(
        self,
        [of_branch, of_stream]: [&mut Buffer; 2],
        reads: [&Buffer; 3],
    ) -> Matrices {
        let device = of_stream.device();
        let grid = self.form.grid;
        let rows = if is_gpu(&device) { self.workgroups_of_node() } else { 1 };
        let mut parts = Matrices::scratch(
            Grid::dense(grid.nodes, rows, self.weights * grid.columns),
            DType::F32,
            &device,
        );
        launch(self, [of_branch, of_stream, &mut parts.buffer], reads);
        parts
    }

    /// That a thread has of a row.
    fn vectors(&self) -> usize {
        self.form.grid.columns.div_ceil(self.form.teams().size * LANES)
    }

    /// The rows that each team takes, one after another. It loops over each four times.
    fn turns(&self) -> usize {
        let most = (LOOP_TURNS / (4 * self.vectors())).max(1);
        ROWS_OF_WORKGROUP.div_ceil(THREADS / self.form.teams().size).min(most)
    }

    fn workgroups_of_node(&self) -> usize {
        self.form.grid.rows.div_ceil(self.turns() * THREADS / self.form.teams().size)
    }

    #[inline(always)]
    fn of_row<S: Simd>(
        &self,
        lines: Lines<S>,
        gradient: &mut [f32],
        upstream: &[f32],
        row: &[f32],
        gains: &[f32],
        of_weights: &mut [f32],
    ) {
        let (of_gain, of_bias) = of_weights.split_at_mut(row.len());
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
            let upstream = lines.read(&upstream[at]);
            let centred = centred(lines, &row[at], mean);
            let own = lines.splat(scale) * (upstream * lines.read(&gains[at]) - shift - centred * along);
            let total = if self.add { lines.read(&gradient[at]) + own } else { own };
            total.write(&mut gradient[at]);
            (lines.read(&of_gain[at]) + upstream * (centred * lines.splat(scale))).write(&mut of_gain[at]);
            if !of_bias.is_empty() {
                (lines.read(&of_bias[at]) + upstream).write(&mut of_bias[at]);
            }
        });
    }
}

impl Kernel<3, 3> for Backward {
    fn cpu(
        &self,
        [of_branch, of_stream, parts]: [&mut [f32]; 3],
        [upstream, stream, gains]: [&[f32]; 3],
    ) {
        let grid = self.form.grid;
        parts.fill(0.0);
        with_lines!(|lines| {
            for (node, of_weights) in
                parts.chunks_exact_mut(self.weights * grid.columns).enumerate()
            {
                let gains = &gains[self.gains.row(node, 0)];
                for row in 0..grid.rows {
                    let at = grid.row(node, row);
                    let gradient = &mut of_stream[at.clone()];
                    self.of_row(
                        lines,
                        gradient,
                        &upstream[at.clone()],
                        &stream[at.clone()],
                        gains,
                        of_weights,
                    );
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
        [of_branch, of_stream, parts]: [BufferArg; 3],
        [upstream, stream, gains]: [BufferArg; 3],
    ) {
        let teams = self.form.teams();
        let grid = self.form.grid;
        let workgroups = self.workgroups_of_node();
        let [branch_type, _, _, upstream_type] = gpu.types();
        let shape = Shape {
            vectors: self.vectors(),
            is_centred: self.form.is_centred,
            has_branch: self.has_branch,
            has_bias: self.weights > 1,
        };
        // SAFETY: the kernel stays inside both grids, writes one row of the parts for each workgroup, and
        // touches the branch's gradient only if there is one.
        unsafe {
            norm_gradient_kernel::launch_unchecked(
                &gpu.client,
                gpu.workgroups(grid.nodes * workgroups),
                CubeDim::new_1d(THREADS as u32),
                vector_size(self.gains.sizes()),
                of_branch,
                of_stream,
                parts,
                upstream,
                stream,
                gains,
                grid.arg(),
                self.gains.arg(),
                teams.arg(),
                self.masks.arg(0),
                self.form.eps,
                u32::from(self.add),
                workgroups,
                self.turns(),
                shape,
                [branch_type, upstream_type],
            );
        }
    }
}

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Shape {
    vectors: usize,
    is_centred: bool,
    has_branch: bool,
    has_bias: bool,
}

#[cube(launch_unchecked)]
fn norm_gradient_kernel<B: Float, U: Float, N: Size>(
    of_branch: &mut [Vector<B, N>],
    of_stream: &mut [Vector<f32, N>],
    parts: &mut [Vector<f32, N>],
    upstream: &[Vector<U, N>],
    stream: &[Vector<f32, N>],
    gains: &[Vector<f32, N>],
    grid: &Grid,
    gain_grid: &Grid,
    teams: &Teams,
    masks: &DeviceMasks,
    eps: f32,
    add: u32,
    workgroups: usize,
    turns: usize,
    #[comptime] shape: Shape,
    #[define(B, U)] _types: [ElemType; 2],
) {
    let node = CUBE_POS / workgroups;
    if node >= grid.nodes {
        terminate!();
    }
    let gain_start = gain_grid.row_start(node, 0usize);
    let mut shared = Shared::<[f32]>::new_slice(THREADS);
    let mut of_gain = zeros(shape.vectors);
    let mut of_bias = zeros(shape.vectors);
    for turn in 0..turns {
        let row =
            ((CUBE_POS % workgroups * turns + turn) * THREADS + UNIT_POS as usize) / teams.size;
        let start = grid.row_start(node, row);
        let columns = select(row < grid.rows, grid.columns, 0usize);
        let statistics = row_statistics(
            stream,
            start,
            columns,
            grid.columns,
            eps,
            teams,
            &mut shared,
            shape.is_centred,
        );
        let mean = Lanes::new(statistics.mean);
        // Without a row, and without `eps`, it would be infinite.
        let scale = Lanes::new(select(columns > 0, statistics.scale, 0.0f32));

        let mut sum = Lanes::new(0.0f32);
        let mut dot = Lanes::new(0.0f32);
        #[unroll(shape.vectors <= VECTORS_IN_REGISTERS)]
        for vector in 0..shape.vectors {
            let column = teams.first_column() + vector * teams.column_step();
            let incoming = load(upstream, start, column, columns);
            let weighted = incoming * ((load(stream, start, column, columns) - mean) * scale);
            let gain = load(gains, gain_start, column, columns);
            sum += incoming * gain;
            dot += weighted * gain;
            of_gain[vector] += weighted;
            if comptime!(shape.has_bias) {
                of_bias[vector] += incoming;
            }
        }
        let along = teams.sum(dot.vector_sum(), &mut shared) / grid.columns as f32;
        let mut shift = 0.0f32;
        if comptime!(shape.is_centred) {
            shift = teams.sum(sum.vector_sum(), &mut shared) / grid.columns as f32;
        }

        let mask = masks.of_run(select(columns > 0, start, 0usize));
        for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
            let gain = load(gains, gain_start, column, columns);
            let gained = load(upstream, start, column, columns) * gain;
            let standard = (load(stream, start, column, columns) - mean) * scale;
            let mut gradient = scale * (gained - Lanes::new(shift) - standard * Lanes::new(along));
            if add != 0 {
                gradient += load(&*of_stream, start, column, columns);
            }
            store(of_stream, start, column, columns, gradient);
            if comptime!(shape.has_branch) {
                store(of_branch, start, column, columns, masks.apply(&mask, column, gradient));
            }
        }
    }

    let mut of_teams = Shared::<[Lanes]>::new_slice(THREADS);
    let part = CUBE_POS * grid.columns * comptime!(1 + usize::from(shape.has_bias));
    write_part(parts, part, grid.columns, &of_gain, teams, &mut of_teams, shape.vectors);
    if comptime!(shape.has_bias) {
        write_part(
            parts,
            part + grid.columns,
            grid.columns,
            &of_bias,
            teams,
            &mut of_teams,
            shape.vectors,
        );
    }
}

#[cube]
fn zeros(#[comptime] vectors: usize) -> Array<Lanes> {
    let mut sums = Array::<Lanes>::new(vectors);
    #[unroll(vectors <= VECTORS_IN_REGISTERS)]
    for vector in 0..vectors {
        sums[vector] = Lanes::new(0.0f32);
    }
    sums
}

/// Adds up what a workgroup's teams have summed, and writes it as the row at `start`.
#[cube]
fn write_part<N: Size>(
    parts: &mut [Vector<f32, N>],
    start: usize,
    columns: usize,
    sums: &Array<Lanes>,
    teams: &Teams,
    shared: &mut Shared<[Lanes]>,
    #[comptime] vectors: usize,
) {
    let unit = UNIT_POS as usize;
    #[unroll(vectors <= VECTORS_IN_REGISTERS)]
    for vector in 0..vectors {
        shared[unit] = sums[vector];
        sync_cube();
        if unit < teams.size {
            let mut total = Lanes::new(0.0f32);
            for other in range_stepped(unit, THREADS, teams.size) {
                total += shared[other];
            }
            store(
                parts,
                start,
                teams.first_column() + vector * teams.column_step(),
                columns,
                total,
            );
        }
        sync_cube();
    }
}
