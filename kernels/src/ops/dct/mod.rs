//! The orthonormal discrete cosine transform (DCT-II) of each tile, one axis at a time.

mod folded;

use std::ops::Range;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;
use rayon::prelude::*;

use self::folded::Transform;
use super::compress::keep_largest_in_tiles;
use super::tiling::{Axis, Tiling};
use crate::cpu::lookahead::{self, Region};
use crate::cpu::{Floats, TASK, vectorised};
use crate::hardware::is_gpu;
use crate::launch::{Buffer, Gpu, Kernel, dispatch, launch, on_host, thread};
use crate::{Result, Rows};

impl Tiling {
    /// Replaces each tile by its coefficients.
    ///
    /// # Shapes
    /// - `values` and result: `[rows, values of the tensor]`
    pub fn dct(&self, values: Tensor<2>) -> Result<Tensor<2>> {
        self.transform(values, false)
    }

    /// Undoes [`dct`](Self::dct).
    pub fn inverse_dct(&self, coefficients: Tensor<2>) -> Result<Tensor<2>> {
        self.transform(coefficients, true)
    }

    /// Takes the `count` largest coefficients of each tile out of some rows of `values`, and writes them to
    /// the same place in `largest`. The tensor starts at `column`.
    pub fn extract_largest(
        &self,
        values: &mut Rows,
        largest: &mut Rows,
        rows: Range<usize>,
        column: usize,
        count: usize,
    ) -> Result<()> {
        let columns = column..column + self.tiles() * self.tile_len();
        values.check_like("DCT", largest, values.rows())?;
        values.check_inside("DCT", &rows, &columns)?;
        let on_cpu = !is_gpu(values.device()) && self.tile_len() <= Self::LARGEST_TILE;
        let place_in = |rows: &Rows| {
            let at = rows.segments().iter().position(|it| on_cpu && it.holds(&columns))?;
            Some((at, rows.segments()[at].columns.clone()))
        };
        let Some((at, _)) = place_in(values).filter(|it| place_in(largest).as_ref() == Some(it))
        else {
            let own = values.view(rows.clone(), columns)?;
            let kept = self.keep_largest(self.dct(own.clone())?, count)?;
            values.assign(rows.start, column, own - self.inverse_dct(kept.clone())?)?;
            return largest.assign(rows.start, column, kept);
        };
        let grid = values.segments()[at].grid(rows, column, [1, columns.len()]);
        let buffers = [values, largest].map(|rows| &mut rows.segments_mut()[at].buffer);
        on_host(buffers, [], |[values, largest], []| {
            let [values, largest] = [values, largest].map(|all| {
                let rows = all[grid.start..].par_chunks_mut(grid.node_stride).take(grid.nodes);
                rows.map(|row| &mut row[..grid.columns])
            });
            self.extract_on_cpu(values.zip(largest), count);
        });
        Ok(())
    }

    /// A band goes through all steps while it is in the cache.
    fn extract_on_cpu<'a>(
        &self,
        rows: impl ParallelIterator<Item = (&'a mut [f32], &'a mut [f32])>,
        count: usize,
    ) {
        let forward = Transform::new(&self.axes, false);
        let inverse = Transform::new(&self.axes, true);
        let band = self.band();
        let band_len = band.tiles() * band.tile_len();
        let runs = band.runs();
        let task = (TASK / band_len).max(1) * band_len;
        rows.for_each(|(values, largest)| {
            values.par_chunks_mut(task).zip(largest.par_chunks_mut(task)).for_each(
                |(values, largest)| {
                    expect_next_task(values, largest);
                    forward.apply(largest, values);
                    largest
                        .chunks_mut(band_len)
                        .for_each(|it| keep_largest_in_tiles(it, &runs, count));
                    let mut taken = Floats::scratch(values.len());
                    inverse.apply(&mut taken, largest);
                    vectorised!({
                        values.iter_mut().zip(&*taken).for_each(|(value, it)| *value -= it)
                    });
                },
            );
        });
    }

    fn transform(&self, values: Tensor<2>, is_inverse: bool) -> Result<Tensor<2>> {
        let [rows, width] = self.check("DCT", &values)?;
        let device = values.device();
        if !is_gpu(&device) {
            let transform = Transform::new(&self.axes, is_inverse);
            let band = self.band();
            let task = TASK.next_multiple_of(band.tiles() * band.tile_len());
            let input = rows_on_host(values);
            // A single row may have any stride.
            let stride = if rows > 1 { input.layout().strides()[0] as usize } else { width };
            let input = &input.storage::<f32>()[input.layout().start_offset()..];
            // Rows without gaps are one long row, whose tasks can be whole however narrow they are.
            let len = if stride == width { rows * width } else { width };
            let mut output = Buffer::scratch(rows * width, &device);
            on_host([&mut output], [], |[output], []| {
                output.par_chunks_mut(len).zip(input.par_chunks(stride.max(len))).for_each(
                    |(output, input)| {
                        let tasks = output.par_chunks_mut(task).zip(input[..len].par_chunks(task));
                        tasks.for_each(|(output, input)| {
                            expect_next_task(input, output);
                            transform.apply(output, input);
                        });
                    },
                );
            });
            return Ok(output.take().reshape([rows, width]));
        }
        let mut input = Buffer::new(values.flatten(0, 1));
        for &axis in self.axes.iter().filter(|axis| axis.side > 1) {
            let mut output = Buffer::scratch(rows * width, &device);
            launch(AlongAxis { axis, is_inverse, len: rows * width }, [&mut output], [&input]);
            input = output;
        }
        Ok(input.take().reshape([rows, width]))
    }
}

