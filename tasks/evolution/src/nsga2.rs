use std::collections::HashSet;
use std::ops::Range;

use manynode_base::settings::{Description, Settings};
use manynode_base::{Key, Result, require, settings};
use manynode_train::Permutation;

use crate::pareto::{crowding, ranks};
use crate::{Fitness, Lineage, Members, Search};

settings! {
    /// NSGA-II (Deb et al., 2002), for several objectives. Parents win binary tournaments on front and then
    /// crowding; children come from simulated binary crossover and polynomial mutation; the best of parents
    /// and children survive. Its centre is the survivor that is best in the first objective.
    #[derive(Copy, Debug)]
    pub struct Nsga2 {
        /// Sets the least and the greatest value of a parameter.
        bounds: [f64; 2] = [-1.0, 1.0], check require_rising;
        /// Sets how near children stay to their parents in crossover; by default 15.
        pub crossover_eta: f64 = 15.0, check require_eta;
        /// The same in mutation; by default 20.
        pub mutation_eta: f64 = 20.0, check require_eta;
    }
}

fn require_rising(key: &str, bounds @ [lower, upper]: [f64; 2]) -> Result<()> {
    let is_rising = lower < upper && ((upper - lower) as f32).is_normal();
    require(is_rising, key, "finite and rising", format!("{bounds:?}"))
}

fn require_eta(key: &str, eta: f64) -> Result<()> {
    require((0.0..=1e6).contains(&eta), key, "from 0 to a million", eta)
}

impl Nsga2 {
    /// Every parameter stays from `lower` to `upper`, between which the first generation is drawn.
    pub fn new(lower: f64, upper: f64) -> Self {
        Self::default().bounds([lower, upper])
    }

    fn cross(&self, [first, second]: &mut [Vec<f64>; 2], key: Key) {
        let [lower, upper] = self.bounds;
        let power = self.crossover_eta + 1.0;
        for (at, (first, second)) in (0..).zip(first.iter_mut().zip(second)) {
            let [chance, draw, side] = [0, 1, 2].map(|it| key.at(at).at(it).uniform());
            let low = first.min(*second);
            let high = first.max(*second);
            if chance >= 0.5 || high - low < 1e-14 {
                continue;
            }
            // The spread's distribution is cut off where a child would leave the bounds.
            let spread = |room: f64| {
                let reach = draw * (2.0 - (1.0 + 2.0 * room / (high - low)).powf(-power));
                (high - low) / 2.0
                    * if reach <= 1.0 { reach } else { 1.0 / (2.0 - reach) }.powf(1.0 / power)
            };
            let children = (
                (low + high) / 2.0 - spread(low - lower),
                (low + high) / 2.0 + spread(upper - high),
            );
            (*first, *second) = if side < 0.5 { children } else { (children.1, children.0) };
        }
    }

    fn mutate(&self, child: &mut [f64], key: Key) {
        let [lower, upper] = self.bounds;
        let power = self.mutation_eta + 1.0;
        let rate = 1.0 / child.len() as f64;
        for (at, value) in (0..).zip(child).filter(|(at, _)| key.at(*at).uniform() < rate) {
            let draw = key.at(at).at(0).uniform();
            let (sign, draw, room) = if draw < 0.5 {
                (-1.0, draw, *value - lower)
            } else {
                (1.0, 1.0 - draw, upper - *value)
            };
            let inside = 2.0 * draw
                + (1.0 - 2.0 * draw) * (1.0 - room / (upper - lower)).max(0.0).powf(power);
            *value += sign * (upper - lower) * (1.0 - inside.powf(1.0 / power));
        }
    }

