//! The two kernels of [the portable gradient](super::super::portable), with the same formulas.

use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::super::{KeyTile, QueryTile, Sizes};
use super::keys::{Keys, mask_diagonal, mask_queries};
use super::*;
use crate::lanes::load;
use crate::launch::{Gpu, LANES, Lanes, again};

/// Of one value for each query of a tile.
const STATISTIC_BYTES: usize = PANEL * size_of::<f32>();

pub(in super::super) fn backward<C: Copies>(
    gpu: &Gpu,
    sizes: Sizes,
    generation: Generation,
    [gradient, deltas, qkv, output, upstream, log_sums]: [BufferArg; 6],
) {
    let [dtype] = gpu.types();
    let form = Form::new(sizes, dtype, generation);
    let tiles_per_head = sizes.sequences * sizes.length.div_ceil(PANEL);
    let dim = CubeDim::new_1d(WARPGROUP as u32);
    // SAFETY: copies stay inside their matrices, the kernels within `sizes`, and the statistics
    // have room for whole tiles.
    unsafe {
        ptx_query_gradient_kernel::launch_unchecked::<C>(
            &gpu.client,
            gpu.workgroups(sizes.heads * tiles_per_head),
            dim,
            LANES,
            sizes.bind_qkv::<C>(&gradient, form, WARP_ROWS),
            sizes.bind_qkv::<C>(&qkv, form, PANEL),
            sizes.bind_output::<C>(&upstream, form, PANEL),
            again(&deltas),
            output,
            again(&upstream),
            again(&log_sums),
            sizes.arg(),
            form,
            dtype,
        );
        ptx_key_gradient_kernel::launch_unchecked::<C>(
            &gpu.client,
            gpu.workgroups(sizes.kv_heads * tiles_per_head),
            dim,
            sizes.bind_qkv::<C>(&gradient, form, WARP_ROWS),
            sizes.bind_qkv::<C>(&qkv, form, PANEL),
            sizes.bind_output::<C>(&upstream, form, PANEL),
            log_sums,
            deltas,
            sizes.arg(),
            form,
        );
    }
}

/// The upstream gradient times the result, for the query in one of this thread's rows.
#[cube]
fn delta<E: Float, N: Size>(
    output: &[Vector<E, N>],
    upstream: &[Vector<E, N>],
    tile: &QueryTile,
    sizes: &Sizes,
    #[comptime] row: usize,
    #[comptime] form: Form,
) -> f32 {
    let query = tile.first_query + own_row(row);
    let start = sizes.output_start(tile.sequence, tile.head) + query * sizes.width();
    let columns = select(query < sizes.length, sizes.head_width, 0usize);
    let mut own = Lanes::new(0.0f32);
    #[unroll]
    for vector in 0..comptime!(form.width / LANES / 4) {
        let column = (lane() % 4 + comptime!(4 * vector)) * LANES;
        own += load(upstream, start, column, columns) * load(output, start, column, columns);
    }
    row_sum(own.vector_sum())
}

#[cube(launch_unchecked)]
fn ptx_query_gradient_kernel<C: Copies, E: Float, N: Size>(
    gradient: &mut C,
    qkv: &C,
    upstream_heads: &C,
    deltas: &mut [f32],
    output: &[Vector<E, N>],
    upstream: &[Vector<E, N>],
    log_sums: &[f32],
    sizes: &Sizes,
    #[comptime] form: Form,
    #[define(E)] _dtype: ElemType,
) {
    let scores = declare("scores", PANEL, form);
    let of_weights = declare("of_weights", PANEL, form);
    let of_queries = declare("of_queries", form.width, form);
    let tile = QueryTile::of_workgroup(sizes, PANEL);
    let place = tile_at(tile.sequence, tile.head, tile.first_query);
    let met = Keys::of(&tile, log_sums, sizes);

    let tile_bytes = comptime!(form.tile_bytes());
    let memory = Memory::new(2usize, 0usize, form);
    let ring = &memory.ring;
    let queries = memory.load_own::<C>(0usize, qkv, &place);
    let upstreams = memory.load_own::<C>(1usize, upstream_heads, &place);
    #[unroll]
    for turn in 0..STAGES {
        met.load::<C>(ring, qkv, turn, sizes, form);
    }

    let statistics = sizes.statistics_start(tile.sequence, tile.head) + tile.first_query;
    let mut own_log_sums = Array::<f32>::new(2usize);
    let mut own_deltas = Array::<f32>::new(2usize);
    #[unroll]
    for row in 0..2usize {
        own_log_sums[row] = log_sums[statistics + own_row(row)];
        own_deltas[row] = delta(output, upstream, &tile, sizes, row, form);
        if own_column(0usize) == 0 {
            deltas[statistics + own_row(row)] = own_deltas[row];
        }
    }

    for turn in 0..met.turns {
        let keys = ring.stage(turn);
        ring.wait_until_filled(turn);
        start_products(form.generation);
        score(&scores, queries, keys, form);
        score(&of_weights, upstreams, keys + tile_bytes, form);

        wait_for_products(1usize, form.generation);
        let mut weights = scores.values();
        met.mask(&mut weights, turn);
        #[unroll]
        for at in 0..SCORES {
            let log_sum = own_log_sums[comptime!(row_of(at))];
            weights[at] = power_of_two(weights[at] * sizes.exponent_scale() - log_sum);
        }

        wait_for_products(0usize, form.generation);
        let mut slopes = of_weights.values();
        #[unroll]
        for at in 0..SCORES {
            slopes[at] = weights[at] * (slopes[at] - own_deltas[comptime!(row_of(at))]);
        }
        let rounded = of_queries.rounded(&slopes);
        start_products(form.generation);
        of_queries.multiply_held(&rounded, &Factor::new(keys, false), turn > 0);
        finish_products(form.generation);
        wait_for_products(0usize, form.generation);

        sync_cube();
        met.load::<C>(ring, qkv, turn + STAGES, sizes, form);
    }
    of_queries.scale_rows(&for_both_rows(sizes.scale));
    C::store(gradient, &place, &of_queries.values(), queries, form.width, form.dtype);
}

