//! The tiles in shared memory that attention on a GPU works with, and their products.
//!
//! A workgroup has [`PARTS`] threads for each row of a tile. Products go from shared memory to
//! shared memory, on tensor cores or without, so the softmax between them is the same code for both.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Device};
use cubecl::prelude::*;

use super::{LARGEST_SIDE, Sizes};
use crate::device::{self, FRAGMENT_ALIGNMENT, Fragment};
use crate::lanes::{load, store};
use crate::launch::{LANES, Lanes};

/// The threads that share a row. Each takes every fourth vector of it.
pub(super) const PARTS: usize = 4;
/// Sides and widths are multiples of this, so that each of those threads has whole vectors.
const MULTIPLE: usize = PARTS * LANES;
/// The sums of wider heads do not fit in a thread's registers.
const WIDEST_HEAD: usize = 256;

/// Four values in the type that products take.
pub(super) type Quad<E> = Vector<E, Const<LANES>>;

/// The tiles of both passes.
#[derive(Clone, Copy)]
pub(super) struct Passes {
    pub(super) forward: Tiles,
    pub(super) backward: Tiles,
}

impl Passes {
    /// The largest tiles that fit, if any do and the device is a GPU.
    pub(super) fn new(sizes: Sizes, dtype: DType, device: &Device) -> Option<Self> {
        let properties = device::properties(device)?;
        // `f32` is multiplied exactly here, so TF32 is of no use.
        let fragment = device::fragment(device, dtype_to_storage_type(dtype));
        let width = sizes.head_width.next_multiple_of(MULTIPLE);
        let longest = sizes.length.next_power_of_two().clamp(MULTIPLE, LARGEST_SIDE);
        let largest = |head_tiles: usize| {
            let sides =
                [longest, longest / 2, longest / 4].into_iter().filter(|&it| it >= MULTIPLE);
            let mut all = sides.map(|side| Tiles { side, width, bytes: dtype.size(), fragment });
            all.find(|tiles| {
                tiles.shared_bytes(head_tiles) <= properties.hardware.max_shared_memory_size
                    && tiles.threads() <= properties.hardware.max_units_per_cube as usize
            })
        };
        let plan = Self { forward: largest(2)?, backward: largest(4)? };
        // An old software adapter would end the loops early, with no error.
        let is_too_long = device::is_software(device) && plan.backward.loop_turns(sizes) > 60_000;
        (width <= WIDEST_HEAD && !is_too_long).then_some(plan)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiles {
    /// The queries in a tile, and the keys.
    pub(super) side: usize,
    /// The width of a head, with zeros added.
    pub(super) width: usize,
    /// Of one value.
    bytes: usize,
    /// The shape that tensor cores multiply, if they are used.
    fragment: Option<Fragment>,
}

impl Tiles {
    pub(super) fn threads(self) -> usize {
        self.side * PARTS
    }

    /// The vectors of a head's row that each thread has.
    pub(super) fn own_columns(self) -> usize {
        self.width / MULTIPLE
    }

    /// The vectors of a row of scores that each thread has.
    pub(super) fn own_scores(self) -> usize {
        self.side / MULTIPLE
    }

    /// The vectors from one row to the next in a tile of queries, keys or values. Sixteen spare
    /// bytes put neighbouring rows into different banks of shared memory.
    pub(super) fn head_stride(self) -> usize {
        (self.width + 16 / self.bytes) / LANES
    }

    /// The same for a tile of weights.
    pub(super) fn weight_stride(self) -> usize {
        (self.side + 16 / self.bytes) / LANES
    }

    /// The same for the `f32` tile that products write.
    pub(super) fn result_stride(self) -> usize {
        self.side.max(self.width) / LANES + 1
    }

    fn shared_bytes(self, head_tiles: usize) -> usize {
        let factors = (head_tiles * self.head_stride() + self.weight_stride()) * self.bytes;
        // One more vector for each row holds what its threads exchange.
        let results = (self.result_stride() + 1) * size_of::<f32>();
        self.side * LANES * (factors + results)
    }

    /// At most how many turns the loops of a thread take, in the kernel with the most.
    fn loop_turns(self, sizes: Sizes) -> usize {
        let of_product = self.width / LANES + 3 * self.width.div_ceil(self.side) + 2;
        sizes.group() * (sizes.length.div_ceil(self.side) + 1) * (4 * of_product + 2)
    }
}

#[cube]
pub(super) fn head_tile<E: Float>(#[comptime] tiles: Tiles) -> Shared<[Quad<E>]> {
    Shared::new_aligned_slice(comptime!(tiles.side * tiles.head_stride()), FRAGMENT_ALIGNMENT)
}

#[cube]
pub(super) fn weight_tile<E: Float>(#[comptime] tiles: Tiles) -> Shared<[Quad<E>]> {
    Shared::new_aligned_slice(comptime!(tiles.side * tiles.weight_stride()), FRAGMENT_ALIGNMENT)
}

#[cube]
pub(super) fn result_tile(#[comptime] tiles: Tiles) -> Shared<[Lanes]> {
    Shared::new_aligned_slice(comptime!(tiles.side * tiles.result_stride()), FRAGMENT_ALIGNMENT)
}

/// This thread's row of every tile.
#[cube]
pub(super) fn own_row() -> usize {
    UNIT_POS as usize / PARTS
}

/// The first column of this thread's vector number `vector`.
#[cube]
pub(super) fn own_column(#[comptime] vector: usize) -> usize {
    (UNIT_POS as usize % PARTS + comptime!(vector * PARTS)) * LANES
}

/// That vector's place in a tile.
#[cube]
pub(super) fn own_place(#[comptime] vector: usize, #[comptime] stride: usize) -> usize {
    own_row() * stride + own_column(vector) / LANES
}

/// That vector of the last product.
#[cube]
pub(super) fn own_result(
    results: &Shared<[Lanes]>,
    #[comptime] vector: usize,
    #[comptime] tiles: Tiles,
) -> Lanes {
    results[own_place(vector, comptime!(tiles.result_stride()))]
}

#[cube]
pub(super) fn set_own_weights<E: Float>(
    weights: &mut Shared<[Quad<E>]>,
    values: Lanes,
    #[comptime] vector: usize,
    #[comptime] tiles: Tiles,
) {
    weights[own_place(vector, comptime!(tiles.weight_stride()))] = Quad::<E>::cast_from(values);
}

/// Zeros for this thread's part of a head's row.
#[cube]
pub(super) fn own_sums(#[comptime] tiles: Tiles) -> Array<Lanes> {
    let mut sums = Array::<Lanes>::new(comptime!(tiles.own_columns()));
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        sums[vector] = Lanes::new(0.0f32);
    }
    sums
}

#[cube]
pub(super) fn add_results(
    sums: &mut Array<Lanes>,
    results: &Shared<[Lanes]>,
    #[comptime] tiles: Tiles,
) {
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        sums[vector] += own_result(results, vector, tiles);
    }
}

