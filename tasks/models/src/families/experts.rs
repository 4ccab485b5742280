//! What the families with a mixture of experts have in common.
//!
//! A block keeps its experts' matrices in two tensors, as version 5 of `transformers` does in memory. A
//! published file has three for each expert.

use burn::tensor::TensorData;
use manynode_base::settings::{Section, Settings, check};
use manynode_base::{Error, Result, require, settings};
use manynode_train::layers::Experts;
use manynode_train::weights::Weights;
use serde_json::Value as Json;

use crate::config_file::ConfigFile;
use crate::decoder::{Block, Form, Layer, Role, Routing};

const ROUTER: &str = "mlp.gate";
const GATE_AND_UP: &str = "mlp.experts.gate_up_proj";
const DOWN: &str = "mlp.experts.down_proj";

settings! {
    #[open]
    /// The settings that every mixture has.
    #[derive(Debug)]
    pub(super) struct Mixture {
        /// The experts in a block.
        experts: usize = 8;
        /// Those that each token goes through.
        active_experts: usize = 2;
        /// The factor on the balancing loss.
        balance_loss: f64 = 0.0, check check::non_negative;
    }
}

impl Mixture {
    /// Its keys lie beside those of the family.
    pub(super) fn read(self, section: &mut Section, _: &str) -> Self {
        self.read_settings(section)
    }

    /// Puts experts with MLPs of `expert_width` in the place of the block's MLP.
    pub(super) fn replace_mlp(
        &self,
        block: &mut Block,
        width: usize,
        expert_width: usize,
        renormalises: bool,
    ) -> Result<()> {
        self.check_settings("model")?;
        let Self { experts, active_experts: active, balance_loss } = *self;
        let allowed = format!("from 1 to {}", Experts::MOST);
        require((1..=Experts::MOST).contains(&experts), "model.experts", allowed, experts)?;
        let most = experts.min(Experts::MOST_ACTIVE);
        require(
            (1..=most).contains(&active),
            "model.active_experts",
            format!("from 1 to {most}"),
            active,
        )?;
        let layers = [
            Layer::new(Role::Router, Form::Projection, ROUTER, width, experts),
            Layer::new(
                Role::MlpInput,
                Form::Experts(experts),
                GATE_AND_UP,
                width,
                2 * expert_width,
            ),
            Layer::new(Role::MlpOutput, Form::Experts(experts), DOWN, expert_width, width),
        ];
        block.replace(&[Role::MlpInput, Role::MlpOutput], layers);
        block.routing = Some(Routing { active, renormalises, balance_loss });
        Ok(())
    }

    pub(super) fn read_config(
        config: &mut ConfigFile,
        usual_experts: usize,
        usual_active: usize,
    ) -> Result<()> {
        config.take(
            "model.experts",
            config.either("num_local_experts", "num_experts"),
            Some(usual_experts),
        )?;
        config.take("model.active_experts", "num_experts_per_tok", Some(usual_active))?;
        // Only with this does `transformers` add the balancing loss.
        if config.read("output_router_logits", Some(false))? {
            config.suggest("model.balance_loss", config.read("router_aux_loss_coef", Some(0.001))?);
        }
        Ok(())
    }

    /// `experts_key` is the family's name for the number of experts.
    pub(super) fn write_config(&self, experts_key: &str, config: &mut Json) {
        config[experts_key] = self.experts.into();
        config["num_experts_per_tok"] = self.active_experts.into();
        // So its loss is that of our evaluation.
        config["output_router_logits"] = false.into();
        if self.balance_loss > 0.0 {
            config["router_aux_loss_coef"] = self.balance_loss.into();
        }
    }
}

/// What a family's files call the tensors of a mixture.
pub(super) struct ExpertFiles {
    /// The path of the mixture in a block, which is `mlp` in ours.
    pub(super) mixture: &'static str,
    pub(super) gate: &'static str,
    pub(super) up: &'static str,
    pub(super) down: &'static str,
}

impl ExpertFiles {
    /// Each of our two tensors, with the matrices that it holds of each expert.
    fn stacks(&self) -> [(&'static str, Vec<&'static str>); 2] {
        [(GATE_AND_UP, vec![self.gate, self.up]), (DOWN, vec![self.down])]
    }
}

/// The start of the names in each block that has a router, which ends with a dot.
fn blocks_with_experts(weights: &Weights) -> Vec<String> {
    let router = format!("{ROUTER}.weight");
    weights.tensors.keys().filter_map(|name| Some(name.strip_suffix(&router)?.to_owned())).collect()
}

fn name_of(block: &str, expert: usize, matrix: &str) -> String {
    format!("{block}mlp.experts.{expert}.{matrix}.weight")
}

/// Gathers the matrices of a published file. One that has our form already stays as it is.
pub(super) fn stack(weights: &mut Weights, files: &ExpertFiles) -> Result<()> {
    weights.rename(|name| name.replace(&format!(".{}.", files.mixture), ".mlp."));
    for block in blocks_with_experts(weights) {
        for (path, matrices) in files.stacks() {
            let Some(first) = weights.tensors.get(&name_of(&block, 0, matrices[0])) else {
                continue;
            };
            let dtype = first.dtype();
            let shape = first.shape().clone();
            let has = |expert: &usize| {
                weights.tensors.contains_key(&name_of(&block, *expert, matrices[0]))
            };
            let experts = (0..).take_while(has).count();
            let mut bytes = Vec::with_capacity(experts * matrices.len() * first.as_bytes().len());
            for index in 0..experts * matrices.len() {
                let name =
                    name_of(&block, index / matrices.len(), matrices[index % matrices.len()]);
                let is_like_first =
                    |it: &TensorData| it.rank() == 2 && *it.shape() == shape && it.dtype() == dtype;
                let Some(matrix) = weights.tensors.remove(&name).filter(is_like_first) else {
                    let problem = format!(
                        "lacks `{name}`, or has it in another form than that of the first expert"
                    );
                    return Err(Error::input(weights.origin(), problem));
                };
                bytes.extend_from_slice(matrix.as_bytes());
            }
            let dims = [experts, matrices.len() * shape[0], shape[1]];
            weights
                .tensors
                .insert(format!("{block}{path}"), TensorData::from_bytes_vec(bytes, dims, dtype));
        }
    }
    Ok(())
}

/// Undoes [`stack`].
pub(super) fn unstack(weights: &mut Weights, files: &ExpertFiles) {
    for block in blocks_with_experts(weights) {
        for (path, matrices) in files.stacks() {
            let Some(stack) = weights.tensors.remove(&format!("{block}{path}")) else { continue };
            let &[_, rows, columns] = stack.shape().as_slice() else { continue };
            let dims = [rows / matrices.len(), columns];
            let parts = stack.as_bytes().chunks((dims[0] * columns * stack.dtype().size()).max(1));
            for (index, bytes) in parts.enumerate() {
                let name =
                    name_of(&block, index / matrices.len(), matrices[index % matrices.len()]);
                weights
                    .tensors
                    .insert(name, TensorData::from_bytes_vec(bytes.to_vec(), dims, stack.dtype()));
            }
        }
    }
    weights.rename(|name| name.replace(".mlp.", &format!(".{}.", files.mixture)));
}
