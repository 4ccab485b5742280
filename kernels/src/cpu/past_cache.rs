//! Writes that go straight to memory. Where the processor has none, they are ordinary ones.

use std::cell::Cell;

/// Writes `values`, which fill whole cache lines.
///
/// # Safety
/// `place` must start on a cache line, and may not be touched again before [`finish`].
#[inline(always)]
pub(crate) unsafe fn write<const WIDTH: usize>(place: &Cell<[f32; WIDTH]>, values: [f32; WIDTH]) {
    #[cfg(target_arch = "x86_64")]
    for (index, four) in values.as_chunks::<4>().0.iter().enumerate() {
        use std::arch::x86_64::{_mm_loadu_ps, _mm_stream_ps};
        // SAFETY: both runs of four lie inside their arrays, and the caller answers for the rest.
        unsafe {
            _mm_stream_ps(place.as_ptr().cast::<f32>().add(4 * index), _mm_loadu_ps(four.as_ptr()))
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    place.set(values);
}

/// Lets this thread's writes be seen by all.
#[inline(always)]
pub(crate) fn finish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a fence touches no memory, and every such processor has it.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
