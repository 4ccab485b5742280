//! One optimizer step for all rows in one pass.

mod rates;
mod rule;

use cubecl::prelude::*;
use rayon::prelude::*;

use self::rates::rates;
pub use self::rule::Rule;
use self::rule::{Coefficients, Form, Rates, update};
use crate::cpu::{TASK, vectorised};
use crate::launch::{Buffer, Gpu, Kernel, LANES, Lanes, launch, thread};
use crate::rows::{Piece, Reach, for_pieces};
use crate::{Error, Guard, Result, Rows, Storage};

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
    let expected = [step.rule.moments(), rows, rows];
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
    let factors = step.guard.map_or_else(|| Buffer::unused(&device), |guard| guard.factors.clone());
    // Rows that are stored once stay so only if the guard scales them alike.
    let is_compared = step.guard.is_some() && params.waiting().is_some();
    let known_factors = if is_compared { factors.read()? } else { Vec::new() };
    let treatment = |row: usize| {
        let RowStep { lr, count } = step.rows[row]?;
        Some((lr.to_bits(), count, known_factors.get(row).map(|factor| factor.to_bits())))
    };
    let reach = |operands: &[&Rows]| Reach::by_row(operands, treatment);
    let mut moments = moments.iter_mut().map(|moment| &mut **moment);
    let buffers = [Some(params), moments.next(), moments.next()];
    for_pieces(buffers, [gradients], reach, |Piece { columns, stride }, buffers, [gradients]| {
        let kernel = Update {
            rule: step.rule,
            weight_decay: step.weight_decay as f32,
            rows,
            is_guarded: step.guard.is_some(),
            stride,
            decayed: step.decayed.saturating_sub(columns.start).min(stride),
        };
        launch(kernel, buffers, [gradients, &factors, &rates]);
    })
}

struct Update {
    rule: Rule,
    weight_decay: f32,
    rows: usize,
    is_guarded: bool,
    stride: usize,
    decayed: usize,
}

/// Some columns of one row. Moments that the form does not keep are empty.
struct Run<'a> {
    buffers: [&'a mut [f32]; 3],
    gradients: &'a [f32],
    /// On the gradients.
    factor: f32,
    rule: Coefficients,
    rates: Rates,
}

impl Run<'_> {
    /// Each form gets a loop of its own, without branches.
    fn update(self, form: Form) {
        vectorised!({
            match form {
                Form::Sgd => self.update_as(Form::Sgd),
                Form::Momentum => self.update_as(Form::Momentum),
                Form::Nesterov => self.update_as(Form::Nesterov),
                Form::Adam => self.update_as(Form::Adam),
                Form::AdamW => self.update_as(Form::AdamW),
                Form::Timescale => self.update_as(Form::Timescale),
                Form::Squares => self.update_as(Form::Squares),
            }
        });
    }

    #[inline(always)]
    fn update_as(self, form: Form) {
        let Self { buffers: [params, first, second], gradients, factor, rule, rates } = self;
        let len = params.len();
        let gradients = &gradients[..len];
        let has_first = form.moments() > 0;
        let has_second = form.moments() > 1;
        let first = &mut first[..if has_first { len } else { 0 }];
        let second = &mut second[..if has_second { len } else { 0 }];
        for at in 0..len {
            let first = if has_first { &mut first[at] } else { &mut 0.0 };
            let second = if has_second { &mut second[at] } else { &mut 0.0 };
            (params[at], *first, *second) =
                update(params[at], *first, *second, factor * gradients[at], &rule, &rates, form);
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
        let rule = self.rule.coefficients();
        // In this order, a thread mostly gets the rows whose passes it has run. A core's cache may be far from another's.
        tasks.into_par_iter().enumerate().for_each(|(task, mut rest)| {
            let mut at = task * TASK;
            // A task is cut wherever the row changes or weight decay ends.
            while !rest[0].is_empty() {
                let row = at / self.stride;
                let column = at % self.stride;
                let (end, weight_decay) = if column < self.decayed {
                    (self.decayed, self.weight_decay)
                } else {
                    (self.stride, 0.0)
                };
                let len = rest[0].len().min(end - column);
                let buffers =
                    rest.each_mut().map(|rest| rest.split_off_mut(..len).unwrap_or_default());
                let factor = if self.is_guarded { factors[row] } else { 1.0 };
                let [is_active, lr, unbias, unbias_root] = rates.as_chunks().0[row];
                if is_active > 0.0 && factor >= 0.0 {
                    let rates = Rates { lr, weight_decay, unbias, unbias_root };
                    let gradients = &gradients[at..];
                    Run { buffers, gradients, factor, rule, rates }.update(self.rule.form());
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
                self.rule.coefficients().arg(),
                self.weight_decay,
                rows,
                vectors,
                self.decayed,
                self.rule.form(),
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
    weight_decay: f32,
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
    let column = (at - row * vectors) * LANES;
    let raw = gradients[at];
    let mut own = params[at];
    let mut firsts = if comptime!(form.moments() > 0) { first[at] } else { raw };
    let mut seconds = if comptime!(form.moments() > 1) { second[at] } else { raw };
    #[unroll]
    for lane in 0..LANES {
        let rates = Rates {
            lr: rate.extract(1usize),
            weight_decay: select(column + lane < decayed, weight_decay, 0.0f32),
            unbias: rate.extract(2usize),
            unbias_root: rate.extract(3usize),
        };
        let gradient = factor * raw.extract(lane);
        let (param, first, second) = update(
            own.extract(lane),
            firsts.extract(lane),
            seconds.extract(lane),
            gradient,
            rule,
            &rates,
            form,
        );
        own.insert(lane, param);
        firsts.insert(lane, first);
        seconds.insert(lane, second);
    }
    params[at] = own;
    if comptime!(form.moments() > 0) {
        first[at] = firsts;
    }
    if comptime!(form.moments() > 1) {
        second[at] = seconds;
    }
}
