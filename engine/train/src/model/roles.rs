//! What the names of a model's tensors say about their place in it.

use std::collections::HashMap;

use crate::{Layout, Span};

/// The usual names of an output layer's module.
const HEADS: [&str; 4] = ["lm_head", "head", "output", "classifier"];

/// The matrices that are neither embedding tables nor an output layer.
pub(crate) fn hidden_matrices(spans: &[Span]) -> Vec<&Span> {
    let matrices = spans.iter().filter(|span| span.dims.len() >= 2);
    let (tables, mut hidden): (Vec<_>, Vec<_>) = matrices.partition(|span| is_table(span));
    if hidden.iter().any(|span| is_named_head(&span.name)) {
        hidden.retain(|span| !is_named_head(&span.name));
    } else if let Some(&last) = hidden.last() {
        let has_tied_head = !tables.is_empty() && is_inside_block(&last.name);
        // The adapters of LoRA stand beside hidden layers, and the output layer is frozen.
        let is_adapter = module_of(&last.name).ends_with("lora");
        if !has_tied_head && !is_adapter {
            hidden.retain(|span| span.name != last.name && !are_twins(&span.name, &last.name));
        }
    }
    hidden
}

impl Layout {
    /// The tensors of each layer, from the first layer to the last.
    ///
    /// A layer is a numbered block, such as `blocks.3`, or else a module with a matrix, such as an
    /// embedding. Vectors outside those, such as a final norm's, belong to the last layer.
    pub fn layers(&self) -> Vec<Vec<&Span>> {
        let mut places = HashMap::new();
        for span in self.spans().iter().filter(|span| span.dims.len() >= 2) {
            let next = places.len();
            places.entry(layer_of(&span.name)).or_insert(next);
        }
        let mut layers = vec![Vec::new(); places.len().max(1)];
        let last = layers.len() - 1;
        for span in self.spans() {
            layers[places.get(layer_of(&span.name)).copied().unwrap_or(last)].push(span);
        }
        layers
    }
}

impl Span {
    /// Whether it is the table of an `Embedding`, or a matrix with `embed` in its name.
    pub fn is_embedding_table(&self) -> bool {
        self.dims.len() >= 2 && is_table(self)
    }

    /// The matrices that it stacks: one for each expert if it has three dimensions and lies in a
    /// module named `experts`, and otherwise one.
    pub fn matrix_count(&self) -> usize {
        let is_stack = self.dims.len() == 3 && self.name.split('.').any(|part| part == "experts");
        if is_stack { self.dims[0] } else { 1 }
    }

    /// The shape of each of those, as its first dimension against all the others.
    pub fn matrix_shape(&self) -> [usize; 2] {
        let dims = if self.matrix_count() > 1 { &self.dims[1..] } else { &self.dims };
        [dims[0], dims[1..].iter().product()]
    }
}

fn is_table(matrix: &Span) -> bool {
    let is_named_so = matrix.name.rsplit('.').take(2).any(|part| part.contains("embed"));
    matrix.is_embedding || is_named_so
}

fn is_named_head(name: &str) -> bool {
    numbered_block(name).is_none() && HEADS.contains(&last_part(module_of(name)))
}

fn layer_of(name: &str) -> &str {
    numbered_block(name).unwrap_or_else(|| module_of(name))
}

fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}

/// The path up to its first number.
fn numbered_block(name: &str) -> Option<&str> {
    let ends = name.match_indices('.').map(|(end, _)| end).chain([name.len()]);
    ends.map(|end| &name[..end]).find(|path| last_part(path).parse::<usize>().is_ok())
}

/// True of `blocks.1.down.weight`, and false of `layers.1.weight`, whose layer is the whole block.
fn is_inside_block(name: &str) -> bool {
    numbered_block(name).is_some_and(|block| block.len() < module_of(name).len())
}

/// Whether two tensors have the same place in MLPs that stand side by side, as
/// `policy.layers.2.weight` and `critic.layers.2.weight` do.
fn are_twins(first: &str, second: &str) -> bool {
    let is_in_list = numbered_block(first) == Some(module_of(first));
    is_in_list && first.rsplit('.').take(3).eq(second.rsplit('.').take(3))
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Names with `norm` or `bias` in them are vectors.
    fn layout(names: &[&str]) -> Layout {
        let dims = |name: &str| {
            if name.contains("norm") || name.contains("bias") { vec![2] } else { vec![2, 2] }
        };
        Layout::of_tensors(names.iter().map(|name| (name.to_string(), dims(name))))
    }

    fn names<'a>(spans: &[&'a Span]) -> Vec<&'a str> {
        spans.iter().map(|span| span.name.as_str()).collect()
    }

    const TABLE: &str = "model.embed_tokens.weight";
    const QUERY: &str = "model.layers.0.self_attn.q_proj.weight";
    const INPUT_NORM: &str = "model.layers.0.input_layernorm.weight";
    const DOWN: &str = "model.layers.1.mlp.down_proj.weight";
    const FINAL_NORM: &str = "model.norm.weight";
    const HEAD: &str = "lm_head.weight";

    #[test]
    fn a_llama_has_the_same_hidden_matrices_with_any_head() {
        let body = [TABLE, QUERY, INPUT_NORM, DOWN, FINAL_NORM];
        for model in [body.to_vec(), [&body[..], &[HEAD]].concat(), [&[HEAD], &body[..]].concat()] {
            assert_eq!(names(&hidden_matrices(layout(&model).spans())), [QUERY, DOWN]);
        }
    }

    #[test]
    fn each_of_two_mlps_has_an_output_layer_and_a_cnn_has_one() {
        let mlps = [
            "networks.policy.layers.0.weight",
            "networks.policy.layers.1.weight",
            "networks.critic.layers.0.weight",
            "networks.critic.layers.1.weight",
        ];
        assert_eq!(names(&hidden_matrices(layout(&mlps).spans())), [mlps[0], mlps[2]]);
        let cnn = ["convs.0.weight", "convs.1.weight", "layers.0.weight", "layers.1.weight"];
        assert_eq!(names(&hidden_matrices(layout(&cnn).spans())), cnn[..3]);
    }

    #[test]
    fn only_the_experts_of_a_mixture_are_stacks_of_matrices() {
        let experts = Span::new("model.layers.0.mlp.experts.down_proj", &[4, 6, 5]);
        assert_eq!((experts.matrix_count(), experts.matrix_shape()), (4, [6, 5]));
        let convolution = Span::new("convs.0.weight", &[4, 6, 5]);
        assert_eq!((convolution.matrix_count(), convolution.matrix_shape()), (1, [4, 30]));
    }

    #[test]
    fn a_layer_is_a_block_or_a_module_with_a_matrix() {
        let llama = layout(&[TABLE, QUERY, INPUT_NORM, DOWN, FINAL_NORM, HEAD]);
        let layers: Vec<_> = llama.layers().iter().map(|layer| names(layer)).collect();
        assert_eq!(layers, [&[TABLE][..], &[QUERY, INPUT_NORM], &[DOWN], &[HEAD, FINAL_NORM]]);
    }
}
