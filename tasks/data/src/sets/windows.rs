use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor, TensorData};
use manynode_base::{Result, require};
use manynode_train::Dataset;

use super::store::{Store, fits_on};
use super::stream::{Part, Tokens};
use crate::batches::Sequences;
use crate::loaded::Loaded;
use crate::schema::Schema;

/// The most tokens that are kept on a GPU. A batch of tokens is a small upload, so more would only
/// take memory from the model.
const MOST_RESIDENT: usize = 1 << 21;
/// A text bounds the context, unless it is a client's, which may be shorter.
const LONGEST_CONTEXT: usize = 1 << 24;

/// A run of tokens, cut into consecutive windows in which each token is predicted once. Tokens past
/// the last whole window are left out, unless they are a client's.
#[derive(Clone, Debug)]
pub struct Windows {
    tokens: Arc<Tokens>,
    start: usize,
    count: usize,
    context: usize,
    /// `[count, context + 1]`, on a GPU if it is small.
    resident: Option<Store<Int, i32>>,
    /// If the tokens are the texts of clients, where each lies.
    clients: Option<Arc<[Client]>>,
}

/// The texts of clients, one after another.
pub(crate) struct Texts {
    pub(crate) tokens: Tokens,
    /// The tokens of each, which are at least one.
    pub(crate) lens: Vec<usize>,
}

/// One client's text. Its last window is filled up from the text's start, so that even a text that is
/// shorter than the context is an example, and no window has tokens of two clients.
#[derive(Debug)]
struct Client {
    tokens: Range<usize>,
    first_window: usize,
}

impl Windows {
    /// Windows of `context` tokens over `tokens`.
    pub fn new(tokens: Vec<u32>, context: usize, device: &Device) -> Result<Self> {
        Self::over(Tokens::Memory(tokens).whole(), context, "training", device)
    }

    pub(crate) fn load(
        train: Part,
        validation: Option<Part>,
        context: usize,
        schema: Schema,
        device: &Device,
    ) -> Result<Loaded<Self>> {
        let mut checksum = crc32fast::Hasher::new();
        for (tokens, range) in [&train].into_iter().chain(&validation) {
            tokens.add_to_checksum(range.clone(), &mut checksum);
        }
        let train = Self::over(train, context, "training", device)?;
        let validation =
            validation.map(|it| Self::over(it, context, "validation", device)).transpose()?;
        Ok(Loaded::with_checksum(train, validation, schema, checksum.finalize()))
    }

    fn over((tokens, range): Part, context: usize, role: &str, device: &Device) -> Result<Self> {
        let allowed = format!("above 0 and below the number of {role} tokens, {}", range.len());
        require((1..range.len()).contains(&context), "model.context", allowed, context)?;
        let count = (range.len() - 1) / context;
        let start = range.start;
        Ok(Self { tokens, start, count, context, resident: None, clients: None }.placed_on(device))
    }

    pub(crate) fn load_clients(
        train: Texts,
        validation: Option<Texts>,
        context: usize,
        schema: Schema,
        device: &Device,
    ) -> Result<Loaded<Self>> {
        let allowed = format!("from 1 to {LONGEST_CONTEXT}");
        require((1..=LONGEST_CONTEXT).contains(&context), "model.context", allowed, context)?;
        let over = |texts| Self::over_clients(texts, context).placed_on(device);
        Ok(Loaded::new(over(train), validation.map(over), schema))
    }

    fn over_clients(Texts { tokens, lens }: Texts, context: usize) -> Self {
        let mut clients = Vec::with_capacity(lens.len());
        let mut end = 0;
        let mut count = 0;
        for len in lens {
            clients.push(Client { tokens: end..end + len, first_window: count });
            end += len;
            count += len.div_ceil(context);
        }
        let clients = Some(clients.into());
        Self { tokens: Arc::new(tokens), start: 0, count, context, resident: None, clients }
    }

    fn placed_on(mut self, device: &Device) -> Self {
        let values = self.count * (self.context + 1);
        if values <= MOST_RESIDENT && fits_on(device, values) {
            self.resident = Some(Store::new(self.copy(0..self.count), self.context + 1, device));
        }
        self
    }

    fn copy(&self, windows: impl ExactSizeIterator<Item = usize>) -> Vec<i32> {
        let mut copy = Vec::with_capacity(windows.len() * (self.context + 1));
        windows.for_each(|window| self.copy_window(window, &mut copy));
        copy
    }

    fn copy_window(&self, window: usize, copy: &mut Vec<i32>) {
        let Some((clients, number)) = self.clients.as_ref().zip(self.client(window)) else {
            let start = self.start + window * self.context;
            return self.tokens.copy_to(start..start + self.context + 1, copy);
        };
        let Client { tokens: text, first_window } = &clients[number];
        let mut start = text.start + (window - first_window) * self.context;
        let mut missing = self.context + 1;
        while missing > 0 {
            let len = missing.min(text.end - start);
            self.tokens.copy_to(start..start + len, copy);
            missing -= len;
            start = text.start;
        }
    }
}

impl Dataset for Windows {
    type Batch = Sequences;

    fn examples(&self) -> usize {
        self.count
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Sequences {
        let windows = match &self.resident {
            Some(store) => store.gather(examples, device),
            None => {
                let data = TensorData::new(
                    self.copy(examples.iter().copied()),
                    [examples.len(), self.context + 1],
                );
                Tensor::from_data(data, &device.clone().without_autodiff())
            }
        };
        let [inputs, targets] = [0, 1].map(|first| windows.clone().narrow(1, first, self.context));
        Sequences { inputs, targets }
    }

    fn terms(&self, examples: &[usize]) -> usize {
        examples.len() * self.context
    }

    fn client(&self, example: usize) -> Option<usize> {
        Some(self.clients.as_ref()?.partition_point(|client| client.first_window <= example) - 1)
    }

    fn checksum(&self) -> Option<u32> {
        let mut end = self.start + self.count * self.context + 1;
        let mut checksum = crc32fast::Hasher::new();
        for client in self.clients.iter().flat_map(|clients| clients.iter()) {
            end = client.tokens.end;
            checksum.update(&(end as u64).to_le_bytes());
        }
        self.tokens.add_to_checksum(self.start..end, &mut checksum);
        Some(checksum.finalize())
    }

    fn is_on_device(&self) -> bool {
        self.resident.is_some()
    }
}
