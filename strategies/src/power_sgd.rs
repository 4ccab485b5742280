use std::ops::Range;

use burn::tensor::{Tensor, TensorData};
use manynode_engine::layers::{Weight, linear, linear_transposed};
use manynode_engine::{
    Collectives, Exchange, Fleet, Layout, Result, Rows, Span, Strategy, Traffic, require,
    row_blocks,
};

use crate::common::setters;

const RESIDUAL: &str = "power-sgd.residual";
/// Every matrix's `Qᵀ`, end to end in one row.
const Q: &str = "power-sgd.q";

/// PowerSGD (Vogels et al., arXiv 1905.13727): DDP with a mean gradient of low rank. For each matrix:
///
/// ```text
/// Mₖ ← Gₖ + eₖ
/// P ← orthonormalise(mean Mₖ·Q);  Q ← mean Mₖᵀ·P
/// Ĝ ← P·Qᵀ;  eₖ ← Mₖ − Ĝ
/// ```
///
/// Vectors travel whole beside the `P`s, as does a matrix whose factors would be no smaller.
#[derive(Clone, Copy, Debug)]
pub struct PowerSgd {
    rank: usize,
    start_after: u64,
}

/// Where a tensor's parts lie in the two messages. One that travels whole has no `q`.
struct Part {
    columns: Range<usize>,
    shape: [usize; 2],
    p: Range<usize>,
    q: Range<usize>,
}

impl PowerSgd {
    /// Factors of this rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, start_after: 0 }
    }

    setters! {
        /// Takes this many steps of plain DDP first, while gradients are still far from low rank.
        start_after: u64,
    }

    /// The parts, and the widths of the two messages.
    fn plan(&self, spans: &[Span]) -> (Vec<Part>, [usize; 2]) {
        let mut widths = [0, 0];
        let part = |span: &Span| {
            let [height, width] = [span.dims[0], span.columns.len() / span.dims[0]];
            let is_factored = self.rank.saturating_mul(height + width) < height * width;
            let lens = if is_factored {
                [self.rank * height, self.rank * width]
            } else {
                [height * width, 0]
            };
            let [p, q] = [0, 1].map(|message| widths[message]..widths[message] + lens[message]);
            widths = [p.end, q.end];
            Part { columns: span.columns.clone(), shape: [height, width], p, q }
        };
        (spans.iter().map(part).collect(), widths)
    }

    /// `[rank, len]` from a run of a single row.
    fn factor(&self, row: &Rows, columns: &Range<usize>) -> Result<Tensor<2>> {
        Ok(row.view(0..1, columns.clone())?.reshape([self.rank, columns.len() / self.rank]))
    }
}

impl Strategy for PowerSgd {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        require(self.rank > 0, "strategy.rank", "1 or more", self.rank)?;
        let ((_, [_, width]), key) = (self.plan(fleet.layout().spans()), fleet.key("power-sgd"));
        let mut q = fleet.params.zeros_shaped(1, width)?;
        if width > 0 {
            let values = (0..width as u64).map(|at| key.at(at).normal() as f32).collect();
            q.assign(
                0,
                0,
                Tensor::from_data(TensorData::new(values, [1, width]), fleet.params.device()),
            )?;
        }
        fleet.state.put(Q, q);
        fleet.state.put(RESIDUAL, fleet.params.zeros_like(fleet.params.rows())?);
        Ok(())
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if fleet.is_step_skipped()? {
            return Ok(());
        }
        if fleet.step() <= self.start_after {
            return fleet.step_with_mean(network, &Exchange::everyone());
        }
        let ((parts, widths), nodes) = (self.plan(fleet.layout().spans()), fleet.params.rows());
        let (mut m, mut q, everyone) =
            (fleet.state.take(RESIDUAL)?, fleet.state.take(Q)?, Exchange::everyone());
        m.combine(1.0, 1.0, &fleet.gradients)?;
        let values_of =
            |part: &Part, rows: &Range<usize>| m.view(rows.clone(), part.columns.clone());

