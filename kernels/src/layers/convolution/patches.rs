//! Copies each pixel's neighbours into a row: tap after tap, each with all its channels.

use std::ops::Range;

use cubecl::ir::ElemType;
use cubecl::prelude::*;
use pulp::Simd;

use crate::cpu::line::{Lines, for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, dispatch, launch, thread};
use crate::matrices::{Grid, Matrices};

/// `[nodes, pixels, channels]`
pub(super) struct Images {
    pub(super) values: Buffer,
    pub(super) sizes: Sizes,
}

#[derive(Clone, Copy, CubeLaunch, CubeType)]
pub(super) struct Sizes {
    pub(super) nodes: usize,
    /// Of all images of one node.
    pub(super) pixels: usize,
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) channels: usize,
    /// Of a patch.
    pub(super) side: usize,
}

#[cube]
impl Sizes {
    pub(super) fn patch_len(&self) -> usize {
        self.side * self.side * self.channels
    }
}

impl Images {
    /// Those of these pixels of each node.
    pub(super) fn patches(&self, pixels: Range<usize>) -> Matrices {
        let Self { ref values, sizes } = *self;
        let grid = Grid::dense(sizes.nodes, pixels.len(), sizes.patch_len());
        let mut patches = Matrices::scratch(grid, values.dtype(), &values.device());
        launch(Unfold { sizes, pixels }, [&mut patches.buffer], [values]);
        patches
    }
}

struct Unfold {
    sizes: Sizes,
    pixels: Range<usize>,
}

impl Unfold {
    /// Fills the patches of some pixels in a row of an image, whose first is `first` among those of all nodes.
    #[inline(always)]
    fn fill<S: Simd>(&self, lines: Lines<S>, patches: &mut [f32], images: &[f32], first: usize) {
        let Sizes { height, width, channels, side, .. } = self.sizes;
        let reach = side / 2;
        let [first_x, y] = [first % width, first / width % height];
        let run_len = side * channels;
        for down in 0..side {
            let is_inside = (reach..height + reach).contains(&(y + down));
            let row_start =
                ((first - first_x + down * width).saturating_sub(reach * width)) * channels;
            let row = if is_inside { &images[row_start..][..width * channels] } else { &[] };
            for (x, patch) in (first_x..).zip(patches.chunks_exact_mut(side * run_len)) {
                let mut run = &mut patch[down * run_len..][..run_len];
                if !is_inside || x < reach || x + reach >= width {
                    run.fill(0.0);
                    if !is_inside {
                        continue;
                    }
                    let taps = reach.saturating_sub(x)..side.min(width + reach - x);
                    run = &mut run[taps.start * channels..taps.end * channels];
                }
                let values = &row[x.saturating_sub(reach) * channels..][..run.len()];
                for_lines!(at in run.len() => {
                    lines.read(&values[at]).write(&mut run[at]);
                });
            }
        }
    }
}

impl Kernel<1, 1> for Unfold {
    fn cpu(&self, [mut patches]: [&mut [f32]; 1], [images]: [&[f32]; 1]) {
        let Sizes { nodes, pixels, width, .. } = self.sizes;
        with_lines!(|lines| {
            for node in 0..nodes {
                let mut pixel = self.pixels.start;
                while pixel < self.pixels.end {
                    let count = (width - pixel % width).min(self.pixels.end - pixel);
                    let own = patches.split_off_mut(..count * self.sizes.patch_len());
                    self.fill(lines, own.unwrap_or_default(), images, node * pixels + pixel);
                    pixel += count;
                }
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [patches]: [BufferArg; 1], [images]: [BufferArg; 1]) {
        let Sizes { nodes, pixels, height, width, channels, side } = self.sizes;
        let threads =
            gpu.threads(nodes * self.pixels.len() * side * side * channels.div_ceil(LANES));
        let sizes = SizesLaunch::new(nodes, pixels, height, width, channels, side);
        let (first, count) = (self.pixels.start, self.pixels.len());
        let [dtype] = gpu.types();
        // SAFETY: the kernel writes one patch for each of its pixels, and reads only inside their images.
        unsafe {
            dispatch!(
                gpu,
                threads,
                unfold_kernel(vector_size([channels]), patches, images, sizes, first, count, dtype)
            )
        }
    }
}

/// A thread copies four channels of one tap.
#[cube(launch_unchecked)]
fn unfold_kernel<E: Float, N: Size>(
    patches: &mut [Vector<E, N>],
    images: &[Vector<E, N>],
    sizes: &Sizes,
    first: usize,
    count: usize,
    #[define(E)] _dtype: ElemType,
) {
    let vectors = sizes.channels.div_ceil(LANES);
    let channel = thread() % vectors * LANES;
    let tap = thread() / vectors;
    let patch = tap / (sizes.side * sizes.side);
    if patch < sizes.nodes * count {
        let pixel = patch / count * sizes.pixels + first + patch % count;
        let reach = sizes.side / 2;
        let across = tap % sizes.side;
        let down = tap / sizes.side % sizes.side;
        // Both are too large by `reach`, so that they cannot be negative.
        let x = pixel % sizes.width + across;
        let y = pixel / sizes.width % sizes.height + down;
        let is_inside =
            x >= reach && x < sizes.width + reach && y >= reach && y < sizes.height + reach;
        let neighbour = pixel + down * sizes.width + across
            - select(is_inside, reach * sizes.width + reach, 0usize);
        let values = load(
            images,
            neighbour * sizes.channels,
            channel,
            select(is_inside, sizes.channels, 0usize),
        );
        store(patches, tap * sizes.channels, channel, sizes.channels, values);
    }
}
