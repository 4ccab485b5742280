//! What the threads that work on a call tell the thread that made it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use manynode::cli::Reply;
use manynode::{History, Level, Listener, Message};
use manynode_experiment::{Controls, Notice};
use pyo3::prelude::*;

/// The calls that are under way, the latest last.
static WATCHES: Mutex<Vec<Weak<Watch>>> = Mutex::new(Vec::new());

thread_local! {
    /// The call for which this thread was started.
    static OWN: RefCell<Weak<Watch>> = const { RefCell::new(Weak::new()) };
}

/// Something that the calling thread must act on.
pub(crate) enum Event {
    Heard(Level, String),
    /// The run waits until `release` is dropped.
    Logged {
        label: String,
        figures: Figures,
        release: Sender<()>,
    },
    Panicked(String),
    Ended(manynode::Result<Reply>),
}

/// A row of `metrics.csv`, without its empty cells.
pub(crate) type Figures = Vec<(String, f64)>;

/// How far a run, or an activity such as tokenizing, has come.
#[derive(IntoPyObject, Clone)]
pub(crate) struct Bar {
    label: String,
    done: u64,
    total: u64,
    /// The latest of each.
    figures: BTreeMap<String, f64>,
}

/// What the threads of one call share.
pub(crate) struct Watch {
    events: Sender<Event>,
    /// Whether anyone takes [`Event::Logged`].
    has_callback: bool,
    interrupt: &'static AtomicBool,
    /// Whether a run has started, so that there is something to save.
    has_started: AtomicBool,
    bars: Mutex<BTreeMap<u64, Bar>>,
    /// Those of a user's code, by their messages.
    exceptions: Mutex<BTreeMap<String, PyErr>>,
}

impl Watch {
    pub(crate) fn new(has_callback: bool) -> (Arc<Self>, Receiver<Event>) {
        hear_messages_and_panics();
        let (events, receiver) = channel();
        let watch = Arc::new(Self {
            events,
            has_callback,
            // One byte for each call, since a run that was given up on may outlive it.
            interrupt: Box::leak(Box::default()),
            has_started: AtomicBool::new(false),
            bars: Mutex::default(),
            exceptions: Mutex::default(),
        });
        let mut watches = lock(&WATCHES);
        watches.retain(|it| it.strong_count() > 0);
        watches.push(Arc::downgrade(&watch));
        (watch, receiver)
    }

    /// That of this thread's call. A thread that belongs to none, such as a device's, gets the latest.
    pub(crate) fn current() -> Option<Arc<Self>> {
        Self::own().or_else(|| lock(&WATCHES).iter().rev().find_map(Weak::upgrade))
    }

    fn own() -> Option<Arc<Self>> {
        OWN.try_with(|own| own.borrow().upgrade()).ok().flatten()
    }

    /// Makes this thread one of that call's.
    pub(crate) fn join(watch: &Weak<Self>) {
        OWN.set(watch.clone());
    }

    pub(crate) fn controls(&self) -> Controls {
        Controls { stop_after: None, interrupt: Some(self.interrupt), watch: Some(follow_run) }
    }

    /// Has every run save and stop after its current step.
    pub(crate) fn interrupt(&self) {
        self.interrupt.store(true, Ordering::Relaxed);
    }

