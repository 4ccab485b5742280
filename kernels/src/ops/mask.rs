//! SPARTA's exchange: a reduction over some positions only.

use std::ops::Range;
use std::sync::Arc;

use cubecl::prelude::*;
use manynode_base::Key;
use rayon::prelude::*;

use super::reduction::{HEADER, Strip};
use crate::cpu::{TASK, strips, vectorised};
use crate::hardware::is_cpu;
use crate::launch::{Gpu, Kernel, dispatch, launch, thread};
use crate::random::{device_draw, device_permute, draw, threshold};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Permutation, Reduction, Result, Rows};

/// The positions that the CPU takes in each visit to a row.
const RUN: usize = 16;

/// Some positions of a row. One that comes from a key is derived where it is used, and is the same
/// on every device.
#[derive(Clone, Debug)]
pub struct Mask(Source);

#[derive(Clone, Debug)]
enum Source {
    Random {
        key: Key,
        probability: f64,
    },
    Slice {
        key: Key,
        index: usize,
        slices: usize,
    },
    /// Sorted, each position once.
    Listed(Arc<[u32]>),
}

impl Mask {
    /// Each position on its own, with the given probability.
    pub fn random(key: Key, probability: f64) -> Self {
        if probability > 0.0 { Self(Source::Random { key, probability }) } else { Self::listed([]) }
    }

    /// Slice number `index`, wrapping around, of a random order of all positions that is cut into
    /// `slices` nearly equal parts.
    pub fn slice(key: Key, index: u64, slices: usize) -> Self {
        let slices = slices.max(1);
        Self(Source::Slice { key, index: (index % slices as u64) as usize, slices })
    }

    /// The given positions.
    pub fn listed(positions: impl IntoIterator<Item = usize>) -> Self {
        let narrow = |position| u32::try_from(position).unwrap_or(u32::MAX);
        let mut positions: Vec<u32> = positions.into_iter().map(narrow).collect();
        positions.sort_unstable();
        positions.dedup();
        Self(Source::Listed(positions.into()))
    }

    /// The positions that it selects in a row of `width`, in rising order.
    pub fn positions(&self, width: usize) -> Vec<usize> {
        self.list(width).iter().map(|&position| position as usize).collect()
    }

    /// How many positions it selects in a row of `width`, on average over its keys and slices.
    pub fn mean_count(&self, width: usize) -> f64 {
        match self.0 {
            Source::Random { probability, .. } => probability.min(1.0) * width as f64,
            Source::Slice { slices, .. } => width as f64 / slices as f64,
            Source::Listed(ref positions) => positions.len() as f64,
        }
    }

    /// Whether counting its positions takes a draw for each position of a row.
    pub fn is_random(&self) -> bool {
        matches!(self.0, Source::Random { .. })
    }

    fn list(&self, width: usize) -> Arc<[u32]> {
        match self.0 {
            Source::Random { key, probability } => {
                let words = key.words();
                let threshold = threshold(probability);
                let hits: Vec<_> =
                    tasks(width).map(|part| hits_among(part, words, threshold)).collect();
                hits.concat().into()
            }
            Source::Slice { key, index, slices } => {
                let order = Permutation::new(key, width as u32);
                let mut positions: Vec<_> = slice_of(width, index, slices).collect();
                order.apply(&mut positions);
                positions.sort_unstable();
                positions.into()
            }
            Source::Listed(ref positions) => positions.clone(),
        }
    }

    fn count(&self, width: usize) -> usize {
        match self.0 {
            Source::Random { key, probability } => {
                let words = key.words();
                let threshold = threshold(probability);
                let hits = |positions: Range<u32>| {
                    vectorised!({
                        positions.map(|at| u32::from(draw(words, at) <= threshold)).sum::<u32>()
                    })
                };
                tasks(width).map(hits).sum::<u32>() as usize
            }
            Source::Slice { index, slices, .. } => wide_slice_of(width, index, slices).len(),
            Source::Listed(ref positions) => positions.len(),
        }
    }
}

/// The positions whose draw is at most `threshold`. They are drawn 64 at a time, into the bits of a word.
fn hits_among(positions: Range<u32>, words: [u32; 2], threshold: u32) -> Vec<u32> {
    let mut hits = Vec::new();
    vectorised!({
        for first in positions.clone().step_by(64) {
            let half = |first: u32| {
                let bit = |at| u32::from(draw(words, first.wrapping_add(at)) <= threshold) << at;
                (0..32).fold(0, |bits, at| bits | bit(at))
            };
            let mut bits = u64::from(half(first)) | u64::from(half(first.wrapping_add(32))) << 32;
            bits &= u64::MAX >> 64u32.saturating_sub(positions.end - first);
            while bits != 0 {
                hits.push(first + bits.trailing_zeros());
                bits &= bits - 1;
            }
        }
    });
    hits
}

fn tasks(width: usize) -> impl ParallelIterator<Item = Range<u32>> {
    let task = move |index| (index * TASK) as u32..width.min((index + 1) * TASK) as u32;
    (0..width.div_ceil(TASK)).into_par_iter().map(task)
}

fn slice_of(width: usize, index: usize, slices: usize) -> Range<u32> {
    let places = wide_slice_of(width, index, slices);
    places.start as u32..places.end as u32
}

/// A buffer without values may be wider than kernels can count.
fn wide_slice_of(width: usize, index: usize, slices: usize) -> Range<usize> {
    let edge = |index: usize| (width as u128 * index as u128 / slices as u128) as usize;
    edge(index)..edge(index + 1)
}

