//! The settings that follow from `data.client`: the partition, and `nodes`.
//!
//! They end up in the run's `config.toml`, so whatever reads that need not count the clients again.

use std::collections::HashMap;
use std::path::Path;

use burn::tensor::Device;
use manynode_base::settings::Section;
use manynode_base::settings::table::{lookup, merge, nest};
use manynode_base::{Error, Result};
use manynode_data::DataRequest;
use manynode_train::Partition;
use toml::{Table, Value};

use super::Training;
use crate::{Registry, Source};

/// Counts the clients of one or more runs, which mostly have the same data.
pub(super) struct Census<'a> {
    registry: &'a Registry,
    /// By the settings of the data.
    counts: HashMap<String, usize>,
}

impl<'a> Census<'a> {
    pub(super) fn new(registry: &'a Registry) -> Self {
        Self { registry, counts: HashMap::new() }
    }

    /// The same settings with what their clients imply, if they have any.
    pub(super) fn complete(&mut self, mut source: Source) -> Result<Source> {
        if !source.has("data.client") && !source.has("data.partition") {
            return Ok(source);
        }
        source.displace("data.client", "nodes");
        source.displace("data.client", "data.partition");
        let given = source.merged();
        let reading = Section::read(given.clone(), |top| Training::read(top, self.registry));
        let config = reading.value;
        let is_by_client = config.trainer.partition == Partition::Clients;
        let names_client = lookup(&reading.resolved, "data.client").is_some();
        if !is_by_client && !names_client {
            return Ok(source);
        }
        // The reading that follows this one reports a bad value.
        let is_of_data =
            |error: &Error| matches!(error, Error::Setting { key, .. } if key.starts_with("data."));
        if reading.findings.invalid.iter().any(is_of_data) {
            return Ok(source);
        }
        if !is_by_client && lookup(&given, "data.partition").is_some() {
            let problem = "cannot be set together with `data.client`, whose values are the shards";
            return Err(Error::setting("data.partition", problem));
        }
        merge(&mut source.implied, nest("data.partition", "clients".into()));
        if !given.contains_key("nodes") {
            let count = self.count(&config, &reading.resolved)?;
            source.implied.insert("nodes".into(), (count as i64).into());
        }
        Ok(source)
    }

    fn count(&mut self, config: &Training, resolved: &Table) -> Result<usize> {
        let data = resolved["data"].to_string();
        if let Some(&count) = self.counts.get(&data) {
            return Ok(count);
        }
        let is_pipe =
            |path: &str| Path::new(path).metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
        let paths = ["data.path", "data.validation"].map(|key| lookup(resolved, key));
        if paths.into_iter().flatten().filter_map(Value::as_str).any(is_pipe) {
            let problem = "must be given as the number of clients, since a pipe cannot be read once more to count them";
            return Err(Error::setting("nodes", problem));
        }
        let request = DataRequest::new(&Device::flex(), config.model.context(), 1);
        // Data without clients is refused when it is dealt out.
        let count = config.data.load(&request)?.train.clients().unwrap_or(1);
        self.counts.insert(data, count);
        Ok(count)
    }
}
