//! Remembers the tokens of words, for tokenizers in which no token spans the end of a word.
//!
//! Most of such a tokenizer's time goes into splitting a text, and most words of a text have come before.

use std::collections::{HashMap, HashSet};
use std::sync::{PoisonError, RwLock};

use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    AddedToken, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer,
};

use crate::Problem;

/// The frequent words come early. So many take about 25 MB.
const MOST_WORDS: usize = 200_000;
const LONGEST_WORD: usize = 32;
/// The pattern of Llama 3, OLMo 2 and SmolLM3, and that of Qwen.
const PATTERNS: [&str; 2] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// No word is ever removed.
#[derive(Default)]
pub(super) struct KnownWords(RwLock<HashMap<Box<str>, Box<[u32]>>>);

impl KnownWords {
    /// `None` unless the tokens of every text are sure to be those of its [`words`], each by itself.
    pub(super) fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let stays_in_word = |token: &AddedToken| {
            !token.rstrip && !token.single_word && words(&token.content).count() <= 1
        };
        let fits = tokenizer.get_normalizer().is_none_or(normalises_each_word)
            && tokenizer.get_pre_tokenizer().is_some_and(splits_after_words)
            && tokenizer.get_added_tokens_decoder().values().all(stays_in_word);
        fits.then(Self::default)
    }

    /// The tokens of `text`. Only its new words are given to `encode`, while other threads can go on.
    pub(super) fn encode(
        &self,
        text: &str,
        encode: impl Fn(&str) -> Result<Vec<u32>, Problem>,
    ) -> Result<Vec<u32>, Problem> {
        let read = || self.0.read().unwrap_or_else(PoisonError::into_inner);
        let known = read();
        let unknown: HashSet<_> = words(text).filter(|word| !known.contains_key(*word)).collect();
        drop(known);
        let with_tokens = |word| Ok((word, encode(word)?.into_boxed_slice()));
        let new: HashMap<_, _> =
            unknown.into_iter().map(with_tokens).collect::<Result<_, Problem>>()?;

        let known = read();
        let tokens_of = |word: &str| known.get(word).unwrap_or_else(|| &new[word]);
        let tokens = words(text).flat_map(tokens_of).copied().collect();
        let room = MOST_WORDS.saturating_sub(known.len());
        drop(known);
        if room > 0 && !new.is_empty() {
            let short = new.into_iter().filter(|(word, _)| word.len() <= LONGEST_WORD);
            let mut known = self.0.write().unwrap_or_else(PoisonError::into_inner);
            known.extend(short.take(room).map(|(word, tokens)| (word.into(), tokens)));
        }
        Ok(tokens)
    }
}

/// Cuts before each space that follows other than white space, and before each line feed that follows an ASCII
/// letter or digit.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut characters = text.char_indices();
        let (_, mut last) = characters.next()?;
        let next_word = characters.find(|&(_, next)| {
            let last = std::mem::replace(&mut last, next);
            next == ' ' && !last.is_whitespace() || next == '\n' && last.is_ascii_alphanumeric()
        });
        let (word, rest) = text.split_at(next_word.map_or(text.len(), |(at, _)| at));
        text = rest;
        Some(word)
    })
}

fn normalises_each_word(normalizer: &NormalizerWrapper) -> bool {
    match normalizer {
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().all(normalises_each_word),
        other => matches!(other, NormalizerWrapper::NFC(_)),
    }
}

