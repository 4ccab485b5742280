//! The keys of `[cluster]` that say where the nodes stand, and what joins those places.

use std::collections::BTreeSet;

use manynode_base::settings::{Dimension, Either, Quantity, Rate, Section, Setting, Time};
use toml::Value;

use super::{Link, regions};

/// From each site to each other.
type Matrix = Vec<Vec<f64>>;

#[derive(Default)]
pub(super) struct Sites {
    /// Each node's site.
    pub(super) of_nodes: Option<Vec<usize>>,
    /// How many sites the matrices have.
    pub(super) count: usize,
    pub(super) bandwidths: Option<Matrix>,
    pub(super) latencies: Option<Matrix>,
}

impl Sites {
    pub(super) fn read(section: &mut Section, nodes: usize) -> Self {
        let given = section.optional::<Either<usize, Vec<usize>>>("sites");
        let regions = section.optional::<Vec<String>>("regions");
        let bandwidths = section.optional::<QuantityMatrix<Rate>>("bandwidth_matrix");
        let latencies = section.optional::<QuantityMatrix<Time>>("latency_matrix");
        section.displaces("regions", &["bandwidth", "latency"]);
        section.displaces("bandwidth_matrix", &["bandwidth"]);
        section.displaces("latency_matrix", &["latency"]);
        let counts = [
            ("regions", regions.as_ref().map(Vec::len)),
            ("bandwidth_matrix", bandwidths.as_ref().map(|matrix| matrix.values.len())),
            ("latency_matrix", latencies.as_ref().map(|matrix| matrix.values.len())),
        ];
        let mut counts = counts.into_iter().filter_map(|(key, count)| Some((key, count?)));
        let Some((counted_by, count)) = counts.next() else {
            let of_nodes = given.map(|sites| sites_of_nodes(section, "sites", sites, nodes));
            return Self { of_nodes, ..Self::default() };
        };
        if let Some((key, other)) = counts.find(|&(_, other)| other != count) {
            let problem = format!("has {other} sites, and `cluster.{counted_by}` has {count}");
            section.refuse(key, problem);
            return Self::default();
        }
        let of_nodes = match given {
            Some(Either::First(other)) if other != count => {
                section.refuse(
                    "sites",
                    format!("is {other}, and `cluster.{counted_by}` has {count} sites"),
                );
                return Self::default();
            }
            Some(sites) => sites_of_nodes(section, "sites", sites, nodes),
            None => sites_of_nodes(section, counted_by, Either::First(count), nodes),
        };
        let mut sites = Self { of_nodes: Some(of_nodes), count, ..Self::default() };
        if let Some(names) = regions {
            let has_matrix = bandwidths.is_some() || latencies.is_some();
            sites.place_in_regions(section, &names, has_matrix);
        }
        sites.bandwidths = bandwidths.map(|matrix| matrix.values).or(sites.bandwidths);
        sites.latencies = latencies.map(|matrix| matrix.values).or(sites.latencies);
        sites
    }

    /// Takes the links between these regions. Sites that have the same region become one, and are
    /// numbered anew unless the user `has_matrix` with a row for each.
    fn place_in_regions(&mut self, section: &Section, names: &[String], has_matrix: bool) {
        if let Some(unknown) = names.iter().find(|name| regions::find(name).is_none()) {
            let known = regions::names().join(", ");
            let problem = format!(
                "must be among {known} or their codes at AWS, not `{unknown}`; for other places, give `cluster.bandwidth_matrix` and `cluster.latency_matrix`"
            );
            return section.refuse("regions", problem);
        }
        let listed: Vec<_> = names.iter().filter_map(|name| regions::find(name)).collect();
        let mut names = listed.clone();
        let is_numbered_well = self.of_nodes.iter().flatten().all(|&site| site < listed.len());
        if is_numbered_well && !has_matrix {
            let mut seen = BTreeSet::new();
            names.retain(|name| seen.insert(*name));
            self.count = names.len();
        }
        for site in self.of_nodes.iter_mut().flatten().filter(|site| **site < listed.len()) {
            *site = names.iter().position(|name| *name == listed[*site]).unwrap_or(*site);
        }
        let matrix = |figure: fn(Link) -> f64| {
            let to_all = |from| {
                let links = names.iter().map(|to| regions::link(from, to).unwrap_or(Link::PERFECT));
                links.map(figure).collect()
            };
            Some(names.iter().copied().map(to_all).collect())
        };
        self.bandwidths = matrix(|link| link.bandwidth);
        self.latencies = matrix(|link| link.latency);
    }

    pub(super) fn has_links(&self) -> bool {
        self.bandwidths.is_some() || self.latencies.is_some()
    }

    /// The bandwidth and the latency. One that has no matrix is left to the nodes' own links.
    pub(super) fn link(&self, from: usize, to: usize) -> [f64; 2] {
        let entry = |matrix: &Option<Matrix>| matrix.as_ref().map(|matrix| matrix[from][to]);
        [
            entry(&self.bandwidths).unwrap_or(Link::PERFECT.bandwidth),
            entry(&self.latencies).unwrap_or(Link::PERFECT.latency),
        ]
    }
}

/// A number of sites, which `key` gives, takes equal runs of the nodes.
fn sites_of_nodes(
    section: &Section,
    key: &str,
    sites: Either<usize, Vec<usize>>,
    nodes: usize,
) -> Vec<usize> {
    match sites {
        Either::First(count) if (1..=nodes).contains(&count) => {
            (0..nodes).map(|node| node * count / nodes).collect()
        }
        Either::First(count) => {
            let unit = if key == "sites" { "" } else { " sites" };
            let problem =
                format!("must be from 1 to the number of nodes, {nodes}, not {count}{unit}");
            section.refuse(key, problem);
            Vec::new()
        }
        Either::Second(sites) => sites,
    }
}

/// A square table of quantities, whose diagonal may hold anything.
struct QuantityMatrix<D> {
    values: Matrix,
    given: Value,
    dimension: std::marker::PhantomData<D>,
}

impl<D: Dimension> Setting for QuantityMatrix<D> {
    fn expected() -> String {
        format!(
            "a list with a row for each site, and in each row an entry for each site, as in [[\"-\", \"{0}\"], [\"{0}\", \"-\"]]",
            D::EXAMPLE
        )
    }

    fn from_toml(value: &Value) -> Option<Self> {
        let rows = value.as_array()?;
        let read_row = |(from, row): (usize, &Value)| {
            let cells = row.as_array().filter(|cells| cells.len() == rows.len())?;
            let read = |(to, cell)| {
                if from == to {
                    Some(0.0)
                } else {
                    Quantity::<D>::from_toml(cell).map(|it| it.value)
                }
            };
            cells.iter().enumerate().map(read).collect()
        };
        let values = rows.iter().enumerate().map(read_row).collect::<Option<_>>()?;
        Some(Self { values, given: value.clone(), dimension: std::marker::PhantomData })
    }

    fn to_toml(&self) -> Value {
        self.given.clone()
    }
}
