//! What the CPU versions of the kernels and layers share.

mod floats;
pub(crate) mod math;
pub(crate) mod matmul;

pub(crate) use floats::Floats;

/// Floats below which a task is not worth handing to another thread.
pub(crate) const TASK: usize = 1 << 15;

/// Compiles a block once for each instruction set and runs the best one that this CPU has.
/// Whatever the block calls must be `#[inline(always)]` to be compiled along with it.
macro_rules! vectorised {
    ($body:block) => {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

/// Cuts `[rows, stride]` into strips of columns for threads to work on: each strip is its first
/// column and its piece of every row.
pub(crate) fn strips(data: &mut [f32], stride: usize) -> Vec<(usize, Vec<&mut [f32]>)> {
    let count = (data.len() / TASK).clamp(1, 4 * rayon::current_num_threads());
    let width = stride.div_ceil(count).next_multiple_of(crate::rows::ALIGNMENT);
    let rows = data.len() / stride;
    let mut strips: Vec<_> =
        (0..stride).step_by(width).map(|start| (start, Vec::with_capacity(rows))).collect();
    for row in data.chunks_exact_mut(stride) {
        for ((_, strip), piece) in strips.iter_mut().zip(row.chunks_mut(width)) {
            strip.push(piece);
        }
    }
    strips
}
