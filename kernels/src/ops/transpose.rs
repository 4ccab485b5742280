use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

use crate::cpu::copy::transpose;
use crate::hardware::is_cpu;
use crate::launch::{Buffer, on_host};

/// The rows of the result that a thread writes at once.
const BAND: usize = 64;

/// A copy with the last two dimensions swapped, outside autodiff. Burn's own gives a view, which every layer would
/// copy again.
pub fn transposed<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let view = tensor.clone().without_autodiff().swap_dims(D - 2, D - 1);
    let shape = view.dims();
    let device = view.device();
    if D > 2 || !is_cpu(&device) || view.dtype() != DType::F32 || shape.contains(&0) {
        return Buffer::flat(view).take().reshape(shape);
    }
    let [height, width] = [shape[0], shape[1]];
    let mut copy = Buffer::zeros(height * width, &device);
    on_host([&mut copy], [&Buffer::flat(tensor)], |[copy], [values]| {
        copy.par_chunks_mut(BAND * width).enumerate().for_each(|(band, rows)| {
            let count = rows.len() / width;
            transpose(rows, width, &values[band * BAND..], height, [width, count]);
        });
    });
    copy.take().reshape(shape)
}
