//! Runs a command on threads of its own, while the caller's thread hears signals and runs callbacks.
//!
//! Python handles a signal only on its main thread. So Ctrl-C never lands inside a user's strategy or model,
//! and the run can finish its step and save.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use burn_std::stream::StreamId;
use manynode::Level;
use manynode::cli::Call;
use manynode_train::device::release_memory;
use manynode_train::panics;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::Kinds;
use crate::errors::{internal_failure, raise};
use crate::watch::{Event, Watch};

/// The time between two looks at signals and progress.
const TICK: Duration = Duration::from_millis(100);
/// How long a call that has nothing to save is waited for. After a panic on a device's thread it never ends.
const UNWINDING: Duration = Duration::from_secs(1);
/// Python code runs on these threads, and expects a stack like that of its main thread.
const STACK_BYTES: usize = 16 << 20;

/// What the command would have printed.
#[pyclass(module = "manynode._native", frozen, get_all)]
pub(crate) struct Reply {
    json: String,
    text: String,
    page: Option<PathBuf>,
}

/// Runs the command with these `arguments`. `display` is a `manynode._display.Display`.
#[pyfunction]
pub(crate) fn run(
    arguments: Vec<OsString>,
    settings: Option<String>,
    kinds: PyRef<Kinds>,
    display: Bound<PyAny>,
) -> PyResult<Reply> {
    let (watch, events) = Watch::new(!display.getattr("callback")?.is_none());
    let registry = kinds.0.clone();
    start(Call { arguments, settings, registry, controls: watch.controls() }, &watch)?;
    let waiting = Waiting { watch, display, stop: None };
    let manynode::cli::Reply { json, text, page, .. } = waiting.until_end(events)?;
    Ok(Reply { json, text, page })
}

/// Each call has its own pool, so that it may be made from a callback or from another thread.
fn start(call: Call, watch: &Arc<Watch>) -> PyResult<()> {
    let own = Arc::downgrade(watch);
    let pool = rayon::ThreadPoolBuilder::new()
        .stack_size(STACK_BYTES)
        .start_handler(move |_| Watch::join(&own))
        // The hook has told the caller.
        .panic_handler(drop)
        .build()
        .map_err(|error| internal_failure(&error.to_string()))?;
    let watch = watch.clone();
    pool.spawn(move || {
        // A GPU keeps some buffers for each stream, and a new thread would get a new one.
        static STREAM: LazyLock<StreamId> = LazyLock::new(StreamId::allocate);
        let result = STREAM.executes(|| call.run());
        // That may move buffers, which another call's model could be pointing into.
        if Watch::is_alone() {
            // A device that has failed is in the result already.
            let _ = panics::catch(|| {
                release_memory();
                manynode::Result::Ok(())
            });
        }
        watch.send(Event::Ended(result));
    });
    Ok(())
}

/// The calling thread's side of a call.
struct Waiting<'py> {
    watch: Arc<Watch>,
    display: Bound<'py, PyAny>,
    stop: Option<Stop>,
}

/// Why a call is to end early.
struct Stop {
    /// What a signal or a callback has raised, or what a panic has become. It is raised at the end.
    exception: PyErr,
    is_panic: bool,
    since: Instant,
}

impl Waiting<'_> {
    fn until_end(mut self, mut events: Receiver<Event>) -> PyResult<manynode::cli::Reply> {
        let py = self.display.py();
        loop {
            // The threads may have ended without a word, by unwinding.
            let is_deserted = Arc::strong_count(&self.watch) == 1;
            let receiver = &mut events;
            match py.detach(move || receiver.recv_timeout(TICK)) {
                Ok(Event::Ended(result)) => return self.conclude(result),
                Ok(event) => self.handle(event)?,
                Err(_) if is_deserted => {
                    let unexplained = || internal_failure("no message");
                    return Err(self.stop.map_or_else(unexplained, |stop| stop.exception));
                }
                Err(_) => {}
            }
            let may_save = self.watch.has_started();
            let is_overdue =
                |stop: &mut Stop| (stop.is_panic || !may_save) && stop.since.elapsed() > UNWINDING;
            if let Some(stop) = self.stop.take_if(is_overdue) {
                return Err(stop.exception);
            }
            self.stop_on(py.check_signals())?;
            self.stop_on(self.display.call_method1("show", (self.watch.bars(),)))?;
        }
    }

    fn handle(&mut self, event: Event) -> PyResult<()> {
        match event {
            Event::Heard(level, text) => {
                let method = match level {
                    Level::Status => "status",
                    Level::Note => "note",
                    Level::Warning => "warn",
                };
                self.stop_on(self.display.call_method1(method, (text,)))
            }
            Event::Logged { label, figures, release } if self.stop.is_none() => {
                let handled = self.stop_on(self.display.call_method1("log", (label, figures)));
                drop(release);
                handled
            }
            Event::Panicked(cause) if !self.stop.as_ref().is_some_and(|stop| stop.is_panic) => {
                self.stop_with(internal_failure(&cause), true);
                Ok(())
            }
            Event::Logged { .. } | Event::Panicked(_) | Event::Ended(_) => Ok(()),
        }
    }

    /// The first exception has the runs save and stop. A second interrupt does not wait for that.
    fn stop_on<T>(&mut self, outcome: PyResult<T>) -> PyResult<()> {
        let Err(exception) = outcome else { return Ok(()) };
        let is_interrupt = !exception.is_instance_of::<PyException>(self.display.py());
        if self.stop.is_some() {
            return if is_interrupt { Err(exception) } else { Ok(()) };
        }
        self.stop_with(exception, false);
        if is_interrupt && self.watch.has_started() {
            let line = "interrupted: stopping after this step (interrupt again not to wait)";
            return self.stop_on(self.display.call_method1("status", (line,)));
        }
        Ok(())
    }

    fn stop_with(&mut self, exception: PyErr, is_panic: bool) {
        self.watch.interrupt();
        self.stop = Some(Stop { exception, is_panic, since: Instant::now() });
    }

    fn conclude(
        self,
        result: manynode::Result<manynode::cli::Reply>,
    ) -> PyResult<manynode::cli::Reply> {
        let py = self.display.py();
        let failure = |error| self.watch.exception_behind(&error).unwrap_or_else(|| raise(error));
        let result = result.map_err(failure);
        let Some(Stop { exception, .. }) = self.stop else { return result };
        match result {
            Ok(reply) => {
                self.display.call_method1("stopped", (exception.value(py), reply.json))?;
            }
            // Such as a checkpoint that could not be written.
            Err(failure) if self.watch.has_started() => exception.set_cause(py, Some(failure)),
            Err(_) => {}
        }
        Err(exception)
    }
}