        let mut own = m.zeros_shaped(nodes, widths[0])?;
        for part in &parts {
            for rows in row_blocks(&m, part.columns.len()) {
                let mut message = values_of(part, &rows)?;
                if !part.q.is_empty() {
                    let q = self.factor(&q, &part.q)?.repeat_dim(0, rows.len());
                    message = linear_transposed(q, Weight::stack(message, &part.shape));
                }
                own.assign(rows.start, part.p.start, message.reshape([rows.len(), part.p.len()]))?;
            }
        }
        let mean_p = network.reduced(&own, &everyone)?;

        let (mut estimate, mut own, mut bases) =
            (m.zeros_like(1)?, m.zeros_shaped(nodes, widths[1])?, Vec::new());
        for part in &parts {
            if part.q.is_empty() {
                estimate.assign(0, part.columns.start, mean_p.view(0..1, part.p.clone())?)?;
                continue;
            }
            let p = orthonormalise(self.factor(&mean_p, &part.p)?);
            for rows in row_blocks(&m, part.columns.len()) {
                let matrices = Weight::stack(values_of(part, &rows)?, &part.shape);
                let message = linear(p.clone().repeat_dim(0, rows.len()), matrices, None);
                own.assign(rows.start, part.q.start, message.reshape([rows.len(), part.q.len()]))?;
            }
            bases.push((part, p));
        }
        let mean_q = if bases.is_empty() { q.clone() } else { network.reduced(&own, &everyone)? };
        for (part, p) in bases {
            let (old, new) = (self.factor(&q, &part.q)?, self.factor(&mean_q, &part.q)?);
            let product = linear(p.transpose(), new.clone().into(), None);
            estimate.assign(0, part.columns.start, product.reshape([1, part.columns.len()]))?;
            // A column of Q that became zero would stay so for ever.
            let is_zero = new.clone().abs().sum_dim(1).equal_elem(0.0).expand(old.dims());
            q.assign(0, part.q.start, new.mask_where(is_zero, old).reshape([1, part.q.len()]))?;
        }

        m.combine(1.0, -1.0, &estimate)?;
        for part in parts.iter().filter(|part| part.q.is_empty()) {
            for rows in row_blocks(&m, part.columns.len()) {
                let zeros = Tensor::zeros([rows.len(), part.columns.len()], fleet.params.device());
                m.assign(rows.start, part.columns.start, zeros)?;
            }
        }
        fleet.gradients.copy_from(&estimate)?;
        fleet.state.put(RESIDUAL, m);
        fleet.state.put(Q, q);
        fleet.average_buffers(network, &everyone)?;
        fleet.local_step()
    }

    fn traffic(&self, _: usize, layout: &Layout) -> Option<Traffic> {
        let widths = self.plan(layout.spans()).1.into_iter().filter(|&width| width > 0);
        let each_step = |width| Traffic::reduction(1, width, Exchange::everyone());
        let factors = widths.map(each_step).reduce(Traffic::and)?;
        let dense = each_step(layout.width()).until(self.start_after).with_buffers();
        Some(dense.and(factors.first_after(self.start_after.saturating_add(1)).with_buffers()))
    }

    fn state_rows(&self, nodes: usize) -> usize {
        // The residuals, and the messages, which at a high rank are as wide as the model.
        2 * nodes
    }
}

/// Gram-Schmidt on the rows. A row that lies in the span of those before it becomes zero.
fn orthonormalise(rows: Tensor<2>) -> Tensor<2> {
    let norm = |row: Tensor<2>| row.square().sum_dim(1).sqrt();
    let mut basis: Vec<Tensor<2>> = Vec::new();
    for index in 0..rows.dims()[0] {
        let row = rows.clone().narrow(0, index, 1);
        let floor = norm(row.clone()) * 1e-6;
        // The second sweep removes what rounding left of the first.
        let project_out = |rest: Tensor<2>, unit: &Tensor<2>| {
            rest.clone() - unit.clone() * (rest * unit.clone()).sum_dim(1)
        };
        let rest = basis.iter().chain(&basis).fold(row, project_out);
        let length = norm(rest.clone());
        basis.push(rest / length.clone().clamp_min(1e-30) * length.greater(floor).float());
    }
    Tensor::cat(basis, 0)
}
