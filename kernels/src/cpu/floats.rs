//! Host buffers that start on a cache line and are reused, so a step takes no page faults.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Shape};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};

const LINE: usize = 16;
/// The most that one thread keeps for reuse.
const POOL_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

#[derive(Default)]
struct Pool {
    by_len: BTreeMap<usize, Vec<Vec<Line>>>,
    bytes: usize,
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

pub(crate) struct Floats {
    lines: Vec<Line>,
    len: usize,
    reusable: bool,
}

impl Floats {
    /// Zeros that are meant to live long, and go back to the system when dropped.
    pub(crate) fn zeros(len: usize) -> Self {
        Self { lines: vec![Line([0.0; LINE]); len.div_ceil(LINE)], len, reusable: false }
    }

    /// A buffer that holds whatever its last user left in it.
    pub(crate) fn scratch(len: usize) -> Self {
        let reused = POOL.with_borrow_mut(|pool| {
            let lines = pool.by_len.get_mut(&len.div_ceil(LINE))?.pop()?;
            pool.bytes -= size_of_val(lines.as_slice());
            Some(lines)
        });
        let lines = reused.unwrap_or_else(|| std::mem::take(&mut Self::zeros(len).lines));
        Self { lines, len, reusable: true }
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
        let bytes = size_of_val(self.lines.as_slice());
        if !self.reusable || bytes > POOL_BYTES {
            return;
        }
        // While a thread exits its pool may be gone already; the buffer is then simply freed.
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.bytes + bytes > POOL_BYTES {
                *pool = Pool::default();
            }
            pool.bytes += bytes;
            pool.by_len.entry(self.lines.len()).or_default().push(std::mem::take(&mut self.lines));
        });
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Floats {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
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
