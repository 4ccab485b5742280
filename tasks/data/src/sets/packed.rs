//! Windows that hold several sequences each, of which only some tokens are learnt.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Tensor, TensorData};

use super::stream::Tokens;
use crate::LARGEST_VOCAB;
use crate::batches::Sequences;

/// This bit of a stored token says that predicting it does not count.
const UNCOUNTED: u32 = LARGEST_VOCAB as u32;
/// A sequence goes into the first of the last so many windows that has room. So windows are nearly full,
/// and keep about the order of the file.
const OPEN_WINDOWS: usize = 32;

/// Tokens that attend to each other and to no others.
pub(crate) struct Sequence {
    pub(crate) tokens: Vec<u32>,
    /// The places of those that the loss is on.
    pub(crate) counted: Vec<Range<usize>>,
}

impl Sequence {
    /// Nothing comes before the first token, so that is never one.
    pub(crate) fn targets(&self) -> usize {
        self.marked().iter().skip(1).filter(|&word| word & UNCOUNTED == 0).count()
    }

    /// As it is stored: its length, its number of targets, and its marked tokens.
    pub(crate) fn to_words(&self) -> Vec<u32> {
        [vec![self.tokens.len() as u32, self.targets() as u32], self.marked()].concat()
    }

    fn marked(&self) -> Vec<u32> {
        let mut words = Vec::from_iter(self.tokens.iter().map(|token| token | UNCOUNTED));
        for places in &self.counted {
            words[places.clone()].copy_from_slice(&self.tokens[places.clone()]);
        }
        words
    }
}

/// Stored sequences, dealt out to windows.
#[derive(Debug)]
pub(crate) struct Packed {
    words: Arc<Tokens>,
    pub(super) windows: Vec<Window>,
    pub(super) checksum: u32,
}

#[derive(Debug)]
pub(super) struct Window {
    /// Where their marked tokens are stored.
    sequences: Vec<Range<usize>>,
    /// The places that they take. A sequence's last token is only a target, and takes none.
    used: usize,
    pub(super) targets: usize,
    pub(super) client: Option<u32>,
}

impl Packed {
    /// `records` gives each one's client and where its sequences lie among the `words`, client after
    /// client. No sequence has more than `context + 1` tokens.
    pub(crate) fn new(
        words: Arc<Tokens>,
        records: impl Iterator<Item = (Option<u32>, Range<usize>)>,
        context: usize,
    ) -> Self {
        let mut windows = Vec::<Window>::new();
        let mut checksum = crc32fast::Hasher::new();
        let mut record = Vec::new();
        for (client, stored) in records {
            record.clear();
            words.copy_to(stored.clone(), &mut record);
            checksum.update(bytemuck::cast_slice(&record));
            checksum.update(bytemuck::cast_slice(client.as_slice()));
            let mut at = 0;
            while let Some(&[len, targets]) = record.get(at..at + 2) {
                let start = stored.start + at + 2;
                let len = len as usize;
                let has_room =
                    |window: &Window| window.client == client && window.used + len - 1 <= context;
                let mut open = windows.len().saturating_sub(OPEN_WINDOWS)..windows.len();
                let chosen = open.find(|&index| has_room(&windows[index])).unwrap_or(windows.len());
                if chosen == windows.len() {
                    windows.push(Window { sequences: Vec::new(), used: 0, targets: 0, client });
                }
                let window = &mut windows[chosen];
                window.sequences.push(start..start + len);
                window.used += len - 1;
                window.targets += targets as usize;
                at += 2 + len;
            }
        }
        Self { words, windows, checksum: checksum.finalize() }
    }

    pub(super) fn add_to(&self, batch: &mut PackedBatch, window: usize) {
        let mut marked = Vec::new();
        for sequence in &self.windows[window].sequences {
            marked.clear();
            self.words.copy_to(sequence.clone(), &mut marked);
            batch.push(&marked);
        }
    }
}

/// A batch that is being made on the host.
#[derive(Default)]
pub(super) struct PackedBatch {
    inputs: Vec<i32>,
    targets: Vec<i32>,
    positions: Vec<i32>,
    /// Of each window, without its padding.
    lengths: Vec<usize>,
}

impl PackedBatch {
    /// Adds a sequence of marked tokens to the window that is being filled. Plain tokens all count.
    pub(super) fn push(&mut self, marked: &[i32]) {
        let uncounted = UNCOUNTED as i32;
        for (position, pair) in (0..).zip(marked.windows(2)) {
            self.inputs.push(pair[0] & !uncounted);
            self.targets.push(if pair[1] & uncounted == 0 { pair[1] } else { Sequences::IGNORED });
            self.positions.push(position);
        }
    }

    /// Fills the window up with a sequence that does not count.
    pub(super) fn end_window(&mut self, context: usize) {
        let len = self.inputs.len() - self.lengths.len() * context;
        self.lengths.push(len);
        self.push(&vec![UNCOUNTED as i32; context - len + 1]);
    }

    pub(super) fn into_sequences(self, context: usize, device: &Device) -> Sequences {
        let count =
            |targets: &[i32]| targets.iter().filter(|&&it| it != Sequences::IGNORED).count();
        let counted = self.targets.chunks(context).map(count).collect();
        let device = device.clone().without_autodiff();
        let shape = [self.lengths.len(), context];
        let upload = |values| Tensor::from_data(TensorData::new(values, shape), &device);
        Sequences {
            inputs: upload(self.inputs),
            targets: upload(self.targets),
            positions: Some(upload(self.positions)),
            counted: Some(counted),
            lengths: Some(self.lengths),
        }
    }
}
