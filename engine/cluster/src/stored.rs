//! The clusters of stored runs.

use super::{Cluster, OwnLinks};

impl Cluster {
    /// The same machines, timed as a new run would be.
    #[doc(hidden)]
    #[must_use]
    pub fn counting_every_link(self) -> Self {
        let own_links = self.site_links.as_deref().map(OwnLinks::beside).unwrap_or_default();
        Self { own_links, counts_every_link: true, ..self }
    }

    /// Whether a run that was stored with this cluster may go on with `other`.
    pub fn has_machines_of(&self, other: &Self) -> bool {
        let plain = |it: &Self| it.clone().without_empty_sites().counting_every_link();
        plain(self) == plain(other)
    }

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
