//! Host buffers that start on a cache line, and that Burn's tensors can lie in.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Shape, bf16};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use rayon::prelude::*;

use super::math::widen;
use super::pool::{self, Memory};
use super::{TASK, vectorised};

pub(crate) struct Floats {
    holding: Holding,
    len: usize,
}

enum Holding {
    /// Goes back to the pool when dropped.
    Reusable(Memory),
    Owned(Memory),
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
    Floats { holding: Holding::Borrowed(values), len }.into_tensor([len])
}

/// The floats of `tensor`, in memory that no other tensor has. Burn would copy on one thread, onto small pages.
pub(crate) fn unshared(tensor: FlexTensor) -> FlexTensor {
    let Some(values) = tensor.as_slice::<f32>().filter(|_| !tensor.is_unique()) else {
        return tensor;
    };
    let mut copy = Floats::zeros(values.len());
    let tasks = copy.par_chunks_mut(8 * TASK).zip(values.par_chunks(8 * TASK));
    tasks.for_each(|(copy, values)| copy.copy_from_slice(values));
    copy.into_tensor(tensor.layout().shape().clone())
}

impl Floats {
    /// Zeros that are meant to live long, and go back to the system when dropped.
    pub(crate) fn zeros(len: usize) -> Self {
        Self { holding: Holding::Owned(Memory::zeros(len)), len }
    }

    /// A buffer that holds whatever its last user left in it.
    pub(crate) fn scratch(len: usize) -> Self {
        Self { holding: Holding::Reusable(pool::take(len)), len }
    }

    /// The same values, in a buffer that is reused.
    pub(crate) fn widened(halves: &[bf16]) -> Self {
        let mut floats = Self::scratch(halves.len());
        let tasks = floats.par_chunks_mut(8 * TASK).zip(halves.par_chunks(8 * TASK));
        tasks.for_each(|(floats, halves)| {
            vectorised!({
                floats.iter_mut().zip(halves).for_each(|(it, &half)| *it = widen(half))
            });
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
        let holding = std::mem::replace(&mut self.holding, Holding::Borrowed(&mut []));
        if let Holding::Reusable(memory) = holding {
            pool::give_back(memory);
        }
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        match &self.holding {
            Holding::Reusable(memory) | Holding::Owned(memory) => &memory.floats()[..self.len],
            Holding::Borrowed(values) => values,
        }
    }
}

impl DerefMut for Floats {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        match &mut self.holding {
            Holding::Reusable(memory) | Holding::Owned(memory) => {
                &mut memory.floats_mut()[..self.len]
            }
            Holding::Borrowed(values) => values,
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
