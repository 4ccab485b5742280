//! Low-rank adaptation (Hu et al., 2021): a frozen layer `W x` becomes `W x + (alpha / rank) B A x`.
//!
//! Only `A` and `B` take gradients, so only they lie in the nodes' rows. All nodes share `W`.

use burn::module::{Initializer, Module, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_base::settings::{Section, Settings, check};
use manynode_base::{Error, Key, Result, host_memory, require, settings};
use manynode_train::weights::Weights;
use manynode_train::{Pass, Span, layers};

use super::decoder::Decoder;
use super::{check_sizes, init, read_optional};

/// The target that stands for every linear layer of a block.
const ALL: &str = "all-linear";

settings! {
    /// Freezes a GPT or a Llama, and trains low-rank adapters beside its linear layers.
    #[derive(Debug, PartialEq)]
    pub struct Lora {
        /// Sets the rank of each adapter.
        pub rank: usize = 8, check |key, rank| check_sizes(key, &[rank]);
        /// Sets the strength: what an adapter adds is multiplied by `alpha / rank`.
        pub alpha: f64 = 16.0, check check::non_negative;
        /// Names the layers that get an adapter, as PEFT does. With none, those are `q_proj` and
        /// `v_proj` in a Llama and `c_attn` in a GPT.
        pub targets: Vec<String> = Vec::new();
    }
}

/// One of the linear layers that each block of a model has.
pub(super) struct LinearLayer {
    /// Its path within a block of Hugging Face's model.
    pub(super) path: &'static str,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
}

/// What is trained beside one frozen layer.
#[derive(Module, Debug)]
pub(super) struct Adapter {
    /// `[rank, inputs]`
    a: Param<Tensor<2>>,
    /// `[outputs, rank]`
    b: Param<Tensor<2>>,
    #[module(skip)]
    scale: f64,
}

impl LinearLayer {
    fn name(&self) -> &'static str {
        self.path.rsplit('.').next().unwrap_or(self.path)
    }

    fn is_named(&self, target: &str) -> bool {
        [ALL, self.path, self.name()].contains(&target)
    }
}

impl Lora {
    /// Reads `model.lora`, which is `on` already or is turned on by being there.
    pub(super) fn read(on: Option<Self>, section: &mut Section, usual: &[&str]) -> Option<Self> {
        let defaults = on.or_else(|| section.peek("lora").map(|_| Self::default()));
        let lora = read_optional(defaults.map(|it| it.or_targets(usual)), section, "lora")?;
        if lora.targets.is_empty() {
            section.refuse("lora.targets", "must name a layer");
        }
        Some(lora)
    }

    /// The same with these targets, if it has none.
    pub(super) fn or_targets(self, usual: &[&str]) -> Self {
        if !self.targets.is_empty() {
            return self;
        }
        self.targets(usual.iter().map(|&name| name.into()).collect())
    }

    /// The values of the adapters in one block, if the settings can work.
    pub(super) fn params_in_block(&self, layers: &[LinearLayer]) -> Result<usize> {
        self.check_settings("model.lora")?;
        require(self.alpha > 0.0, "model.lora.alpha", "above 0", self.alpha)?;
        let paths: Vec<_> = layers.iter().map(|layer| layer.path).collect();
        let allowed = format!("`{ALL}`, or among {} or their last parts", paths.join(", "));
        for target in &self.targets {
            let exists = layers.iter().any(|layer| layer.is_named(target));
            require(exists, "model.lora.targets", &allowed, format!("`{target}`"))?;
        }
        let adapted = layers.iter().filter(|layer| self.adapts(layer));
        Ok(adapted.map(|layer| self.rank * (layer.inputs + layer.outputs)).sum())
    }

    /// The tensors of the adapter at `path`, if `layer` has one.
    pub(super) fn spans(&self, layer: &LinearLayer, path: &str) -> Vec<Span> {
        if !self.adapts(layer) {
            return Vec::new();
        }
        vec![
            Span::new(format!("{path}.a"), &[self.rank, layer.inputs]),
            Span::new(format!("{path}.b"), &[layer.outputs, self.rank]),
        ]
    }

    /// Freezes `model`, and gives it adapters that add nothing yet.
    pub(super) fn attach<M: Decoder>(
        &self,
        model: M,
        layers: &[LinearLayer],
        key: Key,
        device: &Device,
    ) -> M {
        let mut model = model.no_grad();
        let places = model.adapters().into_iter().zip(layers.iter().cycle());
        for (index, (adapter, layer)) in places.enumerate() {
            let LinearLayer { inputs, outputs, .. } = *layer;
            *adapter = self.adapts(layer).then(|| Adapter {
                a: init::uniform([self.rank, inputs], inputs, key.at(index as u64), device),
                b: Initializer::Zeros.init([outputs, self.rank], device),
                scale: self.scale(),
            });
        }
        model
    }

