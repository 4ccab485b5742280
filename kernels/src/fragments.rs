//! Products on any tensor cores, through CubeCL's *fragments*: small matrices that a subgroup holds.
//!
//! A *crew* of threads keeps a block of sums. On most cards it is one subgroup. Where the driver may
//! pick the size of subgroups, a crew is as large as the largest, and smaller ones share its columns.

use burn::tensor::Device;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

use crate::Precision;
use crate::hardware::{self, Fragment};
use crate::launch::{LANES, Lanes};

/// Tensor cores load from addresses that are multiples of this many bytes.
pub(crate) const FRAGMENT_ALIGNMENT: usize = 32;
/// Spare bytes after each row in shared memory put its neighbours into other banks.
pub(crate) const SPARE_BYTES: usize = 16;
const F32: ElemType = ElemType::Float(FloatKind::F32);

impl Fragment {
    pub(crate) fn vectors(self) -> usize {
        self.m * self.n / LANES
    }
}

/// What a device's tensor cores multiply, and with how many threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cores {
    pub(crate) fragment: Fragment,
    pub(crate) factors: ElemType,
    /// The threads of a crew.
    pub(crate) crew: usize,
    pub(crate) smallest_subgroup: usize,
    largest_subgroup: usize,
}

impl Cores {
    /// Metal has no sums in `f32` for `bf16`, but it has factors in `f32`, which hold any other type.
    pub(crate) fn find(device: &Device, precision: Precision) -> Option<Self> {
        let with = |factors| Some((factors, Fragment::find(device, factors)?));
        let (factors, fragment) = with(precision.factors()).or_else(|| with(F32))?;
        let hardware = &hardware::properties(device)?.hardware;
        let smallest_subgroup = hardware.plane_size_min as usize;
        let largest_subgroup = hardware.plane_size_max.max(32) as usize;
        Some(Self {
            fragment,
            factors,
            crew: largest_subgroup,
            smallest_subgroup,
            largest_subgroup,
        })
    }

    pub(crate) fn with_twice_the_crew(self) -> Self {
        Self { crew: 2 * self.crew, ..self }
    }

    pub(crate) fn is_crew_one_subgroup(self) -> bool {
        self.crew == self.smallest_subgroup
    }

    /// The vectors of the [`Window`] for this many crews.
    pub(crate) fn window_vectors(self, crews: usize) -> usize {
        crews * self.crew / self.smallest_subgroup * self.fragment.vectors()
    }
}

#[cube]
pub(crate) fn subgroup_size(#[comptime] cores: Cores) -> usize {
    if comptime!(cores.smallest_subgroup == cores.largest_subgroup) {
        comptime!(cores.largest_subgroup).runtime()
    } else {
        PLANE_DIM as usize
    }
}

#[cube]
fn subgroups_in_crew(#[comptime] cores: Cores) -> usize {
    cores.crew / subgroup_size(cores)
}

/// The number of this thread's crew.
#[cube]
pub(crate) fn own_crew(#[comptime] cores: Cores) -> usize {
    PLANE_POS as usize / subgroups_in_crew(cores)
}

/// How a factor lies in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    /// Whether its rows are rows of the left factor or columns of the right one.
    pub(crate) rows_are_outer: bool,
    /// The values in a vector.
    pub(crate) vector: usize,
    /// The vectors from one row to the next.
    pub(crate) stride: usize,
}

impl Layout {
    /// For the left factor (`A`) or the right one (`B`).
    fn order(self, ident: cmma::MatrixIdent) -> cmma::MatrixLayout {
        let is_as_stored = self.rows_are_outer == (ident == cmma::MatrixIdent::A);
        if is_as_stored { cmma::MatrixLayout::RowMajor } else { cmma::MatrixLayout::ColMajor }
    }
}

/// The vector that has this outer and this inner index.
#[cube]
pub(crate) fn offset(outer: usize, inner: usize, #[comptime] layout: Layout) -> usize {
    if comptime!(layout.rows_are_outer) {
        outer * layout.stride + inner / layout.vector
    } else {
        inner * layout.stride + outer / layout.vector
    }
}

