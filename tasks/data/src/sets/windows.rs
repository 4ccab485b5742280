use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor, TensorData};
use manynode_base::{Result, require};
use manynode_train::{DataSource, Dataset};

use super::packed::{Packed, PackedBatch};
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

/// Examples of `context` tokens each. A run of tokens is cut into consecutive windows, in which each token
/// is predicted once. Tokens past the last whole window are left out, unless they are a client's.
#[derive(Clone, Debug)]
pub struct Windows {
    layout: Layout,
    count: usize,
    context: usize,
    /// `[count, context + 1]`, on a GPU if it is small.
    resident: Option<Store<Int, i32>>,
}

#[derive(Clone, Debug)]
enum Layout {
    Run {
        tokens: Arc<Tokens>,
        start: usize,
    },
    Clients {
        tokens: Arc<Tokens>,
        clients: Arc<[Client]>,
    },
    Packed(Arc<Packed>),
    /// The windows of each source, one after another.
    Mixed {
        parts: Arc<[Windows]>,
        sources: Arc<[DataSource]>,
    },
}

/// What windows are made of.
pub(crate) enum Content {
    Run(Part),
    Clients(Texts),
    Packed(Packed),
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
        Self::over(Content::Run(Tokens::Memory(tokens).whole()), context, "training", device)
    }

    pub(crate) fn load(
        train: Content,
        validation: Option<Content>,
        context: usize,
        schema: Schema,
        device: &Device,
    ) -> Result<Loaded<Self>> {
        let of_runs = checksum_of_runs([&train].into_iter().chain(&validation));
        let train = Self::over(train, context, "training", device)?;
        let validation =
            validation.map(|it| Self::over(it, context, "validation", device)).transpose()?;
        Ok(match of_runs {
            Some(checksum) => Loaded::with_checksum(train, validation, schema, checksum),
            None => Loaded::new(train, validation, schema),
        })
    }

    fn over(content: Content, context: usize, role: &str, device: &Device) -> Result<Self> {
        let (layout, count) = match content {
            Content::Run((tokens, range)) => {
                let allowed =
                    format!("above 0 and below the number of {role} tokens, {}", range.len());
                require((1..range.len()).contains(&context), "model.context", allowed, context)?;
                (Layout::Run { tokens, start: range.start }, (range.len() - 1) / context)
            }
            Content::Clients(Texts { tokens, lens }) => {
                require_context(context)?;
                let mut clients = Vec::with_capacity(lens.len());
                let mut end = 0;
                let mut count = 0;
                for len in lens {
                    clients.push(Client { tokens: end..end + len, first_window: count });
                    end += len;
                    count += len.div_ceil(context);
                }
                (Layout::Clients { tokens: Arc::new(tokens), clients: clients.into() }, count)
            }
            Content::Packed(packed) => {
                let count = packed.windows.len();
                (Layout::Packed(Arc::new(packed)), count)
            }
        };
        Ok(Self { layout, count, context, resident: None }.placed_on(device))
    }

    /// Joins the windows of several sources, whose `examples` are still to be set. `None` for none.
    pub(crate) fn mixed(named: Vec<(DataSource, Self)>, device: &Device) -> Option<Self> {
        let context = named.first()?.1.context;
        let (mut sources, mut parts): (Vec<_>, Vec<_>) = named.into_iter().unzip();
        let mut count = 0;
        for (source, part) in sources.iter_mut().zip(&mut parts) {
            source.examples = count..count + part.count;
            count += part.count;
            part.resident = None;
        }
        let layout = Layout::Mixed { parts: parts.into(), sources: sources.into() };
        Some(Self { layout, count, context, resident: None }.placed_on(device))
    }

    /// The windows of the source that has this one, and its number among them.
    fn unmixed(&self, window: usize) -> (&Self, usize) {
        let Layout::Mixed { parts, sources } = &self.layout else { return (self, window) };
        let index = sources.partition_point(|source| source.examples.end <= window);
        (&parts[index], window - sources[index].examples.start)
    }

    fn placed_on(mut self, device: &Device) -> Self {
        let values = self.count * (self.context + 1);
        if values <= MOST_RESIDENT && fits_on(device, values) && !self.is_packed() {
            self.resident = Some(Store::new(self.copy(0..self.count), self.context + 1, device));
        }
        self
    }

    /// Whether any window holds several sequences, or has targets that do not count.
    fn is_packed(&self) -> bool {
        match &self.layout {
            Layout::Mixed { parts, .. } => parts.iter().any(Self::is_packed),
            layout => matches!(layout, Layout::Packed(_)),
        }
    }

    /// The `context + 1` tokens of each of these windows, none of which is packed.
    fn copy(&self, windows: impl ExactSizeIterator<Item = usize>) -> Vec<i32> {
        let mut copy = Vec::with_capacity(windows.len() * (self.context + 1));
        windows.for_each(|window| self.copy_window(window, &mut copy));
        copy
    }

    fn copy_window(&self, window: usize, copy: &mut Vec<i32>) {
        let (part, window) = self.unmixed(window);
        match &part.layout {
            Layout::Run { tokens, start } => {
                let start = start + window * self.context;
                tokens.copy_to(start..start + self.context + 1, copy);
            }
            Layout::Clients { tokens, clients } => {
                let Client { tokens: text, first_window } = &clients[client_of(clients, window)];
                let mut start = text.start + (window - first_window) * self.context;
                let mut missing = self.context + 1;
                while missing > 0 {
                    let len = missing.min(text.end - start);
                    tokens.copy_to(start..start + len, copy);
                    missing -= len;
                    start = text.start;
                }
            }
            Layout::Packed(_) | Layout::Mixed { .. } => unreachable!("it is no run of tokens"),
        }
    }

    fn add_to(&self, batch: &mut PackedBatch, window: usize) {
        match self.unmixed(window) {
            (Self { layout: Layout::Packed(packed), .. }, own) => packed.add_to(batch, own),
            _ => batch.push(&self.copy([window].into_iter())),
        }
    }

    fn targets_in(&self, window: usize) -> usize {
        match self.unmixed(window) {
            (Self { layout: Layout::Packed(packed), .. }, own) => packed.windows[own].targets,
            _ => self.context,
        }
    }
}

