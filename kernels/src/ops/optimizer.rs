//! One optimizer step for all rows in one pass.

use cubecl::prelude::*;
use rayon::prelude::*;

use super::rates::rates;
use crate::cpu::{TASK, vectorised};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, launch, thread};
use crate::{Error, Guard, Result, Rows};

/// An update rule, as PyTorch defines it.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields have PyTorch's names")]
pub enum Rule {
    /// Keeps a velocity, unless `momentum` is 0.
    Sgd { momentum: f64, nesterov: bool },
    /// Keeps two moments. With `decoupled` weight decay it is AdamW.
    Adam { betas: [f64; 2], eps: f64, decoupled: bool },
    /// One time scale of an AdamW that has several first moments, and that steps along
    /// `(of_gradient·g + of_mean·m̂) / (√v̂ + eps)` for each. They share `v`, which only the first updates.
    Timescale { betas: [f64; 2], eps: f64, of_gradient: f64, of_mean: f64, is_first: bool },
    /// Keeps a running mean of squares.
    RmsProp { alpha: f64, eps: f64 },
    /// Keeps a sum of squares.
    Adagrad { eps: f64 },
}

/// One row's part in a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowStep {
    /// Its learning rate.
    pub lr: f64,
    /// How many steps it will have taken after this one, with any that the guard skipped.
    pub count: u64,
}

/// Everything about a step but the buffers.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// The update rule.
    pub rule: Rule,
    /// The weight decay.
    pub weight_decay: f64,
    /// Weight decay applies to this many leading columns.
    pub decayed: usize,
    /// For each row its step, or `None` to leave it alone.
    pub rows: &'a [Option<RowStep>],
    /// Scales the gradients, and holds the step back after a fault.
    pub guard: Option<&'a Guard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    Sgd,
    Momentum,
    Nesterov,
    Adam,
    AdamW,
    Timescale,
    /// RMSprop and Adagrad, which differ only in how they add up the squares.
    Squares,
}

impl Form {
    fn moments(self) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Momentum | Self::Nesterov | Self::Squares => 1,
            Self::Adam | Self::AdamW | Self::Timescale => 2,
        }
    }
}

/// A moment becomes `keep * moment + add * gradient`, or the same with the gradient's square.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Coefficients {
    keep: f32,
    add: f32,
    keep_square: f32,
    add_square: f32,
    eps: f32,
    weight_decay: f32,
    /// The weights of the gradient and of the mean in the step of a time scale.
    of_gradient: f32,
    of_mean: f32,
}

impl Rule {
    /// The number of buffers that it keeps between steps.
    pub fn moments(self) -> usize {
        self.compile(0.0).0.moments()
    }

    fn compile(self, weight_decay: f64) -> (Form, Coefficients) {
        let (form, values) = match self {
            Self::Sgd { momentum: 0.0, .. } => (Form::Sgd, [0.0; 5]),
            Self::Sgd { momentum, nesterov } => (
                if nesterov { Form::Nesterov } else { Form::Momentum },
                [momentum, 1.0, 0.0, 0.0, 0.0],
            ),
            Self::Adam { betas: [first, second], eps, decoupled } => {
                let form = if decoupled { Form::AdamW } else { Form::Adam };
                (form, [first, 1.0 - first, second, 1.0 - second, eps])
            }
            Self::Timescale { betas: [first, second], eps, is_first, .. } => {
                let second = if is_first { second } else { 1.0 };
                (Form::Timescale, [first, 1.0 - first, second, 1.0 - second, eps])
            }
            Self::RmsProp { alpha, eps } => (Form::Squares, [0.0, 0.0, alpha, 1.0 - alpha, eps]),
            Self::Adagrad { eps } => (Form::Squares, [0.0, 0.0, 1.0, 1.0, eps]),
        };
        let [keep, add, keep_square, add_square, eps] = values.map(|value| value as f32);
        // With no eps at all, a zero gradient would give 0 / 0.
        let eps = eps.max(f32::MIN_POSITIVE);
        let weight_decay = weight_decay as f32;
        let (of_gradient, of_mean) = match self {
            Self::Timescale { of_gradient, of_mean, .. } => (of_gradient as f32, of_mean as f32),
            _ => (0.0, 1.0),
        };
        let coefficients = Coefficients {
            keep,
            add,
            keep_square,
            add_square,
            eps,
            weight_decay,
            of_gradient,
            of_mean,
        };
        (form, coefficients)
    }
}

