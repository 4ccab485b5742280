//! Methods that work on matrices see each expert of a stack as one of its own.

use burn::module::Param;
use manynode::Muon;
use manynode::data::Examples;
use manynode::prelude::*;
use manynode::strategies::{Demo, PowerSgd};
use manynode_testkit::{Test, assert_close, tests, values};

use crate::fixtures::{INPUTS, final_params, regression};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: a_stack_of_experts_trains_as_its_matrices_would_apart]
}

const EXPERTS: usize = 2;
const OUTPUTS: usize = 4;

/// Its matrices lie either in one tensor or apart.
#[derive(Module, Debug)]
struct Matrices {
    experts: Option<Param<Tensor<3>>>,
    apart: Vec<Param<Tensor<2>>>,
}

impl Matrices {
    fn new(is_stacked: bool, device: &Device) -> Self {
        let matrix = |seed| {
            let values = TensorData::new(values(seed as u64, OUTPUTS * INPUTS), [OUTPUTS, INPUTS]);
            Tensor::<2>::from_data(values, device)
        };
        let matrices = (0..EXPERTS).map(matrix);
        if is_stacked {
            let stack = Tensor::stack(matrices.collect(), 0);
            Self { experts: Some(Param::from_tensor(stack)), apart: Vec::new() }
        } else {
            Self { experts: None, apart: matrices.map(Param::from_tensor).collect() }
        }
    }
}

impl Model for Matrices {
    type Batch = Examples;

    fn loss(&self, batch: Examples, _: &Pass) -> Tensor<1> {
        let weight = match &self.experts {
            Some(stack) => stack.val().flatten(0, 1),
            None => Tensor::cat(self.apart.iter().map(Param::val).collect(), 0),
        };
        batch.inputs.matmul(weight.transpose()).tanh().square().mean()
    }
}

fn a_stack_of_experts_trains_as_its_matrices_would_apart(device: &Device) {
    let compare = |name: &str, trainer: &dyn Fn(Matrices) -> Trainer<Matrices>| {
        let [stacked, apart] = [true, false].map(|is_stacked| {
            final_params(trainer(Matrices::new(is_stacked, device)).nodes(2).steps(3).batch_size(8))
        });
        assert_close(name, &stacked, &apart, 1e-5);
    };
    let data = || regression(0..60, device);
    compare("Muon", &|model| Trainer::new(model, data(), Ddp::new()).optimizer(Muon::new(0.1)));
    compare("PowerSGD", &|model| {
        Trainer::new(model, data(), PowerSgd::new(1)).optimizer(Sgd::new(1.0))
    });
    compare("DeMo", &|model| {
        Trainer::new(model, data(), Demo::new().chunk(4).top_k(2)).optimizer(Sgd::new(0.1))
    });
}