/// Whether it splits wherever [`words`] does, and looks past no such place.
fn splits_after_words(pre_tokenizer: &PreTokenizerWrapper) -> bool {
    use PreTokenizerWrapper::{ByteLevel, Digits, Sequence, Split};
    use SplitDelimiterBehavior::{Isolated, Removed};

    match pre_tokenizer {
        ByteLevel(it) => it.use_regex && !it.add_prefix_space,
        Split(it) => {
            matches!(&it.pattern, SplitPattern::Regex(regex) if PATTERNS.contains(&regex.as_str()))
                && matches!((it.behavior, it.invert), (Isolated, false) | (Removed, true))
        }
        Sequence(steps) => match steps.as_ref() {
            [Digits(_), last] => splits_after_words(last),
            [first, ByteLevel(_)] => splits_after_words(first),
            _ => false,
        },
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::{Value, json};
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizer};

    use super::*;

    fn byte_level(use_regex: bool, add_prefix_space: bool) -> Value {
        json!({"type": "ByteLevel", "use_regex": use_regex, "add_prefix_space": add_prefix_space, "trim_offsets": true})
    }

    fn tokenizer(pre_tokenizer: Value, normalizer: Value, added: &[AddedToken]) -> Tokenizer {
        let model = json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
        let json = json!({"version": "1.0", "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model});
        let mut tokenizer = Tokenizer::from_bytes(json.to_string()).unwrap();
        tokenizer.add_tokens(added.to_vec()).unwrap();
        tokenizer
    }

    fn published_tokenizers() -> Vec<Tokenizer> {
        let sequence = |steps: [Value; 2]| json!({"type": "Sequence", "pretokenizers": steps});
        let split = |pattern: &str, behavior: &str, invert: bool| {
            let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert});
            sequence([split, byte_level(false, false)])
        };
        let digits = json!({"type": "Digits", "individual_digits": true});
        let added = [AddedToken::from("<a>", true).lstrip(true), AddedToken::from("  ", false)];
        let pre_tokenizers = [
            byte_level(true, false),
            sequence([digits, byte_level(true, false)]),
            split(PATTERNS[0], "Isolated", false),
            split(PATTERNS[0], "Removed", true),
            split(PATTERNS[1], "Isolated", false),
        ];
        pre_tokenizers.map(|it| tokenizer(it, json!({"type": "NFC"}), &added)).into()
    }

    /// Stands for the tokens under any model: the bytes of each split that the model would be given, and a mark.
    fn marked_splits(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
        let added = tokenizer.get_added_vocabulary();
        let mut splits = added.extract_and_normalize(tokenizer.get_normalizer(), text);
        tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut splits).unwrap();
        let splits = splits.get_splits(OffsetReferential::Original, OffsetType::Byte);
        splits.iter().flat_map(|(split, ..)| split.bytes().map(u32::from).chain([256])).collect()
    }

    #[test]
    fn words_by_themselves_are_split_as_the_whole_text_is() {
        let tokenizers = published_tokenizers();
        let known = Vec::from_iter(tokenizers.iter().map(|it| KnownWords::of(it).unwrap()));
        let config = Config {
            rng_seed: RngSeed::Fixed(0),
            cases: 2000,
            failure_persistence: None,
            ..Config::default()
        };
        proptest!(config, |(text in "( | |\n|\r|\t|\u{a0}|\u{85}|\u{2000}|\u{301}|a|s|T|é|語|1|²|'|\\.|<a>){0,14}")| {
            for (tokenizer, known) in tokenizers.iter().zip(&known) {
                let tokens = known.encode(&text, |word| Ok(marked_splits(tokenizer, word)));
                prop_assert_eq!(tokens, Ok(marked_splits(tokenizer, &text)));
            }
        });
    }

    #[test]
    fn a_tokenizer_that_looks_past_the_end_of_a_word_remembers_nothing() {
        let plain = || byte_level(true, false);
        let with_token = |token| tokenizer(plain(), Value::Null, &[token]);
        let others = [
            tokenizer(Value::Null, Value::Null, &[]),
            tokenizer(byte_level(false, false), Value::Null, &[]),
            tokenizer(byte_level(true, true), Value::Null, &[]),
            tokenizer(plain(), json!({"type": "Prepend", "prepend": "_"}), &[]),
            with_token(AddedToken::from("New York", false)),
            with_token(AddedToken::from("<a>", true).rstrip(true)),
            with_token(AddedToken::from(" a", false).single_word(true)),
        ];
        assert!(others.iter().all(|it| KnownWords::of(it).is_none()));
    }
}