/// Updates `params` and the rule's `moments`, which start as zeros, in place.
pub fn optimizer_step(
    params: &mut Rows,
    gradients: &Rows,
    moments: &mut [&mut Rows],
    step: Step,
) -> Result<()> {
    const OPERATION: &str = "optimizer step";
    let rows = params.rows();
    let device = params.device().clone();
    let (form, coefficients) = step.rule.compile(step.weight_decay);
    let expected = [form.moments(), rows, rows];
    let got = [moments.len(), step.rows.len(), step.guard.map_or(rows, Guard::rows)];
    if got != expected {
        let expected = format!("{expected:?} moments, row steps and guarded rows");
        return Err(Error::mismatch(OPERATION, expected, format!("{got:?}")));
    }
    params.check_like(OPERATION, gradients, rows)?;
    moments.iter().try_for_each(|moment| params.check_like(OPERATION, moment, rows))?;
    if !params.has_values() {
        return Ok(());
    }

    let rates = rates(&step, &device);
    let unused = || Buffer::unused(&device);
    let factors = step.guard.map_or_else(unused, |guard| guard.factors.clone());
    let mut spare = [unused(), unused()];
    for (index, segment) in params.segments.iter_mut().enumerate() {
        let kernel = Update {
            form,
            coefficients,
            rows,
            is_guarded: step.guard.is_some(),
            stride: segment.stride,
            decayed: step.decayed.saturating_sub(segment.columns.start).min(segment.stride),
        };
        let mut buffers = spare.each_mut();
        for (buffer, moment) in buffers.iter_mut().zip(moments.iter_mut()) {
            *buffer = &mut moment.segments[index].buffer;
        }
        let [first, second] = buffers;
        let gradients = &gradients.segments[index].buffer;
        launch(kernel, [&mut segment.buffer, first, second], [gradients, &factors, &rates]);
    }
    Ok(())
}

struct Update {
    form: Form,
    coefficients: Coefficients,
    rows: usize,
    is_guarded: bool,
    stride: usize,
    decayed: usize,
}

impl Update {
    /// Updates a run of one row. Moments that the form does not keep are empty.
    #[inline(always)]
    fn run(
        &self,
        rates: [f32; 4],
        factor: f32,
        decay: f32,
        buffers: [&mut [f32]; 3],
        gradients: &[f32],
    ) {
        let Coefficients { keep, add, keep_square, add_square, eps, .. } = self.coefficients;
        let [_, lr, unbias, unbias_root] = rates;
        let [params, first, second] = buffers;
        let values = params.iter_mut().zip(gradients);
        match self.form {
            Form::Sgd => {
                values.for_each(|(param, raw)| *param -= lr * (factor * raw + decay * *param))
            }
            Form::Momentum | Form::Nesterov => {
                let nesterov = self.form == Form::Nesterov;
                for ((param, raw), velocity) in values.zip(first) {
                    let gradient = factor * raw + decay * *param;
                    *velocity = keep * *velocity + gradient;
                    *param -= lr * if nesterov { gradient + keep * *velocity } else { *velocity };
                }
            }
            Form::Squares => {
                for ((param, raw), square) in values.zip(first) {
                    let gradient = factor * raw + decay * *param;
                    *square = keep_square * *square + add_square * gradient * gradient;
                    *param -= lr * gradient / (square.sqrt() + eps);
                }
            }
            Form::Adam | Form::AdamW => {
                let (coupled, shrink) =
                    if self.form == Form::Adam { (decay, 1.0) } else { (0.0, 1.0 - lr * decay) };
                for (((param, raw), mean), square) in values.zip(first).zip(second) {
                    let gradient = factor * raw + coupled * *param;
                    *mean = keep * *mean + add * gradient;
                    *square = keep_square * *square + add_square * gradient * gradient;
                    *param =
                        shrink * *param - lr * unbias * *mean / (square.sqrt() * unbias_root + eps);
                }
            }
            Form::Timescale => {
                let Coefficients { of_gradient, of_mean, .. } = self.coefficients;
                let shrink = 1.0 - lr * decay;
                for (((param, raw), mean), square) in values.zip(first).zip(second) {
                    let gradient = factor * raw;
                    *mean = keep * *mean + add * gradient;
                    *square = keep_square * *square + add_square * gradient * gradient;
                    let direction = of_gradient * gradient + of_mean * unbias * *mean;
                    *param = shrink * *param - lr * direction / (square.sqrt() * unbias_root + eps);
                }
            }
        }
    }
}

