use std::ops::Range;

use burn::tensor::{Tensor, TensorData};
use manynode_base::settings::{Description, SearchRange, Settings, check};
use manynode_base::{Result, settings};
use manynode_train::layers::{Weight, linear, linear_transposed};
use manynode_train::{Collectives, Exchange, Fleet, Rows, StateKind, Strategy, row_blocks};

const RESIDUAL: &str = "power-sgd.residual";
/// Every matrix's `Qᵀ`, end to end in one row.
const Q: &str = "power-sgd.q";

settings! {
    /// PowerSGD (Vogels et al., arXiv 1905.13727): DDP with a mean gradient of low rank. For each matrix:
    ///
    /// ```text
    /// Mₖ ← Gₖ + eₖ
    /// P ← orthonormalise(mean Mₖ·Q);  Q ← mean Mₖᵀ·P
    /// Ĝ ← P·Qᵀ;  eₖ ← Mₖ − Ĝ
    /// ```
    ///
    /// Vectors travel whole beside the `P`s, as does a matrix whose factors would be no smaller.
    #[derive(Copy, Debug)]
    pub struct PowerSgd {
        /// Sets the rank of the factors.
        rank: usize = 2, check check::at_least_one,
            tune SearchRange::log(1.0, 16.0).sets_traffic();
        /// Takes this many steps of plain DDP first, while gradients are still far from low rank.
        pub start_after: u64 = 0;
    }
}

impl PowerSgd {
    /// Factors of this rank.
    pub fn new(rank: usize) -> Self {
        Self::default().rank(rank)
    }
}

impl Strategy for PowerSgd {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        self.check_settings("strategy")?;
        let width = Factors::new(self.rank, fleet).q_width;
        let key = fleet.key("power-sgd");
        let mut q = fleet.params.zeros_shaped(1, width)?;
        if width > 0 && q.has_values() {
            let values = (0..width as u64).map(|at| key.at(at).normal() as f32).collect();
            let values = TensorData::new(values, [1, width]);
            q.assign(0, 0, Tensor::from_data(values, fleet.params.device()))?;
        }
        fleet.state.create(Q, StateKind::Shared, q);
        fleet.state.create(
            RESIDUAL,
            StateKind::Residual,
            fleet.params.zeros_like(fleet.params.rows())?,
        );
        Ok(())
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let everyone = fleet.weighted_by_terms(Exchange::everyone());
        fleet.note_equal_weights();
        if fleet.is_step_skipped()? {
            return Ok(());
        }
        if fleet.step_number() <= self.start_after {
            return fleet.step_with_mean(network, &everyone);
        }
        let factors = Factors::new(self.rank, fleet);
        fleet.with_state(RESIDUAL, |fleet, m| {
            let q = fleet.state.get_mut(Q)?;
            m.combine(1.0, 1.0, &fleet.gradients)?;
            let mean_p = network.reduced(&factors.times_q(m, q)?, &everyone)?;
            let bases = factors.orthonormal_bases(&mean_p)?;
            let mean_q = if factors.q_width == 0 {
                q.clone()
            } else {
                network.reduced(&factors.transposed_times_p(m, &bases)?, &everyone)?
            };
            let estimate = factors.estimate(m, &bases, &mean_p, &mean_q)?;
            factors.update_q(q, &mean_q)?;
            m.combine(1.0, -1.0, &estimate)?;
            factors.clear_whole_tensors(m)?;
            Ok(fleet.gradients.copy_from(&estimate)?)
        })?;
        fleet.average_buffers(network, &everyone)?;
        fleet.local_step()
    }

    fn describe(&self) -> Description {
        self.describe_settings("power-sgd")
    }
}

/// Where each tensor's factors lie in the two messages.
struct Factors {
    rank: usize,
    /// Those that there is algebra to do on. A plan has none, and only sends messages of these widths.
    parts: Vec<Part>,
    p_width: usize,
    q_width: usize,
}

/// One tensor, or one expert of a stack. If it travels whole, it lies among the `P`s and has no `q`.
struct Part {
    columns: Range<usize>,
    shape: [usize; 2],
    p: Range<usize>,
    q: Range<usize>,
}

impl Part {
    fn is_factored(&self) -> bool {
        !self.q.is_empty()
    }
}

