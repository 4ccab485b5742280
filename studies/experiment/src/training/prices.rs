//! The table `[price]`.

use manynode_base::settings::check;
use manynode_base::{Result, require, settings};
use manynode_cluster::{node_hardware, stage_count};
use manynode_train::{Cluster, Estimate};

settings! {
    /// In any one currency.
    #[derive(Copy)]
    pub(crate) struct Prices {
        accelerator_hour: Option<f64> = None, check check::if_set(check_price);
        /// Of traffic between sites.
        gigabyte: Option<f64> = None, check check::if_set(check_price);
    }
}

fn check_price(key: &str, price: f64) -> Result<()> {
    require(price.is_finite() && price >= 0.0, key, "finite and 0 or more", price)
}

impl Prices {
    /// What a run costs, if any price is known. Accelerators are paid for while they wait or are down.
    pub(crate) fn of(self, cluster: &Cluster, nodes: usize, estimate: &Estimate) -> Option<f64> {
        let in_node = |node| node_hardware(cluster, node).map_or(1.0, |it| it.accelerators as f64);
        let accelerators = stage_count(cluster) as f64 * (0..nodes).map(in_node).sum::<f64>();
        let hours = estimate.total_seconds() / 3600.0;
        let rent = self.accelerator_hour.map(|price| price * accelerators * hours);
        let bytes = estimate.cross_site_bytes + estimate.collection_cross_site_bytes;
        let traffic = self.gigabyte.map(|price| price * bytes / 1e9);
        rent.into_iter().chain(traffic).reduce(|rent, traffic| rent + traffic)
    }
}
