//! The collectives, with the terms of an exchange as Python's keywords give them.

use std::borrow::Cow;

use manynode::strategies::parts::Compressor;
use manynode::{Collectives, Error, Exchange, Fleet, Result, Rows, StateKind};
use manynode_kernels::OuterSgd;
use pyo3::prelude::*;

use super::buffers::{Buffers, Place, Slot};
use super::fleet::state_name;
use super::keys::Mask;
use super::session::{Call, Handle, Session};
use super::tables::{Aggregation, Compression};

/// The network of a call.
#[pyclass(frozen, module = "manynode._native")]
pub(super) struct Network(pub(super) Call);

/// Who takes part in an exchange, how their rows combine, and what travels.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Terms {
    groups: Option<Vec<Vec<usize>>>,
    op: String,
    weights: Option<Vec<f64>>,
    route: String,
    aggregation: Option<Aggregation>,
    mask: Option<Mask>,
    payload_bytes: Option<usize>,
    background: Option<String>,
    compression: Option<Compression>,
    /// The name under which error feedback keeps what was not sent.
    residual: String,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Sgd {
    lr: f32,
    momentum: f32,
    nesterov: bool,
    weight_decay: f32,
}

impl Terms {
    /// Without the cost of its compression.
    fn exchange(&self) -> Result<Exchange> {
        let refusal = |key, allowed, got| {
            Err(Error::Contract(format!("`{key}` must be {allowed}, not {got:?}")))
        };
        let mut exchange = self.groups.clone().map(Exchange::within).unwrap_or_default();
        exchange = match (self.op.as_str(), &self.weights) {
            ("mean", None) => exchange,
            ("mean", Some(weights)) => exchange.weighted(weights.clone()),
            ("sum", None) => exchange.sum(),
            ("mean-of-senders", None) => exchange.mean_of_senders(),
            (other, Some(_)) => return refusal("op", "\"mean\" where there are `weights`", other),
            (other, None) => {
                return refusal("op", "\"mean\", \"sum\" or \"mean-of-senders\"", other);
            }
        };
        exchange = match self.route.as_str() {
            "all-reduce" => exchange,
            "all-gather" => exchange.by_all_gather(),
            "server" => exchange.through_server(),
            other => {
                return refusal("route", "\"all-reduce\", \"all-gather\" or \"server\"", other);
            }
        };
        if let Some(Aggregation(aggregation)) = self.aggregation {
            exchange = exchange.aggregated(aggregation);
        }
        if let Some(Mask(mask)) = &self.mask {
            exchange = exchange.masked(mask.clone());
        }
        if let Some(bytes) = self.payload_bytes {
            exchange = exchange.payload_bytes(bytes);
        }
        if let Some(name) = &self.background {
            exchange = exchange.in_background(&state_name(name));
        }
        Ok(exchange)
    }

    fn codec(&self) -> manynode::Compression {
        self.compression.map(|it| it.0).unwrap_or_default()
    }

    fn live_members(&self, fleet: &Fleet) -> Vec<usize> {
        let mut members = fleet.live_nodes();
        if let Some(groups) = &self.groups {
            let mut listed = groups.concat();
            listed.sort_unstable();
            members.retain(|node| listed.binary_search(node).is_ok());
        }
        members
    }

    fn residual_scope(&self) -> String {
        format!("sent.{}", self.residual)
    }

    /// Turns the rows of `senders` into what a receiver would decode.
    fn compress(&self, rows: &mut Rows, senders: &[usize], fleet: &mut Fleet) -> Result<Exchange> {
        let scope = self.residual_scope();
        self.codec().apply(rows, senders, fleet.state.scope(&scope), self.exchange()?)
    }
}

#[pymethods]
impl Network {
    fn reduced(&self, py: Python, rows: &Handle, terms: Terms) -> PyResult<Handle> {
        self.with_sent(py, rows, &terms, |network, rows, exchange| network.reduced(rows, exchange))
    }

