//! The built-in models: their forms, their initial weights and their files.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::tensor::activation::relu;
use manynode::data::{self, Examples, Windows};
use manynode::models::{Activation, CnnConfig, GptConfig, MlpConfig};
use manynode::prelude::*;
use manynode::{Precision, Weights};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{assert_refused, final_params, mlp_config, regression};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: the_stacked_form_gives_what_one_node_at_a_time_gives,
        the_cnn_trains_as_burns_own_layers_do,
        half_precision_trains_or_is_refused;
        Cpu: the_gpt_does_not_see_the_future,
        the_gpt_starts_as_gpt2_does,
        parameter_counts_are_known_in_advance,
        gpt2s_layout_is_translated,
        a_file_that_does_not_fit_has_all_its_faults_listed,
    ]
}

/// A model without its stacked form.
#[derive(Module, Debug)]
struct OneAtATime<M> {
    inner: M,
}

impl<M: Model + burn::module::ModuleDisplay> Model for OneAtATime<M> {
    type Batch = M::Batch;

    fn loss(&self, batch: M::Batch, pass: &Pass) -> Tensor<1> {
        assert_eq!(pass.nodes(), 1);
        // Without the pass's weights, the module's own bound parameters are used.
        self.inner.loss(batch, &Pass::inference())
    }
}

pub(crate) fn small_gpt() -> GptConfig {
    let mut config = GptConfig::new(11);
    config.layers = 1;
    config.heads = 2;
    config.width = 8;
    config.context = 6;
    config.bias = true;
    config
}

pub(crate) fn tokens(device: &Device) -> Windows {
    data::synthetic_tokens(40, 11, 6, 0.0, device).unwrap().train
}

fn the_stacked_form_gives_what_one_node_at_a_time_gives(device: &Device) {
    fn train<M: Model>(model: M, data: impl Dataset<Batch = M::Batch> + 'static) -> Vec<f32> {
        final_params(
            Trainer::new(model, data, Diloco::new(2))
                .nodes(3)
                .batch_size(4)
                .steps(3)
                .optimizer(Sgd::new(0.3)),
        )
    }
    let cpu = &Device::flex();
    let mlp = |device| mlp_config().init(0, device).unwrap();
    let gpt = |device| small_gpt().init(0, device).unwrap();
    let expected = train(OneAtATime { inner: mlp(cpu) }, regression(0..60, cpu));
    assert_close("mlp", &train(mlp(device), regression(0..60, device)), &expected, 2e-6);
    let expected = train(OneAtATime { inner: gpt(cpu) }, tokens(cpu));
    assert_close("gpt", &train(gpt(device), tokens(device)), &expected, 1e-5);
}

/// The built-in one for images of 3 x 9 x 10, with channels `[4, 5]`, no hidden layer and six classes.
#[derive(Module, Debug)]
struct BurnsCnn {
    convs: Vec<Conv2d>,
    norms: Vec<BatchNorm>,
    layers: Vec<Linear>,
}

impl Model for BurnsCnn {
    type Batch = Examples;

    fn loss(&self, batch: Examples, _: &Pass) -> Tensor<1> {
        let mut images = batch.inputs.reshape([-1, 3, 9, 10]);
        let pool = burn::nn::pool::MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init();
        for (conv, norm) in self.convs.iter().zip(&self.norms) {
            images = pool.forward(relu(norm.forward(conv.forward(images))));
        }
        batch.targets.loss(self.layers[0].forward(images.flatten(1, 3)), 1)
    }
}

