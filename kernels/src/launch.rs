//! The Burn backend extension through which every kernel runs.

use std::sync::Arc;

use burn::backend::{Backend, Cube, DispatchKindConversion, DispatchTensor, Flex};
use burn::backend::{cubecl::dtype_to_storage_type, tensor::FloatTensor, tensor::IntTensor};
use burn::backend::{flex::FlexTensor, ops::FloatTensorOps};
use burn::tensor::{DType, Device, FloatDType, Int, Tensor};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::{calculate_cube_count_elemwise, client::Client, ir::ElemType, prelude::*};

use crate::cpu::{Floats, unshared};
use crate::hardware::is_cpu;
use crate::{Error, Result};

/// Floats in one vector load on a GPU.
pub(crate) const LANES: usize = 4;
/// Threads in one workgroup.
pub(crate) const THREADS: usize = 128;
/// About as many threads as a large GPU needs to reach its bandwidth: an H100 holds 132 x 2,048.
pub(crate) const BUSY_THREADS: usize = 1 << 18;
/// The turns that a thread may take in its main loop. Mesa 22.3 ends all of a thread's loops, with
/// no error, once they have taken 65,535 turns together.
pub(crate) const LOOP_TURNS: usize = 1 << 15;
pub(crate) type Lanes = Vector<f32, Const<LANES>>;

/// An operation that changes `WRITES` buffers in place and reads `READS` others.
///
/// Together they may be six: WebGPU guarantees eight bindings and CubeCL takes two. The CPU version
/// always sees `f32`: a half-precision buffer is widened for it, and rounded again if it is written.
pub(crate) trait Kernel<const WRITES: usize, const READS: usize>:
    Send + Sync + 'static
{
    fn cpu(&self, writes: [&mut [f32]; WRITES], reads: [&[f32]; READS]);
    fn gpu(&self, gpu: &Gpu, writes: [BufferArg; WRITES], reads: [BufferArg; READS]);
}

/// Runs `kernel` on the device that holds the buffers.
pub(crate) fn launch<const WRITES: usize, const READS: usize>(
    kernel: impl Kernel<WRITES, READS>,
    mut writes: [&mut Buffer; WRITES],
    reads: [&Buffer; READS],
) {
    let taken = writes.each_mut().map(|buffer| buffer.take());
    let reads = reads.map(Buffer::tensor);
    let written = if is_cpu(&taken[0].device()) {
        launch_on::<Flex, WRITES, READS>(kernel, taken, reads)
    } else {
        launch_on::<Cube, WRITES, READS>(kernel, taken, reads)
    };
    for (buffer, tensor) in writes.into_iter().zip(written) {
        buffer.0 = Some(tensor);
    }
}

/// Lets `work` have buffers that lie on the CPU, for an operation that a GPU puts together from others.
pub(crate) fn on_host<const WRITES: usize, const READS: usize>(
    mut writes: [&mut Buffer; WRITES],
    reads: [&Buffer; READS],
    work: impl FnOnce([&mut [f32]; WRITES], [&[f32]; READS]),
) {
    let primitive = |tensor: Tensor<1>| tensor.try_into_primitive::<Flex>().expect("on the CPU");
    let taken = writes.each_mut().map(|buffer| primitive(buffer.take()));
    let written = with_slices(taken, reads.map(|buffer| primitive(buffer.tensor())), work);
    for (buffer, tensor) in writes.into_iter().zip(written) {
        buffer.0 = Some(Tensor::from_primitive::<Flex>(tensor));
    }
}

fn launch_on<B: InPlace, const WRITES: usize, const READS: usize>(
    kernel: impl Kernel<WRITES, READS>,
    writes: [Tensor<1>; WRITES],
    reads: [Tensor<1>; READS],
) -> [Tensor<1>; WRITES]
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let primitive = |tensor: Tensor<1>| {
        tensor.try_into_primitive::<B>().expect("operands are checked to share a device")
    };
    B::run(Arc::new(kernel), writes.map(primitive), reads.map(primitive))
        .map(Tensor::from_primitive::<B>)
}

/// The extension. Buffers are taken by value, so that an unshared one is written where it lies.
trait InPlace: Backend {
    fn run<const WRITES: usize, const READS: usize>(
        kernel: Arc<impl Kernel<WRITES, READS>>,
        writes: [FloatTensor<Self>; WRITES],
        reads: [FloatTensor<Self>; READS],
    ) -> [FloatTensor<Self>; WRITES];

