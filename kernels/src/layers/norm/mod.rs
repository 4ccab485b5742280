//! LayerNorm and RMSNorm, with the addition to the residual stream that comes before them.

mod backward;
mod forward;
mod heads;

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;
use pulp::Simd;

use self::backward::Backward;
use self::forward::Forward;
pub use self::heads::norm_heads;
use super::Weight;
use super::tape::Tape;
use crate::cpu::line::{Line, Lines, for_lines};
use crate::lanes::{fill_from, load};
use crate::launch::{Buffer, Lanes, launch};
use crate::matrices::{Grid, Matrices, Target};
use crate::ops::column_sums::column_sums;
use crate::ops::dropout::Masks;
use crate::team::Teams;

/// Standardises the last dimension, multiplies it by `gain` and adds `bias`.
///
/// # Shapes
/// - `input` and result: `[.., width]`
/// - `gain` and `bias`: `[width]`
pub fn layer_norm<const D: usize>(
    input: Tensor<D>,
    gain: Weight,
    bias: Option<Weight>,
    eps: f64,
) -> Tensor<D> {
    Norm::layer(gain, bias, eps).of(input)
}

/// Divides the last dimension by its root mean square, and multiplies it by `gain`.
///
/// # Shapes
/// - `input` and result: `[.., width]`
/// - `gain`: `[width]`
pub fn rms_norm<const D: usize>(input: Tensor<D>, gain: Weight, eps: f64) -> Tensor<D> {
    Norm::rms(gain, eps).of(input)
}

/// A norm with its weights, for [`Residual::normed`](super::Residual::normed).
#[derive(Clone, Debug)]
pub struct Norm {
    gain: Weight,
    bias: Option<Weight>,
    eps: f64,
    is_centred: bool,
    has_unit_offset: bool,
}

/// What is added to the stream before its norm is taken.
#[derive(Clone, Debug)]
pub(super) struct Branch<const D: usize> {
    pub(super) values: Tensor<D>,
    pub(super) masks: Option<Masks>,
}

impl Norm {
    /// As [`layer_norm`].
    pub fn layer(gain: Weight, bias: Option<Weight>, eps: f64) -> Self {
        Self { gain, bias, eps, is_centred: true, has_unit_offset: false }
    }

    /// As [`rms_norm`].
    pub fn rms(gain: Weight, eps: f64) -> Self {
        Self { gain, bias: None, eps, is_centred: false, has_unit_offset: false }
    }

    /// The same, multiplying by one plus the gain, as Gemma does.
    #[must_use]
    pub fn with_unit_offset(self) -> Self {
        Self { has_unit_offset: true, ..self }
    }

    /// What it multiplies by, in `f32`.
    fn factors(&self, gains: Matrices) -> Matrices {
        if !self.has_unit_offset {
            return gains.cast(DType::F32);
        }
        let Matrices { mut buffer, grid } = gains.dense_copy([1, gains.grid.columns], DType::F32);
        Matrices::new(Buffer::new(buffer.take() + 1.0), grid)
    }

    pub(super) fn dtype(&self) -> DType {
        self.gain.dtype
    }

    /// The norm of the last dimension, in the type of `input`.
    pub fn of<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let dtype = input.dtype();
        let [_, normed] = self.of_sum(input, None, dtype);
        normed
    }

    /// The sum of `stream` and `branch` in `f32`, and its norm in `dtype`.
    pub(super) fn of_sum<const D: usize>(
        &self,
        stream: Tensor<D>,
        branch: Option<Branch<D>>,
        dtype: DType,
    ) -> [Tensor<D>; 2] {
        let shape = stream.dims();
        let form = self.form(&shape);
        let grid = form.grid;
        let masks = branch.as_ref().and_then(|branch| branch.masks.clone()).unwrap_or_default();

        let mut tape = Tape::default();
        let stream = tape.input(stream);
        let branch = branch.map(|branch| tape.input(branch.values));
        let gain = tape.weight(&self.gain, [1, grid.columns]);
        let bias = self.bias.as_ref().map(|bias| tape.weight(bias, [1, grid.columns]));

        let device = stream.values.device();
        let unused = || Matrices::new(Buffer::unused(&device), Grid::dense(0, 0, 0));
        let gains = self.factors(gain.values);
        let biases = bias.as_ref().map_or_else(unused, |it| it.values.clone().cast(DType::F32));
        let added = branch.as_ref().map_or_else(|| unused().buffer, |it| it.values.clone());
        let before = stream.values.cast(DType::F32);
        let has_branch = branch.is_some();
        let mut sum =
            if has_branch { Buffer::scratch(grid.len(), &device) } else { unused().buffer };
        let mut normed = Buffer::scratch_of(grid.len(), dtype, &device);
        let kernel = Forward {
            form,
            gains: gains.grid,
            biases: biases.grid,
            masks: masks.clone(),
            has_branch,
        };
        launch(kernel, [&mut normed, &mut sum], [&added, &before, &gains.buffer, &biases.buffer]);

        let sum = if has_branch { sum } else { before };
        let branch_slot = branch.map(|branch| branch.gradient).unwrap_or_default();
        let branch_type = added.dtype();
        tape.finish_pair([sum.clone(), normed], shape, move |[of_sum, of_normed], gradients| {
            let of_normed = of_normed.unwrap_or_else(|| Buffer::zeros(grid.len(), &device));
            // Otherwise the branch's gradient is the stream's, and the two share a buffer.
            let has_own =
                branch_slot.is_wanted() && (masks.nodes() > 0 || branch_type != DType::F32);
            let mut of_branch = if has_own {
                Buffer::scratch_of(grid.len(), branch_type, &device)
            } else {
                Buffer::unused(&device)
            };
            let weights = 1 + usize::from(bias.is_some());
            let kernel = Backward {
                form,
                gains: gains.grid,
                masks,
                add: of_sum.is_some(),
                has_branch: has_own,
                weights,
            };
            let mut of_stream = of_sum.unwrap_or_else(|| Buffer::scratch(grid.len(), &device));
            let parts =
                kernel.run([&mut of_branch, &mut of_stream], [&of_normed, &sum, &gains.buffer]);

            // A gain and the bias after it get their gradients from one launch.
            let mut gain_sink = gain.gradient;
            let bias_sink = bias.and_then(|bias| gain_sink.absorb(bias.gradient));
            gradients.of_weight(gain_sink, |target| add_up(target, &parts, 0));
            if let Some(sink) = bias_sink {
                gradients.of_weight(sink, |target| add_up(target, &parts, grid.columns));
            }
            gradients.of_input(branch_slot, || if has_own { of_branch } else { of_stream.clone() });
            gradients.of_input(stream.gradient, || of_stream);
        })
    }

    fn form(&self, shape: &[usize]) -> Form {
        let (&width, leading) = shape.split_last().expect("a tensor has dimensions");
        let nodes = self.gain.nodes();
        let rows = self.gain.rows_per_node("norm", leading.iter().product());
        for weight in [&self.gain].into_iter().chain(&self.bias) {
            let got = (weight.nodes(), weight.shape("norm"));
            assert_eq!(got, (nodes, [width]), "norm: the nodes and width of a weight");
        }
        Form {
            grid: Grid::dense(nodes, rows, width),
            eps: self.eps as f32,
            is_centred: self.is_centred,
        }
    }
}

