//! The files that hold an export's tensors.

use std::path::Path;

use manynode_base::Result;
use manynode_train::weights::Weights;
use serde_json::{Map, json};

use super::folder::{Files, whole};

/// One file called `name`, or shards of at most `limit` bytes of tensors and their index, as `transformers`
/// names those. A tensor that is larger has a shard to itself. Errors name the folder `out`.
pub(super) fn weight_files(
    weights: Weights,
    name: &str,
    limit: usize,
    out: &Path,
) -> Result<Files> {
    let mut shards = vec![Weights::default()];
    let mut in_last = 0;
    let mut total_size = 0;
    for (tensor, data) in weights.tensors {
        let size = data.as_bytes().len();
        if in_last > 0 && in_last + size > limit {
            shards.push(Weights::default());
            in_last = 0;
        }
        in_last += size;
        total_size += size;
        shards.last_mut().expect("there is a first shard").tensors.insert(tensor, data);
    }

    let count = shards.len();
    let mut files = Files::new();
    let mut weight_map = Map::new();
    for (index, shard) in shards.into_iter().enumerate() {
        let numbered = format!("-{:05}-of-{count:05}.", index + 1);
        let file = if count == 1 { name.into() } else { name.replace('.', &numbered) };
        weight_map.extend(shard.tensors.keys().map(|tensor| (tensor.clone(), file.clone().into())));
        let pieces = shard.into_file_for_transformers(&out.join(&file))?;
        files.insert(file, pieces);
    }
    if count > 1 {
        let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
        files.insert(format!("{name}.index.json"), whole(format!("{index:#}\n")));
    }
    Ok(files)
}
