//! The weights that `model.init` names.

use std::path::Path;

use manynode_base::{Error, Result};
use manynode_data::hub::{self, Part};
use manynode_train::weights::Weights;

/// The name under which a run's identity has the checksum of its initial weights.
pub(crate) const INIT_CHECKSUM: &str = "checksum of model.init";

/// Reads the weights of a file, a folder or `hf:NAME`.
pub(crate) fn read_weights(init: &Path) -> Result<Weights> {
    let place = hub::locate(init, Part::Model)?;
    require_there(&place)?;
    Weights::read(place)
}

pub(crate) fn require_there(place: &Path) -> Result<()> {
    let absent =
        |error| Error::setting("model.init", format!("names {}: {error}", place.display()));
    place.metadata().map(drop).map_err(absent)
}