#[cube]
fn load_fragment<S: Float, N: Size>(
    factor: &[Vector<S, N>],
    outer: usize,
    inner: usize,
    #[comptime] ident: cmma::MatrixIdent,
    #[comptime] layout: Layout,
    #[comptime] fragment: Fragment,
) -> cmma::Matrix<Vector<S, N>> {
    cmma::Matrix::<Vector<S, N>>::from_slice(
        ident,
        fragment.m,
        fragment.n,
        fragment.k,
        comptime!(layout.order(ident)),
        &factor[offset(outer, inner, layout)..factor.len()],
        comptime!((layout.stride * layout.vector) as u32),
    )
}

/// Threads cannot read a fragment, so each subgroup has room for one in shared memory.
pub(crate) type Window = Shared<[Lanes]>;

/// Four sums that a [`Window`] shows.
#[derive(CubeType)]
pub(crate) struct Shown {
    /// In the crew's block.
    pub(crate) row: usize,
    pub(crate) column: usize,
    /// In the window.
    pub(crate) index: usize,
}

/// A subgroup's part of its crew's block of sums, column after column of fragments.
#[derive(CubeType)]
pub(crate) struct Sums {
    fragments: Sequence<cmma::Matrix<f32>>,
    /// Of this subgroup's part of a [`Window`].
    window_start: usize,
    /// The fragments of the whole block.
    #[cube(comptime)]
    down: usize,
    #[cube(comptime)]
    across: usize,
    /// The most fragments that a subgroup has.
    #[cube(comptime)]
    pub(crate) count: usize,
    #[cube(comptime)]
    pub(crate) cores: Cores,
}

#[cube]
impl Sums {
    pub(crate) fn zeros(
        #[comptime] rows: usize,
        #[comptime] columns: usize,
        #[comptime] cores: Cores,
    ) -> Sums {
        let fragment = comptime!(cores.fragment);
        let down = comptime!(rows / fragment.m);
        let across = comptime!(columns / fragment.n);
        let count = comptime!(down * across.div_ceil(cores.crew / cores.largest_subgroup));
        let mut fragments = Sequence::new();
        #[unroll]
        for _ in 0..count {
            fragments.push(cmma::Matrix::<f32>::from_value(
                cmma::MatrixIdent::Accumulator,
                fragment.m,
                fragment.n,
                fragment.k,
                cmma::MatrixLayout::Undefined,
                0.0f32,
            ));
        }
        // Without an operation on the subgroup, CubeCL's SPIR-V does not declare that it has subgroups.
        let window_start =
            plane_broadcast(PLANE_POS, 0u32) as usize * comptime!(fragment.vectors());
        Sums { fragments, window_start, down, across, count, cores }
    }

    /// Whether any subgroup has a fragment number `at`. Once the driver has picked their size, this
    /// is a constant, so the fragments that none has take no registers.
    pub(crate) fn any_has(&self, #[comptime] at: usize) -> bool {
        comptime!(at / self.down) * subgroups_in_crew(self.cores) < self.across
    }

    fn has(&self, #[comptime] at: usize) -> bool {
        self.any_has(at) && self.column(at) < comptime!(self.across * self.cores.fragment.n)
    }

    /// Where that fragment starts in the block.
    fn column(&self, #[comptime] at: usize) -> usize {
        let subgroups = subgroups_in_crew(self.cores);
        let across = comptime!(at / self.down) * subgroups + PLANE_POS as usize % subgroups;
        across * comptime!(self.cores.fragment.n)
    }

