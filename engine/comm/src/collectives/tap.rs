//! Lets a plan see and change the calls that a strategy makes on its way to the network.

use std::hash::{Hash, Hasher};

use manynode_base::Result;
use manynode_kernels::{OuterSgd, Rows};

use crate::{Collectives, Exchange, Scope, State};

/// Collectives that show each call to `on_call`, and then pass it on.
pub struct Tap<'a> {
    /// Makes the calls.
    pub network: &'a mut dyn Collectives,
    /// Sees each call first.
    pub on_call: &'a mut dyn FnMut(&mut Call),
}

/// One call of a collective.
pub struct Call {
    operation: &'static str,
    /// Of its rows.
    pub width: usize,
    /// How many messages it has, if it is gossip.
    messages: usize,
    /// The one that the network is given.
    pub exchange: Exchange,
}

impl Call {
    /// Hashes what its cost follows from, without what may be drawn anew each time.
    pub fn hash_outline(&self, hasher: &mut impl Hasher) {
        self.operation.hash(hasher);
        self.width.hash(hasher);
        self.messages.hash(hasher);
        self.exchange.hash_outline(self.width, hasher);
    }
}

impl Tap<'_> {
    fn show(&mut self, operation: &'static str, rows: &Rows, exchange: &Exchange) -> Exchange {
        self.show_call(Call {
            operation,
            width: rows.width(),
            messages: 0,
            exchange: exchange.clone(),
        })
    }

    fn show_call(&mut self, mut call: Call) -> Exchange {
        (self.on_call)(&mut call);
        call.exchange
    }
}

impl Collectives for Tap<'_> {
    fn all_reduce(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        let exchange = self.show("all-reduce", rows, exchange);
        self.network.all_reduce(rows, &exchange)
    }

    fn reduced(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let exchange = self.show("all-reduce", rows, exchange);
        self.network.reduced(rows, &exchange)
    }

    fn start_reduced(
        &mut self,
        name: &str,
        rows: &Rows,
        exchange: &Exchange,
        state: &mut State,
    ) -> Result<()> {
        let exchange = self.show("all-reduce", rows, &exchange.clone().in_background(name));
        self.network.start_reduced(name, rows, &exchange, state)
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
        let exchange = self.show("all-reduce", rows, exchange);
        self.network.outer_step(rows, shared, sgd, state, &exchange)
    }

    fn reduce_scatter(&mut self, rows: &mut Rows, exchange: &Exchange) -> Result<()> {
        let exchange = self.show("reduce-scatter", rows, exchange);
        self.network.reduce_scatter(rows, &exchange)
    }

    fn all_gather(&mut self, rows: &Rows, exchange: &Exchange) -> Result<Rows> {
        let exchange = self.show("all-gather", rows, exchange);
        self.network.all_gather(rows, &exchange)
    }

    fn broadcast(&mut self, rows: &mut Rows, root: usize, exchange: &Exchange) -> Result<()> {
        let exchange = self.show("broadcast", rows, exchange);
        self.network.broadcast(rows, root, &exchange)
    }

    fn send(&mut self, rows: &mut Rows, from: usize, to: usize, exchange: &Exchange) -> Result<()> {
        let exchange = self.show("send", rows, exchange);
        self.network.send(rows, from, to, &exchange)
    }

    fn gossip(&mut self, rows: &mut Rows, hears: &[Vec<usize>], exchange: &Exchange) -> Result<()> {
        let exchange = self.show_call(Call {
            operation: "gossip",
            width: rows.width(),
            messages: hears.iter().map(Vec::len).sum(),
            exchange: exchange.clone(),
        });
        self.network.gossip(rows, hears, &exchange)
    }

    fn wait(&mut self, name: &str) -> Result<()> {
        self.network.wait(name)
    }
}
