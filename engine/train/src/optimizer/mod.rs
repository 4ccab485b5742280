//! Update rules.

mod kinds;
mod moments;
mod muon;
mod rules;

use manynode_kernels::{Guard, RowStep, Rule, Step, optimizer_step};

pub use self::kinds::{InnerOptimizer, OptimizerDefaults, OuterOptimizer};
pub use self::moments::Moment;
pub use self::muon::{Muon, MuonMatrices, MuonPolynomial, MuonScale};
pub use self::rules::{Adagrad, Adam, Decay, RmsProp, Sgd};
use manynode_base::Result;
use manynode_base::settings::Description;
use manynode_comm::Scope;
use manynode_kernels::Rows;

use crate::{Layout, Span};

/// Turns gradients into new weights, for all rows at once. It serves as the inner optimizer of the
/// nodes and as the outer optimizer of DiLoCo.
#[auto_impl::auto_impl(Arc)]
pub trait Optimizer: Send + Sync {
    /// The learning rate, before any schedule.
    fn learning_rate(&self) -> f64;

    /// Changes `update.params`. What must last until the next step goes in `update.state`.
    fn update(&self, update: Update) -> Result<()>;

    /// Refuses settings that cannot work. Keys in errors start with `section`.
    fn check(&self, _section: &str) -> Result<()> {
        Ok(())
    }

    /// Its settings, by which a folder tells its run from another.
    fn describe(&self) -> Description {
        Description::unknown()
    }

    /// The moments that it keeps in `update.state`, each under its [`name`](Moment::name). A strategy
    /// reaches them through [`Fleet::moment`](crate::Fleet::moment).
    fn moments(&self) -> &[Moment] {
        &[]
    }

    /// Itself, if it is [`Sgd`], which an outer step can fuse with its all-reduce.
    fn as_sgd(&self) -> Option<&Sgd> {
        None
    }

    /// Its Adam, if it is one or has been made from one.
    #[doc(hidden)]
    fn as_adam(&self) -> Option<&Adam> {
        None
    }

    /// Whether its kernel clips, and obeys the guard and the per-row steps, on its own.
    #[doc(hidden)]
    fn is_fused(&self) -> bool {
        false
    }

    /// Whether it leaves alone the rows that take no step, which must otherwise be copied and put back.
    #[doc(hidden)]
    fn skips_idle_rows(&self) -> bool {
        self.is_fused()
    }

    /// The memory that it takes for a node with `params` parameters. Without a layout, the least that
    /// any model of that size takes.
    #[doc(hidden)]
    fn needs(&self, params: usize, _layout: Option<&Layout>) -> Needs {
        // A user's own optimizer is taken to have two moments, and to make a copy in each step.
        Needs { state: params.saturating_mul(2), scratch: params }
    }
}

/// In place of a step on rows without values, makes the state that the step would have made. A node that
/// returns from a failure is charged for it.
pub(crate) fn plan_state(
    optimizer: &dyn Optimizer,
    params: &Rows,
    mut state: Scope,
    layout: Option<&Layout>,
) -> Result<()> {
    let moments: Vec<_> = optimizer.moments().iter().map(|moment| moment.name()).collect();
    if !moments.is_empty() {
        return state.buffer_list(&moments, params).map(drop);
    }
    if !state.contains("planned") {
        let values = optimizer.needs(params.width(), layout).state;
        state.put("planned", params.zeros_shaped(params.rows(), values)?);
    }
    Ok(())
}

/// The values that an optimizer holds for one node.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// Those that last from step to step.
    pub(crate) state: usize,
    /// Those that it holds only during a step.
    pub(crate) scratch: usize,
}

/// What an [`Optimizer`] works on in one step.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The weights to change.
    pub params: &'a mut Rows,
    /// Their gradients, clipped if the run clips.
    pub gradients: &'a Rows,
    /// The optimizer's own buffers.
    pub state: Scope<'a>,
    /// The learning rate, after the schedule.
    pub lr: f64,
    /// The number of this step, counted from 1.
    pub count: u64,
    /// How many leading columns belong to tensors of two or more dimensions.
    pub matrix_columns: usize,
    /// The tensors in a row, if they are known.
    pub spans: &'a [Span],
    /// What the schedule has made of the learning rate.
    pub(crate) lr_factor: f64,
    pub(crate) guard: Option<&'a Guard>,
    /// Each row's own step, where they differ.
    pub(crate) rows: Option<&'a [Option<RowStep>]>,
}

impl<'a> Update<'a> {
    /// Step number `count` for all rows, with every column counted as part of a matrix.
    pub fn new(
        params: &'a mut Rows,
        gradients: &'a Rows,
        state: Scope<'a>,
        lr: f64,
        count: u64,
    ) -> Self {
        let matrix_columns = params.width();
        Self {
            params,
            gradients,
            state,
            lr,
            count,
            matrix_columns,
            spans: &[],
            lr_factor: 1.0,
            guard: None,
            rows: None,
        }
    }

    /// Says that the rows hold a model with this layout.
    #[must_use]
    pub fn of_model(self, layout: &'a Layout) -> Self {
        Self { matrix_columns: layout.matrix_columns(), spans: layout.spans(), ..self }
    }

    /// `moments` are the names of the rule's buffers.
    pub(crate) fn apply(
        &mut self,
        rule: Rule,
        moments: &[&str],
        weight_decay: f64,
        decay: Decay,
    ) -> Result<()> {
        let same = vec![Some(RowStep { lr: self.lr, count: self.count }); self.params.rows()];
        let decayed = match decay {
            Decay::All => self.params.width(),
            Decay::Matrices => self.matrix_columns,
        };
        let step = Step {
            rule,
            weight_decay,
            decayed,
            rows: self.rows.unwrap_or(&same),
            guard: self.guard,
        };
        let mut moments = self.state.buffer_list(moments, self.params)?;
        Ok(optimizer_step(self.params, self.gradients, &mut moments, step)?)
    }
}
