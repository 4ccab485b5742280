//! Host buffers that start on a cache line and are reused, so a step takes no page faults.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Shape, bf16};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use memmap2::MmapMut;

use super::line::{Aligned, LINE};
use super::vectorised;

/// From this size on, a long-lived buffer is put on huge pages.
const HUGE_BYTES: usize = 4 << 20;
/// The most that one thread keeps for reuse.
const POOL_BYTES: usize = 256 << 20;

#[derive(Default)]
struct Pool {
    by_len: BTreeMap<usize, Vec<Vec<Aligned>>>,
    bytes: usize,
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

pub(crate) struct Floats {
    memory: Memory,
    len: usize,
}

enum Memory {
    /// Goes back to the pool when dropped.
    Reusable(Vec<Aligned>),
    Owned(Vec<Aligned>),
    Mapped(MmapMut),
    Borrowed(&'static mut [f32]),
}

/// A flat tensor whose memory is `values`.
///
/// # Safety
/// The tensor and all its clones must be dropped before the borrow ends.
pub(crate) unsafe fn borrowed_tensor(values: &mut [f32]) -> FlexTensor {
    let len = values.len();
    // SAFETY: the caller keeps the borrow for as long as the tensor lives.
    let values = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr(), len) };
    Floats { memory: Memory::Borrowed(values), len }.into_tensor([len])
}

fn zero_lines(len: usize) -> Vec<Aligned> {
    vec![Aligned([0.0; LINE]); len.div_ceil(LINE)]
}

/// Zeroed memory straight from the system. On huge pages, a pass over many rows at once does not
/// wait for address translation.
fn map_huge_pages(bytes: usize) -> Option<MmapMut> {
    let map = MmapMut::map_anon(bytes).ok()?;
    // It is only advice, which a system may have turned off.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Some(map)
}

impl Floats {
    /// Zeros that are meant to live long, and go back to the system when dropped.
    pub(crate) fn zeros(len: usize) -> Self {
        let bytes = len * size_of::<f32>();
        let mapped = (bytes >= HUGE_BYTES).then(|| map_huge_pages(bytes)).flatten();
        Self { memory: mapped.map_or_else(|| Memory::Owned(zero_lines(len)), Memory::Mapped), len }
    }

    /// A buffer that holds whatever its last user left in it.
    pub(crate) fn scratch(len: usize) -> Self {
        let reused = POOL.with_borrow_mut(|pool| {
            let lines = pool.by_len.get_mut(&len.div_ceil(LINE))?.pop()?;
            pool.bytes -= size_of_val(lines.as_slice());
            Some(lines)
        });
        Self { memory: Memory::Reusable(reused.unwrap_or_else(|| zero_lines(len))), len }
    }

    /// The same values, in a buffer that is reused.
    pub(crate) fn widened(halves: &[bf16]) -> Self {
        let mut floats = Self::scratch(halves.len());
        let pairs = floats.iter_mut().zip(halves);
        vectorised!({
            pairs
                .for_each(|(float, half)| *float = f32::from_bits(u32::from(half.to_bits()) << 16));
        });
        floats
    }

    pub(crate) fn into_tensor(self, shape: impl Into<Shape>) -> FlexTensor {
        let len = self.len * size_of::<f32>();
        // SAFETY: all `len` bytes are initialised floats.
        let bytes = unsafe { Bytes::from_controller(Box::new(self), len) };
        FlexTensor::new(bytes, Layout::contiguous(shape.into()), DType::F32)
    }
}

impl Drop for Floats {
    fn drop(&mut self) {
        let Memory::Reusable(lines) = &mut self.memory else { return };
        let bytes = size_of_val(lines.as_slice());
        if bytes > POOL_BYTES {
            return;
        }
        // While a thread exits its pool may be gone already; the buffer is then simply freed.
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.bytes + bytes > POOL_BYTES {
                *pool = Pool::default();
            }
            pool.bytes += bytes;
            pool.by_len.entry(lines.len()).or_default().push(std::mem::take(lines));
        });
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        match &self.memory {
            Memory::Reusable(lines) | Memory::Owned(lines) => {
                &bytemuck::cast_slice(lines)[..self.len]
            }
            Memory::Mapped(map) => bytemuck::cast_slice(map),
            Memory::Borrowed(values) => values,
        }
    }
}

impl DerefMut for Floats {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        match &mut self.memory {
            Memory::Reusable(lines) | Memory::Owned(lines) => {
                &mut bytemuck::cast_slice_mut(lines)[..self.len]
            }
            Memory::Mapped(map) => bytemuck::cast_slice_mut(map),
            Memory::Borrowed(values) => values,
        }
    }
}

impl AllocationController for Floats {
    fn alloc_align(&self) -> usize {
        // Burn's copies inherit this, and its allocator refuses more.
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the same memory, seen as bytes.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), size_of_val(&**self)) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let len = size_of_val(&**self);
        // SAFETY: the same memory, seen as bytes; the caller promises to keep it initialised.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), len) })
    }
}
