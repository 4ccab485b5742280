//! Copying matrices from one place, type and shape to another.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::{Grid, Matrices, Target};
use crate::cpu::vectorised;
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, launch, thread};

impl Target<'_> {
    /// Writes or adds `source`, which is cut or filled up with zeros to this shape.
    pub(crate) fn copy(&mut self, source: &Matrices) {
        let unused = Buffer::unused(&self.buffer.device());
        let kernel = Transfer { from: source.grid, to: self.grid, add: self.add, scale: None };
        launch(kernel, [self.buffer], [&source.buffer, &unused]);
    }

    /// As [`copy`](Self::copy), times `scale` and each node's own value in `factors`.
    pub(crate) fn copy_scaled(&mut self, source: &Matrices, factors: &Buffer, scale: f32) {
        let kernel =
            Transfer { from: source.grid, to: self.grid, add: self.add, scale: Some(scale) };
        launch(kernel, [self.buffer], [&source.buffer, factors]);
    }

    /// Makes the values fit to be added to, by zeroing them if they are arbitrary.
    pub(crate) fn start_adding(&mut self) {
        if !self.add {
            self.copy(&Matrices::new(Buffer::unused(&self.buffer.device()), Grid::dense(0, 0, 0)));
            self.add = true;
        }
    }
}

struct Transfer {
    from: Grid,
    to: Grid,
    add: bool,
    scale: Option<f32>,
}

impl Kernel<1, 2> for Transfer {
    fn cpu(&self, [target]: [&mut [f32]; 1], [source, factors]: [&[f32]; 2]) {
        let Self { from, to, add, scale } = *self;
        vectorised!({
            for node in 0..to.nodes {
                let factor = scale.map_or(1.0, |scale| scale * factors[node]);
                for row in 0..to.rows {
                    let values = if row < from.rows { &source[from.row(node, row)] } else { &[] };
                    let out = &mut target[to.row(node, row)];
                    if add {
                        out.iter_mut().zip(values).for_each(|(out, it)| *out += factor * it);
                    } else {
                        out.iter_mut().zip(values).for_each(|(out, it)| *out = factor * it);
                        out[values.len().min(to.columns)..].fill(0.0);
                    }
                }
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [target]: [BufferArg; 1], [source, factors]: [BufferArg; 2]) {
        let Self { from, to, add, scale } = *self;
        let (count, dim) = gpu.threads(to.nodes * to.rows * to.columns.div_ceil(LANES));
        // SAFETY: the kernel stays inside both grids, and reads a factor only if there is a scale.
        unsafe {
            transfer_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                vector_size([from.sizes(), to.sizes()].concat()),
                target,
                source,
                factors,
                from.arg(),
                to.arg(),
                scale.unwrap_or(1.0),
                scale.is_some(),
                add,
                gpu.types(),
            );
        }
    }
}

#[cube(launch_unchecked)]
fn transfer_kernel<T: Float, S: Float, N: Size>(
    target: &mut [Vector<T, N>],
    source: &[Vector<S, N>],
    factors: &[f32],
    from: &Grid,
    to: &Grid,
    scale: f32,
    #[comptime] is_scaled: bool,
    #[comptime] add: bool,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let vectors = to.columns.div_ceil(LANES);
    let column = thread() % vectors * LANES;
    let row = thread() / vectors % to.rows;
    let node = thread() / vectors / to.rows;
    if node >= to.nodes {
        terminate!();
    }
    let source_columns = select(row < from.rows, from.columns, 0usize);
    let mut values = load(source, from.row_start(node, row), column, source_columns);
    if is_scaled {
        values *= Lanes::new(scale * factors[node]);
    }
    let start = to.row_start(node, row);
    if add {
        values += load(&*target, start, column, to.columns);
    }
    store(target, start, column, to.columns, values);
}