/// Sums the `parts` of the gradients of one weight or two, which have them from this column on.
fn add_up(target: Target, parts: &Matrices, first_column: usize) {
    let len = target.grid.rows * target.grid.columns;
    let parts =
        Matrices::new(parts.buffer.clone(), parts.grid.columns(first_column..first_column + len));
    column_sums(
        Target { grid: Grid { rows: 1, columns: len, row_stride: len, ..target.grid }, ..target },
        &parts,
    );
}

/// What the forward and the backward kernel both know.
#[derive(Clone, Copy)]
struct Form {
    grid: Grid,
    eps: f32,
    is_centred: bool,
}

/// What standardises a row: `(value - mean) * scale`.
#[derive(Clone, Copy, CubeType)]
struct Statistics {
    mean: f32,
    scale: f32,
}

impl Form {
    /// Of all nodes.
    fn rows(self) -> usize {
        self.grid.nodes * self.grid.rows
    }

    fn teams(self) -> Teams {
        Teams::for_rows(self.rows(), self.grid.columns)
    }

    /// Zero for RMSNorm.
    #[inline(always)]
    fn mean<S: Simd>(self, lines: Lines<S>, row: &[f32]) -> f32 {
        if !self.is_centred {
            return 0.0;
        }
        let mut sums = lines.splat(0.0);
        for_lines!(at in row.len() => {
            sums = sums + lines.read(&row[at]);
        });
        sums.sum() / row.len() as f32
    }

    /// From the squares of a row's centred values.
    #[inline(always)]
    fn scale<S: Simd>(self, squares: Line<S>) -> f32 {
        1.0 / (squares.sum() / self.grid.columns as f32 + self.eps).sqrt()
    }
}

/// A line of a row less its `mean`, with zeros past the end.
#[inline(always)]
fn centred<S: Simd>(lines: Lines<S>, values: &[f32], mean: f32) -> Line<S> {
    (lines.read(values) - lines.splat(mean)).first(values.len(), lines.splat(0.0))
}

/// The statistics of the row of `values` at `start`, of which this team takes `columns`: all or none. It reads
/// the row twice, from the cache, since the mean of the squares less the square of the mean would lose digits.
#[cube]
fn row_statistics<N: Size>(
    values: &[Vector<f32, N>],
    start: usize,
    columns: usize,
    width: usize,
    eps: f32,
    teams: &Teams,
    shared: &mut Shared<[f32]>,
    #[comptime] is_centred: bool,
) -> Statistics {
    let mut mean = 0.0f32;
    if is_centred {
        let mut sum = Lanes::new(0.0f32);
        for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
            sum += load(values, start, column, columns);
        }
        mean = teams.sum(sum.vector_sum(), shared) / width as f32;
    }
    let mut squares = Lanes::new(0.0f32);
    for column in range_stepped(teams.first_column(), columns, teams.column_step()) {
        let centred = load(values, start, column, columns) - Lanes::new(mean);
        squares += fill_from(centred * centred, column, columns, 0.0f32);
    }
    let variance = teams.sum(squares.vector_sum(), shared) / width as f32;
    Statistics { mean, scale: 1.0f32 / (variance + eps).sqrt() }
}
