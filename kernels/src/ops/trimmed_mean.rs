//! The mean of each column without its extremes, of which the median is the furthest case.
//!
//! Values are compared by their bits, so that one that is not finite sorts to an end like any outlier.

use std::sync::Arc;

use cubecl::prelude::*;
use rayon::prelude::*;

use super::reduction::TILE;
use crate::cpu::{TASK, vectorised};
use crate::launch::{Buffer, Gpu, Kernel, again, dispatch, launch, thread};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Reduction, Result, Rows};

const SIGN: u32 = 0x8000_0000;

/// One row with the mean of each column over `members`, without its `trim` least and `trim` greatest
/// values. If that would leave none, it is the median.
pub fn trimmed_mean(rows: &Rows, members: &[usize], trim: usize) -> Result<Rows> {
    Reduction::sum(&[members.to_vec()]).check("trimmed mean", rows.rows())?;
    let trim = trim.min((members.len() - 1) / 2);
    let reach = |_: &[&Rows]| Reach::new(members.iter().copied(), Vec::new());
    let members: Arc<[u32]> = members.iter().map(|&row| row as u32).collect();
    let mut mean = rows.zeros_like(1)?;
    for_pieces([&mut mean], [rows], reach, |Piece { stride, .. }, [mean], values| {
        let mut bounds = Buffer::scratch(2 * stride, rows.device());
        launch(TrimmedMean { members: members.clone(), trim, stride }, [mean, &mut bounds], values);
    })?;
    Ok(mean)
}

struct TrimmedMean {
    members: Arc<[u32]>,
    trim: usize,
    stride: usize,
}

impl Kernel<2, 1> for TrimmedMean {
    /// Sorts a tile of columns at a time, by a network whose every step vectorises.
    fn cpu(&self, [mean, _]: [&mut [f32]; 2], [data]: [&[f32]; 1]) {
        let count = self.members.len();
        let network = sorting_network(count);
        let task = TASK.div_ceil(count).next_multiple_of(TILE);
        mean.par_chunks_mut(task).enumerate().for_each(|(index, mean)| {
            let mut keys = vec![[0; TILE]; count];
            vectorised!({
                for (tile, mean) in mean.chunks_exact_mut(TILE).enumerate() {
                    let column = index * task + tile * TILE;
                    for (keys, &row) in keys.iter_mut().zip(&*self.members) {
                        let values = &data[row as usize * self.stride + column..][..TILE];
                        for (key, value) in keys.iter_mut().zip(values) {
                            *key = key_of(value.to_bits());
                        }
                    }
                    sort(&mut keys, &network);
                    average(&keys[self.trim..count - self.trim], mean);
                }
            });
        });
    }

    /// Finds the least and the greatest value that each column keeps, and then adds up from one to the other.
    fn gpu(&self, gpu: &Gpu, [mean, bounds]: [BufferArg; 2], [data]: [BufferArg; 1]) {
        let sizes = || SizesLaunch::new(self.members.len(), self.trim, self.stride);
        let members = gpu.upload(&self.members);
        // SAFETY: the members were checked against the rows, and the kernel stays below their number and
        // the stride. `bounds` has two rows.
        unsafe {
            dispatch!(
                gpu,
                gpu.threads(self.members.len() * self.stride),
                bounds_kernel(again(&bounds), again(&data), again(&members), sizes())
            )
        }
        let threads = gpu.threads(self.stride);
        // SAFETY: as above.
        unsafe { dispatch!(gpu, threads, mean_kernel(mean, bounds, data, members, sizes())) }
    }
}

/// An integer with the order of the float that has these bits.
#[cube]
#[inline(always)]
fn key_of(bits: u32) -> u32 {
    bits ^ (((bits >> 31) * 0x7fff_ffffu32) | SIGN)
}

#[inline(always)]
fn value_of(key: u32) -> f32 {
    f32::from_bits(if key & SIGN == 0 { !key } else { key ^ SIGN })
}

