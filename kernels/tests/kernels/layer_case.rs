//! Runs a layer on several nodes at once, and compares its result and all its gradients with an `f64` loop.

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_kernels::layers::{Parameters, Weight};
use manynode_kernels::{Block, Error, Precision, Rows, device};
use manynode_testkit::{assert_close, values};

use crate::exact::Exact;

pub(crate) const NODES: usize = 3;

/// The shapes of one node's operands.
pub(crate) struct Case<'a> {
    pub(crate) inputs: &'a [[usize; 2]],
    pub(crate) weights: &'a [&'a [usize]],
}

/// One node's operands, each row after row.
pub(crate) struct Node<'a> {
    pub(crate) number: usize,
    pub(crate) inputs: Vec<&'a [Exact]>,
    pub(crate) weights: Vec<&'a [Exact]>,
}

/// Where a layer finds its weights, and leaves their gradients.
#[derive(Clone, Copy, Debug)]
enum Route {
    Autodiff,
    /// From this column of rows that are cut into segments of at most `limit` values.
    Rows {
        column: usize,
        limit: usize,
    },
}

/// A software adapter compiles each form of a kernel for a second or so. So a GPU gets every shape,
/// route and precision only if `MANYNODE_TEST_THOROUGHLY` is set.
pub(crate) fn is_thorough(device: &Device) -> bool {
    device::is_cpu(device) || std::env::var_os("MANYNODE_TEST_THOROUGHLY").is_some()
}

pub(crate) fn read<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

