use manynode_engine::{
    Collectives, Compression, Exchange, Fleet, Layout, Result, Span, Strategy, Tiling, Traffic,
    require, row_blocks,
};

use crate::common::{check_share, setters};

const RESIDUAL: &str = "demo.residual";

/// DeMo (Peng et al., arXiv 2411.19870). Each tensor is cut into tiles, and in every step:
///
/// ```text
/// eₖ ← β·eₖ + lr·gₖ
/// cₖ ← the top-k of each tile of DCT(eₖ);  eₖ ← eₖ − DCT⁻¹(cₖ)
/// c ← each coefficient's mean over the nodes that sent it
/// θ ← (1 − lr·wd)·θ − lr·sign(DCT⁻¹(c))
/// ```
///
/// It owns its update, and takes only the learning rate from the inner optimizer. A coefficient that
/// is exactly zero counts as not sent.
#[derive(Clone, Copy, Debug)]
pub struct Demo {
    decay: f64,
    top_k: usize,
    chunk: usize,
    weight_decay: f64,
}

impl Default for Demo {
    fn default() -> Self {
        Self { decay: 0.999, top_k: 32, chunk: 64, weight_decay: 0.0 }
    }
}

impl Demo {
    /// DeMo with β 0.999, 32 coefficients of tiles whose sides are at most 64, and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Sets β.
        decay: f64,
        /// Sets the coefficients that each node sends of each tile.
        top_k: usize,
        /// Sets the longest side of a tile.
        chunk: usize,
        /// Sets the weight decay.
        weight_decay: f64,
    }

    fn tiling(&self, span: &Span) -> Tiling {
        Tiling::new(&span.dims, self.chunk)
    }

    fn exchange(&self, layout: &Layout) -> Exchange {
        let bytes = layout.spans().iter().map(|span| self.payload_bytes(span)).sum();
        Exchange::everyone().mean_of_senders().by_all_gather().payload_bytes(bytes)
    }

    fn payload_bytes(&self, span: &Span) -> usize {
        let tiling = self.tiling(span);
        let kept = self.top_k.min(tiling.tile_len());
        tiling.tiles() * (4 * kept + Compression::index_bytes(kept, tiling.tile_len()))
    }
}

impl Strategy for Demo {
    fn start(&self, fleet: &mut Fleet) -> Result<()> {
        check_share("decay", self.decay).and(fleet.refuse_optimizer_settings("DeMo"))?;
        require(self.top_k > 0, "strategy.top_k", "1 or more", self.top_k)?;
        require((1..=1024).contains(&self.chunk), "strategy.chunk", "from 1 to 1024", self.chunk)?;
        for span in fleet.layout().spans() {
            let (len, most) = (self.tiling(span).tile_len(), Tiling::LARGEST_TILE);
            let allowed = format!(
                "small enough for tiles of at most {most} values (those of `{}` have {len})",
                span.name
            );
            require(len <= most, "strategy.chunk", allowed, self.chunk)?;
        }
        fleet.state.put(RESIDUAL, fleet.params.zeros_like(fleet.params.rows())?);
        Ok(())
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if fleet.is_step_skipped()? {
            return Ok(());
        }
        let lr = fleet.learning_rate();
        let layout = fleet.layout();
        fleet.clip_gradients()?;
        let mut residual = fleet.state.take(RESIDUAL)?;
        residual.combine(self.decay as f32, lr as f32, &fleet.gradients)?;

        // The gradients have served, and their buffer carries the coefficients.
        let sent = &mut fleet.gradients;
        for span in layout.spans() {
            let tiling = self.tiling(span);
            for rows in row_blocks(sent, span.columns.len()) {
                let own = residual.view(rows.clone(), span.columns.clone())?;
                let largest = tiling.keep_largest(tiling.dct(own.clone())?, self.top_k)?;
                let unsent = own - tiling.inverse_dct(largest.clone())?;
                residual.assign(rows.start, span.columns.start, unsent)?;
                sent.assign(rows.start, span.columns.start, largest)?;
            }
        }
        fleet.state.put(RESIDUAL, residual);

        let exchange = self.exchange(&layout);
        let mut update = network.reduced(sent, &exchange)?;
        for span in layout.spans() {
            let signs =
                self.tiling(span).inverse_dct(update.view(0..1, span.columns.clone())?)?.sign();
            update.assign(0, span.columns.start, signs)?;
        }
        fleet.params.combine((1.0 - lr * self.weight_decay) as f32, -lr as f32, &update)?;
        fleet.average_buffers(network, &exchange)
    }

    fn traffic(&self, _: usize, layout: &Layout) -> Option<Traffic> {
        Some(Traffic::reduction(1, layout.width(), self.exchange(layout)).with_buffers())
    }

    fn state_rows(&self, nodes: usize) -> usize {
        nodes + 2
    }
}
