//! Chooses a pixel in each window of 2 x 2: the first of those that the norm makes largest.
//!
//! Both kernels are given a table with a few rows of channels for each node. The first two are the means, and
//! the factors by which the norm multiplies what is left.

use cubecl::ir::ElemType;
use cubecl::prelude::*;
use rayon::prelude::*;

use crate::cpu::TASK;
use crate::cpu::line::{for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Gpu, Kernel, LANES, Lanes, dispatch, thread};

#[derive(Clone, Copy, CubeLaunch, CubeType)]
pub(super) struct Sizes {
    pub(super) nodes: usize,
    /// Of one node.
    pub(super) images: usize,
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) channels: usize,
}

#[cube]
impl Sizes {
    /// Where a pixel of a window starts in its image. The pixels count along the rows.
    fn corner(&self, down: usize, across: usize, corner: usize) -> usize {
        ((2 * down + corner / 2) * self.width + 2 * across + corner % 2) * self.channels
    }

    /// A window at an odd edge lacks some.
    fn has_corner(&self, down: usize, across: usize, corner: usize) -> bool {
        2 * down + corner / 2 < self.height && 2 * across + corner % 2 < self.width
    }

    /// Where a whole window's result starts in its pooled image.
    fn result(&self, down: usize, across: usize) -> usize {
        (down * (self.width / 2) + across) * self.channels
    }

    fn image_len(&self) -> usize {
        self.height * self.width * self.channels
    }

    fn pooled_len(&self) -> usize {
        self.result(self.height / 2, 0usize)
    }
}

impl Sizes {
    fn arg(self) -> SizesLaunch {
        SizesLaunch::new(self.nodes, self.images, self.height, self.width, self.channels)
    }

    /// One for four channels of each window, whole or not.
    fn threads(self, gpu: &Gpu) -> (CubeCount, CubeDim) {
        let windows = self.height.div_ceil(2) * self.width.div_ceil(2);
        gpu.threads(self.nodes * self.images * windows * self.channels.div_ceil(LANES))
    }

    /// The rows of an image's node.
    fn rows<const ROWS: usize>(self, table: &[f32], image: usize) -> [&[f32]; ROWS] {
        std::array::from_fn(|row| &table[(image / self.images * ROWS + row) * self.channels..])
    }

    fn images_in_task(self) -> usize {
        8 * TASK / self.image_len()
    }
}

/// Writes the norm of each chosen pixel, and the pixel itself. The table's third row has the biases.
pub(super) struct Pool(pub(super) Sizes);

