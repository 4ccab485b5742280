//! What a family tells the decoder: its layers, and the few choices that no tensor shows.

use manynode_base::{Error, Result};
use manynode_train::layers::{Heads, Rotary};

use super::Lora;
use crate::Activation;

/// A decoder as a value, from which it is built, planned, imported and exported.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// The length of the sequences that it trains on.
    pub context: usize,
    /// The most tokens that it looks back on when it writes.
    pub max_context: usize,
    /// The heads of queries, and those of keys and values.
    pub heads: Heads,
    /// The width of each of those.
    pub head_width: usize,
    /// The factor on the scores of attention, if it is not `1/√head_width`.
    pub attention_scale: Option<f64>,
    /// The factor on the embeddings of tokens, if there is one.
    pub embedding_scale: Option<f64>,
    /// The function between the two products of an MLP.
    pub hidden: Hidden,
    /// What a norm adds to the variance, or to the mean square.
    pub norm_eps: f64,
    /// The probability of dropout on the embeddings and on what each half of a block adds.
    pub dropout: f64,
    /// If it is set, the layers are frozen and only adapters are trained.
    pub lora: Option<Lora>,
    /// The layers before the blocks. Tensors lie in a row in the order in which they are listed.
    pub before: Vec<Layer>,
    /// The path of the list of blocks.
    pub blocks_path: &'static str,
    /// The same in a published model.
    pub published_blocks_path: &'static str,
    /// The blocks, from the first to the last.
    pub blocks: Vec<Block>,
    /// The layers after them.
    pub after: Vec<Layer>,
}

/// Attention and then an MLP, each of which adds to the residual stream.
#[derive(Clone, Debug)]
pub struct Block {
    /// Their paths are within the block.
    pub layers: Vec<Layer>,
    /// The rotary positions of its queries and keys, if they have any.
    pub rotary: Option<Rotary>,
    /// The tokens that each token sees, itself among them, if those are not all before it.
    pub window: Option<usize>,
    /// If its MLP is a mixture of experts, how a token chooses among them.
    pub routing: Option<Routing>,
}

/// How a token chooses its experts.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The experts that each token goes through.
    pub active: usize,
    /// Whether the weights of those are scaled to add up to 1.
    pub renormalises: bool,
    /// The factor on the balancing loss of the Switch Transformer, which training adds to its own. It is
    /// that of the first block with experts.
    pub balance_loss: f64,
}

/// The function between the two products of an MLP.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Hidden {
    /// A function of each value.
    Plain(Activation),
    /// The SiLU of the first half of the values, times the second half.
    Swiglu,
    /// The same with the GELU that is approximated by `tanh`.
    Geglu,
}

/// What the decoder uses a layer for. The results of linear layers with the same role stand side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The embedding of tokens.
    Tokens,
    /// Learned positions.
    Positions,
    /// The norm before attention.
    AttentionNorm,
    /// Makes queries, keys and values, in that order.
    AttentionInput,
    /// The norm of queries: of each head if it has a head's width, and otherwise of all together.
    QueryNorm,
    /// The same for keys.
    KeyNorm,
    /// Makes what attention adds to the stream.
    AttentionOutput,
    /// The norm of that, before it is added.
    AttentionOutputNorm,
    /// The norm before the MLP.
    MlpNorm,
    /// Scores the experts of a mixture.
    Router,
    /// The first product of the MLP.
    MlpInput,
    /// Makes what the MLP adds to the stream.
    MlpOutput,
    /// The norm of that, before it is added.
    MlpOutputNorm,
    /// The norm after the last block.
    FinalNorm,
    /// The output layer. Without one, the embedding of tokens is that too.
    Head,
}

/// Which tensors a layer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// A row of `outputs` values for each of `inputs` entries.
    Table,
    /// A matrix of `[outputs, inputs]`, as in PyTorch.
    Projection,
    /// A matrix of `[inputs, outputs]`, as in Burn's `Linear`.
    Linear,
    /// A matrix of `[outputs, inputs]` for each of this many experts, in one tensor that the path names.
    Experts(usize),
    /// The gains of RMSNorm.
    RmsNorm,
    /// By how much the gains of RMSNorm exceed 1.
    OffsetRmsNorm,
    /// The gains of LayerNorm.
    LayerNorm,
}