    /// A generation of children. One that equals a parent or another child is drawn again, within reason.
    fn breed(&self, parents: &[&[f64]], costs: &[Vec<f64>], key: Key) -> Vec<f64> {
        let count = parents.len();
        let ranks = ranks(costs);
        let room = crowding(costs, &ranks);
        // Each parent enters equally many tournaments.
        let entrant = |at: u64| {
            Permutation::new(key.with("tournaments").at(at / count as u64), count as u32)
                .get((at % count as u64) as u32) as usize
        };
        let winner = |tournament: u64| {
            let [a, b] = [0, 1].map(|side| entrant(2 * tournament + side));
            parents[if (ranks[b], -room[b]) < (ranks[a], -room[a]) { b } else { a }].to_vec()
        };
        let bits = |member: &[f64]| Vec::from_iter(member.iter().map(|value| value.to_bits()));
        let mut seen: HashSet<_> = parents.iter().map(|parent| bits(parent)).collect();
        let pair = |mating: u64| {
            let mut pair = [2 * mating, 2 * mating + 1].map(winner);
            let key = key.at(mating);
            if key.at(0).uniform() < 0.9 {
                self.cross(&mut pair, key.at(1));
            }
            for (at, child) in (2..).zip(&mut pair) {
                if key.at(at).uniform() < 0.9 {
                    self.mutate(child, key.at(at));
                }
                child
                    .iter_mut()
                    .for_each(|value| *value = value.clamp(self.bounds[0], self.bounds[1]));
            }
            pair.map(|child| (mating, child))
        };
        let children = (0..)
            .flat_map(pair)
            .filter(|(mating, child)| seen.insert(bits(child)) || *mating > 10 * count as u64);
        children.take(count).flat_map(|(_, child)| child).collect()
    }
}

impl Search for Nsga2 {
    fn describe(&self) -> Description {
        self.describe_settings("nsga2")
    }

    fn start(&self, lineage: &mut Lineage) -> Result<()> {
        let [lower, upper] = self.bounds;
        self.check_settings("optimizer")?;
        let key = lineage.key().with("first");
        let count = (lineage.population * lineage.initial.width()) as u64;
        require(
            count <= 1 << 27,
            "population",
            "small enough for 2^27 values in all, under NSGA-II",
            lineage.population,
        )?;
        lineage
            .put("children", (0..count).map(|at| lower + (upper - lower) * key.at(at).uniform()));
        ["parents", "costs"].into_iter().for_each(|name| lineage.put(name, []));
        Ok(())
    }

    fn ask(&self, lineage: &Lineage, members: Range<usize>) -> Result<Members> {
        let width = lineage.initial.width();
        Ok(Members::Values(
            lineage.get("children")?[members.start * width..members.end * width].to_vec(),
        ))
    }

    fn tell(&self, lineage: &mut Lineage, fitness: &Fitness) -> Result<()> {
        let members = [lineage.get("parents")?, lineage.get("children")?].concat();
        let members: Vec<_> = members.chunks_exact(lineage.initial.width()).collect();
        let costs: Vec<_> = lineage
            .get("costs")?
            .chunks_exact(lineage.objectives.len())
            .map(<[_]>::to_vec)
            .chain(fitness.costs().iter().cloned())
            .collect();
        let ranks = ranks(&costs);
        let room = crowding(&costs, &ranks);
        let mut order = Vec::from_iter(0..members.len());
        order.sort_by(|&a, &b| ranks[a].cmp(&ranks[b]).then(room[b].total_cmp(&room[a])));
        let (parents, costs): (Vec<_>, Vec<_>) =
            order[..lineage.population].iter().map(|&at| (members[at], costs[at].clone())).unzip();
        lineage.put("children", self.breed(&parents, &costs, lineage.key()));
        lineage.put("parents", parents.concat());
        lineage.put("costs", costs.concat());
        Ok(())
    }

    fn centre(&self, lineage: &Lineage) -> Result<Vec<f64>> {
        let sound = self
            .survivors(lineage)
            .into_iter()
            .filter(|(_, costs)| !costs.iter().any(|cost| cost.is_nan()));
        Ok(sound
            .min_by(|a, b| a.1[0].total_cmp(&b.1[0]))
            .map_or_else(|| lineage.start.clone(), |best| best.0))
    }

    fn memory_bytes(&self, params: usize, population: usize) -> u64 {
        // Parents and children are copied for sorting and breeding, and the front is saved as text.
        10 * population as u64 * params as u64 * size_of::<f64>() as u64
    }

    fn keeps_scores(&self) -> bool {
        true
    }

    fn survivors(&self, lineage: &Lineage) -> Vec<(Vec<f64>, Vec<f64>)> {
        let each = |name, width| {
            lineage.get(name).unwrap_or_default().chunks_exact(width).map(<[_]>::to_vec)
        };
        each("parents", lineage.start.len()).zip(each("costs", lineage.objectives.len())).collect()
    }
}
