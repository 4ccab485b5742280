//! Has Python compute a model's loss and gradient.
//!
//! The engine's work stands before and after each call, and never under the GIL.

use std::collections::HashMap;

use burn::tensor::{DType, Device, Tensor};
use manynode::{Error, Model, Pass, Result, Score};
use manynode_kernels::Stretch;
use manynode_kernels::device::{is_cpu, synchronise};
use manynode_train::{Foreign, ForeignPass, Span};
use pyo3::prelude::*;

use super::data::Batch;
use super::host_array::HostArray;
use super::module::{PythonModel, Role};
use super::view::View;
use crate::errors::carry;

/// The keywords of `Passes.train`.
#[derive(IntoPyObject)]
struct Request<'a> {
    data: &'a Py<PyAny>,
    examples: &'a [usize],
    weights: Views<'a>,
    /// Where the gradient goes. Without any, it comes back as arrays on the host.
    gradients: Views<'a>,
    seed: u64,
    scale: f32,
    precision: &'static str,
    /// How many passes may be asked for at once.
    peers: usize,
}

type Views<'a> = HashMap<&'a str, View>;

/// A `manynode._passes.Trained`.
#[derive(FromPyObject)]
struct Trained {
    loss: f32,
    /// A tensor that the loss does not depend on has none.
    gradients: HashMap<String, HostArray>,
    statistics: HashMap<String, HostArray>,
}

/// A `manynode._passes.Scored`.
#[derive(FromPyObject)]
struct Scored {
    loss: f32,
    hits: i32,
    guesses: usize,
}

impl Model for PythonModel {
    type Batch = Batch;

    fn loss(&self, batch: Batch, _: &Pass) -> Tensor<1> {
        let loss = self.scored(&batch).map_or(f32::NAN, |scored| scored.loss);
        Tensor::from_data([loss], &Device::flex())
    }

    fn tokens_per_example(&self) -> Option<usize> {
        self.tokens_per_example
    }

    fn flops_per_example(&self) -> Option<f64> {
        self.flops_per_example
    }

    fn foreign(&self) -> Option<&dyn Foreign<Batch>> {
        Some(self)
    }
}

impl Foreign<Batch> for PythonModel {
    fn train(&self, batch: Batch, pass: ForeignPass) -> Result<f32> {
        let device = pass.weights.device();
        let row = pass.gradients.rows().start;
        let spans = pass.layout.spans();
        let mut stretches = Vec::new();
        for span in spans {
            stretches.push((&*span.name, Stretch::of(pass.weights, row, span.columns.clone())?));
        }
        for (span, values) in pass.statistics_layout.spans().iter().zip(&*pass.statistics) {
            stretches.push((&span.name, values.clone().into()));
        }
        let weights = self.views(stretches, device)?;
        // CubeCL cannot read memory that it has not allocated, so on CUDA Python writes into some of ours.
        let zeros = |span: &Span| Tensor::<2>::zeros([1, span.columns.len()], (device, DType::F32));
        let lent =
            if are_on_cuda(&weights) { spans.iter().map(zeros).collect() } else { Vec::new() };
        let named = spans.iter().zip(&lent).map(|(span, it)| (&*span.name, it.clone().into()));
        let request = Request {
            data: batch.set(),
            examples: &batch.examples,
            weights,
            gradients: self.views(named, device)?,
            seed: pass.key.bits(),
            scale: pass.scale,
            precision: pass.precision.name(),
            peers: peers_on(device, pass.nodes),
        };
        let call = |py: Python| {
            let keywords = request.into_pyobject(py)?;
            self.passes.bind(py).call_method("train", (), Some(&keywords))?.extract()
        };
        let trained: Trained = Python::attach(call).map_err(carry)?;

        for (span, gradient) in spans.iter().zip(lent) {
            pass.gradients.add(span.columns.start, gradient);
        }
        for span in spans {
            if let Some(gradient) = trained.gradients.get(&span.name) {
                pass.gradients.add(span.columns.start, gradient.as_operand(span, device)?);
            }
        }
        for (span, values) in pass.statistics_layout.spans().iter().zip(pass.statistics) {
            if let Some(updated) = trained.statistics.get(&span.name) {
                *values = updated.copied(span, device)?;
            }
        }
        let loss = trained.loss;
        // Each array would otherwise wait for the GIL by itself.
        Python::attach(|_| drop(trained));
        Ok(loss)
    }

    fn evaluate(&self, batch: Batch) -> Result<Score> {
        let Scored { loss, hits, guesses } = self.scored(&batch)?;
        let host = Device::flex();
        let score = Score::new(Tensor::from_data([loss], &host));
        Ok(match guesses {
            0 => score,
            _ => score.with_hits(Tensor::from_data([hits], &host), guesses),
        })
    }
}

impl PythonModel {
    /// Gives Python the frozen tensors, after others have been loaded than it has declared.
    pub(super) fn hand_over_frozen(&self) -> Result<()> {
        let frozen = self.views(self.stretches(|role| role == Role::Frozen), &Device::flex())?;
        Python::attach(|py| self.passes.call_method1(py, "take_frozen", (frozen,)).map(drop))
            .map_err(carry)
    }

    fn scored(&self, batch: &Batch) -> Result<Scored> {
        let trained = self.entries.iter().find(|entry| entry.role == Role::Trained);
        let trained = trained.ok_or_else(|| Error::setting("model", "has nothing to train"))?;
        let device = trained.values().device();
        let weights = self.views(self.stretches(|role| role != Role::Frozen), &device)?;
        let peers = peers_on(&device, usize::MAX);
        let arguments = (batch.set(), &batch.examples, weights, peers);
        Python::attach(|py| self.passes.bind(py).call_method1("score", arguments)?.extract())
            .map_err(carry)
    }

    fn stretches(&self, is_wanted: impl Fn(Role) -> bool) -> Vec<(&str, Stretch)> {
        let entries = self.entries.iter().filter(|entry| is_wanted(entry.role));
        entries.map(|entry| (&*entry.name, entry.values().into())).collect()
    }

    fn views<'a>(
        &self,
        stretches: impl IntoIterator<Item = (&'a str, Stretch)>,
        device: &Device,
    ) -> Result<Views<'a>> {
        let view = |(name, stretch)| Ok((name, View::of(stretch, self.takes_cuda)?));
        let views = stretches.into_iter().map(view).collect::<Result<_>>()?;
        if are_on_cuda(&views) {
            // Python's kernels run on another stream.
            synchronise(device)?;
        }
        Ok(views)
    }
}

fn are_on_cuda(views: &Views) -> bool {
    views.values().any(View::is_on_cuda)
}

/// A GPU takes one pass after another.
fn peers_on(device: &Device, passes: usize) -> usize {
    if is_cpu(device) { passes } else { 1 }
}
