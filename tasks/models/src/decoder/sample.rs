use std::collections::BTreeSet;

use burn::module::Module;
use burn::tensor::{Int, Tensor, TensorData};
use manynode_base::{Error, Key, Result, require};
use manynode_train::Pass;
use manynode_train::device::is_cpu;
use manynode_train::layers::KeyValueCache;

use super::Decoder;

/// How the next token is drawn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. With 0 the likeliest token is always taken.
    pub temperature: f64,
    /// Draws only from this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Then only from the likeliest of those that together have this much of their probability.
    pub top_p: Option<f64>,
    /// Above 1, it makes the tokens of the prompt and those written so far less likely, as in `transformers`.
    pub repetition_penalty: f64,
    /// Writing stops after any of these.
    pub end_tokens: Vec<u32>,
    /// The seed of the draws.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: None,
            top_p: None,
            repetition_penalty: 1.0,
            end_tokens: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, repetition_penalty: penalty, .. } = *self;
        let top_p = top_p.unwrap_or(1.0);
        require(
            (0.0..f64::INFINITY).contains(&temperature),
            "temperature",
            "0 or more",
            temperature,
        )?;
        require(top_k != Some(0), "top-k", "1 or more", 0)?;
        require((0.0..=1.0).contains(&top_p), "top-p", "from 0 to 1", top_p)?;
        require(penalty.is_finite() && penalty > 0.0, "repetition-penalty", "above 0", penalty)
    }
}

impl Decoder {
    /// Draws the tokens that follow `prompt`, until there are `count` or the last is an end token.
    pub fn sample(&self, prompt: &[u32], count: usize, sampling: &Sampling) -> Result<Vec<u32>> {
        sampling.check()?;
        let vocab = self.design.architecture.tokens().inputs;
        require(!prompt.is_empty(), "prompt", "at least one token", "empty")?;
        for token in prompt {
            require((*token as usize) < vocab, "prompt", format!("tokens below {vocab}"), token)?;
        }
        let write = || self.write(prompt, count, sampling);
        // A thread of the pool shares a product with the others far faster than one from outside.
        if self.devices().iter().all(is_cpu) { rayon::scope(|_| write()) } else { write() }
    }

    fn write(&self, prompt: &[u32], count: usize, sampling: &Sampling) -> Result<Vec<u32>> {
        let architecture = &self.design.architecture;
        let model = self.valid();
        let pass = Pass::inference();
        let device = model.devices().remove(0);
        let mut tokens = prompt.to_vec();
        let mut caches = vec![KeyValueCache::default(); architecture.blocks.len()];
        for index in 0..count {
            // Once the window moves, every token has a new position and other tokens before it.
            let first = tokens.len().saturating_sub(architecture.max_context);
            if first > 0 {
                caches.fill(KeyValueCache::default());
            }
            let unseen = &tokens[first + caches[0].tokens()..];
            let input = TensorData::new(unseen.to_vec(), [1, unseen.len()]);
            let features =
                model.features_after(Tensor::<2, Int>::from_data(input, &device), &mut caches);
            let logits = model.logits(features.narrow(1, unseen.len() - 1, 1), &pass);
            let mut logits: Vec<f32> = logits.try_into_vec_as().map_err(Error::device)?;
            penalise(&mut logits, &tokens, sampling.repetition_penalty as f32);
            let key = Key::new(sampling.seed).with("sample").at(index as u64);
            let token = draw(&logits, sampling, key);
            tokens.push(token);
            if sampling.end_tokens.contains(&token) {
                break;
            }
        }
        Ok(tokens.split_off(prompt.len()))
    }
}

/// Lowers the logit of each token that has been `seen`, however often.
fn penalise(logits: &mut [f32], seen: &[u32], penalty: f32) {
    for &token in BTreeSet::from_iter(seen) {
        let logit = &mut logits[token as usize];
        *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
    }
}