    /// Whether no other call is under way.
    pub(crate) fn is_alone() -> bool {
        lock(&WATCHES).iter().filter(|it| it.strong_count() > 0).count() == 1
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    pub(crate) fn send(&self, event: Event) {
        // The caller may have stopped waiting.
        let _ = self.events.send(event);
    }

    pub(crate) fn bars(&self) -> Vec<Bar> {
        lock(&self.bars).values().cloned().collect()
    }

    pub(crate) fn keep_exception(&self, message: String, exception: PyErr) {
        let replaced = lock(&self.exceptions).insert(message, exception);
        // That may run Python code, so the lock must be free.
        drop(replaced);
    }

    /// The exception that has led to this error.
    pub(crate) fn exception_behind(&self, error: &manynode::Error) -> Option<PyErr> {
        let text = error.to_string();
        let exceptions = std::mem::take(&mut *lock(&self.exceptions));
        let quoted = exceptions.into_iter().filter(|(message, _)| text.contains(message));
        quoted.max_by_key(|(message, _)| message.len()).map(|(_, exception)| exception)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Unwinds a call that was interrupted before any run started, where the command line would have been killed.
fn leave_if_interrupted() {
    let Some(watch) = Watch::own() else { return };
    if watch.interrupt.load(Ordering::Relaxed) && !watch.has_started() && !std::thread::panicking()
    {
        // This does not call the panic hook.
        std::panic::resume_unwind(Box::new("interrupted"));
    }
}

fn tell(event: Event) {
    if let Some(watch) = Watch::current() {
        watch.send(event);
    }
}

/// Neither touches another extension, since each has its own copy of Rust's library.
fn hear_messages_and_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        manynode::listen(Relay);
        std::panic::set_hook(Box::new(|panic| {
            if !manynode_train::panics::is_catching_panics() {
                tell(Event::Panicked(panic.payload_as_str().unwrap_or("no message").into()));
            }
        }));
    });
}

struct Relay;

impl Listener for Relay {
    fn hear(&self, message: &Message) {
        leave_if_interrupted();
        tell(Event::Heard(message.level, message.text.clone()));
    }

    fn follow(&self, activity: &str, bytes: u64) -> Box<dyn Fn(u64) + Send + Sync> {
        let Some(watch) = Watch::current() else { return Box::new(|_| {}) };
        let shown = Shown::new(watch, activity, bytes);
        Box::new(move |done| {
            leave_if_interrupted();
            shown.change(|bar| bar.done = done);
        })
    }
}

/// A bar, which is shown until this is dropped.
struct Shown {
    watch: Arc<Watch>,
    number: u64,
}

impl Shown {
    fn new(watch: Arc<Watch>, label: &str, total: u64) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let bar = Bar { label: label.into(), done: 0, total, figures: BTreeMap::new() };
        lock(&watch.bars).insert(number, bar);
        Self { watch, number }
    }

    fn change(&self, change: impl FnOnce(&mut Bar)) {
        lock(&self.watch.bars).get_mut(&self.number).map(change);
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        lock(&self.watch.bars).remove(&self.number);
    }
}

fn follow_run(label: &str) -> Box<dyn FnMut(Notice)> {
    leave_if_interrupted();
    let Some(watch) = Watch::current() else { return Box::new(|_| {}) };
    let mut run = Followed { watch, label: label.into(), bar: None, rows: None };
    Box::new(move |notice| run.hear(notice))
}

/// One run of a call.
struct Followed {
    watch: Arc<Watch>,
    label: String,
    bar: Option<Shown>,
    /// The rows of its history that were passed on, or that are from before a resume.
    rows: Option<usize>,
}

impl Followed {
    fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Started { resumed, steps } => {
                self.watch.has_started.store(true, Ordering::Relaxed);
                for damage in &resumed.damaged {
                    self.watch.send(Event::Heard(Level::Warning, damage.to_string()));
                }
                self.bar = Some(Shown::new(self.watch.clone(), &self.label, steps));
                self.change_bar(|bar| bar.done = resumed.step);
            }
            Notice::Stepped(step) => self.change_bar(|bar| bar.done = step),
            Notice::Logged(history) => {
                let first = self.rows.replace(history.len());
                for row in first.unwrap_or(history.len().saturating_sub(1))..history.len() {
                    self.pass_on(history, row);
                }
            }
        }
    }

    fn change_bar(&self, change: impl FnOnce(&mut Bar)) {
        if let Some(bar) = &self.bar {
            bar.change(change);
        }
    }

    fn pass_on(&self, history: &History, row: usize) {
        let cells = history.row(row).filter_map(|(name, value)| Some((name.to_owned(), value?)));
        let figures: Figures = cells.collect();
        self.change_bar(|bar| bar.figures.extend(figures.clone()));
        if self.watch.has_callback {
            let (release, released) = channel();
            self.watch.send(Event::Logged { label: self.label.clone(), figures, release });
            // So an exception in the callback stops the run at this very step.
            let _ = released.recv();
        }
    }
}
