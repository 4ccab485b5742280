use manynode_engine::{
    Collectives, Communication, Exchange, Fleet, Optimizer, Result, Sgd, Update,
};

const THETA: &str = "diloco.theta";
const OUTER: &str = "diloco.outer";

/// DiLoCo (Douillard et al., arXiv 2311.08105). Nodes train alone for `H` steps, and then:
///
/// ```text
/// Δ ← θ − mean θₖ
/// θ ← OuterOpt(θ, Δ)
/// θₖ ← θ
/// ```
///
/// The inner optimizers keep their state from round to round.
pub struct Diloco {
    sync_every: u64,
    outer: Box<dyn Optimizer>,
}

impl Diloco {
    /// Rounds of `sync_every` steps, with the paper's outer optimizer: SGD at 0.7, with Nesterov
    /// momentum of 0.9.
    pub fn new(sync_every: u64) -> Self {
        Self { sync_every, outer: Box::new(Sgd::new(0.7).momentum(0.9).nesterov(true)) }
    }

    /// Sets the outer optimizer.
    #[must_use]
    pub fn outer(self, outer: impl Optimizer + 'static) -> Self {
        Self { outer: Box::new(outer), ..self }
    }
}

impl Communication for Diloco {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        crate::check_sync_every(self.sync_every)?;
        self.outer.check("strategy.outer")?;
        fleet.state.put(THETA, fleet.initial_params()?);
        Ok(())
    }

    fn kept_rows(&self, _: usize) -> usize {
        2
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let (everyone, round) = (Exchange::everyone(), fleet.step() / self.sync_every);
        let matrix_columns = fleet.layout().matrix_columns();
        let mut theta = fleet.state.take(THETA)?;
        let state = fleet.state.scope(OUTER);

        if let Some(sgd) = self.outer.as_sgd() {
            // The same three lines as below, in one pass over memory.
            network.outer_step(&mut fleet.params, &mut theta, sgd, state, &everyone)?;
        } else {
            let mut delta = network.reduced(&fleet.params, &everyone)?;
            delta.combine(-1.0, 1.0, &theta)?;

            let mut update =
                Update::new(&mut theta, &delta, state, self.outer.learning_rate(), round);
            update.matrix_columns = matrix_columns;
            self.outer.update(update)?;

            fleet.params.copy_from(&theta)?;
        }
        fleet.state.put(THETA, theta);
        fleet.average_buffers(network, &everyone)
    }
}
