//! Noise from keys, and whole episodes.

use burn::tensor::Device;
use manynode_base::Key;
use manynode_kernels::control::{Control, Perceptron, State, roll_out};
use manynode_kernels::{Rows, perturb, recombine};
use manynode_testkit::{Test, assert_close, tests, values};

pub(crate) fn tests() -> Vec<Test> {
    tests![Both: noise_is_standard_normal_and_the_same_on_every_device, recombining_sums_the_noise_that_perturbed, episodes_match_a_plain_loop, a_policy_that_is_not_finite_earns_nan]
}

fn noise(key: Key, width: usize, device: &Device) -> Vec<f32> {
    perturb(&Rows::zeros(1, width, device).unwrap(), &[(key, 1.0)]).unwrap().to_vec().unwrap()
}

fn noise_is_standard_normal_and_the_same_on_every_device(device: &Device) {
    let [draws, others] = [1, 2].map(|seed| noise(Key::new(seed), 200_003, device));
    let mean = |term: &dyn Fn(usize) -> f32| {
        (1..draws.len()).map(|at| f64::from(term(at))).sum::<f64>() / draws.len() as f64
    };
    let moments = [
        mean(&|at| draws[at]),
        mean(&|at| draws[at].powi(2)),
        mean(&|at| draws[at].powi(4)) / 3.0,
        mean(&|at| draws[at] * draws[at - 1]),
        mean(&|at| draws[at] * others[at]),
    ];
    assert_close("moments", &moments, &[0.0, 1.0, 1.0, 0.0, 0.0], 0.02);
    // Near a radius of zero, the square root magnifies the rounding of a GPU's logarithm.
    assert_close("draws", &draws, &noise(Key::new(1), draws.len(), &Device::flex()), 1e-3);
}

fn recombining_sums_the_noise_that_perturbed(device: &Device) {
    for (width, count) in [(1, 1), (131, 7), (386, 300)] {
        let terms: Vec<_> =
            (0..).zip(values(3, count)).map(|(at, factor)| (Key::new(at), factor)).collect();
        let centre = values(4, width);
        let members = perturb(&Rows::from_values(1, &centre, device).unwrap(), &terms)
            .unwrap()
            .to_vec()
            .unwrap();
        let sum = |at: usize| {
            members
                .chunks(width)
                .map(|member| f64::from(member[at]) - f64::from(centre[at]))
                .sum::<f64>()
        };
        // In segments of 64 columns, each must still get the noise of its own positions.
        let actual = recombine(&Rows::zeros_within(1, width, 64, device).unwrap(), &terms).unwrap();
        assert_close("sum", &actual.to_vec().unwrap(), &Vec::from_iter((0..width).map(sum)), 1e-4);
    }
}

/// The reward, steps and effort of one episode, and the sum of its first observation.
fn play(control: Control, policy: &Perceptron, params: &[f32], mut state: State) -> [f64; 4] {
    let mut totals = [0.0; 4];
    let weight_count = policy.sizes.windows(2).map(|it| it[0] * it[1]).sum();
    for _ in 0..control.time_limit() {
        let seen = control.observe(state);
        let mut values: Vec<_> = (0..policy.sizes[0])
            .map(|at| f64::from((seen[at] - policy.shift[at]) * policy.scale[at]))
            .collect();
        let (mut weights, mut biases) = params.split_at(weight_count);
        for (layer, &outputs) in policy.sizes[1..].iter().enumerate() {
            values
                .iter_mut()
                .filter(|_| layer > 0)
                .for_each(|it| *it = if policy.is_relu { it.max(0.0) } else { it.tanh() });
            let output = |out: usize| {
                f64::from(biases[out])
                    + (0..)
                        .zip(&values)
                        .map(|(at, it)| it * f64::from(weights[at * outputs + out]))
                        .sum::<f64>()
            };
            let next = (0..outputs).map(output).collect();
            (weights, biases, values) =
                (&weights[values.len() * outputs..], &biases[outputs..], next);
        }
        let best =
            (0..values.len()).rev().max_by(|&a, &b| values[a].total_cmp(&values[b])).unwrap();
        let push = if values.len() == 1 {
            values[0].clamp(-1.0, 1.0)
        } else {
            2.0 * best as f64 / (values.len() - 1) as f64 - 1.0
        };
        let (next, reward, is_over) = control.step(state, push as f32);
        let gains = [reward.into(), 1.0, push * push, f64::from(seen[0] - policy.shift[0])];
        (totals, state) = (std::array::from_fn(|at| totals[at] + gains[at]), next);
        if is_over {
            break;
        }
    }
    totals
}

fn perceptron(control: Control, is_relu: bool) -> (Perceptron, usize) {
    let sizes = vec![control.observations(), 17, 8, control.outputs()];
    let width = sizes.windows(2).map(|it| (it[0] + 1) * it[1]).sum();
    (Perceptron { sizes, is_relu, shift: [0.01; 6], scale: [1.5; 6] }, width)
}

fn episodes_match_a_plain_loop(device: &Device) {
    for (control, is_relu) in [
        (Control::CartPole, false),
        (Control::Pendulum, true),
        (Control::Acrobot, false),
        (Control::MountainCar, false),
    ] {
        let (policy, width) = perceptron(control, is_relu);
        let members = 21;
        let params: Vec<_> = values(5, members * width).iter().map(|it| 0.3 * it).collect();
        let starts = if control == Control::Pendulum {
            [[3.0, 0.1, 0.0, 0.0], [-2.9, 0.0, 0.0, 0.0]]
        } else {
            [[-0.04, 0.01, 0.0, 0.0], [0.02, -0.03, 0.0, 0.0]]
        };
        let episodes = roll_out(
            control,
            &policy,
            &Rows::from_values(members, &params, device).unwrap(),
            &starts,
        )
        .unwrap();
        let is_close = |(at, episode): &(usize, &manynode_kernels::control::Episode)| {
            let expected =
                play(control, &policy, &params[at / 2 * width..][..width], starts[at % 2]);
            let actual = [episode.reward, episode.steps as f32, episode.effort, episode.sums[0]];
            actual.iter().zip(expected).all(|(&actual, expected)| {
                (f64::from(actual) - expected).abs() <= 1e-3 * expected.abs().max(1.0)
            })
        };
        // A swinging acrobot is chaotic, so rounding alone parts some of its episodes.
        let close = episodes.iter().enumerate().filter(is_close).count();
        let needed = if control == Control::Acrobot { 30 } else { 42 };
        assert!(close >= needed, "{control:?}: {close} of {}", episodes.len());
    }
}

fn a_policy_that_is_not_finite_earns_nan(device: &Device) {
    let (policy, width) = perceptron(Control::CartPole, false);
    let mut params = values(6, 2 * width);
    params[width] = f32::NAN;
    let episodes = roll_out(
        Control::CartPole,
        &policy,
        &Rows::from_values(2, &params, device).unwrap(),
        &[[0.0; 4]],
    )
    .unwrap();
    assert!(
        episodes[0].reward > 1.0 && episodes[1].reward.is_nan() && episodes[1].steps == 1,
        "{episodes:?}"
    );
}