/// For windows whose tokens do not bound the context.
pub(crate) fn require_context(context: usize) -> Result<()> {
    let allowed = format!("from 1 to {LONGEST_CONTEXT}");
    require((1..=LONGEST_CONTEXT).contains(&context), "model.context", allowed, context)
}

/// If all `sets` are plain runs, the checksum of their tokens, by which stored runs know them.
fn checksum_of_runs<'a>(sets: impl Iterator<Item = &'a Content>) -> Option<u32> {
    let mut checksum = crc32fast::Hasher::new();
    for set in sets {
        let Content::Run((tokens, range)) = set else { return None };
        tokens.add_to_checksum(range.clone(), &mut checksum);
    }
    Some(checksum.finalize())
}

fn client_of(clients: &[Client], window: usize) -> usize {
    clients.partition_point(|client| client.first_window <= window) - 1
}

impl Dataset for Windows {
    type Batch = Sequences;

    fn examples(&self) -> usize {
        self.count
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Sequences {
        if self.is_packed() {
            let mut batch = PackedBatch::default();
            for &window in examples {
                self.add_to(&mut batch, window);
                batch.end_window(self.context);
            }
            return batch.into_sequences(self.context, device);
        }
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
        Sequences { inputs, targets, positions: None, counted: None, lengths: None }
    }

    fn terms(&self, examples: &[usize]) -> usize {
        examples.iter().map(|&window| self.targets_in(window)).sum()
    }

    fn client(&self, example: usize) -> Option<usize> {
        match &self.layout {
            Layout::Run { .. } | Layout::Mixed { .. } => None,
            Layout::Clients { clients, .. } => Some(client_of(clients, example)),
            Layout::Packed(packed) => packed.windows[example].client.map(|client| client as usize),
        }
    }

    fn sources(&self) -> &[DataSource] {
        if let Layout::Mixed { sources, .. } = &self.layout { sources } else { &[] }
    }

    fn checksum(&self) -> Option<u32> {
        let mut checksum = crc32fast::Hasher::new();
        match &self.layout {
            Layout::Run { tokens, start } => {
                tokens
                    .add_to_checksum(*start..start + self.count * self.context + 1, &mut checksum);
            }
            Layout::Clients { tokens, clients } => {
                for client in clients.iter() {
                    checksum.update(&(client.tokens.end as u64).to_le_bytes());
                }
                tokens.add_to_checksum(0..clients.last()?.tokens.end, &mut checksum);
            }
            Layout::Packed(packed) => return Some(packed.checksum),
            Layout::Mixed { parts, .. } => {
                for part in parts.iter() {
                    checksum.update(&part.checksum()?.to_le_bytes());
                }
            }
        }
        Some(checksum.finalize())
    }

    fn is_on_device(&self) -> bool {
        self.resident.is_some()
    }
}