    /// Adds `left · right` over `depth` inner values. Both start at the crew's first row or column.
    pub(crate) fn add_product<S: Float, N: Size>(
        &self,
        left: &[Vector<S, N>],
        right: &[Vector<S, N>],
        #[comptime] left_layout: Layout,
        #[comptime] right_layout: Layout,
        #[comptime] depth: usize,
    ) {
        let fragment = comptime!(self.cores.fragment);
        let steps = comptime!(depth / fragment.k);
        let is_short = comptime!(steps <= 4);
        #[unroll(is_short)]
        for step in 0..steps {
            let inner = step * fragment.k;
            let mut lefts = Sequence::<cmma::Matrix<Vector<S, N>>>::new();
            #[unroll]
            for down in 0..self.down {
                let row = comptime!(down * fragment.m).runtime();
                let ident = comptime!(cmma::MatrixIdent::A);
                lefts.push(load_fragment(left, row, inner, ident, left_layout, fragment));
            }
            #[unroll]
            for across in 0..comptime!(self.count / self.down) {
                let first = comptime!(across * self.down);
                if self.has(first) {
                    let column = self.column(first);
                    let ident = comptime!(cmma::MatrixIdent::B);
                    let second = load_fragment(right, column, inner, ident, right_layout, fragment);
                    #[unroll]
                    for down in 0..self.down {
                        let sum = &self.fragments[comptime!(first + down)];
                        cmma::execute(&lefts[down], &second, sum, sum);
                    }
                }
            }
        }
    }

    /// Writes the block to `block`, whose rows are `stride` vectors apart.
    pub(crate) fn store(&self, block: &mut [Lanes], #[comptime] stride: usize) {
        #[unroll]
        for at in 0..self.count {
            if self.has(at) {
                let top = comptime!(at % self.down * self.cores.fragment.m);
                let start = comptime!(top * stride) + self.column(at) / LANES;
                let end = block.len();
                let values = comptime!((stride * LANES) as u32);
                cmma::store(
                    &mut block[start..end],
                    &self.fragments[at],
                    values,
                    cmma::MatrixLayout::RowMajor,
                );
            }
        }
    }

    /// Puts fragment number `at` into this subgroup's part of the window, and gives its vectors: none,
    /// if the subgroup lacks it. Lavapipe takes a subgroup's barrier for one of the whole workgroup, so
    /// where crews have several subgroups, the whole workgroup must call this.
    pub(crate) fn show(&self, #[comptime] at: usize, window: &mut Window) -> usize {
        let fragment = comptime!(self.cores.fragment);
        let vectors = comptime!(fragment.vectors());
        let end = window.len();
        sync_plane();
        if self.has(at) {
            let own = &mut window[self.window_start..end];
            let stride = comptime!(fragment.n as u32);
            cmma::store(own, &self.fragments[at], stride, cmma::MatrixLayout::RowMajor);
        }
        sync_plane();
        select(self.has(at), vectors, 0usize)
    }

    /// Vector number `vector` of the fragment that is being shown.
    pub(crate) fn shown(&self, #[comptime] at: usize, vector: usize) -> Shown {
        let fragment = comptime!(self.cores.fragment);
        let of_row = comptime!(fragment.n / LANES);
        Shown {
            row: comptime!(at % self.down * fragment.m) + vector / of_row,
            column: self.column(at) + vector % of_row * LANES,
            index: self.window_start + vector,
        }
    }

    /// Multiplies each row of the block by its factor, through the window.
    pub(crate) fn scale_rows(&mut self, factors: &[f32], window: &mut Window) {
        let fragment = comptime!(self.cores.fragment);
        #[unroll]
        for at in 0..self.count {
            if self.any_has(at) {
                let vectors = self.show(at, window);
                for vector in
                    range_stepped(UNIT_POS_PLANE as usize, vectors, subgroup_size(self.cores))
                {
                    let shown = self.shown(at, vector);
                    window[shown.index] *= Lanes::new(factors[shown.row]);
                }
                sync_plane();
                cmma::load_with_layout(
                    &mut self.fragments[at],
                    &window[self.window_start..window.len()],
                    comptime!(fragment.n as u32),
                    cmma::MatrixLayout::RowMajor,
                );
            }
        }
    }
}