/// A thread's next task is most likely the one that follows in memory.
fn expect_next_task(input: &[f32], output: &[f32]) {
    let len = input.len();
    lookahead::expect(&[Region::run(input, len, len), Region::run(output, len, len)]);
}

/// The values in `f32`, in rows that may have gaps between them. So a view of [`Rows`] is not copied.
fn rows_on_host(values: Tensor<2>) -> FlexTensor {
    let [_, width] = values.dims();
    let values = values.cast(DType::F32).try_into_primitive::<Flex>().expect("on the CPU");
    match *values.layout().strides() {
        [stride, 1] if stride >= width as isize => values,
        _ => values.to_contiguous(),
    }
}

/// `[outputs, inputs]`. The inverse is the transpose.
fn basis(side: usize, is_inverse: bool) -> Vec<f32> {
    // The cosine has a period of 4 * side steps, so that many serve the whole matrix.
    let quarter = std::f64::consts::FRAC_PI_2 / side as f64;
    let cosines: Vec<_> = (0..4 * side).map(|step| (quarter * step as f64).cos()).collect();
    let scales = [1.0, 2.0].map(|share: f64| (share / side as f64).sqrt());
    let mut basis = vec![0.0; side * side];
    for frequency in 0..side {
        let mut step = frequency;
        for place in 0..side {
            let at = if is_inverse { place * side + frequency } else { frequency * side + place };
            basis[at] = (scales[frequency.min(1)] * cosines[step]) as f32;
            step += 2 * frequency;
            step -= if step >= cosines.len() { cosines.len() } else { 0 };
        }
    }
    basis
}

/// Multiplies each `[side, stride]` block by the basis.
struct AlongAxis {
    axis: Axis,
    is_inverse: bool,
    len: usize,
}

impl Kernel<1, 1> for AlongAxis {
    fn cpu(&self, [output]: [&mut [f32]; 1], [input]: [&[f32]; 1]) {
        Transform::new(&[self.axis], self.is_inverse).apply(output, input);
    }

    fn gpu(&self, gpu: &Gpu, [output]: [BufferArg; 1], [input]: [BufferArg; 1]) {
        let Axis { side, stride, .. } = self.axis;
        let threads = gpu.threads(self.len);
        let basis = gpu.upload(&basis(side, self.is_inverse));
        // SAFETY: the kernel stays below `len`, which is a whole number of blocks.
        unsafe { dispatch!(gpu, threads, dct_kernel(output, input, basis, self.len, side, stride)) }
    }
}

#[cube(launch_unchecked)]
fn dct_kernel(
    output: &mut [f32],
    input: &[f32],
    basis: &[f32],
    len: usize,
    side: usize,
    stride: usize,
) {
    let at = thread();
    if at < len {
        let row = at / stride % side;
        let first = at - row * stride;
        let mut sum = 0.0f32;
        for other in 0..side {
            sum += basis[row * side + other] * input[first + other * stride];
        }
        output[at] = sum;
    }
}