fn the_cnn_trains_as_burns_own_layers_do(device: &Device) {
    /// The validation loss, and all tensors with the running statistics.
    fn train<M: Model<Batch = Examples>>(model: M, device: &Device) -> Vec<f64> {
        let data = data::synthetic_classes(60, 270, 6, 0.25, device).unwrap();
        let trainer =
            Trainer::new(model, data.train, Diloco::new(2)).validation(data.validation.unwrap());
        let outcome = trainer
            .nodes(3)
            .batch_size(4)
            .micro_batches(2)
            .steps(3)
            .optimizer(Sgd::new(0.1))
            .train()
            .unwrap();
        let tensors = Weights::of(&outcome.model).unwrap().tensors;
        let loss = outcome.last.evaluation.unwrap().val_loss.unwrap();
        tensors.values().flat_map(|it| it.iter::<f64>()).chain([loss]).collect()
    }
    let cpu = &Device::flex();
    let mut config = CnnConfig::new([3, 9, 10], 6);
    config.channels = vec![4, 5];
    config.hidden = Vec::new();
    let ours = |device| config.init(0, device).unwrap();
    let conv = |channels| {
        Conv2dConfig::new(channels, [3, 3])
            .with_bias(false)
            .with_padding(PaddingConfig2d::Same)
            .init(cpu)
    };
    let burns = BurnsCnn {
        convs: vec![conv([3, 4]), conv([4, 5])],
        norms: [4, 5].map(|it| BatchNormConfig::new(it).init(cpu)).into(),
        layers: vec![LinearConfig::new(20, 6).init(cpu)],
    };
    let expected = train(Weights::of(&ours(cpu)).unwrap().load_into(burns).unwrap(), cpu);
    assert_close("stacked", &train(ours(device), device), &expected, 1e-5);
    assert_close("one at a time", &train(OneAtATime { inner: ours(cpu) }, cpu), &expected, 1e-5);
}

fn half_precision_trains_or_is_refused(device: &Device) {
    /// The last loss and the parameters of a short run.
    fn train<M: Model>(
        model: M,
        data: impl Dataset<Batch = M::Batch> + 'static,
        precision: Precision,
    ) -> manynode::Result<(f64, Vec<f32>)> {
        let trainer =
            Trainer::new(model, data, Ddp::new()).nodes(3).batch_size(8).steps(40).clip_norm(1.0);
        let outcome = trainer.optimizer(Sgd::new(0.1)).precision(precision).train()?;
        assert_eq!(outcome.last.loss_scale.is_some(), precision == Precision::F16);
        Ok((outcome.last.train_loss, flat_params(&outcome.model)))
    }
    let digits = data::digits(0.0, device).unwrap().train;
    for (precision, dtype) in
        [(Precision::F16, burn::tensor::DType::F16), (Precision::Bf16, burn::tensor::DType::BF16)]
    {
        let mlp = |precision| {
            train(mlp_config().init(0, device).unwrap(), regression(0..60, device), precision)
        };
        if !device.supports_dtype(dtype) {
            assert_refused(mlp(precision), "`precision` must be a type that the device has");
            continue;
        }
        let gpt =
            |precision| train(small_gpt().init(0, device).unwrap(), tokens(device), precision);
        let cnn = |precision| {
            train(CnnConfig::new([1, 8, 8], 10).init(0, device).unwrap(), digits.clone(), precision)
        };
        let models: [&dyn Fn(_) -> _; 3] = [&mlp, &gpt, &cnn];
        for model in &models[..if *device == Device::flex() { 3 } else { 1 }] {
            let full = model(Precision::F32).unwrap();
            let half = model(precision).unwrap();
            assert!(
                (half.0 / full.0 - 1.0).abs() < 0.1,
                "{precision:?}: {} and {}",
                half.0,
                full.0
            );
            assert_ne!(half.1, full.1);
            // Master weights keep the bits that a half type lacks.
            assert!(
                half.1.iter().filter(|value| value.to_bits() & 0x1fff != 0).count()
                    > half.1.len() / 2
            );
        }
    }
}

fn the_gpt_does_not_see_the_future(device: &Device) {
    let gpt = small_gpt().init(0, device).unwrap();
    let logits = |tokens: [i32; 6]| {
        gpt.forward(Tensor::from_ints([tokens], device), &Pass::inference())
            .try_into_vec_as::<f32>()
            .unwrap()
    };
    let first = logits([1, 2, 3, 4, 5, 6]);
    let second = logits([1, 2, 3, 9, 5, 6]);
    let differs: Vec<_> = first.chunks(11).zip(second.chunks(11)).map(|(a, b)| a != b).collect();
    assert_eq!(differs, [false, false, false, true, true, true]);
}

