//! Exchanges that run on a thread of their own, while the rank computes.
//!
//! MPI moves data only while it is being called, so a request that is merely posted would mostly wait
//! until it is awaited. All ranks must start the same jobs in the same order, and they run in that order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use manynode_base::{Error, Result};

use super::{LINK, add_up, bytes_sent, count, exchange_by, rank, share};

type Work = Box<dyn FnOnce() + Send>;

/// The way to the thread. It holds `None` if there can be no such thread.
static QUEUE: OnceLock<Option<Sender<Work>>> = OnceLock::new();

/// Work that has been started. It holds `None` if that has panicked.
#[derive(Debug)]
pub(crate) struct Job(Arc<OnceLock<Option<Delivery>>>);

/// What a job has come to.
#[derive(Debug)]
pub(crate) struct Delivery {
    pub(crate) values: Vec<f32>,
    /// Those that it has handed to MPI.
    pub(crate) bytes: u64,
}

impl Job {
    /// `work` may reach other ranks only through this module.
    pub(crate) fn start(work: impl FnOnce() -> Vec<f32> + Send + 'static) -> Self {
        let delivery = Arc::new(OnceLock::new());
        let job = Self(delivery.clone());
        let work: Work = Box::new(move || {
            let before = bytes_sent();
            let values = catch_unwind(AssertUnwindSafe(work)).ok();
            let bytes = bytes_sent() - before;
            // A job that runs on the caller's thread must not be counted there too.
            super::BYTES_SENT.set(before);
            delivery.get_or_init(|| values.map(|values| Delivery { values, bytes }));
        });
        match QUEUE.get_or_init(start_thread) {
            Some(queue) => queue.send(work).unwrap_or_else(|unsent| unsent.0()),
            None => work(),
        }
        job
    }

    pub(crate) fn wait(&self) -> Result<&Delivery> {
        let failure = || Error::Contract("an exchange in the background has failed".into());
        self.0.wait().as_ref().ok_or_else(failure)
    }
}

fn start_thread() -> Option<Sender<Work>> {
    LINK.get().filter(|link| link.allows_threads())?;
    let (queue, jobs) = channel::<Work>();
    let thread = std::thread::Builder::new().name("manynode-exchanges".into());
    thread.spawn(move || jobs.into_iter().for_each(|work| work())).ok()?;
    Some(queue)
}

/// Waits for all jobs, since a run that is stopped may leave one under way.
pub(super) fn finish() {
    if QUEUE.get().is_some() {
        Job::start(Vec::new).0.wait();
    }
}

fn exchange<T: Pod>(outbox: &[&[T]]) -> Vec<Vec<T>> {
    exchange_by(outbox, |link, bytes| link.exchange_in_background(bytes))
}

/// As [`gather`](super::gather), within a job.
pub(crate) fn gather<T: Pod>(values: &[T]) -> Vec<Vec<T>> {
    exchange(&vec![values; count()])
}

/// The sum of all ranks' values, within a job. Each rank adds up one share and then sends it to all,
/// which takes the bytes of a ring.
pub(crate) fn sum(values: &[f32]) -> Vec<f32> {
    let shares = Vec::from_iter((0..count()).map(|it| &values[share(values.len(), count(), it)]));
    gather(&add_up(&exchange(&shares), shares[rank()].len())).concat()
}
