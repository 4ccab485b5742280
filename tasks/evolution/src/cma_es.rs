use std::ops::Range;

use manynode_base::settings::{Description, Settings, no_key};
use manynode_base::{Result, require, settings};
use nalgebra::{DMatrix, DVector};

use crate::search::require_size;
use crate::{Fitness, Lineage, Members, Search};

/// The most parameters for which a full covariance is kept.
const LARGEST_FULL: usize = 4096;

settings! {
    #[open]
    /// CMA-ES as in Hansen's tutorial (arXiv 1604.00772), with negative weights for the worse half; or its
    /// separable form, which adapts only the diagonal, faster, and by factors that keep it positive (Akimoto and
    /// Hansen, arXiv 1905.05885). It computes on the host in `f64`.
    #[derive(Copy, Debug)]
    pub struct CmaEs {
        /// The step size to start from.
        sigma: f64 = 0.2, check require_size;
        /// Sets whether the worse half of a population shrinks the covariance.
        active: bool = true, takes bool;
        /// In a file, the `kind` says this.
        is_diagonal: bool = false, read no_key;
    }
}

/// The constants that follow from the numbers of parameters and members.
struct Rates {
    /// By rank, the best first.
    weights: Vec<f64>,
    /// How many equal parents the positive weights are worth.
    parents: f64,
    path: f64,
    sigma_path: f64,
    damping: f64,
    rank_one: f64,
    rank_many: f64,
}

impl CmaEs {
    /// With a full covariance, starting from this step size.
    pub fn new(sigma: f64) -> Self {
        Self { sigma, ..Self::default() }
    }

    /// With a diagonal one.
    pub fn diagonal(sigma: f64) -> Self {
        Self { is_diagonal: true, ..Self::new(sigma) }
    }

    fn rates(&self, n: f64, members: usize) -> Rates {
        let raw: Vec<_> =
            (1..=members).map(|rank| ((members as f64 + 1.0) / 2.0 / rank as f64).ln()).collect();
        let (better, worse) = raw.split_at(members / 2);
        let sum = |part: &[f64]| part.iter().sum::<f64>().abs();
        let worth = |part: &[f64]| sum(part).powi(2) / part.iter().map(|it| it * it).sum::<f64>();
        let parents = worth(better);
        let evidence = 0.25 + parents + 1.0 / parents - 2.0;
        let (path, rank_one, rank_many) = if self.is_diagonal {
            (
                (1.0 + 1.0 / n + parents / n) / (n.sqrt() + 1.0 / n + 2.0 * parents / n),
                1.0 / (n + 2.0 * n.sqrt() + parents / n),
                evidence / (n + 4.0 * n.sqrt() + parents / 2.0),
            )
        } else {
            (
                (4.0 + parents / n) / (n + 4.0 + 2.0 * parents / n),
                2.0 / ((n + 1.3).powi(2) + parents),
                2.0 * evidence / ((n + 2.0).powi(2) + parents),
            )
        };
        let rank_many = rank_many.min(1.0 - rank_one);
        let positive_definite = (1.0 - rank_one - rank_many) / (n * rank_many);
        let bounds = [
            1.0 + rank_one / rank_many,
            1.0 + 2.0 * worth(worse) / (parents + 2.0),
            if self.is_diagonal { f64::MAX } else { positive_definite },
        ];
        let negative = if self.active { bounds.into_iter().fold(f64::MAX, f64::min) } else { 0.0 };
        let weights = better
            .iter()
            .map(|it| it / sum(better))
            .chain(worse.iter().map(|it| negative * it / sum(worse)))
            .collect();
        let sigma_path = (parents + 2.0) / (n + parents + 3.0);
        let damping =
            1.0 + 2.0 * (((parents - 1.0) / (n + 1.0)).sqrt() - 1.0).max(0.0) + sigma_path;
        Rates { weights, parents, path, sigma_path, damping, rank_one, rank_many }
    }

