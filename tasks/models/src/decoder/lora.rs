//! Low-rank adaptation (Hu et al., 2021): a frozen layer `W x` becomes `W x + (alpha / rank) B A x`.
//!
//! Only `A` and `B` take gradients, so only they lie in the nodes' rows. All nodes share `W`.

use std::collections::BTreeSet;

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_base::settings::{Section, Settings, check};
use manynode_base::{Error, Result, require, settings};
use manynode_train::weights::Weights;

use super::{Architecture, Layer};
use crate::{check_size, read_optional};

/// The target that stands for every linear layer of a block.
const ALL: &str = "all-linear";

settings! {
    /// Freezes a decoder, and trains low-rank adapters beside its linear layers.
    #[derive(Debug, PartialEq)]
    pub struct Lora {
        /// Sets the rank of each adapter.
        pub rank: usize = 8, check check_size;
        /// Sets the strength: what an adapter adds is multiplied by `alpha / rank`.
        pub alpha: f64 = 16.0, check check::non_negative;
        /// Names the layers that get an adapter, as PEFT does. With none, those are `q_proj` and
        /// `v_proj` in a Llama and `c_attn` in a GPT.
        pub targets: Vec<String> = Vec::new();
    }
}

impl Lora {
    /// Reads `model.lora`, which is `on` already or is turned on by being there.
    pub(crate) fn read(on: Option<Self>, section: &mut Section, usual: &[&str]) -> Option<Self> {
        let lora = read_optional(Self::defaults(on, section, usual), section, "lora")?;
        if lora.targets.is_empty() {
            section.refuse("lora.targets", "must name a layer");
        }
        Some(lora)
    }

    /// What `model.lora` has before its keys are read.
    pub(crate) fn defaults(on: Option<Self>, section: &Section, usual: &[&str]) -> Option<Self> {
        Some(on.or_else(|| section.peek("lora").map(|_| Self::default()))?.or_targets(usual))
    }

    /// The same with these targets, if it has none.
    pub(crate) fn or_targets(self, usual: &[&str]) -> Self {
        if !self.targets.is_empty() {
            return self;
        }
        self.targets(usual.iter().map(|&name| name.into()).collect())
    }

    pub(super) fn check(&self, architecture: &Architecture) -> Result<()> {
        self.check_settings("model.lora")?;
        require(self.alpha > 0.0, "model.lora.alpha", "above 0", self.alpha)?;
        let paths: BTreeSet<_> = architecture.linear_layers().map(|it| it.published_path).collect();
        let listed = Vec::from_iter(paths.iter().copied()).join(", ");
        let allowed = format!("`{ALL}`, or among {listed} or their last parts");
        self.targets.iter().try_for_each(|target| {
            let exists = paths.iter().any(|path| is_named(path, target));
            require(exists, "model.lora.targets", &allowed, format!("`{target}`"))
        })
    }

    /// The keys of PEFT's `adapter_config.json` that follow from these settings.
    pub(crate) fn to_json(&self, architecture: &Architecture) -> serde_json::Value {
        let mut targets: BTreeSet<_> = self.targets.iter().map(String::as_str).collect();
        if targets.contains(ALL) {
            targets = architecture.linear_layers().map(|it| last_part(it.published_path)).collect();
        }
        serde_json::json!({ "r": self.rank, "lora_alpha": self.alpha, "target_modules": targets })
    }

    pub(super) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// The rank of the adapter beside this layer of a block, if it has one.
    pub(super) fn rank_beside(&self, layer: &Layer) -> Option<usize> {
        let is_target = self.targets.iter().any(|target| is_named(layer.published_path, target));
        (layer.is_linear() && is_target).then_some(self.rank)
    }
}

fn is_named(path: &str, target: &str) -> bool {
    [ALL, path, last_part(path)].contains(&target)
}

fn last_part(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// Adds what each adapter in `weights` does to its layer's weight, and removes the adapter.
pub fn merge_adapters(lora: &Lora, weights: &mut Weights) -> Result<()> {
    let names: Vec<_> = weights.tensors.keys().cloned().collect();
    for name in names {
        let Some((layer, stem)) = adapted_layer(&name).zip(name.strip_suffix('a')) else {
            continue;
        };
        let weight_name = format!("{layer}.weight");
        let mut take = |name: &str| weights.tensors.remove(name).and_then(matrix);
        let merged = match (take(&weight_name), take(&format!("{stem}b")), take(&name)) {
            (Some(weight), Some(b), Some(a)) if is_product(&weight, &b, &a) => {
                weight + b.matmul(a) * lora.scale()
            }
            _ => {
                let problem = format!("has an adapter that does not fit `{weight_name}`");
                return Err(Error::input(weights.origin(), problem));
            }
        };
        weights.tensors.insert(weight_name, merged.into_data());
    }
    Ok(())
}

/// The path of a layer, if `name` is that of a factor of its adapter: `q_proj.lora.a` in a Llama, and
/// `qkv_lora.a` in a GPT.
pub(crate) fn adapted_layer(name: &str) -> Option<&str> {
    name.strip_suffix(['a', 'b'])?.strip_suffix("lora.")?.strip_suffix(['.', '_'])
}

/// `None` if `data` is no matrix of floats.
pub(crate) fn matrix(data: TensorData) -> Option<Tensor<2>> {
    let is_matrix = data.rank() == 2 && data.dtype().is_float();
    is_matrix.then(|| Tensor::from_data(data.convert_dtype(DType::F32), &Device::flex()))
}

/// Whether `left · right` exists and has the shape of `product`.
fn is_product(product: &Tensor<2>, left: &Tensor<2>, right: &Tensor<2>) -> bool {
    let [rows, inner] = left.dims();
    right.dims() == [inner, product.dims()[1]] && rows == product.dims()[0]
}
