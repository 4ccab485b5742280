//! Tokenizes conversations, and finds the tokens of their answers.
//!
//! An answer is what the conversation up to and including an assistant's turn has beyond the conversation
//! before that turn with the generation prompt.

use manynode_base::settings::{Setting, toml};
use manynode_base::{Error, Result};
use minijinja::Value;
use rayon::prelude::*;

use super::cache::{Cached, Entry, Writer};
use super::conversation::Conversation;
use super::corpus::{Corpus, Place};
use super::tokenizing::Recipe;
use crate::Problem;
use crate::files::shard::Integer;
use crate::rules::Remarks;
use crate::sets::packed::Sequence;
use crate::tokenizer::ChatTemplate;

/// The most records that are tokenized together.
const LARGEST_BATCH: usize = 512;
/// No token stands for more bytes, so text past this many for each place in a window is not tokenized.
const LONGEST_TOKEN: usize = 256;

/// `data.loss_on`
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum LossOn {
    #[default]
    Answers,
    All,
}

impl Setting for LossOn {
    fn expected() -> String {
        "\"answers\" or \"all\"".into()
    }

    fn from_toml(value: &toml::Value) -> Option<Self> {
        let word = value.as_str()?.trim().to_lowercase().into();
        [Self::Answers, Self::All].into_iter().find(|it| it.to_toml() == word)
    }

    fn to_toml(&self) -> toml::Value {
        if *self == Self::All { "all" } else { "answers" }.into()
    }
}

struct Marker<'a> {
    recipe: Recipe<'a>,
    template: ChatTemplate,
    /// The field that holds the messages.
    field: &'a str,
}

/// One conversation as tokens.
struct Marked {
    /// One, unless the template writes a turn in another way once others follow it, as Qwen3's drops
    /// its reasoning. None if no answer starts within the context.
    sequences: Vec<Sequence>,
    is_cut: bool,
}

/// The sequences of each record of a `corpus` whose messages are in `field`.
pub(super) fn tokenize(
    corpus: &Corpus,
    field: &str,
    recipe: Recipe,
    remarks: &mut Remarks,
) -> Result<Cached> {
    let Recipe { tokenizer, vocab, context, loss_on, .. } = recipe;
    let marker = Marker { recipe, template: tokenizer.chat_template()?, field };
    let name = serde_json::json!([
        tokenizer.recipe(),
        marker.template.recipe,
        field,
        vocab,
        context,
        loss_on == LossOn::All
    ]);
    let entry = Entry::new(corpus, &name.to_string(), Integer::unsigned(4));
    let cached = entry.read_or_write(remarks, |writer| {
        writer.keep_record_ends();
        let mut batch = Vec::new();
        // Batches start small, so that a template that loops is soon refused.
        let mut full = 1;
        let read = corpus.read_conversations(&mut |record, place| {
            batch.push((record, place));
            if batch.len() < full {
                return Ok(());
            }
            full = LARGEST_BATCH.min(2 * full);
            marker.write(&std::mem::take(&mut batch), writer)
        });
        // A fault among these comes earlier in the file.
        marker.write(&batch, writer).and(read)
    })?;
    remarks.notes.extend(describe_cuts(corpus, &cached, context)?);
    Ok(cached)
}

fn describe_cuts(corpus: &Corpus, cached: &Cached, context: usize) -> Result<Option<String>> {
    let ends = &cached.record_ends;
    let total = ends.len();
    let starts = [&0].into_iter().chain(ends);
    let left_out = starts.zip(ends).filter(|(start, end)| start == end).count();
    if total == 0 {
        return Err(Error::input(corpus.path(), "is empty"));
    }
    if left_out == total {
        let problem = format!("has no answer that starts within `model.context`, {context} tokens");
        return Err(Error::input(corpus.path(), problem));
    }
    let mut note = format!(
        "{}: {} of {total} conversations were cut for length, at `model.context` = {context}",
        corpus.path().display(),
        cached.cut_records
    );
    if left_out > 0 {
        note.push_str(&format!("; {left_out} of them before any answer, and these are left out"));
    }
    Ok((cached.cut_records > 0).then_some(note))
}