    fn all_gather(&self, py: Python, rows: &Handle, terms: Terms) -> PyResult<Handle> {
        self.with_sent(py, rows, &terms, |network, rows, exchange| {
            network.all_gather(rows, exchange)
        })
    }

    fn all_reduce(&self, py: Python, rows: &Handle, terms: Terms) -> PyResult<()> {
        self.with(py, rows, |network, buffers, slot| {
            let exchange = buffers.change(slot, |rows, Buffers { fleet, .. }| {
                let exchange = terms.compress(rows, &terms.live_members(fleet), fleet)?;
                network.all_reduce(rows, &exchange).map(|()| exchange)
            })?;
            if exchange.reaches_all() {
                buffers.note_synchronised(slot, exchange);
            }
            Ok(())
        })
    }

    fn reduce_scatter(&self, py: Python, rows: &Handle, terms: Terms) -> PyResult<()> {
        self.with(py, rows, |network, buffers, slot| {
            buffers.change(slot, |rows, Buffers { fleet, .. }| {
                let exchange = terms.compress(rows, &terms.live_members(fleet), fleet)?;
                network.reduce_scatter(rows, &exchange)
            })
        })
    }

    fn broadcast(&self, py: Python, rows: &Handle, root: usize, terms: Terms) -> PyResult<()> {
        self.with(py, rows, |network, buffers, slot| {
            buffers.change(slot, |rows, Buffers { fleet, .. }| {
                let exchange = terms.compress(rows, &[root], fleet)?;
                network.broadcast(rows, root, &exchange)
            })?;
            if terms.groups.is_none() {
                buffers.note_synchronised(slot, Exchange::everyone());
            }
            Ok(())
        })
    }

    fn send(
        &self,
        py: Python,
        rows: &Handle,
        source: usize,
        target: usize,
        terms: Terms,
    ) -> PyResult<()> {
        self.with(py, rows, |network, buffers, slot| {
            let sender = buffers.fleet.rows_of(&[source]);
            buffers.change(slot, |rows, Buffers { fleet, .. }| {
                // The sender keeps its own values, and not what the receiver decodes.
                let own = sender.first().filter(|_| !terms.codec().is_none());
                let own = own.map(|&row| rows.row(row)).transpose()?;
                let exchange = terms.compress(rows, &[source], fleet)?;
                network.send(rows, source, target, &exchange)?;
                own.map_or(Ok(()), |own| Ok(rows.copy_into(&sender, &own)?))
            })
        })
    }

    fn gossip(
        &self,
        py: Python,
        rows: &Handle,
        hears: Vec<Vec<usize>>,
        terms: Terms,
    ) -> PyResult<()> {
        self.with(py, rows, |network, buffers, slot| {
            buffers.change(slot, |rows, Buffers { fleet, .. }| {
                let senders = terms.live_members(fleet);
                let scope = terms.residual_scope();
                let mix =
                    |rows: &mut Rows, exchange: &Exchange| network.gossip(rows, &hears, exchange);
                Compressor::new(&terms.codec(), &senders, fleet.state.scope(&scope)).mix(
                    rows,
                    terms.exchange()?,
                    mix,
                )
            })
        })
    }

    fn start_reduced(&self, py: Python, name: &str, rows: &Handle, terms: Terms) -> PyResult<()> {
        let name = state_name(name);
        self.with(py, rows, |network, buffers, slot| {
            let mut sent = buffers.read(slot)?.into_owned();
            let fleet = &mut *buffers.fleet;
            let exchange = terms.compress(&mut sent, &terms.live_members(fleet), fleet)?;
            network.start_reduced(&name, &sent, &exchange, &mut fleet.state)
        })
    }

    fn finish_reduced(&self, py: Python, name: &str) -> PyResult<Handle> {
        self.0.run(py, |session| {
            let (network, buffers) = parts(session)?;
            let result = network.finish_reduced(&state_name(name), &mut buffers.fleet.state)?;
            session.own(result)
        })
    }

    fn wait(&self, py: Python, name: &str) -> PyResult<()> {
        self.0.run(py, |session| parts(session)?.0.wait(&state_name(name)))
    }

