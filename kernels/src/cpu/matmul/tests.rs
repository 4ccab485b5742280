use manynode_base::Key;
use proptest::prelude::*;
use pulp::{Simd, WithSimd};

use super::arithmetic::{Arithmetic, Exact, Vector, round_to_bf16};
use super::*;

fn values(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|index| Key::new(seed).at(index).uniform() as f32 - 0.5).collect()
}

fn matrix(data: &[f32], rows: usize, columns: usize, is_transposed: bool) -> Matrix<'_> {
    if is_transposed {
        Matrix::new(data, columns, rows).transpose()
    } else {
        Matrix::new(data, rows, columns)
    }
}

/// Works out all of `product`, with each value of its factors put through `round`.
fn plain_loop(product: Product, round: fn(f32) -> f32) {
    let Product { out: result, left, right, stride, onto, .. } = product;
    let at = |it: Matrix, row, column| round(it.data[row * it.strides[0] + column * it.strides[1]]);
    for row in 0..left.shape[0] {
        for column in 0..right.shape[1] {
            let out = &mut result[row * stride + column];
            let start = match onto {
                Onto::Zeros => 0.0,
                Onto::Itself => *out,
                Onto::Row(values) => values[column],
            };
            *out = (0..left.shape[1]).fold(start, |sum, index| {
                at(left, row, index).mul_add(at(right, index, column), sum)
            });
        }
    }
}

/// The tiles of AVX-512 and NEON, on any processor.
#[derive(Clone, Copy)]
struct Wide<A>(A);

impl<A: Arithmetic> Arithmetic for Wide<A> {
    type Simd = A::Simd;
    const VALUES: usize = A::VALUES;
    const IS_WIDE: bool = true;
    const IS_EXACT: bool = A::IS_EXACT;

    fn simd(self) -> A::Simd {
        self.0.simd()
    }

    fn multiply_add(self, left: Vector<A>, right: Vector<A>, sum: Vector<A>) -> Vector<A> {
        self.0.multiply_add(left, right, sum)
    }

    fn words<'a>(self, factor: Matrix<'a>, space: &'a mut [f32]) -> Matrix<'a> {
        self.0.words(factor, space)
    }
}

/// Two values in a word, as a processor with instructions for `bf16` has them, but on any processor.
#[derive(Clone, Copy)]
struct PlainPairs;

impl Arithmetic for PlainPairs {
    type Simd = pulp::Scalar512b;
    const VALUES: usize = 2;

    fn simd(self) -> pulp::Scalar512b {
        pulp::Scalar512b
    }

    fn multiply_add(
        self,
        left: Vector<Self>,
        right: Vector<Self>,
        sum: Vector<Self>,
    ) -> Vector<Self> {
        let [left, right, sum]: [[f32; 16]; 3] = [left, right, sum].map(bytemuck::cast);
        let half = |word: f32, shift: u32| f32::from_bits(word.to_bits() >> shift << 16);
        let sums: [f32; 16] = std::array::from_fn(|lane| {
            let first = half(left[lane], 0).mul_add(half(right[lane], 0), sum[lane]);
            half(left[lane], 16).mul_add(half(right[lane], 16), first)
        });
        bytemuck::cast(sums)
    }

    fn words<'a>(self, factor: Matrix<'a>, space: &'a mut [f32]) -> Matrix<'a> {
        let [rows, inner] = factor.shape;
        let pairs = inner.div_ceil(2);
        let bits = |row: usize, index: usize| {
            let at = row * factor.strides[0] + index * factor.strides[1];
            if index < inner { round_to_bf16(factor.data[at]).to_bits() } else { 0 }
        };
        for (row, pair) in (0..rows).flat_map(|row| (0..pairs).map(move |pair| (row, pair))) {
            let at = if factor.is_row_major() { row * pairs + pair } else { pair * rows + row };
            space[at] = f32::from_bits(bits(row, 2 * pair) >> 16 | bits(row, 2 * pair + 1));
        }
        matrix(space, rows, pairs, !factor.is_row_major())
    }
}

/// Sides that are small, or whole vectors, or longer than a block.
fn side() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 1..70usize, 2 => (1..6usize).prop_map(|vectors| 16 * vectors), 1 => 250..1100usize]
}

