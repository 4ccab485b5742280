//! Each family of kernels that a GPU has, by itself.

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_kernels::layers::{Attention, Heads};
use manynode_kernels::{KernelFamily, Precision};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::attention::packing;
use crate::layer_case::{is_thorough, read};

pub(crate) fn tests() -> Vec<Test> {
    tests![Gpu: the_fastest_family_passes_its_proof, attention_follows_scores_that_keep_rising, attention_keeps_its_limits]
}

/// `f16` is what reaches the tensor cores of a software adapter.
fn precisions(device: &Device) -> Vec<Precision> {
    let all = if is_thorough(device) { Precision::ALL } else { &[Precision::F32, Precision::F16] };
    all.iter().copied().filter(|precision| precision.is_on(device)).collect()
}

/// A family that is forced has no other to fall back on, so its faults show.
pub(crate) fn with_each_family(device: &Device, test: impl Fn(Precision, KernelFamily)) {
    struct Restore(Option<KernelFamily>);
    impl Drop for Restore {
        fn drop(&mut self) {
            KernelFamily::force(self.0);
        }
    }

    let only = KernelFamily::forced();
    for precision in precisions(device) {
        for family in KernelFamily::on(device, precision) {
            if only.is_none_or(|only| only == family) {
                let _restore = Restore(KernelFamily::force(Some(family)));
                test(precision, family);
            }
        }
    }
}

fn the_fastest_family_passes_its_proof(device: &Device) {
    for precision in precisions(device) {
        let mut families = KernelFamily::on(device, precision).into_iter();
        let fastest = families.find(|&family| Some(family) >= KernelFamily::forced());
        assert_eq!(KernelFamily::for_products(device, precision), fastest, "{precision:?}");
    }
}

/// The result and the gradient. Every type holds the inputs exactly.
fn attend(
    [length, width]: [usize; 2],
    is_limited: bool,
    precision: Precision,
    device: &Device,
) -> [Vec<f32>; 2] {
    let tensor = |seed, columns: usize, growth: usize| {
        let signs = values(seed, 2 * length * columns).into_iter().map(f32::round);
        let size = |at: usize| (1 + at / columns % length * growth / length) as f32;
        let grown = signs.enumerate().map(|(at, sign)| sign * size(at)).collect();
        Tensor::<3>::from_data(TensorData::new::<f32, _>(grown, [2, length, columns]), device)
    };
    let qkv = tensor(0, 8 * width, 4).autodiff().require_grad();
    let mut attention = Attention::new(Heads::new(4, 2)).at(precision);
    if is_limited {
        let packing = packing(&[3, length / 2, 1], [2, length], device);
        attention = attention.with_window(Some(length / 3)).with_packing(packing);
    }
    let output = attention.apply(precision.cast(qkv.clone()));
    let output = output.cast(DType::F32);
    let gradients = (output.clone() * tensor(1, 4 * width, 0)).backward();
    [read(output), read(qkv.grad(&gradients).unwrap())]
}

/// Sums that were made while the scores were small must shrink.
fn attention_follows_scores_that_keep_rising(device: &Device) {
    compare_attention(false, device);
}

fn attention_keeps_its_limits(device: &Device) {
    compare_attention(true, device);
}

fn compare_attention(is_limited: bool, device: &Device) {
    let all = [[200, 8], [257, 64], [130, 128], [20, 72], [70, 256]];
    for &[length, width] in &all[..if is_thorough(device) { all.len() } else { 1 }] {
        let expected = attend([length, width], is_limited, Precision::F32, &Device::flex());
        with_each_family(device, |precision, family| {
            for (actual, expected) in
                attend([length, width], is_limited, precision, device).iter().zip(&expected)
            {
                let largest = expected.iter().fold(0.0f32, |largest, it| largest.max(it.abs()));
                let what = format!("{length} x {width} {precision:?} {family:?}");
                assert_close(&what, actual, expected, precision.tolerance() * f64::from(largest));
            }
        });
    }
}
