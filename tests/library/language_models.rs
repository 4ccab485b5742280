//! The GPT and the Llama: against `transformers`, in every precision, and within a device's limits.

use manynode::data::{self, Windows};
use manynode::models::{Activation, GptConfig, Llama, LlamaConfig, Lora};
use manynode::prelude::*;
use manynode::{Precision, Weights};
use manynode_kernels::layers::{Attention, Heads, KeyValueCache, Rotary, grouped_causal_attention};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::checkpoints::check_resume;
use crate::fixtures::{assert_refused, final_params, in_order, trainer};
use crate::models::{small_gpt, tokens};
use crate::reference::{self, numbers};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: the_llama_trains_as_that_of_transformers_does,
        recomputing_changes_no_result,
        a_llama_with_dropout_resumes_to_the_same_bits,
        cached_attention_continues_as_the_whole_sequence_does;
        Cpu: the_llamas_parameters_are_counted_in_advance,
        impossible_llamas_are_refused,
        the_score_is_that_of_the_whole_logits,
        a_frozen_embedding_is_shared_by_stacked_nodes,
        with_lora_a_node_holds_only_its_adapters,
        a_model_refuses_weights_whose_configuration_has_other_heads,
        small_updates_to_the_residual_stream_survive_half_precision,
        recomputing_lets_a_run_fit_and_is_suggested;
        Gpu: what_no_buffer_can_hold_is_refused_by_name,
    ]
}

/// With the sizes of the recording, so that a GPU compiles its kernels once.
pub(crate) fn small_llama() -> LlamaConfig {
    let mut config = LlamaConfig::new(23);
    config.context = 10;
    config.width = 16;
    config.mlp_width = 20;
    config.kv_heads = 2;
    config.rope_theta = 50.0;
    config.norm_eps = 1e-3;
    config
}

pub(crate) fn llama_trainer(config: &LlamaConfig, device: &Device) -> Trainer<Llama> {
    let data = data::synthetic_tokens(40, config.vocab, config.context, 0.0, device).unwrap();
    let trainer = Trainer::new(config.init(0, device).unwrap(), data.train, Diloco::new(2));
    trainer.nodes(2).batch_size(2).steps(5)
}

fn the_llama_trains_as_that_of_transformers_does(device: &Device) {
    let recording = reference::read("llama/run");
    let tokens: Vec<_> = numbers(&recording["tokens"]).iter().map(|&it| it as u32).collect();
    for name in ["tied", "untied"] {
        let weights = |stage| {
            let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/llama");
            Weights::read(format!("{folder}/{name}-{stage}.safetensors")).unwrap()
        };
        let mut config = small_llama();
        config.tie_embeddings = name == "tied";
        let model = config.init(0, device).unwrap().load(weights("initial")).unwrap();
        let data = Windows::new(tokens.clone(), config.context, device).unwrap();
        // Two nodes under DDP take each recorded batch of four together.
        let trainer = in_order(Trainer::new(model, Interleaved(data), Ddp::new()));
        let trainer = trainer.nodes(2).batch_size(2).steps(6).clip_norm(1.0).log_every(1);
        let outcome = trainer.optimizer(Adam::decoupled(0.01).weight_decay(0.0)).train().unwrap();

        let losses: Vec<_> = outcome.history.iter().map(|record| record.train_loss).collect();
        assert_close(name, &losses, &numbers(&recording["losses"][name]), 1e-5);
        let actual = Weights::of(&outcome.model).unwrap().tensors;
        let expected = weights("final").tensors;
        assert!(actual.keys().eq(expected.keys()));
        let mut largest_error = 0.0f64;
        for (tensor, expected) in expected {
            let [actual, expected] =
                [&actual[&tensor], &expected].map(|it| Vec::from_iter(it.iter::<f64>()));
            assert_close(&format!("{name} {tensor}"), &actual, &expected, 2e-5);
            let errors =
                actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
            largest_error = errors.fold(largest_error, f64::max);
        }
        eprint!("{name}: {largest_error:.1e} ");
    }
}

/// Deals the windows to two nodes in turn, when each reads its half in order.
struct Interleaved(Windows);

impl Dataset for Interleaved {
    type Batch = data::Sequences;

    fn examples(&self) -> usize {
        self.0.examples()
    }

    fn batch(&self, examples: &[usize], device: &Device) -> Self::Batch {
        let half = self.examples() / 2;
        self.0.batch(&Vec::from_iter(examples.iter().map(|at| at % half * 2 + at / half)), device)
    }
}

