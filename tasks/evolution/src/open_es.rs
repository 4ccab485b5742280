use std::ops::Range;
use std::sync::Arc;

use manynode_base::settings::{Description, Field, Section, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::{Adam, Optimizer, Update};

use crate::noise::{AnyNoise, Gaussian, mirrored};
use crate::search::require_size;
use crate::{Fitness, Lineage, Members, Noise, Search};

const CENTRE: &str = "centre";

settings! {
    /// OpenAI's evolution strategy (Salimans et al., arXiv 1703.03864). With n members θ + σ·εᵢ, whose
    /// centred ranks are rᵢ:
    ///
    /// ```text
    /// θ ← Opt(θ, −Σ rᵢ·εᵢ / (n·σ))
    /// ```
    pub struct OpenEs {
        /// Sets σ.
        sigma: f64 = 0.1, check require_size;
        /// Sets the optimizer that follows the gradient, with its learning rate and weight decay.
        pub optimizer: AnyOptimizer = Adam::default().into(), takes impl Optimizer + 'static;
        /// Sets whether the second half of a population mirrors the first.
        pub mirrored: bool = true;
        /// Sets the factor of each generation, which leads the learning rate and σ to their last values.
        anneal: f64 = 1.0, check check::share;
        /// Sets the last learning rate.
        last_lr: f64 = 1e-3, check require_size;
        /// Sets the last σ.
        last_sigma: f64 = 0.01, check require_size;
        /// Sets where directions come from.
        pub noise: AnyNoise = Gaussian.into(), takes impl Noise + 'static;
    }
}

/// Any optimizer in a program. In a file it is Adam, whose keys stand beside those of the search.
#[derive(Clone)]
struct AnyOptimizer(Arc<dyn Optimizer>);

impl<O: Optimizer + 'static> From<O> for AnyOptimizer {
    fn from(optimizer: O) -> Self {
        Self(Arc::new(optimizer))
    }
}

impl Field for AnyOptimizer {
    fn read(self, section: &mut Section, _: &'static str) -> Self {
        let adam = Adam::new(section.get("lr", self.0.learning_rate()));
        adam.weight_decay(section.get("weight_decay", 0.0)).into()
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }
}

impl OpenEs {
    /// Mirrored members at this σ, and Adam at this learning rate.
    pub fn new(sigma: f64, lr: f64) -> Self {
        Self::default().sigma(sigma).optimizer(Adam::new(lr))
    }

    /// Each generation multiplies the distances of the learning rate and σ from their last values by `decay`.
    #[must_use]
    pub fn annealed(self, decay: f64, last_lr: f64, last_sigma: f64) -> Self {
        self.anneal(decay).last_lr(last_lr).last_sigma(last_sigma)
    }

    fn lr_and_sigma(&self, generation: u64) -> [f64; 2] {
        let left = self.anneal.powf(generation as f64);
        let between = |first: f64, last: f64| left * first + (1.0 - left) * last;
        [
            between(self.optimizer.0.learning_rate(), self.last_lr),
            between(self.sigma, self.last_sigma),
        ]
    }
}

impl Search for OpenEs {
    fn describe(&self) -> Description {
        self.describe_settings("open-es")
    }

    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        self.check_settings("optimizer")?;
        self.optimizer.0.check("optimizer")?;
        lineage.state.put(CENTRE, lineage.initial.clone());
        lineage.require_one_objective()
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        let [_, sigma] = self.lr_and_sigma(lineage.generation);
        let terms = if self.mirrored {
            mirrored(lineage.population, members, sigma)
        } else {
            members.map(|member| (member, sigma as f32)).collect()
        };
        self.noise.0.perturb(lineage, lineage.state.get(CENTRE)?, &terms).map(Members::Rows)
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        let [lr, sigma] = self.lr_and_sigma(lineage.generation);
        let ranks = fitness.centred_ranks();
        let count = lineage.population;
        let weight = |at: usize| {
            if self.mirrored { ranks[at] - ranks[at + count / 2] } else { ranks[at] }
        };
        let directions = 0..if self.mirrored { count / 2 } else { count };
        let terms: Vec<_> =
            directions.map(|at| (at, (-weight(at) / (count as f64 * sigma)) as f32)).collect();
        let gradient = self.noise.0.recombine(lineage, &terms)?;
        let mut centre = lineage.state.take(CENTRE)?;
        self.optimizer.0.update(Update::new(
            &mut centre,
            &gradient,
            lineage.state.scope("optimizer"),
            lr,
            lineage.generation + 1,
        ))?;
        lineage.state.put(CENTRE, centre);
        Ok(())
    }

    fn centre(&self, lineage: &Lineage) -> Result<Vec<f64>> {
        lineage.read(CENTRE)
    }
}
