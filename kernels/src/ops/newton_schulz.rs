//! Muon's orthogonalisation: `X ← a·X + (b·G + c·G²)·X` with `G = X·Xᵀ`, a few times over.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::product::Product;
use crate::Precision;
use crate::cpu::copy::transpose;
use crate::cpu::matmul::{Matrix, gram, matmul};
use crate::cpu::{Floats, vectorised};
use crate::hardware::is_gpu;
use crate::launch::{Buffer, on_host};
use crate::matrices::{Grid, Matrices};

/// Takes one iteration for each `[a, b, c]` of `coefficients`. `G` is taken along the shorter side.
///
/// # Shapes
/// - `matrices` and result: `[count, height, width]`
pub fn newton_schulz(matrices: Tensor<3>, coefficients: &[[f32; 3]]) -> Tensor<3> {
    if is_gpu(&matrices.device()) {
        return coefficients.iter().fold(matrices, iterate_on_gpu);
    }
    let [count, height, width] = matrices.dims();
    let mut values = Buffer::flat(matrices);
    on_host([&mut values], [], |[values], []| {
        let each = values.par_chunks_mut(height * width);
        each.for_each(|matrix| on_cpu(matrix, [height, width], coefficients));
    });
    values.take().reshape([count, height, width])
}

/// Works on the matrix upright, where `X ← X·(a + b·G + c·G²)` with `G = Xᵀ·X`.
fn on_cpu(matrix: &mut [f32], [height, width]: [usize; 2], coefficients: &[[f32; 3]]) {
    let long = height.max(width);
    let short = height.min(width);
    let mut x = Floats::scratch(matrix.len());
    let mut next = Floats::scratch(matrix.len());
    let mut g = Floats::scratch(short * short);
    let mut factor = Floats::scratch(short * short);
    if height < width {
        transpose(&mut x, height, matrix, width, [height, width]);
    } else {
        x.copy_from_slice(matrix);
    }
    for &[a, b, c] in coefficients {
        let upright = Matrix::new(&x, long, short);
        gram(&mut g, upright);
        gram(&mut factor, Matrix::new(&g, short, short));
        vectorised!({ factor.iter_mut().zip(&*g).for_each(|(it, g)| *it = c * *it + b * g) });
        factor.iter_mut().step_by(short + 1).for_each(|diagonal| *diagonal += a);
        matmul(&mut next, short, upright, Matrix::new(&factor, short, short));
        std::mem::swap(&mut x, &mut next);
    }
    if height < width {
        transpose(matrix, width, &x, height, [width, height]);
    } else {
        matrix.copy_from_slice(&x);
    }
}

fn iterate_on_gpu(x: Tensor<3>, &[a, b, c]: &[f32; 3]) -> Tensor<3> {
    let [_, height, width] = x.dims();
    let is_wide = height <= width;
    let gram = if is_wide {
        multiply(x.clone(), x.clone().transpose())
    } else {
        multiply(x.clone().transpose(), x.clone())
    };
    let factor = multiply(gram.clone(), gram.clone()) * c + gram * b;
    let product = if is_wide { multiply(factor, x.clone()) } else { multiply(x.clone(), factor) };
    product + x * a
}

/// The product of each pair of matrices. It is ours, since Burn's would use TF32 on CUDA.
fn multiply(left: Tensor<3>, right: Tensor<3>) -> Tensor<3> {
    let shape @ [count, rows, columns] = [left.dims()[0], left.dims()[1], right.dims()[2]];
    let mut out =
        Matrices::scratch(Grid::dense(count, rows, columns), left.dtype(), &left.device());
    let [left, right] = [left, right].map(|factor| {
        let [count, rows, columns] = factor.dims();
        Matrices::new(Buffer::flat(factor), Grid::dense(count, rows, columns))
    });
    Product::new(left.factor(), right.factor(), Precision::F32).write(out.target());
    out.buffer.take().reshape(shape)
}