/// The pairs of places that Batcher's odd-even merge sort compares, in order.
fn sorting_network(len: usize) -> Vec<[usize; 2]> {
    let mut pairs = Vec::new();
    for level in 0..len.next_power_of_two().ilog2() {
        let sorted_run = 1 << level;
        for distance in (0..=level).rev().map(|power| 1 << power) {
            let starts = (distance % sorted_run..len).step_by(2 * distance);
            for low in starts.flat_map(|start| start..start + distance) {
                let high = low + distance;
                if high < len && low / (2 * sorted_run) == high / (2 * sorted_run) {
                    pairs.push([low, high]);
                }
            }
        }
    }
    pairs
}

#[inline(always)]
fn sort(keys: &mut [[u32; TILE]], network: &[[usize; 2]]) {
    for &[low, high] in network {
        let (before, after) = keys.split_at_mut(high);
        for (low, high) in before[low].iter_mut().zip(&mut after[0]) {
            (*low, *high) = ((*low).min(*high), (*low).max(*high));
        }
    }
}

#[inline(always)]
fn average(keys: &[[u32; TILE]], mean: &mut [f32]) {
    let mut sums = [0.0; TILE];
    for keys in keys {
        for (sum, &key) in sums.iter_mut().zip(keys) {
            *sum += value_of(key);
        }
    }
    for (mean, sum) in mean.iter_mut().zip(sums) {
        *mean = sum / keys.len() as f32;
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    members: usize,
    trim: usize,
    stride: usize,
}

#[cube]
fn member_value(data: &[f32], members: &[u32], sizes: &Sizes, member: usize, column: usize) -> f32 {
    data[members[member] as usize * sizes.stride + column]
}

/// A thread for each value finds its rank in its column, so that no thread's loop is longer than the rows.
#[cube(launch_unchecked)]
fn bounds_kernel(bounds: &mut [f32], data: &[f32], members: &[u32], sizes: &Sizes) {
    let member = thread() / sizes.stride;
    let column = thread() % sizes.stride;
    if member < sizes.members {
        let value = member_value(data, members, sizes, member, column);
        let own = key_of(u32::reinterpret(value));
        let mut rank = 0usize;
        for other in 0..sizes.members {
            let key = key_of(u32::reinterpret(member_value(data, members, sizes, other, column)));
            rank += select(key < own || (key == own && other < member), 1usize, 0usize);
        }
        if rank == sizes.trim {
            bounds[column] = value;
        }
        if rank + sizes.trim + 1 == sizes.members {
            bounds[sizes.stride + column] = value;
        }
    }
}

/// A thread for each column. Values that equal a bound are counted, since only some of them may be kept.
#[cube(launch_unchecked)]
fn mean_kernel(mean: &mut [f32], bounds: &[f32], data: &[f32], members: &[u32], sizes: &Sizes) {
    let column = thread();
    if column < sizes.stride {
        let least = bounds[column];
        let greatest = bounds[sizes.stride + column];
        let least_key = key_of(u32::reinterpret(least));
        let greatest_key = key_of(u32::reinterpret(greatest));
        let mut sum = 0.0f32;
        let mut up_to_least = 0usize;
        let mut from_greatest = 0usize;
        for member in 0..sizes.members {
            let value = member_value(data, members, sizes, member, column);
            let key = key_of(u32::reinterpret(value));
            up_to_least += select(key <= least_key, 1usize, 0usize);
            from_greatest += select(key >= greatest_key, 1usize, 0usize);
            if key > least_key && key < greatest_key {
                sum += value;
            }
        }
        sum += least * f32::cast_from(up_to_least - sizes.trim);
        sum += greatest * f32::cast_from(from_greatest - sizes.trim);
        let kept = f32::cast_from(sizes.members - 2 * sizes.trim);
        mean[column] = select(least_key == greatest_key, least, sum / kept);
    }
}
