use std::any::Any;
use std::ops::ControlFlow;

use manynode_base::{Error, Result};

use crate::{Fleet, Model, Record};

/// Hears of each logged step: a logger, a metric of your own, or a rule for stopping early.
pub trait Observer {
    /// Gives figures of its own for a logged step. They join the record, and so every log and the
    /// checkpoints, before any observer is shown it.
    fn measure(&mut self, _record: &Record, _probe: &Probe) -> Result<Vec<(String, f64)>> {
        Ok(Vec::new())
    }

    /// Takes note of a record. `Break` ends the run after this step, on all MPI ranks.
    fn observe(&mut self, _record: &Record) -> Result<ControlFlow<()>> {
        Ok(ControlFlow::Continue(()))
    }

    /// Hears of every step, logged or not, which the device may still be working on. `Break` ends
    /// the run after it; across MPI ranks, all must give the same answer.
    fn after_step(&mut self, _step: u64) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl<F: FnMut(&Record) -> Result<ControlFlow<()>>> Observer for F {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        self(record)
    }
}

/// What an observer can look at, free of charge. Across MPI ranks, all must ask for the same.
pub struct Probe<'a> {
    pub(crate) fleet: &'a Fleet,
    pub(crate) mean_model: &'a dyn Fn() -> Result<Box<dyn Any>>,
}

impl Probe<'_> {
    /// The nodes that this process holds.
    pub fn fleet(&self) -> &Fleet {
        self.fleet
    }

    /// The mean of the nodes, which must be of type `M`.
    pub fn model<M: Model>(&self) -> Result<M> {
        let wrong =
            |_| Error::Contract(format!("the run's model is no `{}`", std::any::type_name::<M>()));
        (self.mean_model)()?.downcast().map(|model| *model).map_err(wrong)
    }
}
