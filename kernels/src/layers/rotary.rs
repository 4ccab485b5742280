use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{Device, Tensor};
use cubecl::ir::ElemType;
use cubecl::prelude::*;

use super::Heads;
use super::tape::Tape;
use crate::cpu::line::{for_lines, with_lines};
use crate::lanes::{load, store, vector_size};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, launch, thread};

/// Rotary positions, as Hugging Face's Llama has them.
///
/// Values `i` and `i + head_width / 2` of each query and key are turned together, by the position
/// times `theta^(-2i / head_width)`. Clones share the table of angles, which is made on first use.
#[derive(Clone, Debug)]
pub struct Rotary {
    frequencies: Arc<[f32]>,
    /// On the cosines and the sines.
    factor: f32,
    /// Whether a head may have more values than are turned.
    may_be_partial: bool,
    table: Arc<Mutex<Option<Table>>>,
}

/// For each position, the cosines and then the sines.
#[derive(Debug)]
struct Table {
    values: Buffer,
    positions: usize,
}

impl Rotary {
    /// For heads of this width, which must be even.
    pub fn new(head_width: usize, theta: f64) -> Self {
        assert!(head_width.is_multiple_of(2), "rotary positions: heads of odd width {head_width}");
        // Published models were trained with frequencies and angles that are rounded to `f32`.
        let frequency = |pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_width as f32);
        let frequencies = (0..head_width / 2).map(frequency).collect();
        Self { may_be_partial: false, ..Self::from_frequencies(frequencies) }
    }

    /// With `n` frequencies, values `i` and `i + n` of a head are turned together. Those from `2n` on stay
    /// as they are.
    pub fn from_frequencies(frequencies: Vec<f32>) -> Self {
        assert!(!frequencies.is_empty(), "rotary positions: no frequencies");
        Self {
            frequencies: frequencies.into(),
            factor: 1.0,
            may_be_partial: true,
            table: Arc::default(),
        }
    }

    /// The same with the turned values multiplied by `factor`, as YaRN has it.
    #[must_use]
    pub fn scaled(&self, factor: f32) -> Self {
        Self { factor: self.factor * factor, table: Arc::default(), ..self.clone() }
    }

    /// The same with each frequency changed, as the ways to lengthen a model's context do.
    #[must_use]
    pub fn map_frequencies(&self, change: impl Fn(f32) -> f32) -> Self {
        let frequencies = self.frequencies.iter().copied().map(change).collect();
        Self { frequencies, table: Arc::default(), ..*self }
    }

    /// Turns the queries and keys, and leaves the values as they are.
    ///
    /// # Shapes
    /// - `qkv` and result: as for [`grouped_causal_attention`](super::grouped_causal_attention)
    pub fn apply(&self, qkv: Tensor<3>, heads: Heads) -> Tensor<3> {
        self.apply_from(0, qkv, heads)
    }

    /// The same for sequences that start at position `first`.
    pub fn apply_from(&self, first: usize, qkv: Tensor<3>, heads: Heads) -> Tensor<3> {
        let shape @ [sequences, length, columns] = qkv.dims();
        let pairs = self.frequencies.len();
        let width = heads.width_in(columns);
        let fits = width == 2 * pairs || (self.may_be_partial && width > 2 * pairs);
        assert!(fits, "rotary positions: {pairs} frequencies for heads of width {width}");
        let heads = heads.queries + heads.keys;
        let rows = sequences * length;
        let turn = Turn { rows, first, length, columns, heads, width, pairs, direction: 1.0 };

        let mut tape = Tape::default();
        let input = tape.input(qkv);
        let mut values = input.values;
        let table = self.table(first + length, &values.device());
        launch(turn, [&mut values], [&table]);

        tape.finish(values, shape, move |mut upstream, gradients| {
            gradients.of_input(input.gradient, || {
                launch(Turn { direction: -1.0, ..turn }, [&mut upstream], [&table]);
                upstream
            });
        })
    }

    fn table(&self, length: usize, device: &Device) -> Buffer {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        table.take_if(|table| table.positions < length || table.values.device() != *device);
        let make = || {
            let positions = length.next_power_of_two();
            let mut values = Vec::new();
            for position in 0..positions {
                let angles = self.frequencies.iter().map(|it| f64::from(position as f32 * it));
                values.extend(angles.clone().map(|angle| angle.cos() as f32 * self.factor));
                values.extend(angles.map(|angle| angle.sin() as f32 * self.factor));
            }
            Table { values: Buffer::from_values(&values, device), positions }
        };
        table.get_or_insert_with(make).values.clone()
    }
}

#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Turn {
    rows: usize,
    /// The position at which each sequence starts.
    first: usize,
    length: usize,
    columns: usize,
    /// The heads that are turned.
    heads: usize,
    /// Of a head.
    width: usize,
    pairs: usize,
    /// One, or minus one to turn back.
    direction: f32,
}

impl Kernel<1, 1> for Turn {
    fn cpu(&self, [qkv]: [&mut [f32]; 1], [table]: [&[f32]; 1]) {
        let Self { first: start, length, columns, heads, width, pairs, direction, .. } = *self;
        with_lines!(|lines| {
            for (row, values) in qkv.chunks_exact_mut(columns).enumerate() {
                let (cosines, sines) = table[(start + row % length) * 2 * pairs..].split_at(pairs);
                for_lines!(at in pairs => {
                    let cos = lines.read(&cosines[at]);
                    let sin = lines.read(&sines[at]) * lines.splat(direction);
                    for head in values.chunks_exact_mut(width).take(heads) {
                        let (firsts, seconds) = head.split_at_mut(pairs);
                        let first = lines.read(&firsts[at]);
                        let second = lines.read(&seconds[at]);
                        (first * cos - second * sin).write(&mut firsts[at]);
                        (second * cos + first * sin).write(&mut seconds[at]);
                    }
                });
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [qkv]: [BufferArg; 1], [table]: [BufferArg; 1]) {
        let Self { rows, first, length, columns, heads, width, pairs, direction } = *self;
        let (count, dim) = gpu.threads(rows * heads * pairs.div_ceil(LANES));
        let [dtype] = gpu.types();
        // SAFETY: the kernel stays within the turned heads of each row, and the table has at least
        // `first + length` positions.
        unsafe {
            rotary_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                vector_size([pairs, width]),
                qkv,
                table,
                TurnLaunch::new(rows, first, length, columns, heads, width, pairs, direction),
                dtype,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn rotary_kernel<E: Float, N: Size>(
    qkv: &mut [Vector<E, N>],
    table: &[Vector<f32, N>],
    turn: &Turn,
    #[define(E)] _dtype: ElemType,
) {
    let pairs = turn.pairs;
    let vectors = pairs.div_ceil(LANES);
    let pair = thread() % vectors * LANES;
    let head = thread() / vectors % turn.heads;
    let row = thread() / vectors / turn.heads;
    if row < turn.rows {
        let angles = (turn.first + row % turn.length) * 2 * pairs;
        let cos = load(table, angles, pair, pairs);
        let sin = load(table, angles + pairs, pair, pairs) * Lanes::new(turn.direction);
        let start = row * turn.columns + head * turn.width;
        let first = load(&*qkv, start, pair, pairs);
        let second = load(&*qkv, start + pairs, pair, pairs);
        store(qkv, start, pair, pairs, first * cos - second * sin);
        store(qkv, start + pairs, pair, pairs, second * cos + first * sin);
    }
}
