use manynode::{AllReduce, Cluster};

use super::reader::Section;
use super::units::{Dimension, Quantity, Rate, Time};
use super::values::Setting;

pub(super) fn read(section: &mut Section) -> Cluster {
    Cluster::default()
        .bandwidth(per_node::<Rate>(section, "bandwidth", "100 Mbit/s"))
        .latency(per_node::<Time>(section, "latency", "20 ms"))
        .step_time(per_node::<Time>(section, "step_time", "100 ms"))
        .all_reduce(section.choice(
            "all_reduce",
            "ring",
            &[("ring", AllReduce::Ring), ("tree", AllReduce::Tree)],
        ))
}

fn per_node<D: Dimension>(
    section: &mut Section,
    key: &'static str,
    default: &'static str,
) -> Vec<f64> {
    let given = section.get(key, PerNode(vec![Quantity::<D>::literal(default)]));
    given.0.iter().map(|quantity| quantity.value).collect()
}

/// One quantity for all nodes, or a list with one for each.
struct PerNode<D>(Vec<Quantity<D>>);

impl<D: Dimension> Setting for PerNode<D> {
    fn expected() -> String {
        format!("{}, or a list with one for each node", Quantity::<D>::expected())
    }

    fn from_toml(value: &toml::Value) -> Option<Self> {
        Vec::from_toml(value).map(Self)
    }

    fn to_toml(&self) -> toml::Value {
        if let [only] = &self.0[..] { only.to_toml() } else { self.0.to_toml() }
    }
}
