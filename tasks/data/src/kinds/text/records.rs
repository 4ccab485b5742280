//! Records that are kept apart: conversations, and texts that belong to clients.

use std::ops::Range;
use std::sync::Arc;

use manynode_base::{Error, Result};

use super::cache::{Cached, Entry};
use super::corpus::Corpus;
use crate::files::shard::Integer;
use crate::rules::Remarks;
use crate::rules::clients::{self, ClientNumbers};
use crate::rules::spellings::Naming;
use crate::sets::packed::Packed;
use crate::sets::stream::Tokens;
use crate::sets::windows::Texts;

/// Some records of a corpus, in its order.
pub(super) struct Records {
    tokens: Arc<Tokens>,
    records: Vec<Record>,
}

struct Record {
    client: u32,
    tokens: Range<usize>,
}

impl Records {
    /// All that have tokens. Without `clients`, they count as those of one.
    pub(super) fn new(corpus: &Corpus, cached: Cached, clients: Option<Vec<u32>>) -> Result<Self> {
        let ends = cached.record_ends;
        let clients = clients.unwrap_or_else(|| vec![0; ends.len()]);
        if clients.len() != ends.len()
            || !ends.is_sorted()
            || ends.last() != Some(&cached.tokens.len())
        {
            return Err(Error::input(corpus.path(), "changed while it was being read"));
        }
        let mut start = 0;
        let record =
            |(client, end)| Record { client, tokens: std::mem::replace(&mut start, end)..end };
        let mut records = Vec::from_iter(clients.into_iter().zip(ends).map(record));
        records.retain(|record| !record.tokens.is_empty());
        Ok(Self { tokens: Arc::new(Tokens::mapped(vec![cached.tokens])), records })
    }

    /// Takes out a `fraction` of the records, unless no client can spare one.
    pub(super) fn hold_out(
        &mut self,
        fraction: f64,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>> {
        let owners = Vec::from_iter(self.records.iter().map(|record| record.client));
        let mut is_held = clients::hold_out(&owners, fraction, "records", remarks)?.into_iter();
        let records = Vec::from_iter(self.records.extract_if(.., |_| is_held.next() == Some(true)));
        Ok((!records.is_empty()).then(|| Self { tokens: self.tokens.clone(), records }))
    }

    /// Deals conversations out to windows, none of which has those of two clients.
    pub(super) fn into_packed(mut self, has_clients: bool, context: usize) -> Packed {
        self.records.sort_by_key(|record| record.client);
        let stored = |record: Record| (has_clients.then_some(record.client), record.tokens);
        Packed::new(self.tokens, self.records.into_iter().map(stored), context)
    }

    /// Joins each client's records into one text.
    pub(super) fn into_texts(mut self) -> Texts {
        self.records.sort_by_key(|record| record.client);
        let of_clients = self.records.chunk_by(|record, next| record.client == next.client);
        let len = |records: &[Record]| records.iter().map(|record| record.tokens.len()).sum();
        let lens = of_clients.map(len).collect();
        let pieces = self.records.into_iter().map(|record| record.tokens).collect();
        Texts { tokens: Tokens::rearranged(self.tokens, pieces), lens }
    }
}

/// The number of each record's client. They are cached as tokens are.
pub(super) fn clients_of(
    corpus: &Corpus,
    field: &str,
    naming: Naming,
    remarks: &mut Remarks,
) -> Result<Vec<u32>> {
    let entry =
        Entry::new(corpus, &format!("clients in {field}, {naming:?}"), Integer::unsigned(4));
    let cached = entry.read_or_write(remarks, |writer| {
        let mut numbers = ClientNumbers::of_records(naming);
        corpus.read_clients(field, &mut |name, file| {
            let in_field =
                |problem| Error::input(file, format!("among the clients in `{field}`, {problem}"));
            writer.write(&[numbers.of(name).map_err(in_field)?])
        })
    })?;
    let mut numbers = Vec::new();
    cached.tokens.copy_to(0..cached.tokens.len(), &mut numbers);
    Ok(numbers.into_iter().map(|number| number as u32).collect())
}
