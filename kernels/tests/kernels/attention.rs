//! Attention, forward and backward, against a plain loop in `f64`.

use burn::tensor::{Device, Int, Tensor, TensorData};
use manynode_kernels::layers::{Attention, Heads, KeyValueCache, Packing, Rotary};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::exact::{Exact, dot, log_sum_exp};
use crate::layer_case::{Case, NODES, Node, read};
use crate::layers::shapes;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: causal_attention_is_exact,
        windows_and_packed_conversations_are_exact,
        heads_that_fit_no_tile_keep_their_limits,
        a_packed_conversation_gives_what_it_gives_alone,
        tiles_outside_a_window_are_never_read,
        a_cache_keeps_the_window_and_the_scale,
    ]
}

#[derive(Clone, Copy)]
struct Form {
    length: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
    window: Option<usize>,
    /// The lengths of the first conversations. Each sequence begins with a later one.
    conversations: &'static [usize],
    scale: Option<f32>,
}

fn causal([length, heads, kv_heads, width]: [usize; 4]) -> Form {
    Form { length, heads, kv_heads, width, window: None, conversations: &[], scale: None }
}

/// Conversations of these lengths, and a last one that fills the sequence.
fn positions(conversations: &[usize], length: usize) -> Vec<usize> {
    conversations.iter().chain([&length]).flat_map(|&tokens| 0..tokens).take(length).collect()
}

/// Sequence `i` leaves out the first `i` conversations.
pub(crate) fn packing(
    conversations: &[usize],
    [sequences, length]: [usize; 2],
    device: &Device,
) -> Option<Packing> {
    let of_sequence = |at: usize| positions(conversations.get(at..).unwrap_or_default(), length);
    let all: Vec<_> = (0..sequences).flat_map(of_sequence).map(|it| it as i32).collect();
    let all = Tensor::<2, Int>::from_data(TensorData::new(all, [sequences, length]), device);
    (!conversations.is_empty()).then(|| Packing::new(all))
}

impl Form {
    fn columns(self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.width
    }

    fn attention(self, sequences: usize, device: &Device) -> Attention {
        let attention = Attention::new(Heads::new(self.heads, self.kv_heads))
            .with_window(self.window)
            .with_packing(packing(self.conversations, [sequences, self.length], device));
        self.scale.into_iter().fold(attention, Attention::with_scale)
    }

    /// Of one sequence.
    fn random_input(self, device: &Device) -> Tensor<3> {
        let shape = [1, self.length, self.columns()];
        Tensor::from_data(TensorData::new(values(1, shape[1] * shape[2]), shape), device)
    }

    fn exact(self, qkv: &[Exact], sequence: usize) -> Vec<Exact> {
        let Self { length, heads, kv_heads, width, .. } = self;
        let scale = self.scale.map_or((width as f64).sqrt().recip(), f64::from);
        let positions = positions(self.conversations.get(sequence..).unwrap_or_default(), length);
        let part = |position: usize, head: usize| {
            &qkv[position * self.columns() + head * width..][..width]
        };
        let attend = |at: usize| {
            let query = at / heads;
            let head = at % heads;
            let key_head = heads + head / (heads / kv_heads);
            let is_seen = |key: &usize| query - key < self.window.unwrap_or(length);
            let keys: Vec<_> = (query - positions[query]..=query).filter(is_seen).collect();
            let score = |&key: &usize| dot(part(query, head), part(key, key_head)) * scale;
            let scores: Vec<_> = keys.iter().map(score).collect();
            let log_sum = log_sum_exp(&scores);
            let weights: Vec<_> = scores.iter().map(|&score| (score - log_sum).exp()).collect();
            (0..width).map(move |column| {
                let weighted = keys.iter().zip(&weights);
                weighted
                    .map(|(&key, &weight)| weight * part(key, key_head + kv_heads)[column])
                    .sum()
            })
        };
        (0..length * heads).flat_map(attend).collect()
    }

    fn compare(self, device: &Device) {
        let attention = self.attention(NODES, device);
        Case { inputs: &[[self.length, self.columns()]], weights: &[] }.compare(
            device,
            |qkv, _| {
                attention
                    .apply(qkv[0].clone().reshape([NODES, self.length, self.columns()]))
                    .flatten(0, 1)
            },
            |Node { number, inputs, .. }| self.exact(inputs[0], number),
        );
    }
}

