use burn::tensor::{Int, Tensor};

use super::Weight;
use super::fused::{self, Layer, Operands, Target};
use crate::cpu::{Floats, vectorised};

/// The rows of `table` that `indices` name.
///
/// # Shapes
/// - `table`: `[entries, width]`
/// - `indices`: `[sequences, length]`
/// - result: `[sequences, length, width]`
pub fn embedding(table: Weight, indices: Tensor<2, Int>) -> Tensor<3> {
    let ([entries, width], nodes) = (table.shape("embedding"), table.nodes());
    let [sequences, length] = indices.dims();
    let rows = table.rows_per_node("embedding", sequences * length);
    let shape = [sequences, length, width];

    if fused::is_fusable(&table.values) {
        let layer = Embedding { rows, width, indices: host_indices("embedding", indices, entries) };
        return fused::apply(layer, None::<Tensor<1>>, vec![table], shape);
    }
    let first_entries =
        Tensor::<1, Int>::arange(0..nodes as i64, &indices.device()) * entries as i64;
    let indices = indices.reshape([nodes, rows]) + first_entries.unsqueeze_dim(1);
    table.values.reshape([nodes * entries, width]).select(0, indices.flatten(0, 1)).reshape(shape)
}

/// The values of an integer tensor on the CPU, which must be below `limit`.
pub(super) fn host_indices<const D: usize>(
    operation: &str,
    indices: Tensor<D, Int>,
    limit: usize,
) -> Vec<usize> {
    let checked = |index: i64| {
        let fits = usize::try_from(index).ok().filter(|&index| index < limit);
        fits.unwrap_or_else(|| panic!("{operation}: index {index} is outside 0..{limit}"))
    };
    let indices: Vec<i64> = indices.try_into_vec_as().expect("reading from the CPU cannot fail");
    indices.into_iter().map(checked).collect()
}

struct Embedding {
    /// For each node.
    rows: usize,
    width: usize,
    indices: Vec<usize>,
}

impl Layer for Embedding {
    const KEEPS_INPUT: bool = false;

    fn forward(&mut self, operands: &Operands) -> Floats {
        let mut output = Floats::scratch(self.indices.len() * self.width);
        for (row, (out, index)) in
            output.chunks_exact_mut(self.width).zip(&self.indices).enumerate()
        {
            let table = operands.weight(0, row / self.rows).expect("an embedding has a table");
            out.copy_from_slice(&table[index * self.width..][..self.width]);
        }
        output
    }

    fn weight_gradient(&self, _: &Operands, upstream: &[f32], mut target: Target) {
        let first = target.node * self.rows;
        let rows = upstream[first * self.width..].chunks_exact(self.width);
        let table = target.accumulator();
        vectorised!({
            for (row, index) in rows.zip(&self.indices[first..first + self.rows]) {
                table[index * self.width..]
                    .iter_mut()
                    .zip(row)
                    .for_each(|(sum, value)| *sum += value);
            }
        });
    }
}
