use std::collections::HashMap;
use std::ops::Range;

use burn::module::ParamId;
use burn::tensor::Tensor;
use manynode_base::Result;
use manynode_kernels::Rows;

/// Where each tensor of a model lies in a row.
///
/// Tensors of two or more dimensions come first, then the others, each in the module's order and
/// with no gaps. A tied tensor has one span; a frozen one has none.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    spans: Vec<Span>,
    by_id: HashMap<ParamId, usize>,
}

/// One tensor's place in a row, where it lies row-major.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Its path in the module, such as `layers.0.weight`.
    pub name: String,
    /// Its shape.
    pub dims: Vec<usize>,
    /// Its columns.
    pub columns: Range<usize>,
    /// Whether its shape is `[inputs, outputs]`, as that of Burn's `Linear` is.
    pub is_transposed: bool,
    /// Whether it is the table of an `Embedding`.
    pub(crate) is_embedding: bool,
}

/// For describing a model that is not built. A span gets its columns from [`Layout::of_spans`].
impl Span {
    /// A tensor of this shape.
    pub fn new(name: impl Into<String>, dims: &[usize]) -> Self {
        let name = name.into();
        Self { name, dims: dims.to_vec(), columns: 0..0, is_transposed: false, is_embedding: false }
    }

    /// The weight of one of Burn's `Linear`s.
    pub fn linear(name: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self { is_transposed: true, ..Self::new(name, &[inputs, outputs]) }
    }

    /// The table of an `Embedding`.
    pub fn embedding(name: impl Into<String>, entries: usize, width: usize) -> Self {
        Self { is_embedding: true, ..Self::new(name, &[entries, width]) }
    }
}

impl Layout {
    /// Gives the tensors their columns.
    pub(super) fn new(mut tensors: Vec<(ParamId, Span)>) -> Self {
        tensors.sort_by_key(|(_, span)| span.dims.len() < 2);
        let mut layout = Self::default();
        for (id, span) in tensors {
            let columns = layout.width()..layout.width() + span.dims.iter().product::<usize>();
            if !columns.is_empty() && !layout.by_id.contains_key(&id) {
                layout.by_id.insert(id, layout.spans.len());
                layout.spans.push(Span { columns, ..span });
            }
        }
        layout
    }

    /// The layout of tensors with these names and shapes.
    pub fn of_tensors(tensors: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        Self::of_spans(tensors.into_iter().map(|(name, dims)| Span::new(name, &dims)))
    }

    /// The layout of these tensors, which are in the module's order.
    pub fn of_spans(spans: impl IntoIterator<Item = Span>) -> Self {
        Self::new(spans.into_iter().map(|span| (ParamId::new(), span)).collect())
    }

    /// The layout of tensors without names. Each matrix is a layer, with the vectors that follow it.
    pub(crate) fn of_shapes(shapes: &[Vec<usize>]) -> Self {
        let mut layer = 0;
        let named = shapes.iter().enumerate().map(|(index, dims)| {
            layer += usize::from(dims.len() >= 2);
            (format!("{layer}.{index}"), dims.clone())
        });
        Self::of_tensors(named)
    }

    /// All spans, from the first column to the last.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.spans.last().map_or(0, |span| span.columns.end)
    }

    /// How many leading columns belong to tensors of two or more dimensions.
    pub fn matrix_columns(&self) -> usize {
        self.spans.iter().rfind(|span| span.dims.len() >= 2).map_or(0, |span| span.columns.end)
    }

    /// For each span, its columns of these `rows` of `buffer`.
    pub(crate) fn views(&self, buffer: &Rows, rows: Range<usize>) -> Result<Vec<Tensor<2>>> {
        self.spans.iter().map(|span| Ok(buffer.view(rows.clone(), span.columns.clone())?)).collect()
    }

    pub(crate) fn index_of(&self, id: ParamId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }
}
