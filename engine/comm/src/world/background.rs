//! Exchanges that run on a thread of their own, while the rank computes.
//!
//! MPI moves data only while it is being called, so a request that is merely posted would mostly wait
//! until it is awaited. All ranks must start the same jobs in the same order, and they run in that order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use manynode_base::{Error, Result};

use super::{BYTES_SENT, Joined, World, add_up, bytes_sent, share};

type Work = Box<dyn FnOnce() + Send>;

/// The way to the thread. It is `None` if there can be no such thread.
pub(super) type Queue = Option<Sender<Work>>;

/// Work that has been started. If that has failed, it holds why.
#[derive(Debug)]
pub(crate) struct Job(Arc<OnceLock<std::result::Result<Delivery, String>>>);

/// What a job has come to.
#[derive(Debug)]
pub(crate) struct Delivery {
    pub(crate) values: Vec<f32>,
    /// Those that it has handed to MPI.
    pub(crate) bytes: u64,
}

/// A job's only way to the other ranks.
#[derive(Clone, Copy)]
pub(crate) struct Background(World);

impl World {
    pub(crate) fn start_job(
        self,
        work: impl FnOnce(Background) -> Result<Vec<f32>> + Send + 'static,
    ) -> Job {
        let delivery = Arc::new(OnceLock::new());
        let job = Job(delivery.clone());
        let work: Work = Box::new(move || {
            let before = bytes_sent();
            let outcome = catch_unwind(AssertUnwindSafe(|| work(Background(self))));
            let bytes = bytes_sent() - before;
            // A job that runs on the caller's thread must not be counted there too.
            BYTES_SENT.set(before);
            delivery.get_or_init(|| match outcome {
                Ok(Ok(values)) => Ok(Delivery { values, bytes }),
                Ok(Err(error)) => Err(error.to_string()),
                Err(_) => Err("it has panicked".into()),
            });
        });
        match self.0.and_then(|joined| joined.jobs.get_or_init(|| start_thread(joined)).as_ref()) {
            Some(queue) => queue.send(work).unwrap_or_else(|unsent| unsent.0()),
            None => work(),
        }
        job
    }

    /// Waits for all jobs, since a run that is stopped may leave one under way.
    pub(super) fn finish_jobs(self) {
        if self.0.is_some_and(|joined| joined.jobs.get().is_some()) {
            self.start_job(|_| Ok(Vec::new())).0.wait();
        }
    }
}

impl Job {
    pub(crate) fn wait(&self) -> Result<&Delivery> {
        let failure = |why| Error::Contract(format!("an exchange in the background failed: {why}"));
        self.0.wait().as_ref().map_err(failure)
    }
}

fn start_thread(joined: &Joined) -> Queue {
    joined.link.allows_threads().then_some(())?;
    let (queue, jobs) = channel::<Work>();
    let thread = std::thread::Builder::new().name("manynode-exchanges".into());
    thread.spawn(move || jobs.into_iter().for_each(|work| work())).ok()?;
    Some(queue)
}

impl Background {
    fn exchange<T: Pod>(self, outbox: &[&[T]]) -> Result<Vec<Vec<T>>> {
        self.0.exchange_by(outbox, |link, bytes| link.exchange_in_background(bytes))
    }

    /// As [`World::gather`].
    pub(crate) fn gather<T: Pod>(self, values: &[T]) -> Result<Vec<Vec<T>>> {
        self.exchange(&vec![values; self.0.count()])
    }

    /// The sum of all ranks' values. Each rank adds up one share and then sends it to all, which takes
    /// the bytes of a ring.
    pub(crate) fn sum(self, values: &[f32]) -> Result<Vec<f32>> {
        let count = self.0.count();
        let shares =
            Vec::from_iter((0..count).map(|rank| &values[share(values.len(), count, rank)]));
        let own_sum = add_up(&self.exchange(&shares)?, shares[self.0.rank()].len());
        Ok(self.gather(&own_sum)?.concat())
    }
}