impl Factors {
    fn new(rank: usize, fleet: &Fleet) -> Self {
        let mut factors = Self { rank, parts: Vec::new(), p_width: 0, q_width: 0 };
        for span in fleet.layout().spans() {
            let [height, width] = span.matrix_shape();
            let is_factored = rank.saturating_mul(height + width) < height * width;
            let p_len = if is_factored { rank * height } else { height * width };
            let q_len = if is_factored { rank * width } else { 0 };
            for start in span.columns.clone().step_by(height * width) {
                factors.parts.push(Part {
                    columns: start..start + height * width,
                    shape: [height, width],
                    p: factors.p_width..factors.p_width + p_len,
                    q: factors.q_width..factors.q_width + q_len,
                });
                factors.p_width += p_len;
                factors.q_width += q_len;
            }
        }
        if !fleet.params.has_values() {
            factors.parts.clear();
        }
        factors
    }

    fn factored(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| part.is_factored())
    }

    fn whole(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| !part.is_factored())
    }

    /// `[rank, len]` from a run of a single row.
    fn factor(&self, row: &Rows, columns: &Range<usize>) -> Result<Tensor<2>> {
        Ok(row.view(0..1, columns.clone())?.reshape([self.rank, columns.len() / self.rank]))
    }

    /// Each node's first message: `Mₖ·Q`, and the tensors that travel whole.
    fn times_q(&self, m: &Rows, q: &Rows) -> Result<Rows> {
        let mut own = m.zeros_shaped(m.rows(), self.p_width)?;
        for part in &self.parts {
            for rows in row_blocks(m, part.columns.len()) {
                let mut message = m.view(rows.clone(), part.columns.clone())?;
                if part.is_factored() {
                    let q = self.factor(q, &part.q)?.repeat_dim(0, rows.len());
                    message = linear_transposed(q, Weight::stack(message, &part.shape));
                }
                own.assign(rows.start, part.p.start, message.reshape([rows.len(), part.p.len()]))?;
            }
        }
        Ok(own)
    }

    /// The `P` of each factored tensor.
    fn orthonormal_bases(&self, mean_p: &Rows) -> Result<Vec<Tensor<2>>> {
        self.factored().map(|part| self.factor(mean_p, &part.p).map(orthonormalise)).collect()
    }

    /// Each node's second message: `Mₖᵀ·P`.
    fn transposed_times_p(&self, m: &Rows, bases: &[Tensor<2>]) -> Result<Rows> {
        let mut own = m.zeros_shaped(m.rows(), self.q_width)?;
        for (part, p) in self.factored().zip(bases) {
            for rows in row_blocks(m, part.columns.len()) {
                let matrices =
                    Weight::stack(m.view(rows.clone(), part.columns.clone())?, &part.shape);
                let message = linear(p.clone().repeat_dim(0, rows.len()), matrices, None);
                own.assign(rows.start, part.q.start, message.reshape([rows.len(), part.q.len()]))?;
            }
        }
        Ok(own)
    }

    /// `Ĝ`, as one row like those of `m`.
    fn estimate(
        &self,
        m: &Rows,
        bases: &[Tensor<2>],
        mean_p: &Rows,
        mean_q: &Rows,
    ) -> Result<Rows> {
        let mut estimate = m.zeros_like(1)?;
        for part in self.whole() {
            estimate.assign(0, part.columns.start, mean_p.view(0..1, part.p.clone())?)?;
        }
        for (part, p) in self.factored().zip(bases) {
            let product = linear(p.clone().transpose(), self.factor(mean_q, &part.q)?.into(), None);
            estimate.assign(0, part.columns.start, product.reshape([1, part.columns.len()]))?;
        }
        Ok(estimate)
    }

    fn update_q(&self, q: &mut Rows, mean_q: &Rows) -> Result<()> {
        for part in self.factored() {
            let old = self.factor(q, &part.q)?;
            let new = self.factor(mean_q, &part.q)?;
            // A column of Q that became zero would stay so for ever.
            let is_zero = new.clone().abs().sum_dim(1).equal_elem(0.0).expand(old.dims());
            q.assign(0, part.q.start, new.mask_where(is_zero, old).reshape([1, part.q.len()]))?;
        }
        Ok(())
    }

    /// A tensor that travels whole leaves no error to feed back.
    fn clear_whole_tensors(&self, residual: &mut Rows) -> Result<()> {
        for part in self.whole() {
            for rows in row_blocks(residual, part.columns.len()) {
                let zeros = Tensor::zeros([rows.len(), part.columns.len()], residual.device());
                residual.assign(rows.start, part.columns.start, zeros)?;
            }
        }
        Ok(())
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