/// Reduces the positions that `mask` selects, in place, and returns how many they are. The count is
/// made on the host, so nothing is read back.
pub fn masked_reduce(rows: &mut Rows, reduction: &Reduction, mask: &Mask) -> Result<usize> {
    const OPERATION: &str = "masked all-reduce";
    let width = rows.width();
    reduction.check(OPERATION, rows.rows())?;
    if reduction.groups[0].is_sparse {
        return Err(Error::mismatch(OPERATION, "a sum or a mean of all members", "a sparse mean"));
    }
    if let Source::Listed(positions) = &mask.0
        && let Some(&last) = positions.last().filter(|&&last| last as usize >= width)
    {
        return Err(Error::mismatch(OPERATION, format!("positions below {width}"), last));
    }
    if !rows.has_values() {
        return Ok(mask.count(width));
    }
    let mask =
        if is_cpu(rows.device()) { Mask(Source::Listed(mask.list(width))) } else { mask.clone() };
    let count = mask.count(width);
    if count == 0 {
        return Ok(0);
    }
    // The targets keep their own values at all other positions.
    let targets = || reduction.groups.iter().flat_map(|group| group.targets.iter().copied());
    let reach = |_: &[&Rows]| {
        Reach::new(reduction.sources().chain(targets()), targets().map(|row| vec![row]).collect())
    };
    for_pieces([rows], [], reach, |Piece { columns, stride }, rows, []| {
        let reduction = reduction.clone();
        launch(MaskedReduce { reduction, mask: mask.clone(), width, columns, stride }, rows, []);
    })?;
    Ok(count)
}

struct MaskedReduce {
    reduction: Reduction,
    mask: Mask,
    width: usize,
    columns: Range<usize>,
    stride: usize,
}

impl Kernel<1, 0> for MaskedReduce {
    fn cpu(&self, [data]: [&mut [f32]; 1], []: [&[f32]; 0]) {
        let positions = self.mask.list(self.width);
        strips(data, self.stride).into_par_iter().for_each(|(start, rows)| {
            let first = self.columns.start + start;
            let below = |end: usize| positions.partition_point(|&it| (it as usize) < end);
            let inside = &positions[below(first)..below(first + rows[0].len())];
            let mut strip = Strip::new(rows);
            let column_of = |place: usize| inside[place] as usize - first;
            for group in self.reduction.groups.iter().filter(|_| !inside.is_empty()) {
                vectorised!({
                    group.apply_in_runs::<1, RUN>(&mut strip, inside.len(), column_of, |_, _| ())
                });
            }
        });
    }

    fn gpu(&self, gpu: &Gpu, [data]: [BufferArg; 1], []: [BufferArg; 0]) {
        let start = self.columns.start as u32;
        let end = self.columns.end as u32;
        // Each thread tries one candidate: a position, a place in the order, or an entry of a list.
        let (kind, candidates, words): (_, _, Vec<u32>) = match self.mask.0 {
            Source::Random { key, probability } => {
                let [low, high] = key.words();
                (Kind::Random, start..end, vec![low, high, threshold(probability)])
            }
            Source::Slice { key, index, slices } => {
                let Permutation { words: [low, high], len, low_bits, high_bits } =
                    Permutation::new(key, self.width as u32);
                let words = vec![low, high, len, low_bits, high_bits];
                (Kind::Slice, slice_of(self.width, index, slices), words)
            }
            Source::Listed(ref list) => (Kind::Listed, 0..list.len() as u32, list.to_vec()),
        };
        let groups = self.reduction.groups.len();
        let threads = gpu.threads(candidates.len() * groups);
        let span =
            SpanLaunch::new(candidates.start, candidates.len(), start, end, self.stride, groups);
        let table = self.reduction.table(gpu);
        let words = gpu.upload(&words);
        // SAFETY: the groups were checked against the rows, and the kernel bounds the positions.
        unsafe { dispatch!(gpu, threads, masked_kernel(data, table, words, span, kind)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Random,
    Slice,
    Listed,
}

#[derive(CubeLaunch, CubeType)]
struct Span {
    first_candidate: u32,
    candidates: usize,
    start: u32,
    end: u32,
    stride: usize,
    groups: usize,
}

#[cube(launch_unchecked)]
fn masked_kernel(
    data: &mut [f32],
    table: &[u32],
    words: &[u32],
    span: &Span,
    #[comptime] kind: Kind,
) {
    let group = thread() / span.candidates;
    if group >= span.groups {
        terminate!();
    }
    let mut position = span.first_candidate + (thread() % span.candidates) as u32;
    if comptime!(kind == Kind::Slice) {
        position = device_permute(words[0], words[1], words[2], words[3], words[4], position);
    } else if comptime!(kind == Kind::Listed) {
        position = words[position as usize];
    } else if device_draw(words[0], words[1], position) > words[2] {
        position = span.end;
    }
    if position < span.start || position >= span.end {
        terminate!();
    }
    let column = (position - span.start) as usize;
    let header = group * HEADER;
    let mut sum = 0.0f32;
    for at in 0..table[header + 2] as usize {
        let source = table[header + 1] as usize + 2 * at;
        sum += f32::reinterpret(table[source + 1])
            * data[table[source] as usize * span.stride + column];
    }
    let mean = sum / f32::reinterpret(table[header]);
    for at in 0..table[header + 4] as usize {
        data[table[table[header + 3] as usize + at] as usize * span.stride + column] = mean;
    }
}
