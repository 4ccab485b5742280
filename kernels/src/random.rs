//! Counter-based randomness: a draw is a function of a key and an index, on the host and on the
//! device alike, so there is no generator state to share, order or save.

use cubecl::prelude::*;
use manynode_base::Key;

use crate::cpu::line::LINE;
use crate::cpu::vectorised;

/// The largest draw that counts as a hit of the given probability, which must be above zero.
pub(crate) fn threshold(probability: f64) -> u32 {
    ((probability * 2f64.powi(32)).ceil() - 1.0) as u32
}

/// 32 random bits for `index`. It uses 32-bit arithmetic only, because WGSL has no other.
#[inline(always)]
pub(crate) fn draw([low, high]: [u32; 2], index: u32) -> u32 {
    #[inline(always)]
    fn mix(value: u32) -> u32 {
        let value = (value ^ (value >> 16)).wrapping_mul(0x85eb_ca6b);
        let value = (value ^ (value >> 13)).wrapping_mul(0xc2b2_ae35);
        value ^ (value >> 16)
    }
    mix(mix(index ^ low).wrapping_add(high))
}

#[cube]
fn device_mix(value: u32) -> u32 {
    let first = (value ^ (value >> 16)) * 0x85eb_ca6bu32;
    let second = (first ^ (first >> 13)) * 0xc2b2_ae35u32;
    second ^ (second >> 16)
}

/// The same bits as [`draw`].
#[cube]
pub(crate) fn device_draw(low: u32, high: u32, index: u32) -> u32 {
    device_mix(device_mix(index ^ low) + high)
}

const FEISTEL_DOUBLE_ROUNDS: u32 = 3;

/// A random order of `0..len` that takes no memory.
///
/// It is a Feistel network over the next power of two, applied again while the result is too large.
#[derive(Clone, Copy, Debug)]
pub struct Permutation {
    pub(crate) words: [u32; 2],
    pub(crate) len: u32,
    pub(crate) low_bits: u32,
    pub(crate) high_bits: u32,
}

impl Permutation {
    /// The order that `key` gives to `len` items.
    pub fn new(key: Key, len: u32) -> Self {
        // Halves of a bit or two mix poorly, so short orders are cut from a longer one.
        let bits = (u32::BITS - len.saturating_sub(1).leading_zeros()).max(4);
        Self { words: key.words(), len, low_bits: bits / 2, high_bits: bits - bits / 2 }
    }

    /// The item at `index`, which wraps around at the length.
    pub fn get(&self, index: u32) -> u32 {
        let mut item = self.scramble(index % self.len.max(1));
        while item >= self.len.max(1) {
            item = self.scramble(item);
        }
        item
    }

    /// Replaces each index by its item, sixteen at a time.
    pub fn apply(&self, indices: &mut [u32]) {
        let order = *self;
        let len = self.len.max(1);
        indices.iter_mut().filter(|index| **index >= len).for_each(|index| *index %= len);
        vectorised!({
            for indices in indices.chunks_mut(LINE) {
                let mut items = [0; LINE];
                items[..indices.len()].copy_from_slice(indices);
                let mut least_pending = 0;
                while items.iter().fold(0, |largest, &item| item.max(largest)) >= least_pending {
                    for item in &mut items {
                        let next = order.scramble(*item);
                        *item = if *item >= least_pending { next } else { *item };
                    }
                    least_pending = len;
                }
                indices.copy_from_slice(&items[..indices.len()]);
            }
        });
    }

    #[inline(always)]
    fn scramble(&self, value: u32) -> u32 {
        let low_mask = (1 << self.low_bits) - 1;
        let high_mask = (1 << self.high_bits) - 1;
        let mut high = value >> self.low_bits;
        let mut low = value & low_mask;
        for round in 0..FEISTEL_DOUBLE_ROUNDS {
            high = high.wrapping_add(draw(self.words, low | (2 * round) << 16)) & high_mask;
            low = low.wrapping_add(draw(self.words, high | (2 * round + 1) << 16)) & low_mask;
        }
        high << self.low_bits | low
    }
}

/// The same item as [`Permutation::get`], for an `index` below `len`.
#[cube]
pub(crate) fn device_permute(
    key_low: u32,
    key_high: u32,
    len: u32,
    low_bits: u32,
    high_bits: u32,
    index: u32,
) -> u32 {
    let low_mask = (1u32 << low_bits) - 1;
    let high_mask = (1u32 << high_bits) - 1;
    let mut value = index;
    loop {
        let mut high = value >> low_bits;
        let mut low = value & low_mask;
        #[unroll]
        for round in 0..FEISTEL_DOUBLE_ROUNDS {
            high = (high + device_draw(key_low, key_high, low | ((2 * round) << 16))) & high_mask;
            low = (low + device_draw(key_low, key_high, high | ((2 * round + 1) << 16))) & low_mask;
        }
        value = (high << low_bits) | low;
        if value < len {
            break;
        }
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permutation_holds_every_item_once() {
        for len in [1, 2, 3, 16, 17, 1000, 65_537] {
            let order = Permutation::new(Key::new(7), len);
            let mut items = Vec::from_iter(0..len);
            order.apply(&mut items);
            assert!((0..len).all(|index| items[index as usize] == order.get(index)));
            items.sort_unstable();
            assert!(items.into_iter().eq(0..len), "length {len}");
        }
    }

    #[test]
    fn all_orders_of_four_items_are_about_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for seed in 0..24_000 {
            let order = Permutation::new(Key::new(seed), 4);
            *counts.entry([0, 1, 2, 3].map(|index| order.get(index))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
    }
}
