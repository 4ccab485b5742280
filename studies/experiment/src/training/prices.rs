//! The table `[price]`.

use manynode_base::settings::{Either, Section, check};
use manynode_base::{Result, require, settings};
use manynode_cluster::{node_hardware, stage_count};
use manynode_train::{Cluster, Estimate};

settings! {
    /// In any one currency.
    pub(crate) struct Prices {
        /// One for all nodes, or one for each.
        accelerator_hour: Option<Vec<f64>> = None,
            check check::if_set(|key, it: Vec<f64>| it.into_iter().try_for_each(|it| check_price(key, it))),
            read read_one_or_each;
        /// Of traffic between sites.
        gigabyte: Option<f64> = None, check check::if_set(check_price);
    }
}

/// `config.toml` keeps the form that was given.
fn read_one_or_each(
    _: Option<Vec<f64>>,
    section: &mut Section,
    key: &'static str,
) -> Option<Vec<f64>> {
    section.optional(key).map(|prices| match prices {
        Either::First(one) => vec![one],
        Either::Second(each) => each,
    })
}

fn check_price(key: &str, price: f64) -> Result<()> {
    require(price.is_finite() && price >= 0.0, key, "finite and 0 or more", price)
}

impl Prices {
    /// Refuses a list that is not of so many nodes.
    pub(crate) fn check_for(&self, nodes: usize) -> Result<()> {
        let count = self.accelerator_hour.as_ref().map_or(1, Vec::len);
        let allowed = format!("one value, or one for each of {nodes} nodes");
        let is_allowed = count == 1 || count == nodes;
        require(is_allowed, "price.accelerator_hour", allowed, format!("{count} values"))
    }

    /// What a run costs, if any price is known. Accelerators are paid for while they wait or are down.
    pub(crate) fn of(&self, cluster: &Cluster, nodes: usize, estimate: &Estimate) -> Option<f64> {
        let in_node = |node| node_hardware(cluster, node).map_or(1.0, |it| it.accelerators as f64);
        let hours = stage_count(cluster) as f64 * estimate.total_seconds() / 3600.0;
        let rent = self.accelerator_hour.as_ref().map(|prices| {
            let of_nodes = prices.iter().cycle().zip(0..nodes);
            hours * of_nodes.map(|(price, node)| price * in_node(node)).sum::<f64>()
        });
        let bytes = estimate.cross_site_bytes + estimate.collection_cross_site_bytes;
        let traffic = self.gigabyte.map(|price| price * bytes / 1e9);
        rent.into_iter().chain(traffic).reduce(|rent, traffic| rent + traffic)
    }
}