/// One module with tensors.
#[derive(Clone, Debug)]
pub struct Layer {
    /// What it is used for.
    pub role: Role,
    /// Which tensors it has.
    pub form: Form,
    /// The start of its tensors' names.
    pub path: &'static str,
    /// The same in a published model, and so the name by which LoRA knows it.
    pub published_path: &'static str,
    /// The values that it takes.
    pub inputs: usize,
    /// The values that it gives.
    pub outputs: usize,
    /// Whether it has a bias, which starts as zeros.
    pub has_bias: bool,
    /// The purpose in the key from which its matrix is drawn.
    pub purpose: &'static str,
    /// The deviation of the normal distribution that its matrix is drawn from.
    pub deviation: f64,
}

impl Layer {
    /// A layer without a bias, with a deviation of 0.02, and with one name for all purposes.
    pub fn new(role: Role, form: Form, path: &'static str, inputs: usize, outputs: usize) -> Self {
        Self {
            role,
            form,
            path,
            published_path: path,
            inputs,
            outputs,
            has_bias: false,
            purpose: path,
            deviation: 0.02,
        }
    }

    /// An RMSNorm of this many values.
    pub fn rms_norm(role: Role, path: &'static str, width: usize) -> Self {
        Self::new(role, Form::RmsNorm, path, width, width)
    }

    /// Whether it multiplies every token by one matrix, and so can have an adapter in a block.
    pub fn is_linear(&self) -> bool {
        matches!(self.form, Form::Projection | Form::Linear) && self.role != Role::Router
    }
}

impl Block {
    /// Its layers with this role.
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(move |layer| layer.role == role)
    }

    /// Puts `layers` where its first layer with one of these roles is, and removes all that have them.
    pub fn replace(&mut self, roles: &[Role], layers: impl IntoIterator<Item = Layer>) {
        let first = self.layers.iter().take_while(|it| !roles.contains(&it.role)).count();
        self.layers.retain(|layer| !roles.contains(&layer.role));
        self.layers.splice(first..first, layers);
    }
}

/// A layer with its place in the whole model.
pub(crate) struct Placed<'a> {
    pub(crate) layer: &'a Layer,
    pub(crate) block: Option<usize>,
    pub(crate) path: String,
    pub(crate) published_path: String,
}

impl Architecture {
    /// Every layer, in order.
    pub(crate) fn layers(&self) -> impl Iterator<Item = Placed<'_>> {
        let place = move |block: Option<usize>| {
            let within = move |blocks: &str, path: &str| match block {
                Some(index) => format!("{blocks}.{index}.{path}"),
                None => path.to_owned(),
            };
            move |layer| Placed {
                layer,
                block,
                path: within(self.blocks_path, layer.path),
                published_path: within(self.published_blocks_path, layer.published_path),
            }
        };
        let blocks = self.blocks.iter().enumerate();
        let in_blocks =
            blocks.flat_map(move |(index, it)| it.layers.iter().map(place(Some(index))));
        let before = self.before.iter().map(place(None));
        before.chain(in_blocks).chain(self.after.iter().map(place(None)))
    }

    /// The linear layers of all blocks, which are those that can have adapters.
    pub(crate) fn linear_layers(&self) -> impl Iterator<Item = &Layer> {
        self.blocks.iter().flat_map(|block| &block.layers).filter(|layer| layer.is_linear())
    }

    /// The embedding of tokens, whose sizes are the vocabulary and the width of the residual stream.
    pub(crate) fn tokens(&self) -> &Layer {
        &self.before[0]
    }

    /// That of its first block with experts.
    pub(super) fn routing(&self) -> Option<Routing> {
        self.blocks.iter().find_map(|block| block.routing)
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_whole = |block: &Block| {
            let needed =
                [Role::AttentionInput, Role::AttentionOutput, Role::MlpInput, Role::MlpOutput];
            let mut roles = needed.into_iter().chain(block.routing.map(|_| Role::Router));
            roles.all(|role| block.with_role(role).next().is_some())
        };
        let starts_with_tokens = self.before.first().is_some_and(|it| it.role == Role::Tokens);
        if !starts_with_tokens || self.blocks.is_empty() || !self.blocks.iter().all(is_whole) {
            let problem =
                "a decoder needs its tokens first, and then blocks with attention and an MLP";
            return Err(Error::Contract(problem.into()));
        }
        crate::check_size("data.vocab", self.tokens().inputs)?;
        self.lora.iter().try_for_each(|lora| lora.check(self))
    }
}