impl Case<'_> {
    pub(crate) fn compare(
        &self,
        device: &Device,
        ours: impl Fn(&[Tensor<2>], &[Weight]) -> Tensor<2> + Sync,
        exact: impl Fn(Node) -> Vec<Exact>,
    ) {
        let whole = 1 << 24;
        let mut routes = vec![Route::Rows { column: 0, limit: whole }];
        let mut precisions = vec![Precision::F32];
        if is_thorough(device) {
            precisions = Precision::ALL.iter().copied().filter(|it| it.is_on(device)).collect();
            if !self.weights.is_empty() {
                routes.extend([Route::Autodiff, Route::Rows { column: 61, limit: NODES * 4096 }]);
            }
        }
        for precision in precisions {
            let operands = self.operands(precision);
            let expected = self.expected(&operands, &exact);
            for &route in &routes {
                let actual = self.run(&operands, precision, route, device, &ours);
                for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                    let largest =
                        expected.iter().fold(1.0, |largest: f64, it| largest.max(it.abs()));
                    let what = format!("{:?} {precision:?} {route:?}, result {index}", self.inputs);
                    assert_close(&what, actual, expected, tolerance(precision) * largest);
                }
            }
        }
    }

    /// The values of all nodes, first of each input and then of each weight.
    fn operands(&self, precision: Precision) -> Vec<Vec<f32>> {
        let inputs = self.inputs.iter().map(|[rows, columns]| rows * columns);
        let lens = inputs.chain(self.weights.iter().map(|dims| dims.iter().product()));
        let operand = |(index, len): (usize, usize)| {
            let scale = if index < self.inputs.len() { 2.0 } else { 1.0 };
            rounded(values(index as u64, NODES * len), precision)
                .iter()
                .map(|it| scale * it)
                .collect()
        };
        lens.enumerate().map(operand).collect()
    }

    /// The output, and the gradients of a random weighting of it.
    fn expected(&self, operands: &[Vec<f32>], exact: impl Fn(Node) -> Vec<Exact>) -> Vec<Vec<f64>> {
        let leaves: Vec<Vec<_>> = operands
            .iter()
            .map(|it| it.iter().map(|&value| Exact::new(value.into())).collect())
            .collect();
        let of_node = |number: usize| {
            let mut inputs: Vec<_> = leaves
                .iter()
                .map(|all| &all[number * all.len() / NODES..][..all.len() / NODES])
                .collect();
            let weights = inputs.split_off(self.inputs.len());
            exact(Node { number, inputs, weights })
        };
        let output: Vec<_> = (0..NODES).flat_map(of_node).collect();
        let weighted =
            output.iter().zip(weighting(output.len())).map(|(&it, by)| it * f64::from(by));
        let leaves: Vec<_> = leaves.iter().map(Vec::as_slice).collect();
        let gradients = weighted.sum::<Exact>().gradients(&leaves);
        [vec![output.iter().map(|it| it.value).collect()], gradients].concat()
    }

    fn run(
        &self,
        operands: &[Vec<f32>],
        precision: Precision,
        route: Route,
        device: &Device,
        ours: impl Fn(&[Tensor<2>], &[Weight]) -> Tensor<2> + Sync,
    ) -> Vec<Vec<f32>> {
        let tensor = |values: &[f32], rows: usize| {
            Tensor::<2>::from_data(
                TensorData::new(values.to_vec(), [rows, values.len() / rows]),
                device,
            )
        };
        let (input_values, weight_values) = operands.split_at(self.inputs.len());
        let leaf = |tensor: Tensor<2>| tensor.autodiff().require_grad();
        let inputs: Vec<_> = (input_values.iter().zip(self.inputs))
            .map(|(values, [rows, _])| leaf(precision.cast(tensor(values, NODES * rows))))
            .collect();
        let differentiate = |weights: Vec<Weight>, weight_leaves: &[Tensor<2>]| {
            let weights: Vec<_> = weights.into_iter().map(|it| it.at(precision)).collect();
            let output = ours(&inputs, &weights).cast(DType::F32);
            let [rows, columns] = output.dims();
            let gradients = (output.clone() * tensor(&weighting(rows * columns), rows)).backward();
            let leaves = inputs.iter().chain(weight_leaves);
            let mut results = vec![read(output)];
            results.extend(leaves.map(|leaf| read(leaf.grad(&gradients).unwrap())));
            results
        };

        let Route::Rows { column, limit } = route else {
            let leaves: Vec<_> = weight_values.iter().map(|it| leaf(tensor(it, NODES))).collect();
            let weights =
                leaves.iter().zip(self.weights).map(|(it, dims)| Weight::stack(it.clone(), dims));
            return differentiate(weights.collect(), &leaves);
        };
        let mut ends = vec![column];
        weight_values.iter().for_each(|it| ends.push(ends[ends.len() - 1] + it.len() / NODES));
        // The block is neither the first row nor the last, and a column after the weights is unused.
        let rows = 1..NODES + 1;
        let width = ends[ends.len() - 1] + 1;
        let mut params = Rows::zeros_within(NODES + 2, width, limit, device).unwrap();
        for (values, &start) in weight_values.iter().zip(&ends) {
            params.assign(rows.start, start, tensor(values, NODES)).unwrap();
        }
        let mut gradients = params.zeros_like(NODES + 2).unwrap();
        gradients.write(&vec![7.0; (NODES + 2) * width]).unwrap();
        let results =
            Block::fill_each(&mut gradients, std::slice::from_ref(&rows), true, |block| {
                let parameters = Parameters::new(&params, block);
                let weights =
                    ends.iter().zip(self.weights).map(|(&at, dims)| parameters.weight(at, dims));
                Ok::<_, Error>(differentiate(weights.collect(), &[]))
            });
        let all = gradients.to_vec().unwrap();
        let all: Vec<_> = all.chunks(width).collect();
        assert!([all[0], all[NODES + 1]].concat().iter().all(|&it| it == 7.0), "other rows");
        assert!(all[rows.clone()].iter().all(|row| row[width - 1] == 0.0), "unused columns");
        let of_weight = |ends: &[usize]| {
            all[rows.clone()].iter().flat_map(|row| &row[ends[0]..ends[1]]).copied().collect()
        };
        [results.unwrap().remove(0), ends.windows(2).map(of_weight).collect()].concat()
    }
}

/// With few enough bits that the precision holds them exactly.
fn rounded(values: Vec<f32>, precision: Precision) -> Vec<f32> {
    if precision == Precision::F32 {
        return values;
    }
    values.into_iter().map(|value| (value * 128.0).round() / 128.0).collect()
}

fn weighting(len: usize) -> Vec<f32> {
    rounded(values(99, len), Precision::Bf16)
}

/// As a share of the largest value. A half type gets about four units in its last place.
fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 3e-6,
        Precision::Bf16 => 3e-2,
        _ => 4e-3,
    }
}
