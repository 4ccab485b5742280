//! The clusters of stored runs.

use manynode_base::settings::Description;

use super::{Cluster, OwnLinks, Pipeline};

impl Cluster {
    /// A region that was named several times used to leave an empty site for each repeat.
    fn without_empty_sites(mut self) -> Self {
        let (Some((sites, _)), Some(links)) = (&mut self.sites, &mut self.site_links) else {
            return self;
        };
        let mut used = sites.clone();
        used.sort_unstable();
        used.dedup();
        if used.last().is_some_and(|&last| last < links.len()) {
            let row = |&from: &usize| used.iter().map(|&to| links[from][to]).collect();
            *links = used.iter().map(row).collect();
            sites.iter_mut().for_each(|site| *site = used.partition_point(|it| it < site));
        }
        self
    }
}

/// The same machines, timed as a new run would be.
#[must_use]
pub fn counting_every_link(cluster: Cluster) -> Cluster {
    let own_links = cluster.site_links.as_deref().map(OwnLinks::beside).unwrap_or_default();
    Cluster { own_links, counts_every_link: true, ..cluster }
}

/// Whether a run that was stored with this cluster may go on with `other`.
pub fn have_same_machines(cluster: &Cluster, other: &Cluster) -> bool {
    let plain = |it: &Cluster| {
        let mut plain = counting_every_link(it.clone().without_empty_sites());
        // A run keeps the times that were worked out for it, even if the formulas have changed since.
        plain.faults.spot.mean_step = None;
        plain.faults.spot.can_repeats_fail = false;
        plain.pipeline = plain.pipeline.map(Pipeline::unplayed);
        plain.pipeline.iter_mut().for_each(|pipeline| pipeline.crosses_sites = None);
        plain
    };
    plain(cluster) == plain(other)
}

/// Every field as a checkpoint stores it, in bytes and seconds.
pub fn describe_cluster(cluster: &Cluster) -> Description {
    let mut json = serde_json::json!(cluster);
    // Older runs numbered the sites of regions in another way, so the names must differ from theirs.
    if cluster.site_links.is_some() {
        json["linked_sites"] = serde_json::json!([json["sites"].take(), json["site_links"].take()]);
        if let Some(fields) = json.as_object_mut() {
            fields.retain(|key, _| !["sites", "site_links"].contains(&key.as_str()));
        }
    }
    describe_json(&json)
}

fn describe_json(json: &serde_json::Value) -> Description {
    let Some(fields) = json.as_object() else { return Description::value(json) };
    let mut description = Description::default();
    for (key, value) in fields {
        description = description.part(key, describe_json(value));
    }
    description
}
