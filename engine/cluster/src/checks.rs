//! Refuses settings of a cluster that do not go together, or with its number of nodes.

use manynode_base::settings::{Settings, check};
use manynode_base::{Error, Result, require};

use crate::links::Link;
use crate::{AllGather, AllReduce, Cluster};

/// With these bounds, no run that can be counted in steps and bytes overflows the clock.
const LONGEST_SECONDS: f64 = 1e12;
const LEAST_BYTES_PER_SECOND: f64 = 1e-6;

impl Cluster {
    /// Refuses settings that cannot work with so many nodes.
    pub fn check(&self, nodes: usize) -> Result<()> {
        self.faults.check(nodes)?;
        self.check_settings("cluster")?;
        let quorum = self.quorum.unwrap_or(1);
        let allowed = format!("from 1 to {nodes}");
        require((1..=nodes).contains(&quorum), "cluster.quorum", allowed, quorum)?;
        let has_levels = self.all_reduce != AllReduce::TwoLevel || self.sites.is_some();
        require(has_levels, "cluster.sites", "set for a two-level all-reduce", "absent")?;
        let has_sites = self.site_uplink.is_none() || self.sites.is_some();
        require(has_sites, "cluster.sites", "set for `cluster.site_uplink`", "absent")?;
        if let Some((sites, Link { latency, bandwidth })) = &self.sites {
            let allowed = format!("given for each of {nodes} nodes");
            require(sites.len() == nodes, "cluster.sites", allowed, sites.len())?;
            check_bandwidth("cluster.site_bandwidth", *bandwidth)?;
            check_duration("cluster.site_latency", *latency)?;
        }
        self.accelerators.iter().try_for_each(|it| it.check(nodes))?;
        self.check_site_links()?;
        if let Some(rates) = &self.download_bandwidth {
            rates.check("cluster.download_bandwidth", nodes, check_bandwidth)?;
        }
        if let Some(shares) = &self.batch_shares {
            shares.check("data.batch_size", nodes, check::share)?;
        }
        self.bandwidth.check("cluster.bandwidth", nodes, check_bandwidth)?;
        self.latency.check("cluster.latency", nodes, check_duration)?;
        self.step_time.check("cluster.step_time", nodes, check_duration)
    }

    fn check_site_links(&self) -> Result<()> {
        let has_levels = self.all_gather != AllGather::TwoLevel || self.sites.is_some();
        require(has_levels, "cluster.sites", "set for a two-level all-gather", "absent")?;
        let Some(links) = &self.site_links else { return Ok(()) };
        let last_site = self.sites.as_ref().and_then(|(sites, _)| sites.iter().max());
        require(
            last_site.is_some_and(|&site| site < links.len()),
            "cluster.sites",
            format!("numbered from 0, and below the {} that have links", links.len()),
            last_site.map_or("absent".into(), usize::to_string),
        )?;
        links.iter().flatten().try_for_each(|link| {
            check_bandwidth("cluster.bandwidth_matrix", link.bandwidth)?;
            check_duration("cluster.latency_matrix", link.latency)
        })
    }
}

/// Refuses the settings that tell one node from another, for `what`, under which a node stands for
/// another client in each round.
pub fn require_alike(cluster: &Cluster, what: &str) -> Result<()> {
    let downloads = cluster.download_bandwidth.as_ref().map_or(0, |rates| rates.0.len());
    let telling = [
        ("cluster.bandwidth", cluster.bandwidth.0.len() > 1),
        ("cluster.download_bandwidth", downloads > 1),
        ("cluster.latency", cluster.latency.0.len() > 1),
        ("cluster.step_time", cluster.step_time.0.len() > 1),
        ("cluster.sites", cluster.has_sites()),
        ("cluster.failures", cluster.faults.is_scripted()),
        ("cluster.faulty_nodes", !cluster.faulty_nodes().is_empty()),
    ];
    let Some((key, _)) = telling.into_iter().find(|&(_, is_set)| is_set) else { return Ok(()) };
    let problem = format!(
        "cannot tell nodes apart under {what}; clients can differ by `cluster.jitter`, `cluster.straggler_rate` and `cluster.failure_rate`"
    );
    Err(Error::setting(key, problem))
}

pub(crate) fn check_bandwidth(key: &str, rate: f64) -> Result<()> {
    require(rate > 0.0, key, "above 0", rate)?;
    let allowed = format_args!("at least {LEAST_BYTES_PER_SECOND:e} B/s");
    require(rate >= LEAST_BYTES_PER_SECOND, key, allowed, format_args!("{rate:?} B/s"))
}

pub(crate) fn check_duration(key: &str, seconds: f64) -> Result<()> {
    let got = format_args!("{seconds:?} s");
    require(seconds.is_finite() && seconds >= 0.0, key, "finite and 0 or more", got)?;
    require(seconds <= LONGEST_SECONDS, key, format_args!("at most {LONGEST_SECONDS:e} s"), got)
}
