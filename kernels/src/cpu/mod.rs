//! What the CPU versions of the kernels and layers share.

pub(crate) mod copy;
mod floats;
pub(crate) mod instructions;
pub(crate) mod line;
pub(crate) mod lookahead;
pub(crate) mod math;
pub(crate) mod matmul;
pub(crate) mod pool;

use rayon::prelude::*;

pub(crate) use self::floats::{Floats, borrowed_tensor, unshared};

/// Floats below which a task is not worth handing to another thread.
pub(crate) const TASK: usize = 1 << 14;
/// Rows start at a multiple of 64 floats (256 bytes), or of more where the device asks it of a view.
pub(crate) const ALIGNMENT: usize = 64;

/// Compiles a block once for each instruction set and runs the best one that this CPU has.
/// Whatever the block calls must be `#[inline(always)]` to be compiled along with it.
macro_rules! vectorised {
    ($body:block) => {
        $crate::cpu::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;

/// The bound makes `body` a closure that can only be called once. Any other is called through a
/// shim that is not inlined, and so is compiled for the oldest instruction set.
#[inline(always)]
pub(crate) fn dispatch<T>(body: impl FnOnce() -> T) -> T {
    instructions::best().dispatch(body)
}

/// Multiplies every value by `factor`, on all threads.
pub(crate) fn scale(values: &mut [f32], factor: f32) {
    values.par_chunks_mut(TASK).for_each(|values| {
        vectorised!({ values.iter_mut().for_each(|value| *value *= factor) });
    });
}

/// A value of a buffer of indices, which must be below `limit`.
pub(crate) fn host_index(operation: &str, bits: f32, limit: usize) -> usize {
    let index = bits.to_bits().cast_signed();
    let fits = usize::try_from(index).ok().filter(|&index| index < limit);
    fits.unwrap_or_else(|| panic!("{operation}: index {index} is outside 0..{limit}"))
}

/// Cuts `[rows, stride]` into strips of columns for threads to work on: each strip is its first
/// column and its piece of every row.
pub(crate) fn strips(data: &mut [f32], stride: usize) -> Vec<(usize, Vec<&mut [f32]>)> {
    let rows = data.len() / stride;
    // Many strips balance the threads, but each costs a slice for every row.
    let count = (data.len() / TASK).clamp(1, (2048 / rows).max(2 * rayon::current_num_threads()));
    let width = stride.div_ceil(count).next_multiple_of(ALIGNMENT);
    let mut strips: Vec<_> =
        (0..stride).step_by(width).map(|start| (start, Vec::with_capacity(rows))).collect();
    for row in data.chunks_exact_mut(stride) {
        for ((_, strip), piece) in strips.iter_mut().zip(row.chunks_mut(width)) {
            strip.push(piece);
        }
    }
    strips
}

/// Asks for the cache line at `_address`, if there is one.
#[inline(always)]
pub(crate) fn prefetch_at(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint; it reads nothing, and is ignored for an address that is not mapped.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// The same for the lines of `len` floats from `start` on.
#[inline(always)]
pub(crate) fn prefetch_run(start: *const f32, len: usize) {
    for at in 0..len.div_ceil(line::LINE) {
        prefetch_at(start.wrapping_add(at * line::LINE));
    }
}
