//! Lends the fleet and the network to Python for one call of a hook.
//!
//! Python's objects hold only numbers. What they stand for is looked up in the session that their thread has
//! at hand, so one that outlives its call finds nothing.

#![expect(unsafe_code, reason = "Python's objects cannot carry the lifetime of a borrow")]

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use manynode::{Collectives, DeviceError, Error, Fleet, Result, Rows};
use pyo3::prelude::*;

use super::buffers::{Buffers, Place, Slot};
use crate::errors::raise;

pyo3::import_exception!(manynode._errors, ExpiredError);
pyo3::import_exception!(manynode._errors, NoValuesError);

const EXPIRED: &str = "a fleet, a network and their rows serve only in the call that got them, and on its \
    thread; keep rows in `fleet.state`, or copy them out with `.numpy()`";
const NO_VALUES: &str = "these rows have only a shape: in a plan all do, unless `fleet.has_values`, and in \
    `communicate` the gradients may";

thread_local! {
    /// Empty while the session is in use, so that there is never a second reference to it.
    static AT_HAND: Cell<Option<NonNull<Session<'static>>>> = const { Cell::new(None) };
}

/// What one call of a hook may use.
pub(super) struct Session<'a> {
    id: u64,
    pub(super) buffers: Buffers<'a>,
    pub(super) network: Option<&'a mut dyn Collectives>,
    pub(super) has_read_step: bool,
}

/// Stands for a session.
#[pyclass(frozen, module = "manynode._native")]
#[derive(Clone, Copy)]
pub(super) struct Call(u64);

/// Stands for a buffer of a session, and frees it when Python lets go.
#[pyclass(frozen, module = "manynode._native")]
pub(super) struct Handle {
    pub(super) call: Call,
    slot: Slot,
    #[pyo3(get)]
    shape: (usize, usize),
}

/// Gives the thread back the session that it had, even after a panic.
struct Restore(Option<NonNull<Session<'static>>>);

impl Drop for Restore {
    fn drop(&mut self) {
        AT_HAND.set(self.0);
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(fleet: &'a mut Fleet, network: Option<&'a mut dyn Collectives>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { id, buffers: Buffers::new(fleet), network, has_read_step: false }
    }

    /// Lets the [`Call`] and its handles reach the session until `work` returns.
    pub(super) fn lend<T>(&mut self, work: impl FnOnce(Call) -> T) -> T {
        let call = Call(self.id);
        // A thread that waits for a kernel may take up another run, so sessions nest.
        let _restore = Restore(AT_HAND.replace(Some(NonNull::from(self).cast())));
        work(call)
    }

    pub(super) fn handle(&mut self, place: Place) -> Result<Handle> {
        let shape = self.buffers.shape_at(&place)?;
        Ok(Handle { call: Call(self.id), slot: self.buffers.add(place), shape })
    }

    /// A handle to a buffer that lasts no longer than the call.
    pub(super) fn own(&mut self, rows: Rows) -> Result<Handle> {
        self.handle(Place::Own(rows))
    }
}

impl Call {
    /// `None` if the thread has no session at hand, or another.
    fn try_with<T>(&self, work: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let taken = Restore(AT_HAND.take());
        // SAFETY: the pointer is in the cell only while `lend` runs further up this thread's stack, where it
        // borrows the session mutably. It has been taken out, so this is the only reference, and `work` must
        // accept any lifetime, so it can keep nothing.
        let session = unsafe { taken.0?.as_mut() };
        (session.id == self.0).then(|| work(session))
    }

    /// For what takes no time. The interpreter stays locked, so `work` must run no kernel.
    pub(super) fn look<T>(&self, work: impl FnOnce(&mut Session) -> Result<T>) -> PyResult<T> {
        let result = self.try_with(work).ok_or_else(|| ExpiredError::new_err(EXPIRED))?;
        result.map_err(|error| match error {
            Error::Device(DeviceError::NoValues { .. }) => NoValuesError::new_err(NO_VALUES),
            other => raise(other),
        })
    }

    /// Unlocks the interpreter for `work`. A kernel waits for other threads, which may be waiting for it.
    pub(super) fn run<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Session) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.look(work))
    }

    /// Where a handle's buffer is, unless it belongs to another call.
    pub(super) fn slot_of(&self, handle: &Handle) -> PyResult<Slot> {
        if handle.call.0 == self.0 { Ok(handle.slot) } else { Err(ExpiredError::new_err(EXPIRED)) }
    }
}

impl Handle {
    pub(super) fn slot(&self) -> Slot {
        self.slot
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.call.try_with(|session| session.buffers.release(self.slot));
    }
}
