use manynode_engine::{
    Collectives, Communication, Compression, Exchange, Fleet, Layout, Optimizer, Result, Traffic,
    Update,
};

use crate::common::{check_rounds, mean_delta, nesterov, setters};

const THETA: &str = "diloco.theta";
const OUTER: &str = "diloco.outer";

/// DiLoCo (Douillard et al., arXiv 2311.08105). Nodes train alone for `H` steps, and then:
///
/// ```text
/// Δ ← mean (θ − θₖ)
/// θ ← OuterOpt(θ, Δ)
/// θₖ ← θ
/// ```
///
/// The inner optimizers keep their state from round to round.
pub struct Diloco {
    sync_every: u64,
    outer: Box<dyn Optimizer>,
    compression: Compression,
}

impl Diloco {
    /// Rounds of `sync_every` steps, with the paper's outer optimizer: SGD at 0.7, with Nesterov
    /// momentum of 0.9.
    pub fn new(sync_every: u64) -> Self {
        Self { sync_every, outer: Box::new(nesterov(0.9)), compression: Compression::default() }
    }

    /// Sets the outer optimizer.
    #[must_use]
    pub fn outer(self, outer: impl Optimizer + 'static) -> Self {
        Self { outer: Box::new(outer), ..self }
    }

    setters! {
        /// Compresses each `θ − θₖ`.
        compression: Compression,
    }
}

impl Communication for Diloco {
    fn prepare(&self, fleet: &mut Fleet) -> Result<()> {
        check_rounds(self.sync_every, &self.compression)?;
        self.outer.check("strategy.outer")?;
        fleet.state.put(THETA, fleet.initial_params()?);
        Ok(())
    }

    fn is_due(&self, step: u64) -> bool {
        step.is_multiple_of(self.sync_every)
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let (everyone, round, layout) =
            (Exchange::everyone(), fleet.step() / self.sync_every, fleet.layout());
        let mut theta = fleet.state.take(THETA)?;

        if let Some(sgd) = self.outer.as_sgd().filter(|_| self.compression.is_none()) {
            // The same three lines as below, in one pass over memory.
            network.outer_step(
                &mut fleet.params,
                &mut theta,
                sgd,
                fleet.state.scope(OUTER),
                &everyone,
            )?;
        } else {
            let form = (&self.compression, &*fleet.live_nodes(), fleet.state.scope("diloco"));
            let delta = mean_delta(&mut fleet.params, &theta, form, network, everyone.clone())?;

            let (state, lr) = (fleet.state.scope(OUTER), self.outer.learning_rate());
            self.outer
                .update(Update::new(&mut theta, &delta, state, lr, round).of_model(&layout))?;

            fleet.params.copy_from(&theta)?;
        }
        fleet.state.put(THETA, theta);
        fleet.note_outer_update();
        fleet.average_buffers(network, &everyone)
    }

    fn exchanges(&self, _: usize, layout: &Layout) -> Option<Traffic> {
        Some(
            Traffic::reduction(
                self.sync_every,
                layout.width(),
                self.compression.charge(layout.width(), Exchange::everyone()),
            )
            .with_buffers(),
        )
    }

    fn kept_rows(&self, nodes: usize) -> usize {
        2 + self.compression.state_rows(nodes)
    }
}
