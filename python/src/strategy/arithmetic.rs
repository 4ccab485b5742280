//! What Python does with one buffer. Nothing here crosses between nodes.

use manynode::{Exchange, Result, Rows, State};
use manynode_kernels::{Fold, Operand, Operation, Reduction, apply, fold, reduce};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::session::Handle;
use super::tables::Compression;

#[pymethods]
impl Handle {
    /// A copy, in which one row or one column is repeated to fill this shape.
    fn expanded(&self, py: Python, rows: usize, width: usize) -> PyResult<Self> {
        self.derived(py, |source| {
            let mut copy = source.zeros_shaped(rows, width)?;
            overwrite(&mut copy, source).map(|()| copy)
        })
    }

    /// Some columns, through which they can be written too.
    fn columns(&self, start: usize, end: usize) -> PyResult<Self> {
        self.call
            .look(|session| session.handle(session.buffers.columns_of(self.slot(), start..end)?))
    }

    fn row(&self, py: Python, row: usize) -> PyResult<Self> {
        self.derived(py, |rows| Ok(rows.row(row)?))
    }

    fn apply_number(&self, py: Python, operation: &str, number: f32) -> PyResult<()> {
        let operation = operation_named(operation)?;
        let work = |rows: &mut Rows| Ok(apply(rows, operation, Operand::Number(number))?);
        self.call.run(py, |session| session.buffers.change(self.slot(), |rows, _| work(rows)))
    }

    fn apply_rows(&self, py: Python, operation: &str, other: &Self) -> PyResult<()> {
        let operation = operation_named(operation)?;
        let other = self.call.slot_of(other)?;
        let work =
            |rows: &mut Rows, other: &Rows| Ok(apply(rows, operation, Operand::Rows(other))?);
        self.call.run(py, |session| session.buffers.change_with(self.slot(), other, work))
    }

    /// One value for each row.
    fn fold(&self, py: Python, how: &str) -> PyResult<Self> {
        let how = match how {
            "sum" => Fold::Sum,
            "max" => Fold::Maximum,
            "min" => Fold::Minimum,
            _ => return Err(PyValueError::new_err(format!("rows have no `{how}`"))),
        };
        self.derived(py, |rows| Ok(fold(rows, how)?))
    }

    fn norms(&self, py: Python) -> PyResult<Self> {
        self.derived(py, |rows| Ok(rows.norms()?))
    }

    fn sum_of_rows(&self, py: Python) -> PyResult<Self> {
        self.derived(py, |rows| Ok(reduce(rows, &Reduction::sum(&[(0..rows.rows()).collect()]))?))
    }

    /// What a receiver would decode.
    fn compressed(&self, py: Python, compression: Compression) -> PyResult<Self> {
        self.derived(py, |rows| {
            let mut sent = rows.clone();
            let all: Vec<_> = (0..rows.rows()).collect();
            compression.0.apply(
                &mut sent,
                &all,
                State::default().scope(""),
                Exchange::everyone(),
            )?;
            Ok(sent)
        })
    }

    /// Copies `values` in. If it `replaces` the buffer, other handles to that keep what it held.
    fn assign(&self, py: Python, values: &Self, replaces: bool) -> PyResult<()> {
        let source = self.call.slot_of(values)?;
        self.call.run(py, |session| {
            let buffers = &mut session.buffers;
            if buffers.coincide(self.slot(), source) {
                return Ok(());
            }
            if replaces {
                buffers.leave_to_others(self.slot())?;
            }
            buffers.change_with(self.slot(), source, overwrite)?;
            let has_all_nodes = buffers.fleet.local_nodes().len() == buffers.fleet.nodes();
            if has_all_nodes && buffers.read(source)?.rows() == 1 {
                buffers.note_synchronised(self.slot(), Exchange::everyone());
            }
            Ok(())
        })
    }

    /// The values as bytes, row after row.
    fn read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyByteArray>> {
        let values =
            self.call.run(py, |session| Ok(session.buffers.read(self.slot())?.to_vec()?))?;
        Ok(PyByteArray::new(py, bytemuck::cast_slice(&values)))
    }
}

impl Handle {
    fn derived(
        &self,
        py: Python,
        work: impl FnOnce(&Rows) -> Result<Rows> + Send,
    ) -> PyResult<Self> {
        self.call.run(py, |session| {
            let result = work(&*session.buffers.read(self.slot())?)?;
            session.own(result)
        })
    }
}

/// `values` may have one row or one column.
fn overwrite(rows: &mut Rows, values: &Rows) -> Result<()> {
    if values.width() == rows.width() {
        return Ok(rows.copy_from(values)?);
    }
    apply(rows, Operation::KeepIf, Operand::Number(0.0))?;
    Ok(apply(rows, Operation::Add, Operand::Rows(values))?)
}

fn operation_named(name: &str) -> PyResult<Operation> {
    let found = Operation::ALL.iter().find(|operation| operation.name() == name);
    found.copied().ok_or_else(|| PyValueError::new_err(format!("rows have no `{name}`")))
}
