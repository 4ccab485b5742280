use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::super::{BEFORE_ANY_KEY, QueryTile, Sizes};
use super::keys::Keys;
use super::*;
use crate::lanes::LOWEST;
use crate::launch::Gpu;

pub(in super::super) fn forward<C: Copies>(
    gpu: &Gpu,
    sizes: Sizes,
    generation: Generation,
    [output, log_sums, qkv]: [BufferArg; 3],
) {
    let [dtype] = gpu.types();
    let form = Form::new(sizes, dtype, generation);
    // SAFETY: copies stay inside their matrices, and the statistics have room for whole tiles.
    unsafe {
        ptx_attention_kernel::launch_unchecked::<C>(
            &gpu.client,
            gpu.workgroups(sizes.sequences * sizes.heads * sizes.length.div_ceil(PANEL)),
            CubeDim::new_1d(WARPGROUP as u32),
            sizes.bind_output::<C>(&output, form, WARP_ROWS),
            sizes.bind_qkv::<C>(&qkv, form, PANEL),
            log_sums,
            sizes.arg(),
            form,
        );
    }
}

/// The running softmax of a thread's two rows.
#[derive(CubeType)]
struct Softmax {
    /// The largest exponent so far.
    largest: Array<f32>,
    /// This thread's part of the sum of weights, relative to that.
    totals: Array<f32>,
}

#[cube]
impl Softmax {
    /// Turns scores into weights, and returns the factors by which earlier sums must shrink.
    fn weigh(&mut self, scores: &mut Array<f32>, scale: f32) -> Array<f32> {
        let mut of_tile = for_both_rows(LOWEST);
        #[unroll]
        for at in 0..SCORES {
            let row = comptime!(row_of(at));
            of_tile[row] = of_tile[row].max(scores[at]);
        }
        let mut shrink = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            let next = self.largest[row].max(row_max(of_tile[row]) * scale);
            shrink[row] = power_of_two(self.largest[row] - next);
            self.largest[row] = next;
            self.totals[row] *= shrink[row];
        }
        #[unroll]
        for at in 0..SCORES {
            let row = comptime!(row_of(at));
            scores[at] = power_of_two(scores[at] * scale - self.largest[row]);
            self.totals[row] += scores[at];
        }
        shrink
    }
}

#[cube(launch_unchecked)]
fn ptx_attention_kernel<C: Copies>(
    output: &mut C,
    qkv: &C,
    log_sums: &mut [f32],
    sizes: &Sizes,
    #[comptime] form: Form,
) {
    let scores = declare("scores", PANEL, form);
    let results = declare("results", form.width, form);
    let tile = QueryTile::of_workgroup(sizes, PANEL);
    let place = tile_at(tile.sequence, tile.head, tile.first_query);
    let met = Keys::of(&tile, &*log_sums, sizes);

    let tile_bytes = comptime!(form.tile_bytes());
    let memory = Memory::new(1usize, 0usize, form);
    let ring = &memory.ring;
    let queries = memory.load_own::<C>(0usize, qkv, &place);
    #[unroll]
    for turn in 0..STAGES {
        met.load::<C>(ring, qkv, turn, sizes, form);
    }

    let mut softmax =
        Softmax { largest: for_both_rows(BEFORE_ANY_KEY), totals: for_both_rows(0.0f32) };
    for turn in 0..met.turns {
        let keys = ring.stage(turn);
        ring.wait_until_filled(turn);
        start_products(form.generation);
        score(&scores, queries, keys, form);
        wait_for_products(0usize, form.generation);

        let mut weights = scores.values();
        met.mask(&mut weights, turn);
        results.scale_rows(&softmax.weigh(&mut weights, sizes.exponent_scale()));
        let rounded = results.rounded(&weights);
        start_products(form.generation);
        results.multiply_held(&rounded, &Factor::new(keys + tile_bytes, false), turn > 0);
        finish_products(form.generation);
        wait_for_products(0usize, form.generation);

        sync_cube();
        met.load::<C>(ring, qkv, turn + STAGES, sizes, form);
    }

    let statistics = sizes.statistics_start(tile.sequence, tile.head) + tile.first_query;
    let mut shares = Array::<f32>::new(2usize);
    #[unroll]
    for row in 0..2usize {
        let total = row_sum(softmax.totals[row]);
        shares[row] = 1.0f32 / total;
        if own_column(0usize) == 0 {
            log_sums[statistics + own_row(row)] = softmax.largest[row] + total.ln() * LOG2_E;
        }
    }
    results.scale_rows(&shares);
    C::store(output, &place, &results.values(), queries, form.width, form.dtype);
}
