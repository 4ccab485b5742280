//! Questions of multiple choice, tokenized as lm-evaluation-harness does.

use std::path::Path;

use manynode_base::text::TextReader;
use manynode_base::{Error, Result};
use serde_json::Value;

use super::json_lines;
use crate::Problem;
use crate::files::read;
use crate::tokenizer::Tokenizer;

/// The questions of one file.
pub struct Questions {
    /// At least one, in the order of the file.
    pub all: Vec<Question>,
    /// Says how many lost the start of their query, if any did.
    pub note: Option<String>,
}

/// A query with the texts that may follow it.
pub struct Question {
    /// At least two.
    pub choices: Vec<Choice>,
    /// The index of the right one.
    pub gold: usize,
}

/// One of those texts.
pub struct Choice {
    /// Those of the query, and then its own.
    pub tokens: Vec<u32>,
    /// How many are its own: at least one, and not all.
    pub own_tokens: usize,
    /// Its length as the file has it.
    pub characters: usize,
}

/// Reads questions for one model.
pub struct QuestionReader<'a> {
    /// The model's tokenizer.
    pub tokenizer: &'a Tokenizer,
    /// The model's number of embeddings.
    pub vocab: usize,
    /// The most tokens that the model is given at once.
    pub context: usize,
}

impl Questions {
    /// Differs between any two that may be scored differently.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for Question { choices, gold } in &self.all {
            for Choice { tokens, own_tokens, characters } in choices {
                let sizes = [*gold, choices.len(), *own_tokens, *characters].map(|it| it as u32);
                sizes.iter().chain(tokens).for_each(|word| hasher.update(&word.to_le_bytes()));
            }
        }
        hasher.finalize()
    }
}

impl QuestionReader<'_> {
    /// Reads JSON lines with `query`, `choices` and `gold`.
    pub fn read(&self, path: &Path) -> Result<Questions> {
        let mut all = Vec::new();
        let mut cut = 0;
        let reader = TextReader::new(read::open(path)?, path);
        json_lines::for_each_object(reader, path, &mut |record, line| {
            let record = serde_json::to_value(&record).unwrap_or_default();
            let refuse = |problem: Problem| Error::input(path, format!("line {line} {problem}"));
            let mut question = self.question(&record).map_err(refuse)?;
            cut += usize::from(self.cut_to_fit(&mut question));
            all.push(question);
            Ok(())
        })?;
        if all.is_empty() {
            return Err(Error::input(path, "holds no questions"));
        }
        let note = (cut > 0).then(|| {
            format!(
                "{}: {cut} of {} queries lost their start, to fit the model's {} tokens",
                path.display(),
                all.len(),
                self.context
            )
        });
        Ok(Questions { all, note })
    }

    fn question(&self, record: &Value) -> std::result::Result<Question, Problem> {
        let field = |name: &str| {
            let absent =
                || format!("has no `{name}`; a question has `query`, `choices` and `gold`");
            record.get(name).ok_or_else(absent)
        };
        let query = field("query")?.as_str().ok_or("has a `query` that is not text")?;
        let texts = field("choices")?.as_array().filter(|texts| texts.len() > 1);
        let texts = texts.ok_or("has `choices` that are not a list of two or more texts")?;
        let gold = field("gold")?;
        let Some(gold) = gold.as_u64().filter(|&index| index < texts.len() as u64) else {
            let last = texts.len() - 1;
            let shown = gold.to_string();
            return Err(format!("has the `gold` {shown:.40}, which is no index from 0 to {last}"));
        };

        // White space at the end of the query belongs to the next word's token.
        let asked = self.encode(query.trim_end())?;
        let choice = |(index, text): (usize, &Value)| {
            let choice = self.choice(query, &asked, text);
            choice.map_err(|problem| format!("has an entry {index} of `choices` that {problem}"))
        };
        let choices =
            texts.iter().enumerate().map(choice).collect::<std::result::Result<_, _>>()?;
        Ok(Question { choices, gold: gold as usize })
    }

    /// Its own tokens are those that the whole text has beyond the number that `asked` has.
    fn choice(
        &self,
        query: &str,
        asked: &[u32],
        text: &Value,
    ) -> std::result::Result<Choice, Problem> {
        let text = text.as_str().ok_or("is not text")?;
        if text.is_empty() {
            return Err("is empty".into());
        }
        let whole = self.encode(&format!("{query} {text}"))?;
        let own = whole.get(asked.len()..).unwrap_or_default();
        if own.is_empty() {
            return Err("adds no token to the query".into());
        }
        if own.len() > self.context {
            return Err(format!("has {} tokens, and the model takes {}", own.len(), self.context));
        }
        let mut tokens = asked.to_vec();
        if tokens.is_empty() {
            let problem = "follows an empty `query`, and the tokenizer has no token to start with";
            tokens.push(self.tokenizer.end_of_text().ok_or(problem)?);
        }
        tokens.extend(own);
        Ok(Choice { tokens, own_tokens: own.len(), characters: text.chars().count() })
    }

    /// The tokens of a text, after the one that starts it.
    fn encode(&self, text: &str) -> std::result::Result<Vec<u32>, Problem> {
        let mut tokens = self.tokenizer.try_encode(text)?;
        if let Some(start) = self.tokenizer.start_of_text().filter(|it| tokens.first() != Some(it))
        {
            tokens.insert(0, start);
        }
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => Err(format!("has the token {token}, and the model has {}", self.vocab)),
            None => Ok(tokens),
        }
    }

    /// Drops tokens from the start of choices that are too long, and says whether any were.
    fn cut_to_fit(&self, question: &mut Question) -> bool {
        let mut is_cut = false;
        for Choice { tokens, .. } in &mut question.choices {
            // The last token is only predicted.
            let excess = (tokens.len() - 1).saturating_sub(self.context);
            tokens.drain(..excess);
            is_cut |= excess > 0;
        }
        is_cut
    }
}