impl Kernel<3, 3> for Update {
    fn cpu(
        &self,
        [params, first, second]: [&mut [f32]; 3],
        [gradients, factors, rates]: [&[f32]; 3],
    ) {
        let [mut first, mut second] = [first, second].map(|moment| {
            let kept = if moment.len() == params.len() { moment } else { &mut [] };
            kept.chunks_mut(TASK)
        });
        let tasks: Vec<_> = (params.chunks_mut(TASK))
            .map(|params| {
                [params, first.next().unwrap_or_default(), second.next().unwrap_or_default()]
            })
            .collect();
        // The rows that were last read or written are the likeliest to be in the cache.
        tasks.into_par_iter().enumerate().rev().for_each(|(task, mut rest)| {
            let mut at = task * TASK;
            // A task is cut wherever the row changes or weight decay ends.
            while !rest[0].is_empty() {
                let row = at / self.stride;
                let column = at % self.stride;
                let (end, decay) = if column < self.decayed {
                    (self.decayed, self.coefficients.weight_decay)
                } else {
                    (self.stride, 0.0)
                };
                let len = rest[0].len().min(end - column);
                let run = rest.each_mut().map(|rest| rest.split_off_mut(..len).unwrap_or_default());
                let factor = if self.is_guarded { factors[row] } else { 1.0 };
                let rates = rates.as_chunks().0[row];
                if rates[0] > 0.0 && factor >= 0.0 {
                    vectorised!({ self.run(rates, factor, decay, run, &gradients[at..at + len]) });
                }
                at += len;
            }
        });
    }

    fn gpu(
        &self,
        gpu: &Gpu,
        [params, first, second]: [BufferArg; 3],
        [gradients, factors, rates]: [BufferArg; 3],
    ) {
        let rule = self.coefficients;
        let coefficients = CoefficientsLaunch::new(
            rule.keep,
            rule.add,
            rule.keep_square,
            rule.add_square,
            rule.eps,
            rule.weight_decay,
            rule.of_gradient,
            rule.of_mean,
        );
        let rows = self.rows;
        let vectors = self.stride / LANES;
        let (count, dim) = gpu.threads(rows * vectors);

        // SAFETY: the kernel stays below `rows` and `vectors`, and touches a moment or the factors
        // only if the form has it, in which case its size was checked.
        unsafe {
            update_kernel::launch_unchecked(
                &gpu.client,
                count,
                dim,
                params,
                first,
                second,
                gradients,
                factors,
                rates,
                coefficients,
                rows,
                vectors,
                self.decayed,
                self.form,
                self.is_guarded,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn update_kernel(
    params: &mut [Lanes],
    first: &mut [Lanes],
    second: &mut [Lanes],
    gradients: &[Lanes],
    factors: &[f32],
    rates: &[Lanes],
    rule: &Coefficients,
    rows: usize,
    vectors: usize,
    decayed: usize,
    #[comptime] form: Form,
    #[comptime] is_guarded: bool,
) {
    let at = thread();
    let row = at / vectors;
    if row >= rows {
        terminate!();
    }
    let rate = rates[row];
    let mut factor = 1.0f32;
    if is_guarded {
        factor = factors[row];
    }
    if rate.extract(0usize) == 0.0f32 || factor < 0.0f32 {
        terminate!();
    }
    let lr = Lanes::new(rate.extract(1usize));
    let column = (at - row * vectors) * LANES;
    let mut decay = Lanes::new(0.0f32);
    #[unroll]
    for lane in 0..LANES {
        decay.insert(lane, select(column + lane < decayed, rule.weight_decay, 0.0f32));
    }

    let mut param = params[at];
    let mut gradient = Lanes::new(factor) * gradients[at];
    if comptime!(matches!(form, Form::AdamW | Form::Timescale)) {
        param *= Lanes::new(1.0f32) - lr * decay;
    } else {
        gradient += decay * param;
    }
    let mut direction = gradient;
    if comptime!(!matches!(form, Form::Sgd | Form::Squares)) {
        direction = Lanes::new(rule.keep) * first[at] + Lanes::new(rule.add) * gradient;
        first[at] = direction;
    }
    let added_square = Lanes::new(rule.add_square) * gradient * gradient;
    if comptime!(form == Form::Nesterov) {
        direction = gradient + Lanes::new(rule.keep) * direction;
    } else if comptime!(form == Form::Squares) {
        let square = Lanes::new(rule.keep_square) * first[at] + added_square;
        first[at] = square;
        direction /= square.sqrt() + Lanes::new(rule.eps);
    } else if comptime!(form.moments() == 2) {
        let square = Lanes::new(rule.keep_square) * second[at] + added_square;
        second[at] = square;
        let root = square.sqrt() * Lanes::new(rate.extract(3usize));
        direction *= Lanes::new(rate.extract(2usize));
        if comptime!(form == Form::Timescale) {
            direction =
                Lanes::new(rule.of_gradient) * gradient + Lanes::new(rule.of_mean) * direction;
        }
        direction /= root + Lanes::new(rule.eps);
    }
    params[at] = param - lr * direction;
}