    /// The same bits as floats, since kernels take buffers of one kind. The tensor has `i32`.
    fn as_floats(integers: IntTensor<Self>) -> FloatTensor<Self>;
}

impl InPlace for Flex {
    fn run<const WRITES: usize, const READS: usize>(
        kernel: Arc<impl Kernel<WRITES, READS>>,
        writes: [FlexTensor; WRITES],
        reads: [FlexTensor; READS],
    ) -> [FlexTensor; WRITES] {
        #[cfg(feature = "stand-in")]
        if let Some(client) = crate::stand_in::client() {
            launch_on_stand_in(&*kernel, client, &writes, &reads);
            return writes;
        }
        with_slices(writes, reads, |writes, reads| kernel.cpu(writes, reads))
    }

    fn as_floats(integers: FlexTensor) -> FlexTensor {
        let integers = integers.to_contiguous();
        let bits: &[f32] = bytemuck::cast_slice(integers.storage::<i32>());
        let mut floats = Floats::scratch(bits.len());
        floats.copy_from_slice(bits);
        floats.into_tensor([bits.len()])
    }
}

#[cfg(feature = "stand-in")]
fn launch_on_stand_in<const WRITES: usize, const READS: usize>(
    kernel: &impl Kernel<WRITES, READS>,
    client: Client,
    writes: &[FlexTensor; WRITES],
    reads: &[FlexTensor; READS],
) {
    let bind = |tensor: &FlexTensor| {
        let len = burn::backend::TensorMetadata::shape(tensor).num_elements();
        // SAFETY: the handle has room for this many values.
        unsafe { BufferArg::from_raw_parts(client.empty(len * tensor.dtype().size()), len) }
    };
    let types = writes.iter().chain(reads).map(|it| dtype_to_storage_type(it.dtype())).collect();
    let gpu = Gpu { client: client.clone(), types };
    kernel.gpu(&gpu, writes.each_ref().map(bind), reads.each_ref().map(bind));
}

/// Shows `work` the tensors as slices of `f32`, and gives those that it has written their type back.
fn with_slices<const WRITES: usize, const READS: usize>(
    writes: [FlexTensor; WRITES],
    reads: [FlexTensor; READS],
    work: impl FnOnce([&mut [f32]; WRITES], [&[f32]; READS]),
) -> [FlexTensor; WRITES] {
    let mut types = writes.each_ref().map(FlexTensor::dtype).into_iter();
    // A buffer that spans its whole allocation is its own contiguous form.
    let mut writes = writes.map(|tensor| convert(tensor, DType::F32).to_contiguous()).map(unshared);
    let reads = reads.map(|tensor| convert(tensor, DType::F32)).map(|tensor| {
        if tensor.as_slice::<f32>().is_some() { tensor } else { tensor.to_contiguous() }
    });
    work(
        writes.each_mut().map(FlexTensor::storage_mut),
        reads.each_ref().map(|tensor| tensor.as_slice().expect("made contiguous above")),
    );
    writes.map(|tensor| convert(tensor, types.next().expect("a type for each buffer")))
}

fn convert(tensor: FlexTensor, dtype: DType) -> FlexTensor {
    // A frozen matrix comes this way in each product, where Burn's cast would ask the system for memory.
    if (tensor.dtype(), dtype) == (DType::BF16, DType::F32)
        && let Some(halves) = tensor.as_slice()
    {
        return Floats::widened(halves).into_tensor(tensor.layout().shape().clone());
    }
    if tensor.dtype() == dtype { tensor } else { Flex::float_cast(tensor, FloatDType::from(dtype)) }
}

impl InPlace for CubeBackend {
    fn run<const WRITES: usize, const READS: usize>(
        kernel: Arc<impl Kernel<WRITES, READS>>,
        writes: [CubeTensor; WRITES],
        reads: [CubeTensor; READS],
    ) -> [CubeTensor; WRITES] {
        let writes = writes
            .map(into_contiguous)
            .map(|tensor| if tensor.can_mut() { tensor } else { tensor.copy() });
        let types = writes.iter().chain(&reads).map(|it| dtype_to_storage_type(it.dtype)).collect();
        kernel.gpu(
            &Gpu { client: writes[0].client.clone(), types },
            writes.clone().map(CubeTensor::into_buffer_arg),
            reads.map(into_contiguous).map(CubeTensor::into_buffer_arg),
        );
        writes
    }