/// The tokens that may be drawn. Only as many are sorted as must be.
fn candidates(logits: &[f32], sampling: &Sampling) -> Vec<usize> {
    let likelier_first = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    if sampling.temperature == 0.0 {
        return Vec::from_iter((0..logits.len()).min_by(likelier_first));
    }
    let mut tokens = Vec::from_iter(0..logits.len());
    if let Some(top_k) = sampling.top_k.filter(|&it| it < tokens.len()) {
        tokens.select_nth_unstable_by(top_k, likelier_first);
        tokens.truncate(top_k);
    }
    let Some(top_p) = sampling.top_p else { return tokens };
    let largest = tokens.iter().map(|&token| logits[token]).fold(f32::MIN, f32::max);
    let weight = |token: usize| (f64::from(logits[token] - largest) / sampling.temperature).exp();
    let weights = Vec::from_iter(tokens.iter().map(|&token| weight(token)));
    let total: f64 = weights.iter().sum();
    if !total.is_finite() {
        return tokens;
    }
    // Those below this have less than `1 - top_p` together.
    let least = (1.0 - top_p) * total / tokens.len() as f64 / 2.0;
    let mut weights = weights.into_iter();
    tokens.retain(|_| weights.next().is_some_and(|weight| weight >= least));
    tokens.sort_unstable_by(likelier_first);
    let mut sum = 0.0;
    let last = tokens.iter().position(|&token| {
        sum += weight(token);
        sum >= top_p * total
    });
    tokens.truncate(last.map_or(usize::MAX, |last| last + 1));
    tokens
}

/// The Gumbel-max trick: the largest of the logits plus noise is a draw from their softmax.
fn draw(logits: &[f32], sampling: &Sampling, key: Key) -> u32 {
    let gumbel = |uniform: f64| -(-uniform.max(f64::MIN_POSITIVE).ln()).ln();
    // Most tokens are too far behind for any but a rare noise, and need no logarithms.
    let rare = 0.99;
    let most_usual_noise = sampling.temperature * gumbel(rare);
    let candidates = candidates(logits, sampling);
    let (mut drawn, mut highest) = (candidates.first().copied().unwrap_or(0), f64::NEG_INFINITY);
    for token in candidates {
        let logit = f64::from(logits[token]);
        let uniform = key.at(token as u64).uniform();
        if uniform >= rare || logit + most_usual_noise > highest {
            let noisy = logit + sampling.temperature * gumbel(uniform);
            if noisy > highest {
                (drawn, highest) = (token, noisy);
            }
        }
    }
    drawn as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(sampling: &Sampling) -> [f64; 3] {
        let logits = [1.0f32, 4.0, 5.0].map(f32::ln);
        let mut shares = [0.0; 3];
        (0..20_000).for_each(|at| shares[draw(&logits, sampling, Key::new(at)) as usize] += 5e-5);
        shares
    }

    #[test]
    fn an_infinite_logit_is_always_drawn() {
        let sampling = Sampling { top_p: Some(0.9), ..Sampling::default() };
        assert_eq!(draw(&[1.0, 4.0, f32::INFINITY, 2.0], &sampling, Key::new(0)), 2);
    }

    #[test]
    fn draws_follow_the_softmax_at_the_temperature_within_the_top_k_and_top_p() {
        let cases = [
            (1.0, None, None, [0.1, 0.4, 0.5]),
            (0.5, None, None, [1.0 / 42.0, 16.0 / 42.0, 25.0 / 42.0]),
            (1.0, Some(2), None, [0.0, 4.0 / 9.0, 5.0 / 9.0]),
            (0.0, None, Some(0.9), [0.0, 0.0, 1.0]),
            (1.0, None, Some(0.91), [0.1, 0.4, 0.5]),
            (1.0, None, Some(0.55), [0.0, 4.0 / 9.0, 5.0 / 9.0]),
            (1.0, None, Some(0.0), [0.0, 0.0, 1.0]),
            // The temperature and the top-k come first, and each lifts the likeliest above 0.55.
            (0.5, None, Some(0.55), [0.0, 0.0, 1.0]),
            (1.0, Some(2), Some(0.55), [0.0, 0.0, 1.0]),
        ];
        for (temperature, top_k, top_p, expected) in cases {
            let shares = shares(&Sampling { temperature, top_k, top_p, ..Sampling::default() });
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.012), "{shares:?}");
        }
    }
}