const TRIANGLES: [Option<Triangle>; 5] =
    [None, None, Some(Triangle::UpperResult), Some(Triangle::UpperLeft), Some(Triangle::LowerLeft)];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(160))]

    #[test]
    fn every_instruction_set_gives_the_result_of_a_plain_loop(
        sides in [side(), side(), side()].prop_filter("too slow", |it| it.iter().product::<usize>() < 1 << 23),
        [flip_left, flip_right] in any::<[bool; 2]>(),
        start in 0..3usize,
        triangle in prop::sample::select(TRIANGLES.as_slice()),
    ) {
        let [rows, inner, columns] = sides;
        let mut left = values(1, rows * inner);
        for (at, value) in left.iter_mut().enumerate() {
            let [row, index] = if flip_left { [at % rows, at / rows] } else { [at / inner, at % inner] };
            match triangle {
                Some(Triangle::UpperLeft) if index < row => *value = 0.0,
                Some(Triangle::LowerLeft) if index > row => *value = 0.0,
                _ => {}
            }
        }
        let right = values(2, inner * columns);
        let left = matrix(&left, rows, inner, flip_left);
        let right = matrix(&right, inner, columns, flip_right);
        let stride = columns + 3;
        let before = values(3, rows * stride);
        let bias = values(4, columns);
        let onto = [Onto::Zeros, Onto::Itself, Onto::Row(&bias)][start];
        let result_of_product = |run: &dyn Fn(Product)| {
            let mut out = before.clone();
            run(Product { out: &mut out, stride, left, right, onto, triangle });
            if let Some(Triangle::UpperResult) = triangle {
                (0..rows).for_each(|row| out[row * stride..][..row.min(columns)].fill(0.0));
            }
            out
        };
        let result_of = |run: &dyn Fn(Share)| result_of_product(&|it| run(Share::whole(it)));
        let exact = result_of_product(&|it| plain_loop(it, |value| value));
        let rounded = result_of_product(&|it| plain_loop(it, round_to_bf16));

        prop_assert!(result_of_product(&|it| Factors::Exact.multiply(it)) == exact);
        let in_parts = |mut it: Share| it.cut(2, 3).iter_mut().for_each(|part| Factors::Exact.run(part));
        prop_assert!(result_of(&in_parts) == exact);
        prop_assert!(result_of(&|mut it| (&mut it).with_simd(pulp::Scalar::new())) == exact);
        prop_assert!(result_of(&|mut it| it.in_blocks(Wide(Exact(pulp::Scalar128b)))) == exact);
        prop_assert!(result_of(&|mut it| it.in_blocks(Wide(Exact(pulp::Scalar512b)))) == exact);
        prop_assert!(result_of(&|mut it| instructions::best().dispatch(RoundedShare(&mut it))) == rounded);
        prop_assert!(result_of(&|mut it| it.in_blocks(Wide(PlainPairs))) == rounded);
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = pulp::x86::V3::try_new() {
            prop_assert!(result_of(&|mut it| Simd::vectorize(avx2, &mut it)) == exact);
            prop_assert!(result_of(&|mut it| Simd::vectorize(avx2, RoundedShare(&mut it))) == rounded);
        }
        // A processor's own instructions for `bf16` add the two products of a pair in their own order.
        let best = result_of_product(&|it| Factors::Bf16.multiply(it));
        prop_assert!(best.iter().zip(&rounded).all(|(got, expected)| (got - expected).abs() < 2e-5));
    }
}

#[test]
fn a_gram_matrix_has_the_bits_of_the_whole_product() {
    for [rows, side] in [[3, 1], [40, 7], [9, 10], [9, 26], [300, 70], [70, 400]] {
        let values = values(1, rows * side);
        let matrix = Matrix::new(&values, rows, side);
        let mut whole = vec![0.0; side * side];
        let mut mirrored = whole.clone();
        matmul(&mut whole, side, matrix.transpose(), matrix);
        gram(&mut mirrored, matrix);
        assert!(mirrored == whole, "{rows} x {side}");
    }
}

#[test]
fn rounding_to_bf16_goes_to_the_nearest_and_keeps_what_is_not_finite() {
    let step = 2f32.powi(-7);
    let cases = [
        [1.0 + 0.5 * step, 1.0],
        [1.0 + 0.51 * step, 1.0 + step],
        [1.0 + 1.5 * step, 1.0 + 2.0 * step],
        [f32::MIN, f32::NEG_INFINITY],
        [f32::INFINITY, f32::INFINITY],
    ];
    cases.iter().for_each(|&[value, rounded]| assert_eq!(round_to_bf16(value), rounded));
    assert!(round_to_bf16(f32::from_bits(u32::MAX)).is_nan());
}