fn recomputing_changes_no_result(device: &Device) {
    let mut llama = small_llama();
    llama.dropout = 0.2;
    let train = |recompute| {
        final_params(
            llama_trainer(&llama, device)
                .micro_batches(2)
                .optimizer(Sgd::new(0.5))
                .recompute(recompute),
        )
    };
    assert_close("llama", &train(true), &train(false), 1e-6);
    assert_refused(
        trainer(Ddp::new(), device).recompute(true).start(),
        "`recompute` must be false",
    );
    if *device != Device::flex() {
        return;
    }
    let mut gpt = small_gpt();
    gpt.layers = 3;
    gpt.dropout = 0.2;
    let train = |recompute| {
        let trainer = Trainer::new(gpt.init(0, device).unwrap(), tokens(device), Ddp::new());
        final_params(
            trainer.nodes(3).batch_size(2).steps(3).optimizer(Sgd::new(0.5)).recompute(recompute),
        )
    };
    assert_close("gpt", &train(true), &train(false), 1e-6);
}

fn a_llama_with_dropout_resumes_to_the_same_bits(device: &Device) {
    let mut config = small_llama();
    config.dropout = 0.2;
    check_resume("llama", || llama_trainer(&config, device), [3]);
}

fn the_llamas_parameters_are_counted_in_advance(device: &Device) {
    for tie_embeddings in [false, true] {
        let mut config = small_llama();
        config.tie_embeddings = tie_embeddings;
        assert_eq!(config.params().unwrap(), config.init(0, device).unwrap().num_params());
    }
    let mut published = LlamaConfig::new(49_152);
    published.layers = 30;
    published.width = 576;
    published.heads = 9;
    published.kv_heads = 3;
    published.mlp_width = LlamaConfig::usual_mlp_width(576);
    assert_eq!(published.params().unwrap(), 134_515_008, "SmolLM2-135M");
}

fn impossible_llamas_are_refused(device: &Device) {
    let refuses = |key: &str, change: fn(&mut LlamaConfig)| {
        let mut config = small_llama();
        change(&mut config);
        assert_refused(config.init(0, device), &format!("`model.{key}` must be"));
    };
    refuses("heads", |it| it.heads = 0);
    refuses("heads", |it| it.heads = 16);
    refuses("kv_heads", |it| it.kv_heads = 0);
    refuses("kv_heads", |it| it.kv_heads = 3);
    refuses("mlp_width", |it| it.mlp_width = 0);
    refuses("rope_theta", |it| it.rope_theta = f64::NAN);
    refuses("norm_eps", |it| it.norm_eps = 0.0);
}

fn the_score_is_that_of_the_whole_logits(device: &Device) {
    let data = data::synthetic_tokens(40, 23, 10, 0.5, device).unwrap().validation.unwrap();
    let outcome = llama_trainer(&small_llama(), device).validation(data.clone()).train().unwrap();
    let batch = data.batch(&Vec::from_iter(0..data.examples()), device);
    let logits: Tensor<2> = outcome.model.forward(batch.inputs, &Pass::inference()).flatten(0, 1);
    let targets: Tensor<2, Int> = batch.targets.reshape([-1, 1]);
    let likelihoods =
        burn::tensor::activation::log_softmax(logits.clone(), 1).gather(1, targets.clone());
    let expected: [f32; 2] =
        [-likelihoods, logits.argmax(1).equal(targets).float()].map(|it| it.mean().into_scalar());
    let evaluation = outcome.last.evaluation.unwrap();
    assert!(expected[1] > 0.0);
    assert_close(
        "score",
        &[evaluation.val_loss.unwrap(), evaluation.val_accuracy.unwrap()],
        &expected,
        1e-5,
    );
    assert!(outcome.tokens_per_second == Some(outcome.node_steps_per_second * 20.0));
}

fn a_frozen_embedding_is_shared_by_stacked_nodes(device: &Device) {
    struct FreezeTables;

    impl burn::module::ModuleMapper for FreezeTables {
        fn map_float<const D: usize>(
            &mut self,
            param: burn::module::Param<Tensor<D>>,
        ) -> burn::module::Param<Tensor<D>> {
            let is_table = param.dims()[0] == 23;
            param.set_require_grad(!is_table)
        }
    }

    let data = data::synthetic_tokens(40, 23, 10, 0.0, device).unwrap().train;
    let train = |nodes, batch_size| {
        let model =
            small_llama().init(0, &device.clone().autodiff()).unwrap().map(&mut FreezeTables);
        let trainer =
            in_order(Trainer::new(model, data.clone(), Ddp::new())).optimizer(Sgd::new(0.5));
        final_params(trainer.nodes(nodes).batch_size(batch_size).steps(2))
    };
    let alone = train(1, data.examples());
    assert_eq!(alone.len(), small_llama().params().unwrap() - 23 * 16);
    assert_close("frozen", &train(2, data.examples() / 2)[..alone.len()], &alone, 1e-6);
}

