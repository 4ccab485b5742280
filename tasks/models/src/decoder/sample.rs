use burn::module::Module;
use burn::tensor::{Int, Tensor, TensorData};
use manynode_base::{Error, Key, Result, require};
use manynode_train::Pass;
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
    /// The seed of the draws.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: None, seed: 0 }
    }
}

impl Decoder {
    /// Draws `count` tokens that follow `prompt`.
    pub fn sample(&self, prompt: &[u32], count: usize, sampling: &Sampling) -> Result<Vec<u32>> {
        let Sampling { temperature, top_k, seed } = *sampling;
        let architecture = &self.design.architecture;
        let vocab = architecture.tokens().inputs;
        require(
            temperature.is_finite() && temperature >= 0.0,
            "temperature",
            "0 or more",
            temperature,
        )?;
        require(top_k != Some(0), "top-k", "1 or more", 0)?;
        require(!prompt.is_empty(), "prompt", "at least one token", "empty")?;
        for token in prompt {
            require((*token as usize) < vocab, "prompt", format!("tokens below {vocab}"), token)?;
        }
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
            let logits: Vec<f32> = logits.try_into_vec_as().map_err(Error::device)?;
            tokens.push(draw(&logits, sampling, Key::new(seed).with("sample").at(index as u64)));
        }
        Ok(tokens.split_off(prompt.len()))
    }
}

/// The Gumbel-max trick: the largest of the logits plus noise is a draw from their softmax.
fn draw(logits: &[f32], sampling: &Sampling, key: Key) -> u32 {
    let mut tokens: Vec<_> = (0..logits.len()).collect();
    tokens.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    tokens.truncate(sampling.top_k.unwrap_or(usize::MAX));
    let noisy = |token: usize| {
        let gumbel = -(-key.at(token as u64).uniform().max(f64::MIN_POSITIVE).ln()).ln();
        f64::from(logits[token]) + sampling.temperature * gumbel
    };
    tokens.into_iter().max_by(|&a, &b| noisy(a).total_cmp(&noisy(b))).unwrap_or(0) as u32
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
    fn draws_follow_the_softmax_at_the_temperature_within_the_top_k() {
        let cases = [
            (1.0, None, [0.1, 0.4, 0.5]),
            (0.5, None, [1.0 / 42.0, 16.0 / 42.0, 25.0 / 42.0]),
            (1.0, Some(2), [0.0, 4.0 / 9.0, 5.0 / 9.0]),
            (0.0, None, [0.0, 0.0, 1.0]),
        ];
        for (temperature, top_k, expected) in cases {
            let shares = shares(&Sampling { temperature, top_k, seed: 0 });
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.012), "{shares:?}");
        }
    }
}