    /// Some members' standard normal draws, and their steps, each as a column. A step is computed on its
    /// own, so that its bits do not depend on the others.
    fn draws(
        &self,
        lineage: &Lineage,
        members: impl ExactSizeIterator<Item = usize>,
    ) -> Result<[DMatrix<f64>; 2]> {
        let n = lineage.initial.width();
        let root = lineage.get("root")?;
        let keys: Vec<_> = members.map(|member| lineage.key().at(member as u64)).collect();
        let draws =
            DMatrix::from_fn(n, keys.len(), |at, member| keys[member].at(at as u64).normal());
        let mut steps = draws.clone();
        for (mut step, draw) in steps.column_iter_mut().zip(draws.column_iter()) {
            if self.is_diagonal {
                step.iter_mut().zip(root).for_each(|(value, scale)| *value *= scale)
            } else {
                step.gemv(1.0, &nalgebra::DMatrixView::from_slice(root, n, n), &draw, 0.0)
            }
        }
        Ok([draws, steps])
    }
}

impl Rates {
    /// The diagonal form's update.
    fn update_variances(
        &self,
        lineage: &mut Lineage,
        path: &DVector<f64>,
        draws: &DMatrix<f64>,
    ) -> Result<()> {
        let vector = |name| lineage.get(name).map(DVector::from_column_slice);
        let excess = |value: f64| value * value - 1.0;
        let weights = DVector::from_column_slice(&self.weights);
        let exponents = self.rank_one * path.component_div(&vector("root")?).map(excess)
            + self.rank_many * (draws.map(excess) * weights);
        let variances = vector("covariance")?
            .zip_map(&exponents, |old, exponent| (old * exponent.exp2()).clamp(1e-200, 1e200));
        lineage.put("root", variances.iter().map(|it| it.sqrt()));
        lineage.put("covariance", variances.iter().copied());
        Ok(())
    }

    /// The full form's update. `is_calm` is 0 while σ grows fast, and otherwise 1.
    fn update_covariance(
        &self,
        lineage: &mut Lineage,
        path: &DVector<f64>,
        draws: &DMatrix<f64>,
        steps: &DMatrix<f64>,
        is_calm: f64,
    ) -> Result<()> {
        let size = lineage.initial.width();
        let n = size as f64;
        let generation = lineage.generation + 1;
        let mut weighted = steps.clone();
        for ((mut step, draw), &weight) in
            weighted.column_iter_mut().zip(draws.column_iter()).zip(&self.weights)
        {
            step *= self.rank_many
                * if weight < 0.0 { weight * n / draw.norm_squared() } else { weight };
        }
        let kept = 1.0
            - self.rank_one * (1.0 - (1.0 - is_calm) * self.path * (2.0 - self.path))
            - self.rank_many * self.weights.iter().sum::<f64>();
        let covariance = kept * DMatrix::from_column_slice(size, size, lineage.get("covariance")?)
            + self.rank_one * path * path.transpose()
            + weighted * steps.transpose();
        // The covariance moves slowly, and its root costs n³.
        let interval = (0.5 / (self.rank_one + self.rank_many) / n).max(1.0) as u64;
        if let Some(root) =
            generation.is_multiple_of(interval).then(|| square_root(&covariance)).flatten()
        {
            lineage.put("root", root.iter().copied());
        }
        lineage.put("covariance", covariance.iter().copied());
        Ok(())
    }
}

