//! Corrupts what faulty nodes contribute.

use std::borrow::Cow;

use manynode_base::{Key, Result};
use manynode_cluster::Corruption;
use manynode_kernels::{Rows, recombine, scale};

use crate::{Exchange, Network};

/// The source of the faulty nodes' noise in one step. Such a node passes on faithfully what it only
/// relays, in a broadcast or a message.
#[derive(Debug)]
pub struct Faulty {
    key: Key,
    /// The calls so far, so that each has noise of its own.
    calls: u64,
}

impl Faulty {
    /// For the `step` of a run with this `key`.
    pub fn new(key: Key, step: u64) -> Self {
        Self { key: key.with("faulty nodes").at(step), calls: 0 }
    }
}

impl Network {
    /// Corrupts the rows of the faulty members, or with an `origin` their distances from that.
    pub(super) fn corrupt(
        &mut self,
        rows: &mut Rows,
        origin: Option<&Rows>,
        exchange: &Exchange,
    ) -> Result<()> {
        let local = self.local_nodes();
        let Some(faulty) = &mut self.faulty else { return Ok(()) };
        let cluster = &self.timing.cluster;
        if exchange.mask.is_some() {
            return cluster.require_honest("an exchange with a mask");
        }
        if exchange.is_of_statistics {
            return Ok(());
        }
        faulty.calls += 1;
        for (&node, &corruption) in cluster.faulty_nodes().range(local.clone()) {
            if !exchange.includes(node) {
                continue;
            }
            let row = node - local.start;
            let mut sent = rows.row(row)?;
            if let Some(origin) = origin {
                sent.combine(1.0, -1.0, origin)?;
            }
            sent = corrupted(sent, corruption, faulty.key.at(faulty.calls).at(node as u64))?;
            if let Some(origin) = origin {
                sent.combine(1.0, 1.0, origin)?;
            }
            rows.copy_into(&[row], &sent)?;
        }
        Ok(())
    }

    /// What is sent of `rows`, which stay as they are.
    pub(super) fn sent<'a>(
        &mut self,
        rows: &'a Rows,
        exchange: &Exchange,
    ) -> Result<Cow<'a, Rows>> {
        let mut sent = Cow::Borrowed(rows);
        if self.faulty.is_some() {
            self.corrupt(sent.to_mut(), None, exchange)?;
        }
        Ok(sent)
    }
}

fn corrupted(honest: Rows, corruption: Corruption, key: Key) -> Result<Rows> {
    let (mut sent, factor) = match corruption {
        Corruption::Scaled(factor) => (honest, factor),
        Corruption::Noise(factor) => {
            let mut noise = recombine(&honest, &[(key, 1.0)])?;
            noise.set_norms(&honest.norms()?)?;
            (noise, factor)
        }
    };
    scale(&mut sent, factor as f32)?;
    Ok(sent)
}
