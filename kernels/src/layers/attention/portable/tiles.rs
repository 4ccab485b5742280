//! The sizes of the tiles.

use cubecl::ir::{ElemType, HardwareProperties};

use super::super::{LARGEST_SIDE, Sizes};
use crate::fragments::{Cores, SPARE_BYTES};
use crate::launch::LANES;

/// Sides and widths are multiples of this, which every fragment divides.
pub(super) const MULTIPLE: usize = 16;
/// The sums of wider heads do not fit in a thread's registers.
const WIDEST_HEAD: usize = 256;
/// Of the own tiles. The sums and the factors in a thread's registers both grow with it.
const MOST_OWN_BYTES_OF_THREAD: usize = 128;
/// Of a tile that a thread holds on its way to shared memory.
const MOST_HELD_BYTES: usize = 64;
/// Of a row of weights. More do not fit in the registers beside the fragments.
const MOST_WEIGHT_BYTES_ON_CORES: usize = 64;
const MOST_CREWS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in super::super) struct Tiles {
    /// The positions in a workgroup's own tile, and in each that it meets.
    pub(super) own: usize,
    pub(super) met: usize,
    /// The width of a head, with zeros added.
    pub(super) width: usize,
    /// The threads that share an own row. They take its vectors in turn.
    pub(super) sharers: usize,
    /// The type that products take.
    pub(super) factors: ElemType,
    /// Whether threads have the registers for their parts of the next two tiles.
    pub(super) holds_next: bool,
    /// If they are used, each crew has one fragment's height of own rows.
    pub(in super::super) cores: Option<Cores>,
}

impl Tiles {
    /// For a kernel that has this many own tiles, and meets two at a time.
    pub(in super::super) fn largest(
        sizes: Sizes,
        dtype: ElemType,
        cores: Option<Cores>,
        own_tiles: usize,
        hardware: &HardwareProperties,
    ) -> Option<Self> {
        let width = sizes.head_width.next_multiple_of(MULTIPLE);
        let is_too_small = |cores: &Cores| {
            let of_crew = own_tiles * cores.fragment.m * width * cores.factors.size();
            of_crew > MOST_OWN_BYTES_OF_THREAD * cores.crew
        };
        let with = |cores| Self::largest_with(sizes, dtype, cores, own_tiles, hardware);
        // A larger crew needs larger tiles, which may not fit.
        let larger = cores.filter(is_too_small).map(Cores::with_twice_the_crew);
        larger.and_then(|cores| with(Some(cores))).or_else(|| with(cores))
    }

    fn largest_with(
        sizes: Sizes,
        dtype: ElemType,
        cores: Option<Cores>,
        own_tiles: usize,
        hardware: &HardwareProperties,
    ) -> Option<Self> {
        let width = sizes.head_width.next_multiple_of(MULTIPLE);
        let sharers = cores.map_or(MULTIPLE / LANES, |it| it.crew / it.fragment.m);
        let factors = cores.map_or(dtype, |it| it.factors);
        let tallest = cores.map_or(LARGEST_SIDE, |it| MOST_CREWS * it.fragment.m);
        let shortest = MULTIPLE.max(sharers * LANES);
        let tallest = sizes.length.next_power_of_two().max(shortest).min(tallest);
        let sides = |longest| {
            [longest, longest / 2, longest / 4].into_iter().filter(move |&it| it >= shortest)
        };
        // Two tiles of sums of the widest heads leave registers only for the shortest rows of weights.
        let longest_row = if own_tiles * width > WIDEST_HEAD { shortest } else { LARGEST_SIDE };
        let most_met = cores
            .map_or(LARGEST_SIDE, |_| longest_row.min(MOST_WEIGHT_BYTES_ON_CORES / factors.size()));
        let mut all = sides(tallest).flat_map(|own| {
            sides(own.min(most_met)).map(move |met| Self {
                own,
                met,
                width,
                sharers,
                factors,
                holds_next: can_hold(met * width * dtype.size(), own * sharers),
                cores,
            })
        });
        all.find(|tiles| {
            width <= WIDEST_HEAD
                && (tiles.holds_next || tiles.met == shortest)
                && tiles.shared_bytes(own_tiles) <= hardware.max_shared_memory_size
                && tiles.threads() <= hardware.max_units_per_cube as usize
        })
    }

    pub(super) fn threads(self) -> usize {
        self.own * self.sharers
    }

    /// Beside two heads of sums, wide tiles leave no room to load a turn ahead.
    pub(super) fn loads_queries_ahead(self) -> bool {
        let is_crowded = self.cores.is_some() && 2 * self.width > WIDEST_HEAD;
        !is_crowded && can_hold(self.met * self.width * self.factors.size(), self.threads())
    }

    /// Whether a thread has the registers for the sums of keys and of values at once.
    pub(super) fn holds_two_sums(self) -> bool {
        self.cores.is_some() || self.holds_next || 2 * self.width <= WIDEST_HEAD
    }

    /// The vectors of a head's row that each thread has.
    pub(super) fn own_columns(self) -> usize {
        (self.width / LANES).div_ceil(self.sharers)
    }

    /// The vectors of a row of scores that each thread has.
    pub(super) fn own_scores(self) -> usize {
        self.met / LANES / self.sharers
    }

    /// The vectors from one row to the next in a tile of a head's rows.
    pub(super) fn head_stride(self) -> usize {
        (self.width + SPARE_BYTES / self.factors.size()) / LANES
    }

    /// The same for the weights.
    pub(super) fn weight_stride(self) -> usize {
        (self.met + SPARE_BYTES / self.factors.size()) / LANES
    }

    /// The same for the results of products. Without tensor cores, the mixed rows go there too.
    pub(super) fn result_stride(self) -> usize {
        let columns = if self.cores.is_some() { self.met } else { self.met.max(self.width) };
        columns / LANES + 1
    }

    /// Of the window onto fragments.
    pub(super) fn window_vectors(self) -> usize {
        self.cores.map_or(1, |cores| cores.window_vectors(self.own / cores.fragment.m))
    }

    fn shared_bytes(self, own_tiles: usize) -> usize {
        let heads = (own_tiles * self.own + 2 * self.met) * self.head_stride();
        let factors = LANES * (heads + self.own * self.weight_stride());
        let results = LANES * (self.own * self.result_stride() + self.window_vectors());
        let floats = results + self.threads() + self.own;
        factors * self.factors.size() + floats * size_of::<f32>()
    }

    /// At most how many turns the loops of a thread take, in the kernel with the most.
    pub(in super::super) fn loop_turns(self, sizes: Sizes) -> usize {
        let of_product = (self.width + self.met) / LANES + 3 * self.width.div_ceil(self.own) + 2;
        let of_copy = (self.met * self.width / LANES).div_ceil(self.threads()) + 1;
        let of_copies = if self.holds_next { 0 } else { 2 * of_copy };
        sizes.group() * (sizes.length.div_ceil(self.met) + 1) * (4 * of_product + of_copies + 2)
    }
}

fn can_hold(tile_bytes: usize, threads: usize) -> bool {
    tile_bytes / threads <= MOST_HELD_BYTES
}
