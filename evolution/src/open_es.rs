use std::ops::Range;

use manynode_engine::{Adam, Optimizer, Result, Update, require};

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
    /// The factor of each generation, and the learning rate and σ that it leads towards.
    annealing: (f64, [f64; 2]),
    noise: Box<dyn Noise>,
}

impl OpenEs {
    /// Mirrored members at this σ, and Adam at this learning rate.
    pub fn new(sigma: f64, lr: f64) -> Self {
        Self {
            sigma,
            optimizer: Box::new(Adam::new(lr)),
            is_mirrored: true,
            annealing: (1.0, [1.0; 2]),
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
        Self { annealing: (decay, [last_lr, last_sigma]), ..self }
    }

    /// Sets where directions come from.
    #[must_use]
    pub fn noise(self, noise: impl Noise + 'static) -> Self {
        Self { noise: Box::new(noise), ..self }
    }

    fn lr_and_sigma(&self, generation: u64) -> [f64; 2] {
        let (first, (decay, last)) = ([self.optimizer.learning_rate(), self.sigma], self.annealing);
        let left = decay.powf(generation as f64);
        [0, 1].map(|at| left * first[at] + (1.0 - left) * last[at])
    }
}

impl Search for OpenEs {
    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        let (decay, [last_lr, last_sigma]) = self.annealing;
        require((0.0..=1.0).contains(&decay), "optimizer.anneal", "from 0 to 1", decay)?;
        require_size("last_lr", last_lr).and(require_size("last_sigma", last_sigma))?;
        require_size("sigma", self.sigma).and(self.optimizer.check("optimizer"))?;
        lineage.state.put(CENTRE, lineage.initial.clone());
        lineage.require_one_objective()
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        let [_, sigma] = self.lr_and_sigma(lineage.generation);
        let terms = match self.is_mirrored {
            true => mirrored(lineage.population, members, sigma),
            false => members.map(|member| (member, sigma as f32)).collect(),
        };
        self.noise.perturb(lineage, lineage.state.get(CENTRE)?, &terms).map(Members::Rows)
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        let ([lr, sigma], ranks, count) =
            (self.lr_and_sigma(lineage.generation), fitness.centred_ranks(), lineage.population);
        let weight = |at: usize| {
            if self.is_mirrored { ranks[at] - ranks[at + count / 2] } else { ranks[at] }
        };
        let directions = 0..if self.is_mirrored { count / 2 } else { count };
        let terms: Vec<_> =
            directions.map(|at| (at, (-weight(at) / (count as f64 * sigma)) as f32)).collect();
        let (gradient, mut centre) =
            (self.noise.recombine(lineage, &terms)?, lineage.state.take(CENTRE)?);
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
