//! What Python sees of the fleet.

use std::ptr;

use manynode::{Error, Moment, StateKind};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::buffers::Place;
use super::collectives::Network;
use super::keys::Key;
use super::session::{Call, Handle};

/// What the names of a strategy's buffers start with, which keeps them apart from the optimizer's.
const OWN: &str = "strategy.";

/// What the fleet says of itself in this call.
#[derive(IntoPyObject)]
struct Facts {
    nodes: usize,
    first_node: usize,
    rows: usize,
    width: usize,
    learning_rate: f64,
    has_values: bool,
}

#[derive(IntoPyObject)]
struct Tensor {
    name: String,
    shape: Vec<usize>,
    start: usize,
    end: usize,
}

pub(super) fn state_name(name: &str) -> String {
    format!("{OWN}{name}")
}

#[pymethods]
impl Call {
    fn facts(&self) -> PyResult<Facts> {
        self.look(|session| {
            let fleet = &session.buffers.fleet;
            Ok(Facts {
                nodes: fleet.nodes(),
                first_node: fleet.local_nodes().start,
                rows: fleet.params.rows(),
                width: fleet.params.width(),
                learning_rate: fleet.learning_rate(),
                has_values: fleet.params.has_values(),
            })
        })
    }

    fn step(&self) -> PyResult<u64> {
        self.look(|session| {
            session.has_read_step = true;
            Ok(session.buffers.fleet.step_number())
        })
    }

    fn tensors(&self) -> PyResult<Vec<Tensor>> {
        let layout = self.look(|session| Ok(session.buffers.fleet.layout()))?;
        let tensors = layout.spans().iter().map(|span| Tensor {
            name: span.name.clone(),
            shape: span.dims.clone(),
            start: span.columns.start,
            end: span.columns.end,
        });
        Ok(tensors.collect())
    }

    fn live_nodes(&self) -> PyResult<Vec<usize>> {
        self.look(|session| Ok(session.buffers.fleet.live_nodes()))
    }

    fn working_nodes(&self) -> PyResult<Vec<usize>> {
        self.look(|session| Ok(session.buffers.fleet.working_nodes()))
    }

    fn set_working_nodes(&self, nodes: Vec<usize>) -> PyResult<()> {
        self.look(|session| {
            session.buffers.fleet.set_working_nodes(&nodes);
            Ok(())
        })
    }

    fn shard_sizes(&self) -> PyResult<Vec<usize>> {
        self.look(|session| Ok(session.buffers.fleet.shard_sizes().to_vec()))
    }

    fn losses(&self, py: Python) -> PyResult<Vec<f32>> {
        self.run(py, |session| session.buffers.fleet.losses())
    }

    fn is_step_skipped(&self, py: Python) -> PyResult<bool> {
        self.run(py, |session| session.buffers.fleet.is_step_skipped())
    }

    fn key(&self, purpose: &str) -> PyResult<Key> {
        self.look(|session| Ok(Key(session.buffers.fleet.key(purpose))))
    }

    fn params(&self) -> PyResult<Handle> {
        self.look(|session| session.handle(Place::Params))
    }

    fn gradients(&self) -> PyResult<Handle> {
        self.look(|session| session.handle(Place::Gradients))
    }

    fn moment(&self, py: Python, name: &str) -> PyResult<Handle> {
        let moment = match name {
            "velocity" => Moment::Velocity,
            "first" => Moment::First,
            "second" => Moment::Second,
            _ => {
                let problem =
                    format!("a moment is \"first\", \"second\" or \"velocity\", not {name:?}");
                return Err(PyValueError::new_err(problem));
            }
        };
        self.run(py, |session| {
            let fleet = &mut *session.buffers.fleet;
            let wanted = ptr::from_ref(fleet.moment(moment)?);
            let found = fleet.state.iter().find(|&(_, rows)| ptr::eq(rows, wanted));
            let name = found.map(|(name, _)| name.to_owned()).unwrap_or_default();
            session.handle(Place::State(name))
        })
    }

    fn zeros(&self, py: Python, rows: usize, width: usize) -> PyResult<Handle> {
        self.run(py, |session| session.own(session.buffers.fleet.params.zeros_shaped(rows, width)?))
    }

    fn upload(&self, py: Python, rows: usize, values: PyBuffer<f32>) -> PyResult<Handle> {
        let values = values.to_vec(py)?;
        self.run(py, |session| {
            let width = values.len() / rows.max(1);
            let mut buffer = session.buffers.fleet.params.zeros_shaped(rows, width)?;
            if buffer.has_values() {
                buffer.write(&values)?;
            }
            session.own(buffer)
        })
    }

    /// A row of standard normal values for each key.
    fn noise(&self, py: Python, keys: Vec<Key>, width: usize) -> PyResult<Handle> {
        self.run(py, |session| {
            let mut noise = session.buffers.fleet.params.zeros_shaped(keys.len(), width)?;
            for (row, key) in keys.iter().enumerate() {
                noise.copy_into(&[row], &manynode_kernels::recombine(&noise, &[(key.0, 1.0)])?)?;
            }
            session.own(noise)
        })
    }

    fn state_names(&self) -> PyResult<Vec<String>> {
        self.look(|session| {
            let names = session.buffers.fleet.state.iter().map(|(name, _)| name);
            Ok(names.filter_map(|name| name.strip_prefix(OWN)).map(str::to_owned).collect())
        })
    }

    fn state(&self, name: &str) -> PyResult<Handle> {
        self.look(|session| session.handle(Place::State(state_name(name))))
    }

    fn is_shared(&self, name: &str) -> PyResult<bool> {
        let name = state_name(name);
        self.look(|session| Ok(session.buffers.fleet.state.kind(&name) == Some(StateKind::Shared)))
    }

    /// Makes a buffer of zeros, whose kind follows from its rows unless it is given.
    fn create_state(
        &self,
        py: Python,
        name: &str,
        kind: Option<&str>,
        rows: usize,
        width: usize,
    ) -> PyResult<()> {
        self.run(py, |session| {
            let fleet = &mut *session.buffers.fleet;
            let name = state_name(name);
            match kind {
                None => {}
                Some("per-node") => fleet.state.declare(&name, StateKind::PerNode),
                Some("shared") => fleet.state.declare(&name, StateKind::Shared),
                Some("residual") => fleet.state.declare(&name, StateKind::Residual),
                Some(other) => {
                    let allowed = "\"per-node\", \"shared\" or \"residual\"";
                    return Err(Error::Contract(format!("state is {allowed}, not {other:?}")));
                }
            }
            fleet.state.put(&name, fleet.params.zeros_shaped(rows, width)?);
            Ok(())
        })
    }

    fn remove_state(&self, py: Python, name: &str) -> PyResult<()> {
        let handle = self.state(name)?;
        self.run(py, |session| {
            session.buffers.leave_to_others(handle.slot())?;
            session.buffers.fleet.state.take(&state_name(name)).map(drop)
        })
    }

    fn local_step(&self, py: Python) -> PyResult<()> {
        self.run(py, |session| {
            session.buffers.synchronised_by = None;
            session.buffers.fleet.local_step()
        })
    }

    fn clip_gradients(&self, py: Python) -> PyResult<()> {
        self.run(py, |session| session.buffers.fleet.clip_gradients())
    }

    fn note_equal_weights(&self) -> PyResult<()> {
        self.look(|session| {
            session.buffers.synchronised_by.get_or_insert_default();
            Ok(())
        })
    }

    fn network(&self) -> PyResult<Network> {
        self.look(|_| Ok(Network(*self)))
    }
}