/// The values of all threads of this row. There must be a barrier between two calls.
#[cube]
pub(super) fn exchange(value: f32, shared: &mut Shared<[f32]>) -> Lanes {
    shared[UNIT_POS as usize] = value;
    sync_cube();
    let mut all = Lanes::new(0.0f32);
    #[unroll]
    for part in 0..PARTS {
        all.insert(part, shared[own_row() * PARTS + part]);
    }
    all
}

/// Where one head's rows lie in a buffer.
#[derive(CubeType)]
pub(super) struct HeadRows {
    pub(super) start: usize,
    pub(super) stride: usize,
}

/// Fills `tile` with a head's rows from position `first` on, and with zeros past their ends.
#[cube]
pub(super) fn load_tile<E: Float, N: Size>(
    tile: &mut Shared<[Quad<E>]>,
    buffer: &[Vector<E, N>],
    rows: &HeadRows,
    first: usize,
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
) {
    let position = first + own_row();
    let columns = select(position < sizes.length, sizes.head_width, 0usize);
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        let values = load(buffer, rows.start + position * rows.stride, own_column(vector), columns);
        tile[own_place(vector, comptime!(tiles.head_stride()))] = Quad::<E>::cast_from(values);
    }
}

/// Writes `sums` to this thread's part of a head's row, if `position` is in the sequence.
#[cube]
pub(super) fn store_sums<E: Float, N: Size>(
    buffer: &mut [Vector<E, N>],
    sums: &Array<Lanes>,
    rows: &HeadRows,
    position: usize,
    sizes: &Sizes,
    #[comptime] tiles: Tiles,
) {
    let columns = select(position < sizes.length, sizes.head_width, 0usize);
    #[unroll]
    for vector in 0..comptime!(tiles.own_columns()) {
        let start = rows.start + position * rows.stride;
        store(buffer, start, own_column(vector), columns, sums[vector]);
    }
}

/// `results = left · rightᵀ` for two tiles of heads, between two barriers.
#[cube]
pub(super) fn score<E: Float>(
    results: &mut Shared<[Lanes]>,
    left: &Shared<[Quad<E>]>,
    right: &Shared<[Quad<E>]>,
    #[comptime] tiles: Tiles,
) {
    let shape = comptime!(ProductShape {
        inner: tiles.width,
        columns: tiles.side,
        left_stride: tiles.head_stride(),
        is_right_transposed: true,
    });
    multiply::<E>(results, left, right, shape, tiles);
}

