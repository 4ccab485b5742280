use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, PaddingConfig2d};
use burn::tensor::{Device, Tensor};
use manynode_base::settings::{Description, Settings, check, no_key};
use manynode_base::{Error, Key, Result, require, settings};
use manynode_data::{Examples, Schema, TargetScale};
use manynode_train::weights::Weights;
use manynode_train::{Model, Pass, PassMemory, Score, layers};

use crate::activation::Activation;
use crate::kind::ModelKind;
use crate::{check_sizes, init, mlp};

settings! {
    #[open]
    /// Describes a [`Cnn`].
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct CnnConfig {
        /// The channels, height and width of an image.
        pub image: [usize; 3] = [0; 3], read no_key;
        /// The channels after each convolution.
        pub channels: Vec<usize> = vec![16, 32], check check_sizes;
        /// The widths of the hidden layers that follow.
        pub hidden: Vec<usize> = vec![64], check check_sizes;
        /// The number of classes.
        pub outputs: usize = 0, read no_key;
        /// The probability of dropout before each linear layer.
        pub dropout: f64 = 0.0, check check::below_one;
    }
}

/// Stages of 3x3 convolution, BatchNorm, ReLU and 2x2 max-pooling, followed by an MLP.
#[derive(Module, Debug)]
pub struct Cnn {
    convs: Vec<Conv2d>,
    norms: Vec<BatchNorm>,
    layers: Vec<Linear>,
    #[module(skip)]
    image: [usize; 3],
    dropout: f64,
    #[module(skip)]
    target_scale: Option<TargetScale>,
}

impl CnnConfig {
    /// Two stages of 16 and 32 channels, a hidden layer of 64, and no dropout.
    pub fn new(image: [usize; 3], outputs: usize) -> Self {
        Self { image, outputs, ..Self::default() }
    }

    /// The number of parameters that it will have, if the sizes can work.
    pub fn params(&self) -> Result<usize> {
        self.check_settings("model")?;
        check_sizes("data", [&self.image[..], &[self.outputs]].concat())?;
        let [_, height, width] = self.image;
        let stages = self.channels.len();
        let most = height.min(width).ilog2() as usize;
        let allowed = format!("1 to {most} stages for images of {height}x{width}");
        require((1..=most).contains(&stages), "model.channels", allowed, stages)?;
        let stages = self.stages().map(|[inputs, outputs]| (9 * inputs + 2) * outputs);
        Ok(stages.fold(init::linear_params(&self.sizes()), usize::saturating_add))
    }

    /// Makes the model, initialised as PyTorch would.
    pub fn init(&self, seed: u64, device: &Device) -> Result<Cnn> {
        self.params()?;
        let key = Key::new(seed).with("cnn");
        let conv = |(stage, [inputs, outputs]): (usize, [usize; 2])| {
            // BatchNorm would cancel a bias.
            let config = Conv2dConfig::new([inputs, outputs], [3, 3]).with_bias(false);
            let mut conv = config.with_padding(PaddingConfig2d::Same).init(device);
            conv.weight =
                init::uniform([outputs, inputs, 3, 3], 9 * inputs, key.at(stage as u64), device);
            conv
        };
        Ok(Cnn {
            convs: self.stages().enumerate().map(conv).collect(),
            norms: self.channels.iter().map(|&it| BatchNormConfig::new(it).init(device)).collect(),
            layers: init::linear_layers(&self.sizes(), key.with("layers"), device),
            image: self.image,
            dropout: self.dropout,
            target_scale: None,
        })
    }

    /// Rows that are not known to be images are taken for square ones.
    fn sized_for(&self, data: &Schema) -> Result<Self> {
        let Schema { inputs, outputs, image, .. } = *data;
        let side = inputs.isqrt();
        let square = (side * side == inputs).then_some([1, side, side]);
        let Some(image) = image.or(square) else {
            let problem =
                format!("can be \"cnn\" only for images, and {inputs} features are no square");
            return Err(Error::setting("model.kind", problem));
        };
        Ok(Self { image, outputs, ..self.clone() })
    }

    /// The channels into and out of each convolution.
    fn stages(&self) -> impl Iterator<Item = [usize; 2]> {
        let inputs = [&self.image[0]].into_iter().chain(&self.channels);
        inputs.zip(&self.channels).map(|(&inputs, &outputs)| [inputs, outputs])
    }

