use manynode_base::settings::{Description, SearchRange, Section, Settings, check, no_key};
use manynode_base::{Result, require, settings};
use manynode_train::{
    Collectives, Compression, Exchange, Fleet, InnerOptimizer, Layout, Rows, Span, StateKind,
    Strategy, Tiling, row_blocks,
};

use crate::parts::RowWeights;

const RESIDUAL: &str = "demo.residual";

settings! {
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
    /// is exactly zero counts as not sent. Where batches differ, each gₖ is scaled by its own over their mean.
    #[derive(Copy, Debug)]
    pub struct Demo {
        /// Sets β.
        pub decay: f64 = 0.999, check check::share, tune SearchRange::near_one(0.5, 0.9999);
        /// Sets the coefficients that each node sends of each tile.
        pub top_k: usize = 32, check check::at_least_one,
            tune SearchRange::log(2.0, 256.0).sets_traffic();
        /// Sets the longest side of a tile.
        pub chunk: usize = 64,
            check |key, side| require((1..=1024).contains(&side), key, "from 1 to 1024", side);
        /// Sets the weight decay. In a file it is `optimizer.weight_decay`.
        pub weight_decay: f64 = 0.0, read no_key;
    }
}

/// The weight decay is that of `[optimizer]`.
pub(crate) fn read(section: &mut Section, inner: &InnerOptimizer) -> Demo {
    Demo::new().weight_decay(inner.weight_decay).read_settings(section)
}

impl Demo {
    /// DeMo with β 0.999, 32 coefficients of tiles whose sides are at most 64, and no weight decay.
    pub fn new() -> Self {
        Self::default()
    }

    /// `cₖ ← top-k(DCT(eₖ));  eₖ ← eₖ − DCT⁻¹(cₖ)`, with the `cₖ` written to `sent`.
    fn extract_largest(&self, residual: &mut Rows, sent: &mut Rows, layout: &Layout) -> Result<()> {
        if !sent.has_values() {
            return Ok(());
        }
        for span in layout.spans() {
            let tiling = self.tiling(span);
            for rows in row_blocks(sent, span.columns.len()) {
                tiling.extract_largest(residual, sent, rows, span.columns.start, self.top_k)?;
            }
        }
        Ok(())
    }

    /// `sign(DCT⁻¹(c))`, in place of `c`.
    fn signs(&self, mut row: Rows, layout: &Layout) -> Result<Rows> {
        if !row.has_values() {
            return Ok(row);
        }
        for span in layout.spans() {
            let values = self.tiling(span).inverse_dct(row.view(0..1, span.columns.clone())?)?;
            row.assign(0, span.columns.start, values.sign())?;
        }
        Ok(row)
    }

    fn tiling(&self, span: &Span) -> Tiling {
        let [height, width] = span.matrix_shape();
        match span.matrix_count() {
            1 => Tiling::new(&span.dims, self.chunk),
            experts => Tiling::new(&[experts * height, width], self.chunk),
        }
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
        self.check_settings("strategy")?;
        fleet.refuse_optimizer_settings("DeMo")?;
        for span in fleet.layout().spans() {
            let len = self.tiling(span).tile_len();
            let most = Tiling::LARGEST_TILE;
            let allowed = format!(
                "small enough for tiles of at most {most} values (those of `{}` have {len})",
                span.name
            );
            require(len <= most, "strategy.chunk", allowed, self.chunk)?;
        }
        fleet.state.create(
            RESIDUAL,
            StateKind::Residual,
            fleet.params.zeros_like(fleet.params.rows())?,
        );
        Ok(())
    }

    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        fleet.note_equal_weights();
        if fleet.is_step_skipped()? {
            return Ok(());
        }
        let lr = fleet.learning_rate();
        let layout = fleet.layout();
        let exchange = self.exchange(&layout);
        fleet.clip_gradients()?;

        let weights = RowWeights::of(fleet);
        let residual = fleet.state.get_mut(RESIDUAL)?;
        let factors = |weight| [self.decay as f32, weight * lr as f32];
        weights.combine(residual, factors, &fleet.gradients)?;
        // The gradients have served, and their buffer carries the coefficients.
        self.extract_largest(residual, &mut fleet.gradients, &layout)?;
        let mean = network.reduced(&fleet.gradients, &exchange)?;
        let signs = self.signs(mean, &layout)?;
        fleet.params.combine((1.0 - lr * self.weight_decay) as f32, -lr as f32, &signs)?;
        fleet.average_buffers(network, &exchange)
    }

    fn describe(&self) -> Description {
        self.describe_settings("demo")
    }
}