/// Fills a turn's stage with its queries, their upstream gradient, their logarithms and their deltas.
#[cube]
fn load_queries<C: Copies>(
    ring: &Ring,
    qkv: &C,
    upstream: &C,
    log_sums: &[f32],
    deltas: &[f32],
    tile: &KeyTile,
    turn: usize,
    sizes: &Sizes,
    #[comptime] form: Form,
) {
    let copies = ring.fills_here() && turn < tile.turns;
    if copies {
        let met = tile.queries(turn, sizes, PANEL);
        let place = tile_at(met.sequence, met.head, met.first_query);
        let statistics = sizes.statistics_start(met.sequence, met.head) + met.first_query;
        let queries = ring.stage(turn);
        let after_tiles = queries + comptime!(2 * form.tile_bytes());
        let filled = ring.filled(turn);
        load_tile::<C>(queries, qkv, &place, &filled, form);
        load_tile::<C>(queries + comptime!(form.tile_bytes()), upstream, &place, &filled, form);
        C::load_run(log_sums, statistics, after_tiles, &filled, PANEL);
        C::load_run(deltas, statistics, after_tiles + STATISTIC_BYTES, &filled, PANEL);
    }
    ring.finish_filling(turn, copies);
}

/// Takes from each of this thread's values the statistic of its column, which lie at `address`.
#[cube]
fn subtract_by_column(values: &mut Array<f32>, address: usize) {
    #[unroll]
    for block in 0..comptime!(SCORES / 4) {
        let first = comptime!(4 * block);
        let pair: Vector<f32, Const<2>>;
        gpu_asm!(
            "ld.shared.v2.f32 {pair}, [{address}];",
            pair = out(_) pair, address = in(_) address + 4 * own_column(first), options(readonly),
        );
        #[unroll]
        for at in 0..4usize {
            values[comptime!(first + at)] -= pair.extract(comptime!(at % 2));
        }
    }
}

/// Its tiles of scores have a row for each key.
#[cube(launch_unchecked)]
fn ptx_key_gradient_kernel<C: Copies>(
    gradient: &mut C,
    qkv: &C,
    upstream: &C,
    log_sums: &[f32],
    deltas: &[f32],
    sizes: &Sizes,
    #[comptime] form: Form,
) {
    let scores = declare("scores", PANEL, form);
    let of_weights = declare("of_weights", PANEL, form);
    let of_keys = declare("of_keys", form.width, form);
    let of_values = declare("of_values", form.width, form);
    let tile = KeyTile::of_workgroup(sizes, log_sums, PANEL, PANEL);
    let key_head = sizes.heads + tile.kv_head;
    let key_place = tile_at(tile.sequence, key_head, tile.first_key);
    let value_place = tile_at(tile.sequence, key_head + sizes.kv_heads, tile.first_key);

    let tile_bytes = comptime!(form.tile_bytes());
    let memory = Memory::new(2usize, comptime!(2 * STATISTIC_BYTES), form);
    let ring = &memory.ring;
    let keys = memory.load_own::<C>(0usize, qkv, &key_place);
    let values = memory.load_own::<C>(1usize, qkv, &value_place);
    #[unroll]
    for turn in 0..STAGES {
        load_queries::<C>(ring, qkv, upstream, log_sums, deltas, &tile, turn, sizes, form);
    }

    let mut diagonal = 0usize;
    for turn in 0..tile.turns {
        let queries = ring.stage(turn);
        let upstreams = queries + tile_bytes;
        let statistics = upstreams + tile_bytes;
        ring.wait_until_filled(turn);
        start_products(form.generation);
        score(&scores, keys, queries, form);
        score(&of_weights, values, upstreams, form);

        wait_for_products(1usize, form.generation);
        let mut weights = scores.values();
        if comptime!(sizes.is_limited) {
            mask_queries(&mut weights, &tile, turn, log_sums, sizes);
        } else if turn == diagonal {
            mask_diagonal(&mut weights, false);
            diagonal += tile.turns_per_head;
        }
        #[unroll]
        for at in 0..SCORES {
            weights[at] *= sizes.exponent_scale();
        }
        subtract_by_column(&mut weights, statistics);
        #[unroll]
        for at in 0..SCORES {
            weights[at] = power_of_two(weights[at]);
        }

        wait_for_products(0usize, form.generation);
        let mut slopes = of_weights.values();
        subtract_by_column(&mut slopes, statistics + STATISTIC_BYTES);
        #[unroll]
        for at in 0..SCORES {
            slopes[at] *= weights[at];
        }
        let rounded_weights = of_values.rounded(&weights);
        let rounded_slopes = of_keys.rounded(&slopes);
        start_products(form.generation);
        of_values.multiply_held(&rounded_weights, &Factor::new(upstreams, false), turn > 0);
        of_keys.multiply_held(&rounded_slopes, &Factor::new(queries, false), turn > 0);
        finish_products(form.generation);
        wait_for_products(0usize, form.generation);

        sync_cube();
        load_queries::<C>(ring, qkv, upstream, log_sums, deltas, &tile, turn + STAGES, sizes, form);
    }
    of_keys.scale_rows(&for_both_rows(sizes.scale));
    C::store(gradient, &key_place, &of_keys.values(), keys, form.width, form.dtype);
    C::store(gradient, &value_place, &of_values.values(), values, form.width, form.dtype);
}
