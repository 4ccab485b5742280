//! The engine's traits, for an object of Python's.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use manynode::settings::Description;
use manynode::{Collectives, Communication, DeviceError, Error, Fleet, Result, Strategy};
use pyo3::prelude::*;

use super::session::{NoValuesError, Session};
use crate::errors::carry;

pyo3::import_exception!(manynode._errors, DivergedError);

/// What a plan plays of a strategy that may decide by `fleet.step` what to exchange. It then sees any part that
/// is due once in so many steps.
const PLANNED_STEPS: u64 = 1 << 15;

/// A strategy with one choice of settings.
#[derive(Clone)]
pub(super) struct Hooks {
    /// A `Runner` of `manynode._runner`.
    pub(super) runner: Arc<Py<PyAny>>,
    /// Those that the class defines. The others never lock the interpreter.
    defined: Arc<[String]>,
    description: Description,
    /// From a hook whose signature has no room for an error. The next one that has reports it.
    failure: Arc<Mutex<Option<PyErr>>>,
    /// Whether a hook with a network has asked for the step's number.
    has_read_step: Arc<AtomicBool>,
}

/// A `manynode.Strategy`.
#[derive(Clone)]
pub(super) struct Stepping(pub(super) Hooks);

/// A `manynode.Communication`.
#[derive(Clone)]
pub(super) struct Communicating(pub(super) Hooks);

impl Hooks {
    pub(super) fn new(runner: Bound<PyAny>, description: Description) -> PyResult<Self> {
        Ok(Self {
            defined: runner.getattr("defined")?.extract::<Vec<String>>()?.into(),
            runner: Arc::new(runner.unbind()),
            description,
            failure: Arc::default(),
            has_read_step: Arc::default(),
        })
    }

    fn defines(&self, hook: &str) -> bool {
        self.defined.iter().any(|name| name == hook)
    }

    fn run<'a>(
        &self,
        hook: &str,
        fleet: &'a mut Fleet,
        network: Option<&'a mut dyn Collectives>,
    ) -> Result<()> {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(exception) = failure {
            return Err(carry(exception));
        }
        if !self.defines(hook) {
            return Ok(());
        }
        let is_rehearsal = !fleet.params.has_values();
        let mut session = Session::new(fleet, network);
        session.lend(|call| {
            Python::attach(|py| {
                let outcome = self.runner.call_method1(py, "run", (hook, call));
                outcome.map(drop).map_err(|exception| error_of(py, exception, is_rehearsal))
            })
        })?;
        let Session { buffers, network, has_read_step, .. } = session;
        self.has_read_step.fetch_or(has_read_step && network.is_some(), Ordering::Relaxed);
        let Some((exchange, network)) = buffers.synchronised_by.zip(network) else { return Ok(()) };
        buffers.fleet.note_equal_weights();
        if buffers.has_averaged_statistics {
            return Ok(());
        }
        // Running statistics belong to every full synchronisation.
        buffers.fleet.average_buffers(network, &exchange)
    }

    fn least_planned_steps(&self) -> u64 {
        if self.has_read_step.load(Ordering::Relaxed) { PLANNED_STEPS } else { 0 }
    }

    /// The first of `steps` after which it exchanges. After an exception that is the very first, whose hook
    /// then reports it.
    fn first_exchange(&self, steps: Range<u64>) -> Option<u64> {
        if steps.is_empty() || !(self.defines("is_due") || self.defines("exchanges_after")) {
            return steps.into_iter().next();
        }
        let found = Python::attach(|py| {
            self.runner.call_method1(py, "first_exchange", (steps.start, steps.end))?.extract(py)
        });
        found.unwrap_or_else(|exception| {
            self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(exception);
            Some(steps.start)
        })
    }
}

/// The engine acts on two of its own errors, so these become what they were.
fn error_of(py: Python, exception: PyErr, is_rehearsal: bool) -> Error {
    if is_rehearsal && exception.is_instance_of::<NoValuesError>(py) {
        return DeviceError::no_values("the strategy").into();
    }
    if exception.is_instance_of::<DivergedError>(py) {
        let value = exception.value(py);
        let number = |name| value.getattr(name).and_then(|it| it.extract::<u64>());
        if let (Ok(node), Ok(step)) = (number("node"), number("step")) {
            return Error::diverged(node as usize, step, None);
        }
    }
    carry(exception)
}

impl Strategy for Stepping {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.run("start", fleet, None)
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.run("step", fleet, Some(network))
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.run("finish", fleet, Some(network))
    }

    fn describe(&self) -> Description {
        self.0.description.clone()
    }

    fn exchanges_after(&self, step: u64) -> bool {
        self.0.first_exchange(step..step + 1).is_some()
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        self.0.first_exchange(steps)
    }

    fn least_planned_steps(&self) -> u64 {
        self.0.least_planned_steps()
    }
}

impl Communication for Communicating {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.run("start", fleet, None)
    }

    fn before_local_step(&self, fleet: &mut Fleet) -> Result<()> {
        self.0.run("before_local_step", fleet, None)
    }

    fn is_due(&self, step: u64) -> bool {
        self.0.first_exchange(step..step + 1).is_some()
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.run("communicate", fleet, Some(network))
    }

    fn finish(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        self.0.run("finish", fleet, Some(network))
    }

    fn description(&self) -> Description {
        self.0.description.clone()
    }

    fn all_exchanged_by(&self, steps: Range<u64>) -> Option<u64> {
        self.0.first_exchange(steps)
    }

    fn least_planned_steps(&self) -> u64 {
        self.0.least_planned_steps()
    }
}