    fn as_floats(integers: CubeTensor) -> CubeTensor {
        CubeTensor { dtype: DType::F32, ..integers }
    }
}

#[cfg(feature = "fusion")]
impl<B> InPlace for burn::backend::fusion::Fusion<B>
where
    B: InPlace + burn::backend::fusion::FusionBackend,
{
    fn run<const WRITES: usize, const READS: usize>(
        kernel: Arc<impl Kernel<WRITES, READS>>,
        writes: [FloatTensor<Self>; WRITES],
        reads: [FloatTensor<Self>; READS],
    ) -> [FloatTensor<Self>; WRITES] {
        use burn::backend::fusion::custom::*;

        let client = writes[0].client.clone();
        let writes = writes.map(|it| it.into_ir());
        let reads = reads.map(|it| it.into_ir());
        let outputs = writes.each_ref().map(|input| {
            TensorIr::uninit(client.create_empty_handle(), input.shape.clone(), input.dtype)
        });
        let inputs = [writes.as_slice(), reads.as_slice()].concat();
        let description = OperationIr::Custom(CustomOpIr::new("manynode", &inputs, &outputs));
        let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
            let writes = writes.each_ref().map(|it| handles.get_float_tensor::<B>(it));
            let reads = reads.each_ref().map(|it| handles.get_float_tensor::<B>(it));
            for (output, tensor) in outputs.iter().zip(B::run(kernel.clone(), writes, reads)) {
                handles.register_float_tensor::<B>(&output.id, tensor);
            }
            Ok(())
        });
        let mut results = client.register(StreamId::current(), description, operation).into_iter();
        std::array::from_fn(|_| results.next().expect("one result for each output"))
    }

    fn as_floats(integers: IntTensor<Self>) -> FloatTensor<Self> {
        use burn::backend::fusion::custom::*;

        let client = integers.client.clone();
        let inputs = [integers.into_ir()];
        let shape = inputs[0].shape.clone();
        let outputs = [TensorIr::uninit(client.create_empty_handle(), shape, DType::F32)];
        let description = OperationIr::Custom(CustomOpIr::new("as floats", &inputs, &outputs));
        let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
            let floats = B::as_floats(handles.get_int_tensor::<B>(&inputs[0]));
            handles.register_float_tensor::<B>(&outputs[0].id, floats);
            Ok(())
        });
        client.register(StreamId::current(), description, operation).remove(0)
    }
}

/// What a kernel needs to launch on a CubeCL device.
pub(crate) struct Gpu {
    pub(crate) client: Client,
    pub(crate) types: Vec<ElemType>,
}

impl Gpu {
    /// The types of the kernel's first buffers: those that it writes, then those that it reads.
    pub(crate) fn types<const COUNT: usize>(&self) -> [ElemType; COUNT] {
        std::array::from_fn(|at| self.types[at])
    }

    /// At least `count` workgroups. Past 65,535 there are a few more, so kernels check bounds.
    pub(crate) fn workgroups(&self, count: usize) -> CubeCount {
        calculate_cube_count_elemwise(&self.client, count, CubeDim::new_single())
    }

    /// Workgroups of [`THREADS`] that give a thread to each of `count` items.
    pub(crate) fn threads(&self, count: usize) -> (CubeCount, CubeDim) {
        (self.workgroups(count.div_ceil(THREADS)), CubeDim::new_1d(THREADS as u32))
    }

    /// Copies a small table to the device.
    pub(crate) fn upload<T: bytemuck::Pod>(&self, values: &[T]) -> BufferArg {
        let handle = self.client.create_from_slice(bytemuck::cast_slice(values));
        // SAFETY: the handle was just made from this many elements.
        unsafe { BufferArg::from_raw_parts(handle, values.len()) }
    }
}

/// Starts a CubeCL kernel on `threads`: the number of its workgroups and their size, as from [`Gpu::threads`].
/// No index is checked, so this needs an `unsafe` block that says why the kernel stays inside its buffers.
macro_rules! dispatch {
    ($gpu:expr, $threads:expr, $kernel:ident($($argument:expr),* $(,)?)) => {{
        let (count, dim) = $threads;
        $kernel::launch_unchecked(&$gpu.client, count, dim, $($argument),*)
    }};
}
pub(crate) use dispatch;

