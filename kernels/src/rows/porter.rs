//! A thread that moves rows while the device computes.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use burn::tensor::Device;

use crate::hardware::synchronise;
use crate::{Error, Result};

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs one after another, beside the thread that gives them.
///
/// A GPU has a queue and a pool of memory for each thread. So the porter's copies overlap the kernels of
/// others, and one porter should last for a whole run.
#[derive(Debug)]
pub struct Porter {
    device: Device,
    /// The thread ends when its sender is dropped.
    at_work: Option<(Sender<Job>, JoinHandle<()>)>,
}

/// A job that a [`Porter`] was given.
#[derive(Debug)]
pub struct Trip<T>(Receiver<Result<T>>);

impl Porter {
    /// One for rows of this device.
    pub fn new(device: &Device) -> Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let work = move || queue.into_iter().for_each(|job| job());
        let thread = thread::Builder::new().name("porter".into()).spawn(work);
        Ok(Self {
            device: device.clone(),
            at_work: Some((jobs, thread.map_err(Error::execution)?)),
        })
    }

    /// Starts `job` once the device has done this thread's work, which the porter's queue would not wait for.
    pub fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Trip<T> {
        let (answer, trip) = channel();
        let handed_over = synchronise(&self.device);
        let device = self.device.clone();
        let errand = move || {
            let result = handed_over.map(|()| job());
            drop(answer.send(result.and_then(|it| synchronise(&device).map(|()| it))));
        };
        // If the thread has ended, the trip says so.
        if let Some((jobs, _)) = &self.at_work {
            drop(jobs.send(Box::new(errand)));
        }
        Trip(trip)
    }
}

impl<T> Trip<T> {
    /// The job's result, once the device has done all that it asked for.
    pub fn wait(self) -> Result<T> {
        self.0.recv().map_err(|_| Error::execution("the thread that moves rows has ended"))?
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.at_work.take() {
            drop(jobs);
            drop(thread.join());
        }
    }
}