    /// Adds what each adapter in `weights` does to its layer's weight, and removes the adapter.
    #[doc(hidden)]
    pub fn merge(&self, weights: &mut Weights) -> Result<()> {
        let adapted: Vec<_> = weights.tensors.keys().filter_map(|it| AdapterName::of(it)).collect();
        for name in adapted.into_iter().filter(|name| name.factor == Factor::A) {
            let weight_name = format!("{}.weight", name.layer);
            let mut take = |name: &str| weights.tensors.remove(name).and_then(matrix);
            let a = take(&format!("{}a", name.stem));
            let b = take(&format!("{}b", name.stem));
            let weight = take(&weight_name);
            let merged = match (weight, b, a) {
                (Some(weight), Some(b), Some(a)) if is_product(&weight, &b, &a) => {
                    weight + b.matmul(a) * self.scale()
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

    /// The keys of PEFT's `adapter_config.json` that follow from these settings.
    pub(super) fn to_json(&self, layers: &[LinearLayer]) -> serde_json::Value {
        let mut targets = self.targets.clone();
        if targets.iter().any(|target| target == ALL) {
            targets = layers.iter().map(|layer| layer.name().into()).collect();
        }
        targets.sort();
        targets.dedup();
        serde_json::json!({ "r": self.rank, "lora_alpha": self.alpha, "target_modules": targets })
    }

    fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    fn adapts(&self, layer: &LinearLayer) -> bool {
        self.targets.iter().any(|target| layer.is_named(target))
    }
}

/// What a layer makes of `input`, given what its `frozen` weight does and its adapter, if it has one.
pub(super) fn adapted(
    input: Tensor<3>,
    frozen: impl FnOnce(Tensor<3>) -> Tensor<3>,
    adapter: &Option<Adapter>,
    pass: &Pass,
) -> Tensor<3> {
    let Some(Adapter { a, b, scale }) = adapter else { return frozen(input) };
    let low_rank = layers::linear_transposed(input.clone(), pass.weight(a)) * *scale;
    frozen(input) + layers::linear_transposed(low_rank, pass.weight(b))
}

/// Puts `weights` into `model`. If they hold no adapters, the model keeps those that it has.
pub(super) fn load_base<M: Decoder>(mut model: M, weights: Weights) -> Result<M> {
    if weights.tensors.keys().any(|name| AdapterName::of(name).is_some()) {
        return weights.load_into(model);
    }
    let kept: Vec<_> = model.adapters().into_iter().map(Option::take).collect();
    let mut model = weights.load_into(model)?;
    for (place, adapter) in model.adapters().into_iter().zip(kept) {
        *place = adapter;
    }
    Ok(model)
}

/// The parameters that each node holds, of a model with `total`. Refuses a base that does not fit.
pub(super) fn trained_params(total: usize, in_adapters: usize) -> Result<usize> {
    if in_adapters == 0 {
        return Ok(total);
    }
    let bytes = (total as u64).saturating_mul(size_of::<f32>() as u64);
    host_memory::require_for_run(bytes, None, "use a smaller model")?;
    Ok(in_adapters)
}

/// The name of an adapter's tensor, taken apart: `q_proj.lora.a` in a Llama, `qkv_lora.a` in a GPT.
pub(super) struct AdapterName {
    /// The path of the layer that it adapts.
    pub(super) layer: String,
    pub(super) factor: Factor,
    /// The name without its last letter.
    stem: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Factor {
    A,
    B,
}

impl AdapterName {
    pub(super) fn of(name: &str) -> Option<Self> {
        let factor = if name.ends_with('a') { Factor::A } else { Factor::B };
        let stem = name.strip_suffix(['a', 'b'])?;
        let layer = stem.strip_suffix("lora.")?.strip_suffix(['.', '_'])?;
        Some(Self { layer: layer.into(), factor, stem: stem.into() })
    }
}

/// `None` if `data` is no matrix of floats.
pub(super) fn matrix(data: TensorData) -> Option<Tensor<2>> {
    let is_matrix = data.rank() == 2 && data.dtype().is_float();
    is_matrix.then(|| Tensor::from_data(data.convert_dtype(DType::F32), &Device::flex()))
}

/// Whether `left · right` exists and has the shape of `product`.
fn is_product(product: &Tensor<2>, left: &Tensor<2>, right: &Tensor<2>) -> bool {
    let [rows, inner] = left.dims();
    right.dims() == [inner, product.dims()[1]] && rows == product.dims()[0]
}
