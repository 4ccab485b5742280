//! Random data with a pattern to learn, for measuring speed. It is the same for every seed.

use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::{Key, Result, host_memory, require};
use rayon::prelude::*;

use crate::loaded::Loaded;
use crate::rules::held_out;
use crate::schema::Schema;
use crate::sets::stream::Tokens;
use crate::sets::table::{RawTable, Scaling, Table};
use crate::sets::windows::{Content, Windows};

/// The most values that a pool may hold.
const LIMIT: usize = 1 << 30;

/// The number of examples to make so that `examples` remain for training, each of `width` values.
fn pool_size(examples: usize, width: usize, validation: f64) -> Result<usize> {
    held_out(validation, examples)?;
    let total = (examples as f64 / (1.0 - validation)).ceil() as usize;
    let fits = examples > 0 && total.saturating_mul(width) <= LIMIT;
    require(
        fits,
        "data",
        format!("a pool of 1 to {LIMIT} values"),
        format!("{total} examples of {width}"),
    )?;
    // Classes are kept twice, and the list of tokens grows by doubling.
    let bytes = (total * (width + 1)) as u64 * 2 * size_of::<f32>() as u64;
    host_memory::require_for_run(bytes, None, "use fewer `nodes`, or smaller batches or examples")?;
    Ok(total)
}

/// `examples` training rows: uniform noise around a random centre for each class.
pub fn synthetic_classes(
    examples: usize,
    features: usize,
    classes: usize,
    validation: f64,
    device: &Device,
) -> Result<Loaded<Table>> {
    require(features > 0, "data.features", "1 or more", features)?;
    require((2..=1 << 24).contains(&classes), "data.classes", "from 2 to 16777216", classes)?;
    let key = Key::new(0).with("synthetic");
    let total = pool_size(examples, features, validation)?;
    let rows = |range: std::ops::Range<usize>| {
        let class = |row: usize| key.with("class").at(row as u64).bits() % classes as u64;
        let spread = 6.0 / (features as f64).sqrt();
        let mut inputs = vec![0.0; range.len() * features];
        inputs.par_chunks_mut(features).zip(range.clone()).for_each(|(values, row)| {
            let centre = key.with("centre").at(class(row));
            let noise = key.with("noise").at(row as u64);
            for (at, value) in (0..).zip(values) {
                let [centre, noise] = [centre, noise].map(|key| 2.0 * key.at(at).uniform() - 1.0);
                *value = (spread * centre + 3f64.sqrt() * noise) as f32;
            }
        });
        let classes = range.clone().map(|row| class(row) as i32).collect();
        RawTable { rows: range.len(), inputs, classes, ..RawTable::default() }
    };
    let schema = Schema { inputs: features, outputs: classes, ..Schema::default() };
    rows(0..examples).load(
        (total > examples).then(|| rows(examples..total)),
        schema,
        Scaling::None,
        device,
    )
}

/// `examples` training sequences in which a token is followed half the time by its own fixed
/// successor, and otherwise by any token.
pub fn synthetic_tokens(
    examples: usize,
    vocab: usize,
    context: usize,
    validation: f64,
    device: &Device,
) -> Result<Loaded<Windows>> {
    require((2..=1 << 24).contains(&vocab), "data.vocab", "from 2 to 16777216", vocab)?;
    let key = Key::new(0).with("synthetic");
    let total = pool_size(examples, context, validation)?;
    let successors = key.with("successor");
    let draws = key.with("draw");
    let sequence = |start: usize, windows: usize| {
        let next = |token: &mut u32, at: usize| {
            let draw = draws.at((start * context + at) as u64);
            let source =
                if draw.uniform() < 0.5 { successors.at((*token).into()) } else { draw.at(0) };
            *token = (source.bits() % vocab as u64) as u32;
            Some(*token)
        };
        let tokens = Arc::new(Tokens::Memory((0..=windows * context).scan(0, next).collect()));
        Content::Run((tokens, 0..windows * context + 1))
    };
    let validation = (total > examples).then(|| sequence(examples + 1, total - examples));
    let schema = Schema { outputs: vocab, ..Schema::default() };
    Windows::load(sequence(0, examples), validation, context, schema, device)
}
