//! Multiple choice: a model picks the text that it finds likeliest after the query.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::{Device, Int, Tensor, TensorData};
use manynode_base::{Error, Result};
use manynode_data::{Choice, Question, Questions};
use manynode_train::device::{binding_limit, is_cpu};
use rayon::prelude::*;
use serde::Serialize;

use super::Decoder;

/// The tokens in a pass, unless one sequence has more. On the CPU, each thread takes a pass of its own.
const TOKENS_ON_CPU: usize = 512;
const TOKENS_ON_GPU: usize = 4096;

/// How well a model has answered questions of multiple choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ChoiceScores {
    /// Their number.
    pub questions: usize,
    /// The share in which the right choice has the highest log-likelihood.
    pub accuracy: f64,
    /// The same with each log-likelihood divided by the characters of its choice.
    pub accuracy_norm: f64,
    /// The mean cross-entropy over the tokens of all right choices.
    pub gold_loss: f64,
}

impl ChoiceScores {
    /// Its figures under their names in `metrics.csv`.
    pub fn figures(&self) -> [(&'static str, f64); 3] {
        [
            ("choices_accuracy", self.accuracy),
            ("choices_accuracy_norm", self.accuracy_norm),
            ("choices_gold_loss", self.gold_loss),
        ]
    }
}

/// What the model is given once, for all choices that differ only in their last token.
struct Sequence<'a> {
    inputs: &'a [u32],
    /// Each with its place among the choices of all questions.
    choices: Vec<(usize, &'a Choice)>,
}

/// Scores `questions`, which must have been read for this model's tokens and context.
pub fn score_choices(model: &Decoder, questions: &Questions) -> Result<ChoiceScores> {
    let choices = Vec::from_iter(questions.all.iter().flat_map(|question| &question.choices));
    let mut all_losses = losses(&model.valid(), &choices)?.into_iter();
    let mut right = 0.0;
    let mut right_by_character = 0.0;
    let mut gold_loss = 0.0;
    let mut gold_tokens = 0;
    for &Question { ref choices, gold } in &questions.all {
        let losses = Vec::from_iter(all_losses.by_ref().take(choices.len()));
        let by_character = losses.iter().zip(choices).map(|(loss, it)| loss / it.characters as f64);
        right += mark(&losses, gold);
        right_by_character += mark(&Vec::from_iter(by_character), gold);
        gold_loss += losses[gold];
        gold_tokens += choices[gold].own_tokens;
    }
    let count = questions.all.len();
    Ok(ChoiceScores {
        questions: count,
        accuracy: right / count as f64,
        accuracy_norm: right_by_character / count as f64,
        gold_loss: gold_loss / gold_tokens as f64,
    })
}

/// 1 if the first of the lowest losses is at `gold`, and else 0. A model that gives NaN has chosen nothing.
fn mark(losses: &[f64], gold: usize) -> f64 {
    if losses.iter().any(|loss| loss.is_nan()) {
        return f64::NAN;
    }
    let chosen = (0..losses.len()).min_by(|&a, &b| losses[a].total_cmp(&losses[b]));
    f64::from(u8::from(chosen == Some(gold)))
}

/// The negative log-likelihood of each choice's own tokens.
fn losses(model: &Decoder, choices: &[&Choice]) -> Result<Vec<f64>> {
    let device = model.devices().remove(0);
    let sequences = longest_first(choices);
    let batches = batches(&sequences, tokens_in_pass(model, &device));
    let score = |batch: &&[Sequence]| losses_of_tokens(model, batch, &device);
    let of_batches: Vec<_> = if is_cpu(&device) {
        batches.par_iter().with_max_len(1).map(score).collect()
    } else {
        batches.iter().map(score).collect()
    };

    let mut losses = vec![0.0; choices.len()];
    for (batch, of_tokens) in batches.iter().zip(of_batches) {
        let of_tokens: Vec<f32> = of_tokens.try_into_vec_as().map_err(Error::device)?;
        let mut of_tokens = of_tokens.into_iter().map(f64::from);
        for &(place, choice) in batch.iter().flat_map(|sequence| &sequence.choices) {
            losses[place] = of_tokens.by_ref().take(choice.own_tokens).sum();
        }
    }
    Ok(losses)
}

/// In this order, neighbours need little padding.
fn longest_first<'a>(choices: &[&'a Choice]) -> Vec<Sequence<'a>> {
    let mut by_inputs = BTreeMap::<_, Vec<_>>::new();
    for (place, &choice) in choices.iter().enumerate() {
        let inputs = &choice.tokens[..choice.tokens.len() - 1];
        by_inputs.entry((inputs.len(), inputs)).or_default().push((place, choice));
    }
    by_inputs.into_iter().rev().map(|((_, inputs), choices)| Sequence { inputs, choices }).collect()
}

fn tokens_in_pass(model: &Decoder, device: &Device) -> usize {
    if is_cpu(device) {
        return TOKENS_ON_CPU;
    }
    let widest = model.design.sizes.pass_memory.largest / model.design.architecture.context;
    TOKENS_ON_GPU.min(binding_limit(device) / size_of::<f32>() / widest)
}

fn batches<'a>(mut sequences: &'a [Sequence<'a>], tokens: usize) -> Vec<&'a [Sequence<'a>]> {
    let mut batches = Vec::new();
    while let Some(longest) = sequences.first() {
        let count = (tokens / longest.inputs.len()).clamp(1, sequences.len());
        let (batch, rest) = sequences.split_at(count);
        batches.push(batch);
        sequences = rest;
    }
    batches
}

/// The cross-entropy of the own tokens of all choices in `batch`, in their order.
fn losses_of_tokens(model: &Decoder, batch: &[Sequence], device: &Device) -> Tensor<1> {
    let length = batch[0].inputs.len();
    let mut inputs = Vec::new();
    let mut rows = Vec::new();
    let mut targets = Vec::new();
    for sequence in batch {
        let start = inputs.len();
        inputs.extend_from_slice(sequence.inputs);
        for (_, Choice { tokens, own_tokens, .. }) in &sequence.choices {
            rows.extend((inputs.len() - own_tokens..inputs.len()).map(|row| row as u32));
            targets.extend_from_slice(&tokens[tokens.len() - own_tokens..]);
        }
        // No token attends to what follows it, so any will do as padding.
        inputs.resize(start + length, 0);
    }
    let count = rows.len();
    model.losses_at(
        Tensor::<2, Int>::from_data(TensorData::new(inputs, [batch.len(), length]), device),
        Tensor::<1, Int>::from_data(TensorData::new(rows, [count]), device),
        Tensor::<1, Int>::from_data(TensorData::new(targets, [count]), device),
    )
}
