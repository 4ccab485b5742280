//! The engine's memory, as Python sees it.

use std::sync::Arc;

use burn::backend::Flex;
use burn::tensor::{Device, Tensor, TensorData};
use manynode::{Error, Result};
use manynode_kernels::Stretch;
use manynode_kernels::device::is_cpu;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::dlpack::{self, Place};

/// Some floats, which NumPy, PyTorch and JAX take through DLPack without a copy.
///
/// It and all that is made from it own a share of the buffer. The engine copies a shared buffer before it
/// writes, so a view that is kept goes on showing the values that it had.
#[pyclass(module = "manynode._native", frozen)]
#[derive(Clone)]
pub(crate) struct View {
    address: usize,
    len: usize,
    place: Place,
    _owner: Arc<dyn Send + Sync>,
}

impl View {
    /// Of the values themselves on the CPU, and on CUDA if Python `takes_cuda`. Otherwise of a copy on the host.
    pub(super) fn of(Stretch { buffer, range }: Stretch, takes_cuda: bool) -> Result<Self> {
        assert!(range.end <= buffer.dims()[0], "a stretch lies inside its buffer");
        let whole = if is_cpu(&buffer.device()) {
            Self::on_host(buffer)
        } else if takes_cuda && let Some(view) = Self::on_cuda(&buffer)? {
            view
        } else {
            let len = range.len();
            let read: Vec<f32> = buffer.slice([range]).try_into_vec_as().map_err(Error::device)?;
            return Ok(Self::on_host(Tensor::from_data(
                TensorData::new(read, [len]),
                &Device::flex(),
            )));
        };
        let address = whole.address + range.start * size_of::<f32>();
        Ok(Self { address, len: range.len(), ..whole })
    }

    fn on_host(values: Tensor<1>) -> Self {
        let mut tensor = values.try_into_primitive::<Flex>().expect("on the CPU");
        if tensor.as_slice::<f32>().is_none() {
            tensor = tensor.to_contiguous();
        }
        let floats: &[f32] = tensor.as_slice().expect("contiguous floats");
        let address = floats.as_ptr().expose_provenance();
        Self { address, len: floats.len(), place: Place::HOST, _owner: Arc::new(tensor) }
    }

    #[cfg(all(feature = "cuda", not(target_os = "macos")))]
    fn on_cuda(values: &Tensor<1>) -> Result<Option<Self>> {
        use std::any::Any;
        use std::sync::Mutex;

        use burn::backend::Cube;
        use burn_cubecl::cubecl::cuda::CudaRuntime;
        use burn_cubecl::{CubeDevice, kernel::into_contiguous, tensor::CubeTensor};
        use cubecl_server::runtime::Runtime;

        const DLPACK_CUDA: i32 = 2;

        // Under Burn's fusion, a tensor is of another type and has no memory yet.
        let Ok(tensor) = values.clone().try_into_primitive::<Cube>() else { return Ok(None) };
        let Some(tensor) = (&tensor as &dyn Any).downcast_ref::<CubeTensor>() else {
            return Ok(None);
        };
        let CubeDevice::Cuda(card) = &tensor.device else { return Ok(None) };
        let tensor = into_contiguous(tensor.clone());
        let memory = (tensor.client)
            .get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone())
            .map_err(Error::device)?;
        Ok(Some(Self {
            address: memory.resource().ptr as usize,
            len: values.dims()[0],
            place: Place { device_type: DLPACK_CUDA, device_id: card.index as i32 },
            // The first keeps the memory in its place, and the second from being written.
            _owner: Arc::new(Mutex::new((memory, tensor))),
        }))
    }

    #[cfg(not(all(feature = "cuda", not(target_os = "macos"))))]
    fn on_cuda(_: &Tensor<1>) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(super) fn is_on_cuda(&self) -> bool {
        self.place != Place::HOST
    }
}

#[pymethods]
impl View {
    /// The engine has waited for its own stream, so the consumer's need not.
    #[pyo3(signature = (**_options))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        _options: Option<Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::capsule(py, self.address, self.len, self.place, Box::new(self.clone()))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.place.device_type, self.place.device_id)
    }
}
