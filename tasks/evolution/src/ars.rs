use std::ops::Range;

use manynode_base::settings::{Description, Settings};
use manynode_base::{Result, require, settings};

use crate::noise::{AnyNoise, Gaussian, mirrored};
use crate::search::require_size;
use crate::{Fitness, Lineage, Members, Noise, Search};

const CENTRE: &str = "centre";

settings! {
    /// Augmented random search (Mania et al., arXiv 1803.07055). Members come in pairs θ ± σ·εᵢ, of which the
    /// b with the best better side are kept. With s the deviation of their fitness:
    ///
    /// ```text
    /// θ ← θ + η·Σ (fᵢ⁺ − fᵢ⁻)·εᵢ / (b·s)
    /// ```
    ///
    /// A fitness that is NaN or infinite counts as the nearest end of the finite ones.
    pub struct Ars {
        /// Sets σ.
        sigma: f64 = 0.1, check require_size;
        /// Sets η.
        lr: f64 = 0.1, check require_size;
        /// Sets b.
        pub elites: Option<usize> = None, takes usize;
        /// Sets where directions come from.
        pub noise: AnyNoise = Gaussian.into(), takes impl Noise + 'static;
    }
}

impl Ars {
    /// With this σ and η, keeping half of the pairs.
    pub fn new(sigma: f64, lr: f64) -> Self {
        Self::default().sigma(sigma).lr(lr)
    }
}

impl Search for Ars {
    fn describe(&self) -> Description {
        self.describe_settings("ars")
    }

    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        self.check_settings("optimizer")?;
        let pairs = lineage.population / 2;
        let elites = self.elites.unwrap_or(1);
        require(
            (1..=pairs).contains(&elites),
            "optimizer.elites",
            format!("from 1 to half the population, {pairs}"),
            elites,
        )?;
        lineage.state.put(CENTRE, lineage.initial.clone());
        lineage.require_one_objective()
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        let terms = mirrored(lineage.population, members, self.sigma);
        self.noise.0.perturb(lineage, lineage.state.get(CENTRE)?, &terms).map(Members::Rows)
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        let costs = || fitness.costs().iter().map(|costs| costs[0]);
        let finite = || costs().filter(|cost| cost.is_finite());
        let (Some(best), Some(worst)) = (finite().reduce(f64::min), finite().reduce(f64::max))
        else {
            return Ok(());
        };
        let gains: Vec<_> = costs().map(|cost| -cost.min(worst).max(best)).collect();

        let pairs = lineage.population / 2;
        let ranks = fitness.centred_ranks();
        let mut kept = Vec::from_iter(0..pairs);
        kept.sort_by(|&a, &b| {
            ranks[b].max(ranks[b + pairs]).total_cmp(&ranks[a].max(ranks[a + pairs]))
        });
        kept.truncate(self.elites.unwrap_or(pairs.div_ceil(2)));
        let sides = || kept.iter().flat_map(|&at| [gains[at], gains[at + pairs]]);
        let mean = sides().sum::<f64>() / (2 * kept.len()) as f64;
        let deviation = (sides().map(|gain| (gain - mean).powi(2)).sum::<f64>()
            / (2 * kept.len()) as f64)
            .sqrt();
        let weight =
            |at: usize| (gains[at] - gains[at + pairs]) / (kept.len() as f64 * (deviation + 1e-8));
        let terms: Vec<_> = kept.iter().map(|&at| (at, weight(at) as f32)).collect();

        let step = self.noise.0.recombine(lineage, &terms)?;
        let mut centre = lineage.state.take(CENTRE)?;
        centre.combine(1.0, self.lr as f32, &step)?;
        lineage.state.put(CENTRE, centre);
        Ok(())
    }

    fn centre(&self, lineage: &Lineage) -> Result<Vec<f64>> {
        lineage.read(CENTRE)
    }
}