/// `results = weights · rows` for a tile of heads, between two barriers.
#[cube]
pub(super) fn mix<E: Float>(
    results: &mut Shared<[Lanes]>,
    weights: &Shared<[Quad<E>]>,
    rows: &Shared<[Quad<E>]>,
    #[comptime] tiles: Tiles,
) {
    let shape = comptime!(ProductShape {
        inner: tiles.side,
        columns: tiles.width,
        left_stride: tiles.weight_stride(),
        is_right_transposed: false,
    });
    multiply::<E>(results, weights, rows, shape, tiles);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ProductShape {
    inner: usize,
    columns: usize,
    left_stride: usize,
    is_right_transposed: bool,
}

#[cube]
fn multiply<E: Float>(
    results: &mut Shared<[Lanes]>,
    left: &Shared<[Quad<E>]>,
    right: &Shared<[Quad<E>]>,
    #[comptime] shape: ProductShape,
    #[comptime] tiles: Tiles,
) {
    sync_cube();
    if comptime!(tiles.fragment.is_some()) {
        multiply_fragments::<E>(results, left, right, shape, tiles);
    } else {
        multiply_plainly::<E>(results, left, right, shape, tiles);
    }
    sync_cube();
}

/// Each subgroup of threads computes some fragments of the result.
#[cube]
fn multiply_fragments<E: Float>(
    results: &mut Shared<[Lanes]>,
    left: &Shared<[Quad<E>]>,
    right: &Shared<[Quad<E>]>,
    #[comptime] shape: ProductShape,
    #[comptime] tiles: Tiles,
) {
    let fragment = comptime!(tiles.fragment.unwrap_or_default());
    let right_stride = comptime!(tiles.head_stride());
    let result_stride = comptime!(tiles.result_stride());
    let across = comptime!(shape.columns / fragment.n);
    let count = comptime!(tiles.side / fragment.m * across);
    for at in range_stepped(PLANE_POS as usize, count, (CUBE_DIM / PLANE_DIM) as usize) {
        let row = at / across * fragment.m;
        let column = at % across * fragment.n;
        let sums = cmma::Matrix::<f32>::from_value(
            cmma::MatrixIdent::Accumulator,
            fragment.m,
            fragment.n,
            fragment.k,
            cmma::MatrixLayout::Undefined,
            0.0f32,
        );
        for step in 0..comptime!(shape.inner / fragment.k) {
            let inner = step * fragment.k;
            let left_start = row * shape.left_stride + inner / LANES;
            let right_start = if comptime!(shape.is_right_transposed) {
                column * right_stride + inner / LANES
            } else {
                inner * right_stride + column / LANES
            };
            let right_layout = if comptime!(shape.is_right_transposed) {
                cmma::MatrixLayout::ColMajor
            } else {
                cmma::MatrixLayout::RowMajor
            };
            let first = cmma::Matrix::<Quad<E>>::from_slice(
                cmma::MatrixIdent::A,
                fragment.m,
                fragment.n,
                fragment.k,
                cmma::MatrixLayout::RowMajor,
                &left[left_start..left.len()],
                comptime!((shape.left_stride * LANES) as u32),
            );
            let second = cmma::Matrix::<Quad<E>>::from_slice(
                cmma::MatrixIdent::B,
                fragment.m,
                fragment.n,
                fragment.k,
                right_layout,
                &right[right_start..right.len()],
                comptime!((right_stride * LANES) as u32),
            );
            cmma::execute(&first, &second, &sums, &sums);
        }
        let end = results.len();
        cmma::store(
            &mut results[row * result_stride + column / LANES..end],
            &sums,
            comptime!((result_stride * LANES) as u32),
            cmma::MatrixLayout::RowMajor,
        );
    }
}

/// Each thread computes one vector of several rows at a time, and keeps their sums in registers.
#[cube]
fn multiply_plainly<E: Float>(
    results: &mut Shared<[Lanes]>,
    left: &Shared<[Quad<E>]>,
    right: &Shared<[Quad<E>]>,
    #[comptime] shape: ProductShape,
    #[comptime] tiles: Tiles,
) {
    let right_stride = comptime!(tiles.head_stride());
    let rows = comptime!(tiles.side / MULTIPLE);
    let blocks = comptime!(MULTIPLE * shape.columns / LANES);
    for block in range_stepped(UNIT_POS as usize, blocks, comptime!(tiles.threads())) {
        let first_row = block % MULTIPLE;
        let vector = block / MULTIPLE;
        let mut sums = Array::<Lanes>::new(rows);
        #[unroll]
        for row in 0..rows {
            sums[row] = Lanes::new(0.0f32);
        }
        for inner in 0..comptime!(shape.inner / LANES) {
            let mut rights = Array::<Lanes>::new(LANES);
            #[unroll]
            for lane in 0..LANES {
                let at = if comptime!(shape.is_right_transposed) {
                    (vector * LANES + lane) * right_stride + inner
                } else {
                    (inner * LANES + lane) * right_stride + vector
                };
                rights[lane] = Lanes::cast_from(right[at]);
            }
            #[unroll]
            for row in 0..rows {
                let at = (first_row + row * MULTIPLE) * shape.left_stride + inner;
                let lefts = Lanes::cast_from(left[at]);
                let mut sum = sums[row];
                #[unroll]
                for lane in 0..LANES {
                    if comptime!(shape.is_right_transposed) {
                        sum.insert(lane, sum.extract(lane) + (lefts * rights[lane]).vector_sum());
                    } else {
                        sum += Lanes::new(lefts.extract(lane)) * rights[lane];
                    }
                }
                sums[row] = sum;
            }
        }
        #[unroll]
        for row in 0..rows {
            let at = (first_row + row * MULTIPLE) * comptime!(tiles.result_stride()) + vector;
            results[at] = sums[row];
        }
    }
}
