use std::ops::Range;

use manynode_base::settings::{Description, Section};
use manynode_base::{Result, require};
use manynode_train::{Adam, Optimizer, Update};

use crate::noise::{Gaussian, mirrored};
use crate::search::require_size;
use crate::{Fitness, Lineage, Members, Noise, Search};

const CENTRE: &str = "centre";

/// OpenAI's evolution strategy (Salimans et al., arXiv 1703.03864). With n members θ + σ·εᵢ, whose
/// centred ranks are rᵢ:
///
/// ```text
/// θ ← Opt(θ, −Σ rᵢ·εᵢ / (n·σ))
/// ```
pub struct OpenEs {
    sigma: f64,
    optimizer: Box<dyn Optimizer>,
    is_mirrored: bool,
    /// The factor of each generation, which leads the learning rate and σ towards their last values.
    anneal: f64,
    last_lr: f64,
    last_sigma: f64,
    noise: Box<dyn Noise>,
}

impl OpenEs {
    /// Mirrored members at this σ, and Adam at this learning rate.
    pub fn new(sigma: f64, lr: f64) -> Self {
        Self {
            sigma,
            optimizer: Box::new(Adam::new(lr)),
            is_mirrored: true,
            anneal: 1.0,
            last_lr: 1e-3,
            last_sigma: 0.01,
            noise: Box::new(Gaussian),
        }
    }

    /// Sets the optimizer that follows the gradient, with its learning rate and weight decay.
    #[must_use]
    pub fn optimizer(self, optimizer: impl Optimizer + 'static) -> Self {
        Self { optimizer: Box::new(optimizer), ..self }
    }

    /// Sets whether the second half of a population mirrors the first.
    #[must_use]
    pub fn mirrored(self, is_mirrored: bool) -> Self {
        Self { is_mirrored, ..self }
    }

    /// Each generation multiplies the distances of the learning rate and σ from their last values by `decay`.
    #[must_use]
    pub fn annealed(self, decay: f64, last_lr: f64, last_sigma: f64) -> Self {
        Self { anneal: decay, last_lr, last_sigma, ..self }
    }

    /// Sets where directions come from.
    #[must_use]
    pub fn noise(self, noise: impl Noise + 'static) -> Self {
        Self { noise: Box::new(noise), ..self }
    }

    /// Reads `[optimizer]`, with its own values as the defaults.
    #[doc(hidden)]
    #[must_use]
    pub fn read(self, section: &mut Section) -> Self {
        let sigma = section.get("sigma", self.sigma);
        let adam = Adam::new(section.get("lr", self.optimizer.learning_rate()));
        Self {
            sigma,
            optimizer: Box::new(adam.weight_decay(section.get("weight_decay", 0.0))),
            is_mirrored: section.get("mirrored", self.is_mirrored),
            anneal: section.get("anneal", self.anneal),
            last_lr: section.get("last_lr", self.last_lr),
            last_sigma: section.get("last_sigma", self.last_sigma),
            ..self
        }
    }

    fn lr_and_sigma(&self, generation: u64) -> [f64; 2] {
        let left = self.anneal.powf(generation as f64);
        let between = |first: f64, last: f64| left * first + (1.0 - left) * last;
        [
            between(self.optimizer.learning_rate(), self.last_lr),
            between(self.sigma, self.last_sigma),
        ]
    }
}

impl Search for OpenEs {
    fn describe(&self) -> Description {
        let Self { sigma, optimizer, is_mirrored, anneal, last_lr, last_sigma, noise } = self;
        Description::new("open-es")
            .with("sigma", sigma)
            .part("optimizer", optimizer.describe())
            .with("mirrored", is_mirrored)
            .with("anneal", anneal)
            .with("last_lr", last_lr)
            .with("last_sigma", last_sigma)
            .part("noise", noise.describe())
    }

    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        let Self { anneal, last_lr, last_sigma, .. } = *self;
        require((0.0..=1.0).contains(&anneal), "optimizer.anneal", "from 0 to 1", anneal)?;
        require_size("last_lr", last_lr).and(require_size("last_sigma", last_sigma))?;
        require_size("sigma", self.sigma).and(self.optimizer.check("optimizer"))?;
        lineage.state.put(CENTRE, lineage.initial.clone());
        lineage.require_one_objective()
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        let [_, sigma] = self.lr_and_sigma(lineage.generation);
        let terms = if self.is_mirrored {
            mirrored(lineage.population, members, sigma)
        } else {
            members.map(|member| (member, sigma as f32)).collect()
        };
        self.noise.perturb(lineage, lineage.state.get(CENTRE)?, &terms).map(Members::Rows)
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        let [lr, sigma] = self.lr_and_sigma(lineage.generation);
        let ranks = fitness.centred_ranks();
        let count = lineage.population;
        let weight = |at: usize| {
            if self.is_mirrored { ranks[at] - ranks[at + count / 2] } else { ranks[at] }
        };
        let directions = 0..if self.is_mirrored { count / 2 } else { count };
        let terms: Vec<_> =
            directions.map(|at| (at, (-weight(at) / (count as f64 * sigma)) as f32)).collect();
        let gradient = self.noise.recombine(lineage, &terms)?;
        let mut centre = lineage.state.take(CENTRE)?;
        self.optimizer.update(Update::new(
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
