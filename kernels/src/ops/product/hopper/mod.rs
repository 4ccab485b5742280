//! Half-precision products on a Hopper card, and the choice of their tiles.

mod finishing;
mod kernel;

use burn::tensor::Device;
use cubecl::ir::DeviceProperties;

use self::kernel::HEIGHT;
use crate::hardware;
use crate::matrices::Grid;
use crate::ptx::PANEL;

const WIDTHS: &[usize] = &[256, 192, 128];
/// The widest tile leaves no registers for an activation or its slopes.
const WIDTHS_WITH_ACTIVATION: &[usize] = &[192, 128];

fn processors(properties: &DeviceProperties) -> usize {
    properties.hardware.num_streaming_multiprocessors.unwrap_or(1) as usize
}

/// The width of the tiles that finish first, and about how many cycles they take. `out` has a matrix
/// for each piece, and each piece has `steps` steps. The constants are estimates. On an H100 they
/// picked the fastest cut, or one within a sixth of it, for the shapes of `gpt-124m` and `llama-135m`.
fn best_width(widths: &[usize], out: Grid, steps: usize, processors: usize) -> Estimate {
    let estimate = |&width: &usize| {
        let jobs = out.nodes * out.rows.div_ceil(HEIGHT) * out.columns.div_ceil(width);
        let of_step = 4 * width + 100;
        // Writing a tile takes about as long as one more step.
        Estimate { width, cycles: jobs.div_ceil(processors) * (steps + 1) * of_step }
    };
    widths.iter().map(estimate).min_by_key(|it| it.cycles).expect("there are widths")
}

struct Estimate {
    width: usize,
    cycles: usize,
}

/// The number of pieces, up to `most`, in which the sums of one matrix finish first.
pub(super) fn pieces(out: Grid, inner: usize, most: usize, device: &Device) -> usize {
    let processors = hardware::properties(device).map_or(1, |it| processors(&it));
    let steps = inner.div_ceil(PANEL);
    let cycles = |&pieces: &usize| {
        let of_jobs =
            best_width(WIDTHS, Grid { nodes: pieces, ..out }, steps.div_ceil(pieces), processors);
        let of_adding = if pieces > 1 { 5000 + pieces * out.len() / 400 } else { 0 };
        of_jobs.cycles + of_adding
    };
    (1..=most.min(steps)).min_by_key(cycles).unwrap_or(1)
}
