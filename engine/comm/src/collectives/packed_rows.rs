//! The packed rows of several nodes in one message, each after its length.

use std::collections::BTreeMap;

use manynode_kernels::{Codec, Group};

use super::packing::{pack, unpack};

/// One row's part of a message.
pub(super) fn framed(row: &[f32], codec: Codec) -> Vec<u8> {
    let packed = pack(row, codec);
    [&(packed.len() as u64).to_le_bytes(), packed.as_slice()].concat()
}

/// A message that has arrived.
pub(super) struct PackedRows<'a> {
    of_nodes: BTreeMap<usize, &'a [u8]>,
    codec: Codec,
}

impl<'a> PackedRows<'a> {
    /// `message` has a row for each of `nodes`, in that order.
    pub(super) fn new(
        mut message: &'a [u8],
        nodes: impl IntoIterator<Item = usize>,
        codec: Codec,
    ) -> Self {
        let mut of_nodes = BTreeMap::new();
        for node in nodes {
            let (len, rest) =
                message.split_first_chunk().expect("each rank sent the rows that are read here");
            let (row, later) = rest.split_at(u64::from_le_bytes(*len) as usize);
            of_nodes.insert(node, row);
            message = later;
        }
        Self { of_nodes, codec }
    }

    /// The result of a group whose rows have this width.
    pub(super) fn reduce(&self, group: &Group, width: usize) -> Vec<f32> {
        let mut sums = vec![(0.0, 0.0); width];
        for (node, weight) in &group.sources {
            let values = unpack(self.of_nodes[node], width, self.codec);
            for ((sum, senders), value) in sums.iter_mut().zip(values) {
                *sum += weight * value;
                *senders += f32::from(value != 0.0);
            }
        }
        let divided = |(sum, senders): (f32, f32)| {
            sum / if group.is_sparse { senders.max(1.0) } else { group.divisor }
        };
        sums.into_iter().map(divided).collect()
    }
}