    fn sizes(&self) -> Vec<usize> {
        let [_, height, width] = self.image;
        let stages = self.channels.len();
        let features =
            self.channels[stages - 1].saturating_mul((height >> stages) * (width >> stages));
        [&[features], self.hidden.as_slice(), &[self.outputs]].concat()
    }
}

impl ModelKind for CnnConfig {
    type Model = Cnn;

    fn build(&self, data: &Schema, seed: u64, device: &Device) -> Result<Cnn> {
        let model = self.sized_for(data)?.init(seed, device)?;
        Ok(Cnn { target_scale: data.target_scale.clone(), ..model })
    }

    fn count_params(&self, data: &Schema) -> Result<Option<usize>> {
        self.sized_for(data)?.params().map(Some)
    }

    fn load(model: Cnn, mut weights: Weights) -> Result<Cnn> {
        if let Some(scale) = &model.target_scale {
            scale.unfold(&mut weights);
        }
        model.load(weights)
    }
}

impl Cnn {
    /// The logits.
    ///
    /// # Shapes
    /// - `inputs`: `[rows, channels * height * width]`
    /// - result: `[rows, outputs]`
    pub fn forward(&self, inputs: Tensor<2>, pass: &Pass) -> Tensor<2> {
        let [rows, _] = inputs.dims();
        let [channels, height, width] = self.image;
        // The layers have the channels last, and the data and the first linear layer have them first.
        let mut images =
            pass.cast(inputs).reshape([rows, channels, height, width]).permute([0, 2, 3, 1]);
        for (conv, norm) in self.convs.iter().zip(&self.norms) {
            let convolved = layers::convolution(images, pass.weight(&conv.weight));
            images = layers::relu(pass.batch_norm_and_pool(norm, convolved));
        }
        let features = pass.dropout(images.permute([0, 3, 1, 2]).flatten(1, 3), self.dropout);
        mlp::perceptron(&self.layers, Activation::Relu, self.dropout, features, pass)
    }

    /// Takes its tensors from a file. PyTorch's count of batches, which it does not use, may be there.
    pub fn load(self, mut weights: Weights) -> Result<Self> {
        weights.tensors.retain(|name, _| !name.ends_with(".num_batches_tracked"));
        weights.load_into(self)
    }

    /// For each stage, its pixels times a figure that follows from its channels in and out.
    fn of_stages(&self, per_pixel: fn(usize, usize) -> usize) -> impl Iterator<Item = usize> {
        let [_, height, width] = self.image;
        self.convs.iter().enumerate().map(move |(stage, conv)| {
            let [outputs, inputs, ..] = conv.weight.dims();
            per_pixel(inputs, outputs) * (height >> stage) * (width >> stage)
        })
    }
}

impl Model for Cnn {
    type Batch = Examples;

    fn loss(&self, batch: Examples, pass: &Pass) -> Tensor<1> {
        let outputs = self.forward(batch.inputs, pass);
        match &self.target_scale {
            Some(scale) => scale.loss(batch.targets, outputs, pass.nodes()),
            None => batch.targets.loss(outputs, pass.nodes()),
        }
    }

    fn score(&self, batch: Examples, pass: &Pass) -> Score {
        let outputs = self.forward(batch.inputs, pass);
        match &self.target_scale {
            Some(scale) => scale.score(batch.targets, outputs),
            None => batch.targets.score(outputs),
        }
    }

    fn describe(&self) -> Description {
        Description::new("cnn").with("image", &self.image.to_vec()).with("dropout", &self.dropout)
    }

    fn flops_per_example(&self) -> Option<f64> {
        let of_convs: usize = self.of_stages(|inputs, outputs| 9 * inputs * outputs).sum();
        Some(6.0 * (of_convs + self.layers.num_params()) as f64)
    }

    fn pass_memory(&self) -> PassMemory {
        let largest = self.of_stages(usize::max).max().unwrap_or(0);
        let mut memory = PassMemory::new("the largest feature map", largest);
        // Patches are made a chunk at a time, as logits are. The images themselves need no gradient.
        let of_gradients = self.of_stages(|_, outputs| 9 * outputs).skip(1);
        memory.chunked_logits =
            self.of_stages(|inputs, _| 9 * inputs).chain(of_gradients).max().unwrap_or(0);
        memory
    }

    fn stacks_statistics(&self) -> bool {
        true
    }

    fn stacked_activations(&self) -> Option<usize> {
        Some(self.of_stages(|inputs, outputs| inputs + 4 * outputs).sum())
    }
}