    /// `shared` names a buffer of the state.
    fn outer_step(
        &self,
        py: Python,
        rows: &Handle,
        shared: &str,
        sgd: Sgd,
        terms: Terms,
    ) -> PyResult<()> {
        let Sgd { lr, momentum, nesterov, weight_decay } = sgd;
        let sgd = OuterSgd { lr, momentum, nesterov, weight_decay };
        let scope = format!("outer.{shared}");
        let exchange = terms.exchange().map_err(crate::errors::raise)?;
        self.with(py, rows, |network, buffers, slot| {
            buffers.fleet.state.declare(&scope, StateKind::Shared);
            buffers.fleet.note_outer_update();
            buffers.change(slot, |rows, buffers| {
                buffers.fleet.with_state(&state_name(shared), |fleet, shared| {
                    network.outer_step(rows, shared, sgd, fleet.state.scope(&scope), &exchange)
                })
            })?;
            if exchange.reaches_all() {
                buffers.note_synchronised(slot, exchange);
            }
            Ok(())
        })
    }

    fn step_with_mean(&self, py: Python, terms: Terms) -> PyResult<()> {
        self.0.run(py, |session| {
            let (network, buffers) = parts(session)?;
            let fleet = &mut *buffers.fleet;
            // In a skipped step, a residual would be sent and then thrown away.
            let keeps_residuals = terms.codec().has_error_feedback() && fleet.is_step_skipped()?;
            let senders = if keeps_residuals { Vec::new() } else { terms.live_members(fleet) };
            let gradients = buffers.add(Place::Gradients);
            let mut exchange = buffers
                .change(gradients, |rows, buffers| terms.compress(rows, &senders, buffers.fleet))?;
            buffers.release(gradients);
            if terms.op == "mean" && terms.weights.is_none() {
                exchange = buffers.fleet.weighted_by_terms(exchange);
            }
            buffers.synchronised_by = None;
            buffers.has_averaged_statistics = true;
            buffers.fleet.step_with_mean(network, &exchange)
        })
    }

    fn average_statistics(&self, py: Python, terms: Terms) -> PyResult<()> {
        self.0.run(py, |session| {
            let (network, buffers) = parts(session)?;
            buffers.has_averaged_statistics = true;
            buffers.fleet.average_buffers(network, &terms.exchange()?)
        })
    }
}

impl Network {
    fn with<T: Send>(
        &self,
        py: Python,
        rows: &Handle,
        work: impl FnOnce(&mut dyn Collectives, &mut Buffers, Slot) -> Result<T> + Send,
    ) -> PyResult<T> {
        let slot = self.0.slot_of(rows)?;
        self.0.run(py, |session| {
            let (network, buffers) = parts(session)?;
            work(network, buffers, slot)
        })
    }

    /// For a collective that leaves `rows` alone, and so compresses a copy.
    fn with_sent(
        &self,
        py: Python,
        rows: &Handle,
        terms: &Terms,
        work: impl FnOnce(&mut dyn Collectives, &Rows, &Exchange) -> Result<Rows> + Send,
    ) -> PyResult<Handle> {
        let slot = self.0.slot_of(rows)?;
        self.0.run(py, |session| {
            let (network, buffers) = parts(session)?;
            let (sent, exchange) = if terms.codec().is_none() {
                (buffers.read(slot)?, terms.exchange()?)
            } else {
                let mut sent = buffers.read(slot)?.into_owned();
                let senders = terms.live_members(buffers.fleet);
                let exchange = terms.compress(&mut sent, &senders, buffers.fleet)?;
                (Cow::Owned(sent), exchange)
            };
            let result = work(network, &sent, &exchange)?;
            drop(sent);
            session.own(result)
        })
    }
}

fn parts<'a, 'b>(
    session: &'b mut Session<'a>,
) -> Result<(&'b mut (dyn Collectives + 'a), &'b mut Buffers<'a>)> {
    let network = session.network.as_deref_mut();
    let network = network.ok_or_else(|| Error::Contract("this hook has no network".into()))?;
    Ok((network, &mut session.buffers))
}