impl Kernel<2, 2> for Pool {
    fn cpu(&self, [output, chosen]: [&mut [f32]; 2], [images, table]: [&[f32]; 2]) {
        let Self(sizes) = *self;
        let [outputs, chosen] = [output, chosen].map(|it| it.par_chunks_mut(sizes.pooled_len()));
        let tasks =
            (outputs, chosen, images.par_chunks(sizes.image_len())).into_par_iter().enumerate();
        tasks.with_min_len(sizes.images_in_task()).for_each(|(number, (output, chosen, image))| {
            let [means, factors, biases] = sizes.rows(table, number);
            with_lines!(|lines| {
                for_lines!(at in sizes.channels => {
                    let mean = lines.read(&means[at]);
                    let factor = lines.read(&factors[at]);
                    let bias = lines.read(&biases[at]);
                    for down in 0..sizes.height / 2 {
                        for across in 0..sizes.width / 2 {
                            let mut best = lines.read(&image[at.after(sizes.corner(down, across, 0))]);
                            for corner in 1..4 {
                                let pixel = lines.read(&image[at.after(sizes.corner(down, across, corner))]);
                                best = (best * factor).if_below(pixel * factor, pixel, best);
                            }
                            let at = at.after(sizes.result(down, across));
                            best.write(&mut chosen[at]);
                            (best - mean).mul_add(factor, bias).write(&mut output[at]);
                        }
                    }
                });
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [output, chosen]: [BufferArg; 2], [images, table]: [BufferArg; 2]) {
        let Self(sizes) = *self;
        let size = vector_size([sizes.channels]);
        let [dtype] = gpu.types();
        // SAFETY: the kernel touches only whole windows and their results, and three rows of the table for each node.
        unsafe {
            dispatch!(
                gpu,
                sizes.threads(gpu),
                pool_kernel(size, output, chosen, images, table, sizes.arg(), dtype)
            )
        }
    }
}

/// Replaces each pixel `x` by its gradient, `factor · (g - shift - (x - mean) · along)`. Only a chosen one has
/// a `g` from upstream. The table's last two rows are `shift` and `along`, which come through the moments.
pub(super) struct Unpool(pub(super) Sizes);

impl Kernel<1, 2> for Unpool {
    fn cpu(&self, [images]: [&mut [f32]; 1], [upstream, table]: [&[f32]; 2]) {
        let Self(sizes) = *self;
        let tasks =
            images.par_chunks_mut(sizes.image_len()).zip(upstream.par_chunks(sizes.pooled_len()));
        tasks.enumerate().with_min_len(sizes.images_in_task()).for_each(|(number, (image, upstream))| {
            let [means, factors, shifts, alongs] = sizes.rows(table, number);
            with_lines!(|lines| {
                let zero = lines.splat(0.0);
                for_lines!(at in sizes.channels => {
                    let mean = lines.read(&means[at]);
                    let factor = lines.read(&factors[at]);
                    let shift = lines.read(&shifts[at]);
                    let along = lines.read(&alongs[at]);
                    for down in 0..sizes.height.div_ceil(2) {
                        for across in 0..sizes.width.div_ceil(2) {
                            let place = |corner| at.after(sizes.corner(down, across, corner));
                            let (mut unclaimed, mut largest) = (zero, zero);
                            if sizes.has_corner(down, across, 3) {
                                unclaimed = lines.read(&upstream[at.after(sizes.result(down, across))]);
                                largest = lines.read(&image[place(0)]) * factor;
                                for corner in 1..4 {
                                    largest = largest.max(lines.read(&image[place(corner)]) * factor);
                                }
                            }
                            for corner in 0..4 {
                                if sizes.has_corner(down, across, corner) {
                                    let pixel = lines.read(&image[place(corner)]);
                                    let own = (pixel * factor).if_below(largest, zero, unclaimed);
                                    unclaimed = unclaimed - own;
                                    (factor * (own - shift - (pixel - mean) * along)).write(&mut image[place(corner)]);
                                }
                            }
                        }
                    }
                });
            });
        });
    }

    fn gpu(&self, gpu: &Gpu, [images]: [BufferArg; 1], [upstream, table]: [BufferArg; 2]) {
        let Self(sizes) = *self;
        let size = vector_size([sizes.channels]);
        let [dtype] = gpu.types();
        // SAFETY: the kernel touches only the pixels that a window has, the results of whole windows, and
        // four rows of the table for each node.
        unsafe {
            dispatch!(
                gpu,
                sizes.threads(gpu),
                unpool_kernel(size, images, upstream, table, sizes.arg(), dtype)
            )
        }
    }
}

/// What a thread works on.
#[derive(CubeType)]
struct Window {
    node: usize,
    image: usize,
    down: usize,
    across: usize,
    channel: usize,
}

#[cube]
impl Window {
    fn of_thread(sizes: &Sizes) -> Window {
        let vectors = sizes.channels.div_ceil(LANES);
        let in_row = sizes.width.div_ceil(2);
        let in_column = sizes.height.div_ceil(2);
        let number = thread() / vectors;
        let image = number / in_row / in_column;
        Window {
            node: image / sizes.images,
            image,
            down: number / in_row % in_column,
            across: number % in_row,
            channel: thread() % vectors * LANES,
        }
    }

    /// All channels if it has this corner, and else none.
    fn channels(&self, sizes: &Sizes, corner: usize) -> usize {
        select(sizes.has_corner(self.down, self.across, corner), sizes.channels, 0usize)
    }

    fn corner(&self, sizes: &Sizes, corner: usize) -> usize {
        self.image * sizes.image_len() + sizes.corner(self.down, self.across, corner)
    }

    fn result(&self, sizes: &Sizes) -> usize {
        self.image * sizes.pooled_len() + sizes.result(self.down, self.across)
    }
}

#[cube]
fn table_row<N: Size>(
    table: &[Vector<f32, N>],
    sizes: &Sizes,
    window: &Window,
    rows: usize,
    row: usize,
) -> Lanes {
    load(table, (window.node * rows + row) * sizes.channels, window.channel, sizes.channels)
}

#[cube(launch_unchecked)]
fn pool_kernel<E: Float, N: Size>(
    output: &mut [Vector<E, N>],
    chosen: &mut [Vector<E, N>],
    images: &[Vector<E, N>],
    table: &[Vector<f32, N>],
    sizes: &Sizes,
    #[define(E)] _dtype: ElemType,
) {
    let window = Window::of_thread(sizes);
    if window.node < sizes.nodes && window.channels(sizes, 3usize) > 0 {
        let factor = table_row(table, sizes, &window, 3usize, 1usize);
        let mut best = load(images, window.corner(sizes, 0usize), window.channel, sizes.channels);
        #[unroll]
        for corner in 1..4usize {
            let pixel = load(images, window.corner(sizes, corner), window.channel, sizes.channels);
            best = select_many((best * factor).less_than(&(pixel * factor)), pixel, best);
        }
        let centred = best - table_row(table, sizes, &window, 3usize, 0usize);
        let normed = centred * factor + table_row(table, sizes, &window, 3usize, 2usize);
        store(chosen, window.result(sizes), window.channel, sizes.channels, best);
        store(output, window.result(sizes), window.channel, sizes.channels, normed);
    }
}

#[cube(launch_unchecked)]
fn unpool_kernel<E: Float, N: Size>(
    images: &mut [Vector<E, N>],
    upstream: &[Vector<E, N>],
    table: &[Vector<f32, N>],
    sizes: &Sizes,
    #[define(E)] _dtype: ElemType,
) {
    let window = Window::of_thread(sizes);
    if window.node < sizes.nodes {
        let mean = table_row(table, sizes, &window, 4usize, 0usize);
        let factor = table_row(table, sizes, &window, 4usize, 1usize);
        let shift = table_row(table, sizes, &window, 4usize, 2usize);
        let along = table_row(table, sizes, &window, 4usize, 3usize);
        let mut pixels = Array::<Lanes>::new(4usize);
        #[unroll]
        for corner in 0..4usize {
            pixels[corner] = load(
                &*images,
                window.corner(sizes, corner),
                window.channel,
                window.channels(sizes, corner),
            );
        }
        let largest = (pixels[0] * factor)
            .max(pixels[1] * factor)
            .max((pixels[2] * factor).max(pixels[3] * factor));
        let mut unclaimed =
            load(upstream, window.result(sizes), window.channel, window.channels(sizes, 3usize));
        #[unroll]
        for corner in 0..4usize {
            let own = select_many(
                (pixels[corner] * factor).less_than(&largest),
                Lanes::new(0.0f32),
                unclaimed,
            );
            unclaimed -= own;
            let gradient = factor * (own - shift - (pixels[corner] - mean) * along);
            store(
                images,
                window.corner(sizes, corner),
                window.channel,
                window.channels(sizes, corner),
                gradient,
            );
        }
    }
}