fn cached_attention_continues_as_the_whole_sequence_does(device: &Device) {
    let heads = Heads::new(4, 2);
    let rotary = Rotary::new(4, 50.0);
    let qkv = Tensor::<3>::from_data(TensorData::new(values(1, 10 * 32), [1, 10, 32]), device);
    let whole = grouped_causal_attention(rotary.apply(qkv.clone(), heads), heads);

    let mut cache = KeyValueCache::default();
    let parts = [7, 1, 1, 1].map(|length| {
        let first = cache.tokens();
        cache.attend(
            rotary.apply_from(first, qkv.clone().narrow(1, first, length), heads),
            &Attention::new(heads),
        )
    });
    let [cached, whole] =
        [Tensor::cat(parts.into(), 1), whole].map(|it| it.try_into_vec_as::<f32>().unwrap());
    assert_close("attention", &cached, &whole, 1e-6);
}

fn with_lora_a_node_holds_only_its_adapters(device: &Device) {
    let mut config = small_llama();
    config.lora = Some(Lora::default().rank(2));
    // Two blocks, each with an adapter from 16 values to 16, and one from 16 to 8.
    let adapters = 2 * 2 * (32 + 24);
    assert_eq!(config.params().unwrap(), small_llama().params().unwrap() + adapters);
    let initial = Weights::of(&config.init(0, device).unwrap()).unwrap().tensors;

    for precision in [Precision::F32, Precision::Bf16] {
        let trainer = llama_trainer(&config, device).nodes(20).precision(precision);
        let outcome = trainer.train().unwrap();
        assert_eq!(outcome.params, adapters);
        for (name, trained) in Weights::of(&outcome.model).unwrap().tensors {
            assert_eq!(trained != initial[&name], name.contains(".lora."), "{name}");
        }
    }
}

fn a_model_refuses_weights_whose_configuration_has_other_heads(device: &Device) {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/published/gpt2");
    let mut config = GptConfig::new(64);
    config.width = 16;
    config.context = 32;
    config.bias = true;
    config.activation = Activation::GeluTanh;
    let load = |config: &GptConfig| config.init(0, device)?.load(Weights::read(folder)?);
    assert_refused(load(&config), "`model.heads` is 4");
    config.heads = 2;
    load(&config).unwrap();
}

/// With 256 added to every value of the stream, `bf16` would round all that tells tokens apart away.
fn small_updates_to_the_residual_stream_survive_half_precision(device: &Device) {
    let first_gradient_norm = |precision| {
        let model = small_gpt().init(0, device).unwrap();
        let mut weights = Weights::of(&model).unwrap();
        let positions = weights.tensors.get_mut("positions.weight").unwrap();
        *positions = (Tensor::<2>::from_data(positions.clone(), device) + 256.0).into_data();
        let trainer = Trainer::new(model.load(weights).unwrap(), tokens(device), Ddp::new());
        let mut run = trainer.nodes(1).precision(precision).start().unwrap();
        run.step().unwrap();
        run.fleet().gradient_norms().unwrap()[0]
    };
    let ratio = first_gradient_norm(Precision::Bf16) / first_gradient_norm(Precision::F32);
    assert!(ratio != 1.0 && (ratio - 1.0).abs() < 0.02, "{ratio}");
}

fn recomputing_lets_a_run_fit_and_is_suggested(device: &Device) {
    let mut config = small_llama();
    config.layers = 24;
    let trainer = || llama_trainer(&config, device).nodes(1).batch_size(1000).memory(80_000_000);
    assert_refused(trainer().start(), "or set `recompute = true`");
    assert_eq!(trainer().recompute(true).auto_micro_batches().start().unwrap().micro_batches(), 1);
    assert!(trainer().auto_micro_batches().start().unwrap().micro_batches() > 1);
}

fn what_no_buffer_can_hold_is_refused_by_name(device: &Device) {
    let floats = manynode_train::device::binding_limit(device) / 4;
    let start = |config: &GptConfig, batch_size| {
        let data = data::synthetic_tokens(2, 11, config.context, 0.0, device).unwrap().train;
        let trainer = Trainer::new(config.init(0, &Device::flex()).unwrap(), data, Ddp::new());
        trainer.device(device).nodes(1).batch_size(batch_size).start()
    };
    let mut config = small_gpt();
    let too_many = floats / (config.context * 4 * config.width) + 1;
    assert_refused(
        start(&config, too_many),
        "`data.micro_batches` does not fit the device: the widest layer",
    );

    // No tile holds a head this wide, so its scores are stored.
    let mut wide = small_gpt();
    wide.heads = 1;
    wide.width = 272;
    wide.context = floats.isqrt() + 1;
    assert_refused(
        start(&wide, 1),
        "`model` does not fit the device: the matrix of attention scores",
    );

    config.width = 64;
    config.vocab = floats / config.width + 1;
    assert_refused(start(&config, 1), "`model` has the tensor `tokens.weight`");
}
