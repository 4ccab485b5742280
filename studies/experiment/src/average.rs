//! The mean of saved models.

use std::path::{Path, PathBuf};

use burn::tensor::TensorData;
use manynode_base::{Error, Result, host_memory, require};
use manynode_models::decoder::merge_adapters;
use manynode_store::Folder;
use manynode_train::weights::Weights;
use serde::Serialize;

use crate::model_note::ModelNote;

/// What [`average`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Averaged {
    /// The number of models.
    pub files: usize,
    /// The file of their mean.
    pub out: String,
    /// The tensors in each.
    pub tensors: usize,
}

/// Writes the mean of safetensors files, or of the models in run folders, as `manynode average` does.
pub fn average(models: &[PathBuf], out: &Path, overwrite: bool) -> Result<Averaged> {
    require(!models.is_empty(), "files", "1 or more", 0)?;
    if out.exists() && !overwrite {
        return Err(Error::input(out, "exists already; choose another --out, or pass --overwrite"));
    }
    let model_file = |path: &PathBuf| {
        if path.is_dir() { Folder::at(path).existing_model() } else { Ok(path.clone()) }
    };
    let paths: Vec<_> = models.iter().map(model_file).collect::<Result<_>>()?;
    let mut mean = read_merged(&paths[0])?;
    if let Some(name) = mean.tensors.keys().find(|name| name.contains(".lora_A.")) {
        let problem = format!(
            "holds a PEFT adapter (`{name}`), whose two matrices cannot be averaged apart; give the runs, or merged models"
        );
        return Err(Error::input(&paths[0], problem));
    }
    // The sums are `f64`, and the mean is made in that type too.
    let values: usize = mean.tensors.values().map(TensorData::num_elements).sum();
    host_memory::require_for_file(&paths[0], 20 * values as u64)?;
    let mut sums: Vec<_> = mean.tensors.values().map(Sum::new).collect();
    for path in &paths[1..] {
        let other = read_merged(path)?;
        require_alike(&mean, &paths[0], &other).map_err(|problem| Error::input(path, problem))?;
        sums.iter_mut().zip(other.tensors.values()).for_each(|(sum, tensor)| sum.add(tensor));
    }
    mean.tensors
        .values_mut()
        .zip(sums)
        .for_each(|(tensor, sum)| *tensor = sum.mean(paths.len(), tensor));
    mean.write(out)?;
    Ok(Averaged { files: paths.len(), out: out.display().to_string(), tensors: mean.tensors.len() })
}

/// A model with its adapters merged into it: the product of two mean matrices is not the mean product.
fn read_merged(path: &Path) -> Result<Weights> {
    let mut weights = Weights::read(path)?;
    if let Some(mut note) = ModelNote::of(&weights)
        && let Some(lora) = note.lora()
    {
        merge_adapters(&lora, &mut weights)?;
        note.model.remove("lora");
        weights.note = serde_json::to_string(&note).ok();
    }
    Ok(weights)
}

fn require_alike(
    first: &Weights,
    first_path: &Path,
    other: &Weights,
) -> std::result::Result<(), String> {
    let form = |weights: &Weights, name: &str| match weights.tensors.get(name) {
        Some(tensor) if tensor.dtype().is_float() => {
            format!("floats of shape {:?}", tensor.shape().as_slice())
        }
        Some(tensor) => format!("integers of shape {:?}", tensor.shape().as_slice()),
        None => "absent".into(),
    };
    let names: std::collections::BTreeSet<_> =
        first.tensors.keys().chain(other.tensors.keys()).collect();
    let forms = names.into_iter().map(|name| (name, form(other, name), form(first, name)));
    let mut problems: Vec<_> = forms
        .filter(|(_, here, there)| here != there)
        .map(|(name, here, there)| format!("`{name}` is {here} here, and {there} there"))
        .collect();
    if let (Some(first), Some(other)) = (ModelNote::of(first), ModelNote::of(other)) {
        problems
            .extend(first.clash(&other).map(|what| format!("it was trained with other {what}")));
        if !first.standardises_like(&other) {
            problems.push(
                "it standardises its inputs by other rows; train both from one `model.init`, or with one `data.mean` and `data.deviation`".into(),
            );
        }
    }
    if problems.is_empty() {
        Ok(())
    } else {
        Err(format!("does not match {}:\n  {}", first_path.display(), problems.join("\n  ")))
    }
}

/// A running sum. Integers are summed exactly, so those that are equal in all files stay as they are.
enum Sum {
    Floats(Vec<f64>),
    Integers(Vec<i128>),
}

impl Sum {
    fn new(tensor: &TensorData) -> Self {
        if tensor.dtype().is_float() {
            Self::Floats(tensor.iter().collect())
        } else {
            Self::Integers(tensor.iter::<i64>().map(i128::from).collect())
        }
    }

    fn add(&mut self, tensor: &TensorData) {
        match self {
            Self::Floats(sums) => {
                sums.iter_mut().zip(tensor.iter::<f64>()).for_each(|(sum, it)| *sum += it)
            }
            Self::Integers(sums) => sums
                .iter_mut()
                .zip(tensor.iter::<i64>())
                .for_each(|(sum, it)| *sum += i128::from(it)),
        }
    }

    /// The mean, rounded down for integers, with the shape and type of `like`.
    fn mean(self, count: usize, like: &TensorData) -> TensorData {
        let shape = like.shape().clone();
        match self {
            Self::Floats(sums) => {
                TensorData::new(sums.iter().map(|sum| sum / count as f64).collect(), shape)
            }
            Self::Integers(sums) => TensorData::new(
                sums.iter().map(|sum| sum.div_euclid(count as i128) as i64).collect(),
                shape,
            ),
        }
        .convert_dtype(like.dtype())
    }
}
