//! An array of Python's as a tensor.

use std::mem::MaybeUninit;
use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use manynode::{Error, Result};
use manynode_kernels::device::is_cpu;
use manynode_train::Span;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Contiguous `f32` that a pass has returned, and has done with.
#[derive(Clone)]
pub(super) struct HostArray(Arc<PyBuffer<f32>>);

impl FromPyObject<'_, '_> for HostArray {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let buffer = PyBuffer::get(&object)?;
        if !buffer.is_c_contiguous() || buffer.item_count() == 0 {
            return Err(PyValueError::new_err("a pass must return contiguous arrays with values"));
        }
        Ok(Self(Arc::new(buffer)))
    }
}

impl HostArray {
    /// The values of `span` as `[1, values]`, for an operation that only reads them. The CPU reads them
    /// where they lie.
    pub(super) fn as_operand(&self, span: &Span, device: &Device) -> Result<Tensor<2>> {
        if !is_cpu(device) {
            return self.copied(span, device);
        }
        let len = self.values_of(span)?.len();
        // SAFETY: the controller shows this many initialised bytes for as long as it lives.
        let bytes = unsafe { Bytes::from_controller(Box::new(self.clone()), self.0.len_bytes()) };
        let tensor = FlexTensor::new(bytes, Layout::contiguous([1, len].into()), DType::F32);
        Ok(Tensor::from_primitive::<Flex>(tensor))
    }

    /// The same in memory of its own.
    pub(super) fn copied(&self, span: &Span, device: &Device) -> Result<Tensor<2>> {
        let values = self.values_of(span)?;
        let data = TensorData::new(values.to_vec(), [1, values.len()]);
        Ok(Tensor::from_data(data, (device, DType::F32)))
    }

    fn values_of(&self, span: &Span) -> Result<&[f32]> {
        let values = self.values();
        if values.len() == span.columns.len() {
            return Ok(values);
        }
        let Span { name, columns, .. } = span;
        let [got, needed] = [values.len(), columns.len()];
        Err(Error::Contract(format!(
            "the model gave {got} values for `{name}`, which has {needed}"
        )))
    }

    fn values(&self) -> &[f32] {
        // SAFETY: the buffer is contiguous, aligned and not empty, and its exporter keeps it in place until
        // it is released. The pass that made it has returned, so nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), self.0.item_count()) }
    }
}

impl AllocationController for HostArray {
    fn alloc_align(&self) -> usize {
        align_of::<f32>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn memory(&self, _: AccessPolicy) -> std::result::Result<&[MaybeUninit<u8>], AccessError> {
        let values = self.values();
        // SAFETY: the same memory, seen as bytes.
        Ok(unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> std::result::Result<&mut [MaybeUninit<u8>], AccessError> {
        Err(AccessError::WouldCopy)
    }
}
