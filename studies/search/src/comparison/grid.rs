//! The table `[grid]` of a file, which gives each strategy values of its own.

use manynode_base::settings::table::flatten;
use manynode_base::{Error, Result};
use manynode_experiment::{GRID, PATH_KEYS, Registry, Source, strategy_names};
use toml::Value;

use crate::axis::{Axis, require_distinct};

const DEFAULT_STRATEGIES: [&str; 5] = ["ddp", "fedavg", "diloco", "sparta", "sparta-diloco"];

/// The strategies that are `listed` or set, or else those that have a grid in the file or among `axes`,
/// or else the usual five.
pub(crate) fn strategies(source: &Source, listed: &[String], axes: &[Axis]) -> Result<Vec<String>> {
    let in_file =
        source.file.get(GRID).and_then(Value::as_table).into_iter().flat_map(|it| it.keys());
    let mut named = Vec::<&str>::new();
    for name in in_file.chain(axes.iter().filter_map(|axis| axis.strategy.as_ref())) {
        if !named.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            named.push(name);
        }
    }
    let strategies =
        source.strategies(listed, if named.is_empty() { &DEFAULT_STRATEGIES } else { &named });
    require_distinct("--strategies", strategies.iter().map(|name| name.to_lowercase()))?;
    Ok(strategies)
}

/// An axis for each key of each strategy's table, unless the command line sets that key.
pub(super) fn axes_of_file(source: &Source, registry: &Registry) -> Result<Vec<Axis>> {
    let Some(grid) = source.file.get(GRID) else { return Ok(Vec::new()) };
    let malformed =
        || Error::setting(GRID, "must hold a table for each strategy, as in `[grid.diloco]`");
    let known = strategy_names(registry);
    let mut axes = Vec::new();
    for (strategy, table) in grid.as_table().ok_or_else(malformed)? {
        let table = table.as_table().ok_or_else(malformed)?;
        if !known.iter().any(|name| name.eq_ignore_ascii_case(strategy)) {
            let problem = format!("names no strategy; those are {}", known.join(", "));
            return Err(Error::setting(format!("{GRID}.{strategy}"), problem));
        }
        for (key, values) in flatten(table) {
            let axis = read_axis(strategy, key, values)?;
            if source.overridden(&axis.key).is_none() {
                axes.push(axis);
            }
        }
    }
    Ok(axes)
}

fn read_axis(strategy: &str, key: String, values: &Value) -> Result<Axis> {
    let name = format!("{GRID}.{strategy}.{key}");
    // Values are applied as the command line's are, so a path would start at another folder.
    if PATH_KEYS.contains(&key.as_str()) {
        return Err(Error::setting(name, "is a path, and can only be given with --sweep"));
    }
    let Some(list) = values.as_array().filter(|list| !list.is_empty()) else {
        let problem = format!("must be a list of the values to try, not {values}");
        return Err(Error::setting(name, problem));
    };
    let values = list.iter().map(as_typed).collect();
    let axis = Axis { strategy: Some(strategy.to_lowercase()), key, values };
    axis.check(&name)?;
    Ok(axis)
}

/// Text keeps its quotes only if it would be read as something else without them.
fn as_typed(value: &Value) -> String {
    let is_plain =
        |text: &&str| text.parse::<Value>().is_err() && !text.contains([',', '[', '{', '"', '\'']);
    value.as_str().filter(is_plain).map_or_else(|| value.to_string(), str::to_owned)
}