fn causal_attention_is_exact(device: &Device) {
    // No tile holds the last one's heads, so a GPU takes the form that stores its scores.
    let all = [
        [70, 4, 2, 6],
        [1, 1, 1, 1],
        [64, 2, 2, 16],
        [130, 3, 1, 20],
        [40, 1, 1, 64],
        [200, 2, 1, 8],
        [66, 1, 1, 72],
        [20, 2, 1, 256],
        [5, 2, 1, 260],
    ];
    shapes(1, &all, device).into_iter().for_each(|sizes| causal(sizes).compare(device));
}

fn windows_and_packed_conversations_are_exact(device: &Device) {
    let long = causal([200, 2, 1, 8]);
    let all = [
        Form { window: Some(70), conversations: &[1, 63, 3, 100], scale: Some(0.3), ..long },
        Form { window: Some(1), ..long },
        Form { window: Some(17), ..long },
        Form { window: Some(64), ..long },
        Form { window: Some(65), ..long },
        Form { window: Some(199), ..long },
        Form { conversations: &[64, 64, 71], ..long },
        Form { conversations: &[127, 2, 1, 1, 30], ..long },
        Form { conversations: &[5, 60], ..causal([128, 2, 2, 6]) },
        Form { conversations: &[1], window: Some(5), ..causal([1, 1, 1, 8]) },
        Form { window: Some(9), scale: Some(0.05), ..causal([70, 1, 1, 128]) },
        Form { window: Some(6), conversations: &[9], ..causal([20, 2, 1, 256]) },
    ];
    shapes(1, &all, device).into_iter().for_each(|form| form.compare(device));
}

fn heads_that_fit_no_tile_keep_their_limits(device: &Device) {
    let wide = Form { window: Some(3), scale: Some(0.05), ..causal([7, 2, 1, 260]) };
    let all = [Form { conversations: &[2, 4], ..wide }, wide];
    shapes(1, &all, device).into_iter().for_each(|form| form.compare(device));
}

/// Its rotary positions go on from those of the conversation before it.
fn a_packed_conversation_gives_what_it_gives_alone(device: &Device) {
    let form = Form { conversations: &[130], ..causal([200, 2, 1, 8]) };
    let heads = Heads::new(2, 1);
    let rotary = Rotary::new(8, 1e4);
    let qkv = form.random_input(device);
    let packed = form.attention(1, device).apply(rotary.apply(qkv.clone(), heads));
    let alone = Attention::new(heads).apply(rotary.apply(qkv.narrow(1, 130, 70), heads));
    assert_close("attention", &read(packed.narrow(1, 130, 70)), &read(alone), 1e-5);
}

/// A tile that was only masked would spread its NaN, through weights of zero.
fn tiles_outside_a_window_are_never_read(device: &Device) {
    let form = Form { window: Some(60), ..causal([256, 2, 1, 8]) };
    let with_nan_in = |start: usize| {
        let nan = Tensor::full([1, 64, form.columns()], f32::NAN, device);
        let qkv = form
            .random_input(device)
            .slice_assign([0..1, start..start + 64, 0..form.columns()], nan);
        let qkv = qkv.autodiff().require_grad();
        let output = form.attention(1, device).apply(qkv.clone());
        let gradient = qkv.grad(&output.clone().backward()).unwrap();
        [output.without_autodiff(), gradient]
    };
    let is_finite = |tensor: Tensor<3>, start| {
        read(tensor.narrow(1, start, 64)).iter().all(|it| it.is_finite())
    };
    assert!(with_nan_in(0).into_iter().all(|it| is_finite(it, 192)));
    assert!(with_nan_in(192).into_iter().all(|it| is_finite(it, 0)));
}

fn a_cache_keeps_the_window_and_the_scale(device: &Device) {
    // The longer texts outgrow its room, with and without a window.
    for (length, window) in [(10, Some(4)), (130, Some(4)), (130, None), (70, Some(1))] {
        compare_cached(&Form { window, scale: Some(0.9), ..causal([length, 2, 1, 8]) }, device);
    }
}

fn compare_cached(form: &Form, device: &Device) {
    let attention = form.attention(1, device);
    let qkv = form.random_input(device);
    let leaves: Vec<_> = read(qkv.clone()).into_iter().map(|it| Exact::new(it.into())).collect();
    let expected: Vec<_> = form.exact(&leaves, 0).iter().map(|it| it.value).collect();
    for prompt in [2, 7] {
        let mut cache = KeyValueCache::default();
        let mut actual = read(cache.attend(qkv.clone().narrow(1, 0, prompt), &attention));
        while cache.tokens() < form.length {
            actual.extend(read(cache.attend(qkv.clone().narrow(1, cache.tokens(), 1), &attention)));
        }
        assert_close("attention", &actual, &expected, 1e-6);
    }
}