impl Search for CmaEs {
    fn describe(&self) -> Description {
        self.describe_settings(if self.is_diagonal { "sep-cma-es" } else { "cma-es" })
    }

    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        let n = lineage.initial.width();
        self.check_settings("optimizer")?;
        let allowed = format!("\"sep-cma-es\" for more than {LARGEST_FULL} parameters");
        require(
            self.is_diagonal || n <= LARGEST_FULL,
            "optimizer.kind",
            allowed,
            format!("\"cma-es\" for {n}"),
        )?;
        let identity =
            if self.is_diagonal { DMatrix::repeat(n, 1, 1.0) } else { DMatrix::identity(n, n) };
        lineage.put("mean", lineage.start.clone());
        lineage.put("sigma", [self.sigma]);
        ["path", "sigma_path"].into_iter().for_each(|name| lineage.put(name, vec![0.0; n]));
        // The symmetric square root of the covariance turns draws into steps.
        ["covariance", "root"]
            .into_iter()
            .for_each(|name| lineage.put(name, identity.iter().copied()));
        lineage.require_one_objective()
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        let [_, steps] = self.draws(lineage, members)?;
        let mean = lineage.get("mean")?;
        let sigma = lineage.get("sigma")?[0];
        Ok(Members::Values(
            steps.iter().zip(mean.iter().cycle()).map(|(step, mean)| mean + sigma * step).collect(),
        ))
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        let ranks = fitness.centred_ranks();
        if ranks.iter().all(|&rank| rank == 0.0) {
            return Ok(());
        }
        let size = lineage.initial.width();
        let generation = lineage.generation + 1;
        let n = size as f64;
        let rates = self.rates(size as f64, lineage.population);
        let [draws, steps] = self.draws(lineage, fitness.order().into_iter())?;
        let vector = |name| lineage.get(name).map(DVector::from_column_slice);
        let positive = DVector::from_iterator(
            lineage.population,
            rates.weights.iter().map(|weight| weight.max(0.0)),
        );
        let step = &steps * &positive;
        let sigma = lineage.get("sigma")?[0];
        let mean = vector("mean")? + sigma * &step;

        let gain = |rate: f64| (rate * (2.0 - rate) * rates.parents).sqrt();
        let sigma_path = (1.0 - rates.sigma_path) * vector("sigma_path")?
            + gain(rates.sigma_path) * (&draws * &positive);
        let filled = 1.0 - (1.0 - rates.sigma_path).powf(2.0 * generation as f64);
        let is_calm = f64::from(sigma_path.norm_squared() / filled / n < 2.0 + 4.0 / (n + 1.0));
        let path = (1.0 - rates.path) * vector("path")? + is_calm * gain(rates.path) * &step;
        let expected_length = n.sqrt() * (1.0 - 1.0 / (4.0 * n) + 1.0 / (21.0 * n * n));
        let growth = rates.sigma_path / rates.damping * (sigma_path.norm() / expected_length - 1.0);

        if self.is_diagonal {
            rates.update_variances(lineage, &path, &draws)?;
        } else {
            rates.update_covariance(lineage, &path, &draws, &steps, is_calm)?;
        }
        for (name, values) in [("mean", mean), ("path", path), ("sigma_path", sigma_path)] {
            lineage.put(name, values.iter().copied());
        }
        let sigma = sigma * growth.min(1.0).exp() * take_out_scale(lineage)?;
        lineage.put("sigma", [sigma.clamp(1e-30, 1e30)]);
        Ok(())
    }

    fn centre(&self, lineage: &Lineage) -> Result<Vec<f64>> {
        Ok(lineage.get("mean")?.to_vec())
    }

    fn memory_bytes(&self, params: usize, population: usize) -> u64 {
        // More parameters are refused for a better reason.
        let side = if self.is_diagonal || params > LARGEST_FULL { 0 } else { params as u64 };
        // An update holds all draws and steps, and its products hold as much again.
        let members = 4 * population as u64 * params as u64;
        (members + 8 * side * side) * size_of::<f64>() as u64
    }
}

/// In a long run the covariance and the step size drift without limit in opposite directions. This brings
/// the first back to about one, and returns the factor that the second must take over: a power of two,
/// so that no member changes.
fn take_out_scale(lineage: &mut Lineage) -> Result<f64> {
    let largest = lineage.get("root")?.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let scale = 2f64.powi(largest.log2() as i32);
    if scale != 1.0 {
        for (name, divisor) in [("root", scale), ("path", scale), ("covariance", scale * scale)] {
            let values: Vec<_> = lineage.get(name)?.iter().map(|value| value / divisor).collect();
            lineage.put(name, values);
        }
    }
    Ok(scale)
}

fn square_root(covariance: &DMatrix<f64>) -> Option<DMatrix<f64>> {
    let mut eigen =
        covariance.clone().try_symmetric_eigen(f64::EPSILON, 100 * covariance.nrows())?;
    let floor = 1e-14 * eigen.eigenvalues.max();
    eigen.eigenvalues.apply(|value| *value = value.max(floor).sqrt());
    Some(eigen.recompose())
}