/// The same buffer, for a further launch.
pub(crate) fn again(buffer: &BufferArg) -> BufferArg {
    match buffer {
        // SAFETY: the length is the one that the buffer was first bound with.
        BufferArg::Handle { handle } => unsafe {
            BufferArg::from_raw_parts_binding(handle.handle.clone(), buffer.len())
        },
        BufferArg::Alias { input_pos, .. } => BufferArg::alias(*input_pos, buffer.len()),
    }
}

/// This thread's number in a launch laid out by [`Gpu::threads`].
#[cube]
pub(crate) fn thread() -> usize {
    CUBE_POS * THREADS + UNIT_POS as usize
}

/// A flat float tensor that can be lent to a kernel by value. Unless said otherwise it has `f32`.
#[derive(Clone, Debug)]
pub(crate) struct Buffer(Option<Tensor<1>>);

impl Buffer {
    pub(crate) fn new(tensor: Tensor<1>) -> Self {
        Self(Some(tensor))
    }

    pub(crate) fn zeros(len: usize, device: &Device) -> Self {
        Self::new(if is_cpu(device) {
            Tensor::from_primitive::<Flex>(Floats::zeros(len).into_tensor([len]))
        } else {
            Tensor::zeros([len], (device, DType::F32))
        })
    }

    pub(crate) fn from_values(values: &[f32], device: &Device) -> Self {
        Self::new(Tensor::from_data(values, (device, DType::F32)))
    }

    /// A buffer with arbitrary content, for a kernel to fill or to bind without using.
    pub(crate) fn scratch(len: usize, device: &Device) -> Self {
        Self::new(if is_cpu(device) {
            Tensor::from_primitive::<Flex>(Floats::scratch(len).into_tensor([len]))
        } else {
            Tensor::empty([len], (device, DType::F32))
        })
    }

    /// As [`scratch`](Self::scratch), of any float type.
    pub(crate) fn scratch_of(len: usize, dtype: DType, device: &Device) -> Self {
        if dtype == DType::F32 {
            return Self::scratch(len, device);
        }
        Self::new(Tensor::empty([len], (device, dtype)))
    }

    /// What a kernel binds in place of a buffer that it will not touch.
    pub(crate) fn unused(device: &Device) -> Self {
        Self::scratch(LANES, device)
    }

    /// The values of `tensor`, row after row.
    pub(crate) fn flat<const D: usize>(tensor: Tensor<D>) -> Self {
        let len = tensor.shape().num_elements();
        Self::new(tensor.without_autodiff().reshape([len]))
    }

    /// A buffer that kernels read as `u32`.
    pub(crate) fn indices<const D: usize>(indices: Tensor<D, Int>) -> Self {
        fn on<B: InPlace>(indices: Tensor<1, Int>) -> Tensor<1>
        where
            DispatchTensor: DispatchKindConversion<B>,
        {
            let indices = indices.try_into_primitive::<B>().expect("the device was looked at");
            Tensor::from_primitive::<B>(B::as_floats(indices))
        }

        let len = indices.shape().num_elements();
        let indices = indices.without_autodiff().reshape([len]).cast(DType::I32);
        Self::new(if is_cpu(&indices.device()) { on::<Flex>(indices) } else { on::<Cube>(indices) })
    }

    pub(crate) fn dtype(&self) -> DType {
        self.held().dtype()
    }

    pub(crate) fn device(&self) -> Device {
        self.held().device()
    }

    /// The same values in another type.
    pub(crate) fn cast(mut self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        if !is_cpu(&self.device()) {
            return Self::new(self.take().cast(dtype));
        }
        let tensor = self.take().try_into_primitive::<Flex>().expect("on the CPU");
        Self::new(Tensor::from_primitive::<Flex>(convert(tensor, dtype)))
    }

    fn held(&self) -> &Tensor<1> {
        self.0.as_ref().expect("a buffer is lent out only during a launch")
    }

    pub(crate) fn tensor(&self) -> Tensor<1> {
        self.held().clone()
    }

    pub(crate) fn take(&mut self) -> Tensor<1> {
        self.0.take().expect("a buffer is lent out only during a launch")
    }

    pub(crate) fn read(&self) -> Result<Vec<f32>> {
        self.tensor().try_into_vec_as().map_err(Error::execution)
    }
}
