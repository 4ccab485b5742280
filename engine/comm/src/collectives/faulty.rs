//! Corrupts what faulty nodes contribute, on its way from a strategy to the network.

use manynode_base::{Key, Result};
use manynode_cluster::Corruption;
use manynode_kernels::{OuterSgd, Rows, recombine, scale};

use crate::{Collectives, Exchange, Network, Scope, State};

/// The collectives of one step in a cluster with faulty nodes. Such a node passes on faithfully what it
/// only relays, in a broadcast or a message.
pub struct Faulty<'a> {
    network: &'a mut Network,
    key: Key,
    /// The calls so far, so that each has noise of its own.
    calls: u64,
}

impl<'a> Faulty<'a> {
    /// For the `step` of a run with this `key`.
    pub fn new(network: &'a mut Network, key: Key, step: u64) -> Self {
        Self { network, key: key.with("faulty nodes").at(step), calls: 0 }
    }

    /// Corrupts the rows of the faulty members, or with an `origin` their distances from that.
    fn corrupt(
        &mut self,
        rows: &mut Rows,
        origin: Option<&Rows>,
        exchange: &Exchange,
    ) -> Result<()> {
        let cluster = &self.network.timing.cluster;
        if exchange.mask.is_some() {
            return cluster.require_honest("an exchange with a mask");
        }
        if exchange.is_of_statistics {
            return Ok(());
        }
        self.calls += 1;
        let local = self.network.local_nodes();
        for (&node, &corruption) in cluster.faulty_nodes().range(local.clone()) {
            if !exchange.includes(node) {
                continue;
            }
            let row = node - local.start;
            let mut sent = rows.row(row)?;
            if let Some(origin) = origin {
                sent.combine(1.0, -1.0, origin)?;
            }
            sent = corrupted(sent, corruption, self.key.at(self.calls).at(node as u64))?;
            if let Some(origin) = origin {
                sent.combine(1.0, 1.0, origin)?;
            }
            rows.copy_into(&[row], &sent)?;
        }
        Ok(())
    }

    fn corrupted_copy(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let mut sent = rows.clone();
        self.corrupt(&mut sent, None, exchange)?;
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
    scale(&mut sent, factor as f32);
    Ok(sent)
}

impl Collectives for Faulty<'_> {
    fn all_reduce(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        self.corrupt(rows, None, exchange)?;
        self.network.all_reduce(rows, exchange)
    }

    fn reduced(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let sent = self.corrupted_copy(rows, exchange)?;
        self.network.reduced(&sent, exchange)
    }

    fn start_reduced(
        &mut self,
        name: &str,
        rows: &Rows,
        exchange: &Exchange,
        state: &mut State,
    ) -> Result<()> {
        let sent = self.corrupted_copy(rows, exchange)?;
        self.network.start_reduced(name, &sent, exchange, state)
    }

    fn finish_reduced(&mut self, name: &str, state: &mut State) -> Result<Rows> {
        self.network.finish_reduced(name, state)
    }

    fn outer_step(
        &mut self,
        rows: &mut Rows,
        shared: &mut Rows,
        sgd: OuterSgd,
        state: Scope,
        exchange: &Exchange,
    ) -> Result<()> {
        self.corrupt(rows, Some(shared), exchange)?;
        self.network.outer_step(rows, shared, sgd, state, exchange)
    }

    fn reduce_scatter(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        self.corrupt(rows, None, exchange)?;
        self.network.reduce_scatter(rows, exchange)
    }

    fn all_gather(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let sent = self.corrupted_copy(rows, exchange)?;
        self.network.all_gather(&sent, exchange)
    }

    fn broadcast(&mut self, rows: &mut Rows, root: usize, exchange: &Exchange) -> Result<()> {
        self.network.broadcast(rows, root, exchange)
    }

    fn send(&mut self, rows: &mut Rows, from: usize, to: usize, exchange: &Exchange) -> Result<()> {
        self.network.send(rows, from, to, exchange)
    }

    fn gossip(&mut self, rows: &mut Rows, hears: &[Vec<usize>], exchange: &Exchange) -> Result<()> {
        self.corrupt(rows, None, exchange)?;
        self.network.gossip(rows, hears, exchange)
    }

    fn wait(&mut self, name: &str) -> Result<()> {
        self.network.wait(name)
    }
}