impl Marker<'_> {
    fn write(&self, batch: &[(Value, Place)], writer: &mut Writer) -> Result<()> {
        let mark = |(record, place): &(Value, Place)| {
            self.mark(record).map_err(|problem| place.refuse(problem))
        };
        for marked in Vec::from_par_iter(batch.par_iter().map(mark)) {
            let Marked { sequences, is_cut } = marked?;
            sequences.iter().try_for_each(|sequence| writer.write(&sequence.to_words()))?;
            writer.cut_records += u64::from(is_cut);
            writer.end_record();
        }
        Ok(())
    }

    fn mark(&self, record: &Value) -> std::result::Result<Marked, Problem> {
        let conversation = Conversation::of(record, self.field)?;
        // The template also gets to refuse the turns that are cut off.
        let whole = self.template.render(&conversation.messages, &conversation.tools, false)?;
        let mut marked = match self.recipe.loss_on {
            LossOn::Answers => self.mark_answers(&conversation)?,
            LossOn::All => {
                let (tokens, is_cut) = self.tokens(&whole)?;
                let counted = Vec::from_iter(std::iter::once(0..tokens.len()));
                Marked { sequences: vec![Sequence { tokens, counted }], is_cut }
            }
        };
        marked.sequences.retain(|sequence| sequence.targets() > 0);
        if marked.sequences.is_empty() && !marked.is_cut {
            return Err("has nothing to learn: the chat template writes no answer for it".into());
        }
        Ok(marked)
    }

    fn mark_answers(&self, conversation: &Conversation) -> std::result::Result<Marked, Problem> {
        let Conversation { messages, tools } = conversation;
        let render = |turns: usize, opens_answer| {
            self.template.render(&messages[..turns], tools, opens_answer)
        };
        if conversation.answers().next().is_none() {
            return Err(
                "has no answer to learn: no message after the first has the role `assistant`"
                    .into(),
            );
        }
        let mut sequences = Vec::<Sequence>::new();
        for turn in conversation.answers() {
            let asked = render(turn, true)?;
            let mut answered = render(turn + 1, false)?;
            // The generation prompt itself may differ, as by an opening `<think>`.
            let shared = |other: &str| shared_start(asked.as_bytes(), other.as_bytes());
            if !answered.starts_with(&asked) && shared(&answered) < shared(&render(turn, false)?) {
                let lost = || {
                    format!(
                        "has an answer that cannot be found: the chat template writes the messages before message {} in another way once that follows; set `data.loss_on = \"all\"`",
                        turn + 1
                    )
                };
                answered =
                    graft(&asked, &answered, &conversation.content(turn - 1)).ok_or_else(lost)?;
            }
            let (tokens, is_cut) = self.tokens(&answered)?;
            // A token that spans the end of the prompt belongs to the answer.
            let answer = shared_start(&self.tokens(&asked)?.0, &tokens)..tokens.len();
            let earlier = sequences.pop_if(|earlier| tokens.starts_with(&earlier.tokens));
            let mut counted = earlier.map(|earlier| earlier.counted).unwrap_or_default();
            counted.push(answer);
            sequences.push(Sequence { tokens, counted });
            if is_cut {
                return Ok(Marked { sequences, is_cut });
            }
        }
        Ok(Marked { sequences, is_cut: false })
    }

    /// The first tokens of `text`, as many as fill a window, and whether it has more.
    fn tokens(&self, text: &str) -> std::result::Result<(Vec<u32>, bool), Problem> {
        let Recipe { tokenizer, context, .. } = self.recipe;
        let most = context + 1;
        let start = &text[..text.floor_char_boundary((most + 1) * LONGEST_TOKEN)];
        let mut tokens = tokenizer.try_encode(start)?;
        let is_cut = tokens.len() > most || start.len() < text.len();
        tokens.truncate(most);
        self.recipe.require_in_vocab(tokens.iter().copied().max().unwrap_or(0))?;
        Ok((tokens, is_cut))
    }
}

/// The prompt as it was `asked`, and then what follows its last `question` in `answered`. Mistral's template
/// leaves the system message out of a conversation that ends with an answer.
fn graft(asked: &str, answered: &str, question: &str) -> Option<String> {
    let ending = &asked[asked.rfind(question.trim())?..];
    let (_, answer) = answered.rsplit_once(ending).filter(|_| !ending.is_empty())?;
    Some(format!("{asked}{answer}"))
}

/// The length of the start that both have.
fn shared_start<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
