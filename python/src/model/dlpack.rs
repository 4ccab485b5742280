//! The structures of `dlpack.h`, by which frameworks share tensors, for a vector of `f32`.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// A capsule has this name until a consumer takes over its tensor.
const UNUSED: &CStr = c"dltensor";
const FLOAT: u8 = 2;

/// `DLDevice`
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub(super) device_type: i32,
    pub(super) device_id: i32,
}

impl Place {
    pub(super) const HOST: Self = Self { device_type: 1, device_id: 0 };
}

/// `DLManagedTensor`, with its `DLTensor` and `DLDataType` written out, and then what that points to.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: Place,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
    manager_ctx: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),

    len: i64,
    stride: i64,
    owner: Box<dyn Send>,
}

/// The `len` floats at `address`, which `owner` keeps alive until the consumer has done with them.
pub(super) fn capsule(
    py: Python<'_>,
    address: usize,
    len: usize,
    device: Place,
    owner: Box<dyn Send>,
) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::leak(Box::new(Managed {
        data: ptr::with_exposed_provenance_mut(address),
        device,
        ndim: 1,
        type_code: FLOAT,
        bits: 32,
        lanes: 1,
        shape: ptr::null_mut(),
        strides: ptr::null_mut(),
        byte_offset: 0,
        manager_ctx: ptr::null_mut(),
        deleter: delete,
        len: len as i64,
        stride: 1,
        owner,
    }));
    let pointer = NonNull::from(managed);
    // SAFETY: the box lives until `delete`, which either the consumer or the capsule calls, once.
    let capsule = unsafe {
        let managed = pointer.as_ptr();
        (*managed).shape = &raw mut (*managed).len;
        (*managed).strides = &raw mut (*managed).stride;
        PyCapsule::new_with_pointer_and_destructor(
            py,
            pointer.cast(),
            UNUSED,
            Some(delete_if_unused),
        )
    };
    Ok(capsule?.into_any())
}

/// Any thread may call it, with or without the GIL.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: `capsule` has made it from a box.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the capsule, which still owns its tensor if it has its first name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
