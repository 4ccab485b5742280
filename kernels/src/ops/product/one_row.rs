//! A product on the CPU whose left factor is one row.

use burn::backend::Flex;
use burn::tensor::{DType, bf16};

use super::Product;
use crate::Precision;
use crate::cpu::matmul::Onto;
use crate::cpu::matmul::one_row::{OneRow, Stored};
use crate::hardware::is_gpu;
use crate::launch::on_host;
use crate::matrices::Target;

impl Product<'_> {
    pub(super) fn is_one_row_on_cpu(self, target: &Target) -> bool {
        target.grid.rows == 1
            && !self.left.is_transposed
            && self.groups.is_none()
            && self.precision == Precision::F32
            && matches!(self.right.matrices.buffer.dtype(), DType::F32 | DType::BF16)
            && !is_gpu(&target.buffer.device())
    }

    /// A kernel would be given a copy of the whole matrix in `f32`.
    pub(super) fn write_one_row(self, target: Target) {
        let mut right =
            self.right.matrices.buffer.tensor().try_into_primitive::<Flex>().expect("on the CPU");
        if !right.is_contiguous() {
            right = right.to_contiguous();
        }
        match right.as_slice::<f32>() {
            Some(floats) => self.write_row_of_each_node(target, floats),
            None => self.write_row_of_each_node::<bf16>(
                target,
                right.as_slice().expect("it has one of the two types"),
            ),
        }
    }

    fn write_row_of_each_node<T: Stored>(self, target: Target, matrices: &[T]) {
        let [left, right] = [self.left.matrices, self.right.matrices];
        let biases = &self.bias.unwrap_or(left).buffer;
        on_host([target.buffer], [&left.buffer, biases], |[out], [rows, biases]| {
            for node in 0..target.grid.nodes {
                let bias = self.bias.map(|bias| Onto::Row(&biases[bias.grid.row(node, 0)]));
                let product = OneRow {
                    row: &rows[left.grid.row(node, 0)],
                    matrix: &matrices[right.grid.row_start(node, 0)..],
                    stride: right.grid.row_stride,
                    is_transposed: self.right.is_transposed,
                    onto: bias.unwrap_or(Onto::itself_if(target.add)),
                };
                product.write(&mut out[target.grid.row(node, 0)]);
            }
        });
    }
}
