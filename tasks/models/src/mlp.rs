use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::{Device, Tensor};
use manynode_base::settings::{Description, Settings, check, no_key};
use manynode_base::{Key, Result, settings};
use manynode_data::{Examples, Schema, TargetScale};
use manynode_train::weights::Weights;
use manynode_train::{Model, Pass, PassMemory, Score};

use crate::activation::Activation;
use crate::kind::ModelKind;
use crate::{check_sizes, init};

settings! {
    #[open]
    /// Describes an [`Mlp`].
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct MlpConfig {
        /// The number of features.
        pub inputs: usize = 0, read no_key;
        /// The widths of the hidden layers.
        pub hidden: Vec<usize> = vec![64], check check_sizes;
        /// The number of classes, or of values to predict.
        pub outputs: usize = 0, read no_key;
        /// The function after each hidden layer.
        pub activation: Activation = Activation::Relu;
        /// The probability of dropout after each hidden layer.
        pub dropout: f64 = 0.0, check check::below_one;
    }
}

/// A multilayer perceptron, for classification or regression.
#[derive(Module, Debug)]
pub struct Mlp {
    layers: Vec<Linear>,
    #[module(skip)]
    activation: Activation,
    dropout: f64,
    #[module(skip)]
    target_scale: Option<TargetScale>,
}

impl MlpConfig {
    /// An MLP with ReLU and no dropout.
    pub fn new(inputs: usize, hidden: &[usize], outputs: usize) -> Self {
        Self { inputs, hidden: hidden.to_vec(), outputs, ..Self::default() }
    }

    /// The number of parameters that it will have, if the sizes can work.
    pub fn params(&self) -> Result<usize> {
        self.check_settings("model")?;
        check_sizes("data", vec![self.inputs, self.outputs])?;
        Ok(init::linear_params(&self.sizes()))
    }

    /// Makes the model, initialised as PyTorch would.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Mlp> {
        self.params()?;
        let layers = init::linear_layers(&self.sizes(), Key::new(seed).with("mlp"), device);
        Ok(Mlp { layers, activation: self.activation, dropout: self.dropout, target_scale: None })
    }

    fn sized_for(&self, data: &Schema) -> Self {
        Self { inputs: data.inputs, outputs: data.outputs, ..self.clone() }
    }

    fn sizes(&self) -> Vec<usize> {
        [&[self.inputs], self.hidden.as_slice(), &[self.outputs]].concat()
    }
}

impl ModelKind for MlpConfig {
    type Model = Mlp;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Mlp> {
        let model = self.sized_for(data).init(seed, device)?;
        Ok(Mlp { target_scale: data.target_scale.clone(), ..model })
    }

    fn count_params(&self, data: &Schema) -> Result<Option<usize>> {
        self.sized_for(data).params().map(Some)
    }

    fn load(model: Mlp, mut weights: Weights) -> Result<Mlp> {
        if let Some(scale) = &model.target_scale {
            scale.unfold(&mut weights);
        }
        weights.load_into(model)
    }
}

impl Mlp {
    /// The settings that make a model of its form.
    pub fn config(&self) -> MlpConfig {
        let sizes: Vec<_> = self.layers.iter().map(|layer| layer.weight.dims()).collect();
        let hidden = sizes[1..].iter().map(|[inputs, _]| *inputs).collect();
        MlpConfig {
            inputs: sizes[0][0],
            hidden,
            outputs: sizes[sizes.len() - 1][1],
            activation: self.activation,
            dropout: self.dropout,
        }
    }

    /// Multiplies the last layer by `factor`. A policy that starts with small outputs explores evenly.
    #[must_use]
    pub fn scale_output(mut self, factor: f64) -> Self {
        fn scaled<const D: usize>(param: Param<Tensor<D>>, factor: f64) -> Param<Tensor<D>> {
            Param::from_tensor(param.val().without_autodiff() * factor)
        }
        let last = self.layers.pop().map(|Linear { weight, bias }| Linear {
            weight: scaled(weight, factor),
            bias: bias.map(|it| scaled(it, factor)),
        });
        self.layers.extend(last);
        self
    }

    /// The logits or predictions.
    ///
    /// # Shapes
    /// - `inputs`: `[rows, inputs]`
    /// - result: `[rows, outputs]`
    pub fn forward(&self, inputs: Tensor<2>, pass: &Pass) -> Tensor<2> {
        perceptron(&self.layers, self.activation, self.dropout, pass.cast(inputs), pass)
    }
}

pub(super) fn perceptron(
    layers: &[Linear],
    activation: Activation,
    dropout: f64,
    mut values: Tensor<2>,
    pass: &Pass,
) -> Tensor<2> {
    for (index, layer) in layers.iter().enumerate() {
        if index > 0 {
            values = pass.dropout(activation.function().apply(values), dropout);
        }
        values = pass.linear(layer, values);
    }
    values
}

impl Model for Mlp {
    type Batch = Examples;

    fn loss(&self, batch: Examples, pass: &Pass) -> Tensor<1> {
        let outputs = self.forward(batch.inputs, pass);
        match &self.target_scale {
            Some(scale) => scale.loss(batch.targets, outputs, pass.nodes()),
            None => batch.targets.loss(outputs, pass.nodes()),
        }
    }

    fn flops_per_example(&self) -> Option<f64> {
        Some(6.0 * self.num_params() as f64)
    }

    fn score(&self, batch: Examples, pass: &Pass) -> Score {
        let outputs = self.forward(batch.inputs, pass);
        match &self.target_scale {
            Some(scale) => scale.score(batch.targets, outputs),
            None => batch.targets.score(outputs),
        }
    }

    fn describe(&self) -> Description {
        self.config().describe_settings("mlp")
    }

    fn pass_memory(&self) -> PassMemory {
        let widths = self.layers.iter().flat_map(|layer| layer.weight.dims());
        let hidden = self.layers.iter().skip(1).map(|layer| layer.weight.dims()[0]);
        PassMemory::new("the widest layer", widths.max().unwrap_or(0))
            .with_layers(self.layers.len(), hidden.max().unwrap_or(0))
    }

    fn stacked_activations(&self) -> Option<usize> {
        let sizes = self.layers.iter().map(|layer| layer.weight.dims());
        Some(sizes.map(|[inputs, outputs]| inputs + 2 * outputs).sum())
    }
}