fn the_gpt_starts_as_gpt2_does(device: &Device) {
    let mut config = GptConfig::new(200);
    config.layers = 8;
    config.bias = true;
    let weights = Weights::of(&config.init(0, device).unwrap()).unwrap();
    let expected = [
        ("tokens.weight", 0.02),
        ("blocks.3.up.weight", 0.02),
        ("blocks.3.down.weight", 0.005),
        ("blocks.0.qkv.bias", 0.0),
        ("final_norm.weight", 1.0),
    ];
    for (name, expected) in expected {
        let tensor = &weights.tensors[name];
        let root_mean_square = (tensor.iter::<f64>().map(|it| it * it).sum::<f64>()
            / tensor.num_elements() as f64)
            .sqrt();
        assert_close(name, &[root_mean_square], &[expected], 0.02 * expected);
    }
}

fn parameter_counts_are_known_in_advance(device: &Device) {
    let mlp = MlpConfig::new(784, &[256], 10);
    let cnn = CnnConfig::new([1, 28, 28], 10);
    assert_eq!([mlp.params().unwrap(), mlp.init(0, device).unwrap().num_params()], [203_530; 2]);
    // Burn counts the 96 running statistics too.
    assert_eq!(cnn.params().unwrap() + 96, cnn.init(0, device).unwrap().num_params());
    assert_eq!(GptConfig::new(65).params().unwrap(), 106_880);
    for gpt in [GptConfig::new(65), small_gpt()] {
        assert_eq!(gpt.params().unwrap(), gpt.init(0, device).unwrap().num_params());
    }
}

fn gpt2s_layout_is_translated(device: &Device) {
    let mut config = small_gpt();
    config.activation = Activation::GeluTanh;
    let model = config.init(1, device).unwrap();
    let mut theirs = Weights::default();
    for (name, data) in Weights::of(&model).unwrap().tensors {
        let renames = [
            ("tokens", "wte"),
            ("positions", "wpe"),
            ("final_norm", "ln_f"),
            ("blocks", "h"),
            ("attention_norm", "ln_1"),
            ("mlp_norm", "ln_2"),
            ("qkv", "attn.c_attn"),
            ("projection", "attn.c_proj"),
            ("up", "mlp.c_fc"),
            ("down", "mlp.c_proj"),
        ];
        let name = renames.iter().fold(name, |name, (ours, theirs)| name.replace(ours, theirs));
        let data = match name.as_str() {
            "wpe.weight" => Tensor::<2>::from_data(data, device).repeat_dim(0, 2).into_data(),
            _ if name.contains(".c_") && data.rank() == 2 => {
                Tensor::<2>::from_data(data, device).transpose().into_data()
            }
            _ => data,
        };
        theirs.tensors.insert(format!("transformer.{name}"), data);
    }
    theirs.tensors.insert("transformer.h.0.attn.bias".into(), TensorData::from([1.0f32]));
    let loaded = config.init(2, device).unwrap().load(theirs.clone()).unwrap();
    assert_eq!(flat_params(&loaded), flat_params(&model));
    assert_refused(small_gpt().init(2, device).unwrap().load(theirs), "gelu-tanh");
}

fn a_file_that_does_not_fit_has_all_its_faults_listed(device: &Device) {
    let mut weights = Weights::of(&MlpConfig::new(6, &[9], 4).init(0, device).unwrap()).unwrap();
    let bias = weights.tensors.remove("layers.1.bias").unwrap();
    weights.tensors.insert("extra".into(), bias);
    let faults = [
        "`layers.0.weight` has the shape [9, 6], and the model needs [8, 6]",
        "`layers.1.bias` is missing",
        "`extra` is not in the model",
    ];
    for fault in faults {
        assert_refused(weights.clone().load_into(mlp_config().init(0, device).unwrap()), fault);
    }
}
