use serde::Serialize;

/// Whether less or more is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// Less is better.
    Minimise,
    /// More is better.
    Maximise,
}

/// One thing that members are scored on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Objective {
    /// What files and plots call it.
    pub name: String,
    /// Which way is better.
    pub direction: Direction,
}

impl Objective {
    /// One in which less is better.
    pub fn minimise(name: impl Into<String>) -> Self {
        Self { name: name.into(), direction: Direction::Minimise }
    }

    /// One in which more is better.
    pub fn maximise(name: impl Into<String>) -> Self {
        Self { name: name.into(), direction: Direction::Maximise }
    }

    /// A value turned so that less is better, or back.
    pub fn cost(&self, value: f64) -> f64 {
        if self.direction == Direction::Maximise { -value } else { value }
    }
}

/// The scores of a whole population.
#[derive(Clone, Debug)]
pub struct Fitness {
    /// For each member and objective, turned so that less is better.
    costs: Vec<Vec<f64>>,
}

impl Fitness {
    pub(crate) fn new<'a>(
        objectives: &[Objective],
        members: impl Iterator<Item = &'a [f64]>,
    ) -> Self {
        let costs = |values: &[f64]| {
            objectives.iter().zip(values).map(|(objective, &value)| objective.cost(value)).collect()
        };
        Self { costs: members.map(costs).collect() }
    }

    /// For each member its objectives, turned so that less is better. They may be NaN.
    pub fn costs(&self) -> &[Vec<f64>] {
        &self.costs
    }

    /// The members by their first objective, the best first and NaN last. Equals keep their order.
    pub fn order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.costs.len());
        order.sort_by(|&a, &b| {
            self.standing(a).partial_cmp(&self.standing(b)).expect("it is never NaN")
        });
        order
    }

    /// Each member's rank by its first objective, from -0.5 for the worst to 0.5. Equals share their mean.
    pub fn centred_ranks(&self) -> Vec<f64> {
        let mut ranks = vec![0.0; self.costs.len()];
        let last = self.costs.len() - 1;
        let mut place = 0;
        for equals in self.order().chunk_by(|&a, &b| self.standing(a) == self.standing(b)) {
            let rank =
                (last as f64 - (2 * place + equals.len() - 1) as f64) / (2 * last.max(1)) as f64;
            equals.iter().for_each(|&member| ranks[member] = rank);
            place += equals.len();
        }
        ranks
    }

    pub(crate) fn is_nan(&self, member: usize) -> bool {
        self.costs[member].iter().any(|cost| cost.is_nan())
    }

    fn standing(&self, member: usize) -> (bool, f64) {
        if self.is_nan(member) { (true, 0.0) } else { (false, self.costs[member][0]) }
    }
}
