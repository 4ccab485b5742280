//! Text and conversations as tokens: plain files, JSON lines, Parquet, and folders of them.

mod answers;
mod cache;
pub(crate) mod choices;
mod conversation;
mod corpus;
mod cutter;
mod encoder;
mod json_field;
mod json_lines;
mod parquet;
mod parquet_pages;
mod parquet_rows;
mod records;
mod tokenizing;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::text::Encoding;
use manynode_base::{Error, Result, require, settings};

use self::answers::LossOn;
use self::corpus::Corpus;
use self::records::{Records, clients_of};
use self::tokenizing::{Kept, Recipe, characters_of, tokenize};
use super::sources::{Corpora, Source, Sources, read_path, read_validation};
use crate::LARGEST_VOCAB;
use crate::files::folder::{Finder, HeldOut};
use crate::loaded::Loaded;
use crate::rules::spellings::Naming;
use crate::rules::{Edition, Marks, Remarks, StartOfText, Validation, held_out};
use crate::schema::Schema;
use crate::sets::stream::Tokens;
use crate::sets::windows::{Content, Windows, require_context};
use crate::tokenizer::Tokenizer;

/// The most bytes in one record, or in one line of JSON.
const LARGEST_RECORD: usize = 64 << 20;

const USUAL_FIELD: &str = "text";

/// The value of `data.tokenizer` that makes a token of each character.
pub(super) const CHARACTERS: &str = "characters";

/// What a field of a record holds.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Nothing,
    List,
    Other,
}

/// A text in which each character is a token. The vocabulary is that of all the text, in the order
/// of the code points.
pub fn read_characters(
    path: impl AsRef<Path>,
    validation: &Validation,
    context: usize,
    device: &Device,
) -> Result<Loaded<Windows>> {
    let path = path.as_ref().into();
    Text { path, validation: Some(validation.clone()), ..Text::default() }.load(context, device)
}

settings! {
    #[open]
    /// `text`
    pub struct Text {
        /// Several corpora with weights, in place of `path`.
        sources: Option<Sources> = None, read Sources::read, displaces ["path"];
        /// The file or folder.
        path: PathBuf = PathBuf::new(), read |_, section, key| read_path(&sources, section, key), displaces ["sources"];
        /// How files without a byte order mark store their text, if not as UTF-8.
        encoding: Option<Encoding> = None;
        /// What holds the text of a record.
        field: String = USUAL_FIELD.into();
        /// Which tokens of a conversation are learnt.
        loss_on: Option<LossOn> = None;
        /// What says whose a record is.
        client: Option<String> = None;
        /// Whether clients that are spelt alike are different ones.
        exact_names: Option<bool> = None;
        /// `characters`, `bytes`, or where a `tokenizer.json` is.
        tokenizer: String = CHARACTERS.into();
        /// The token before each record.
        start_of_text: Option<StartOfText> = None;
        /// The token after each record.
        end_of_text: Option<usize> = None;
        /// The model's number of embeddings.
        vocab: Option<usize> = None;
        /// A fixed alphabet, in the order of its tokens.
        characters: Option<String> = None;
        /// What is held out.
        validation: Option<Validation> = None, read |_, section, key| read_validation(&path, section, key);
        /// The rules by which it is read.
        edition: Edition = Edition::default();
    }
}

/// The corpora that one path stands for.
struct Split {
    train: Corpus,
    validation: Option<Corpus>,
    /// The share of `train` that is held out.
    fraction: f64,
}

impl Text {
    pub(super) fn load(&self, context: usize, device: &Device) -> Result<Loaded<Windows>> {
        let mut remarks = Remarks::default();
        if self.sources.is_some() && self.client.is_some() {
            let problem = "cannot be set together with `data.sources`; give each source one weight for each node";
            return Err(Error::setting("data.client", problem));
        }
        let all = Corpora::new(&self.path, &self.sources, &self.validation);
        let open = |source| self.open(source, all.has_common_validation, &mut remarks);
        let splits: Vec<_> = all.sources.iter().map(open).collect::<Result<_>>()?;
        let corpora = Vec::from_iter(
            splits.iter().flat_map(|it| [&it.train].into_iter().chain(&it.validation)),
        );
        let tokenizer = self.choose_tokenizer(&corpora, &mut remarks)?;
        let schema = schema_with_vocab(&tokenizer, self.vocab)?;
        let recipe = Recipe {
            tokenizer: &tokenizer,
            start: tokenizer.start_of_text().filter(|_| self.edition != Edition::First),
            vocab: schema.outputs,
            context,
            loss_on: self.loss_on.unwrap_or_default(),
        };
        let mut parts = Vec::new();
        for split in &splits {
            let (train, mut validation) =
                self.read(&split.train, split.fraction, recipe, &mut remarks)?;
            if let Some(corpus) = &split.validation {
                validation = Some(self.read(corpus, 0.0, recipe, &mut remarks)?.0);
            }
            let loaded = Windows::load(train, validation, context, schema.clone(), device);
            // Among several corpora, the message must say which is too short.
            let in_source = |error| match self.sources {
                Some(_) => {
                    Error::input(split.train.path(), format!("cannot be cut into windows: {error}"))
                }
                None => error,
            };
            parts.push(Loaded { files: split.train.files(), ..loaded.map_err(in_source)? });
        }
        Ok(Loaded { tokenizer: Some(tokenizer), ..all.mix(parts, device) }.with_remarks(remarks))
    }

    fn open(
        &self,
        source: &Source,
        has_common_validation: bool,
        remarks: &mut Remarks,
    ) -> Result<Split> {
        // Tokenizing may take long, so the settings are checked first.
        if let Some(Validation::Fraction(fraction)) = source.validation {
            held_out(fraction, 0)?;
        }
        let encoding = self.encoding.unwrap_or_default();
        let field = source.field.as_ref().unwrap_or(&self.field);
        let kind_of = &|file: &Path| corpus::kind_of(file, field, encoding);
        let finder = Finder { edition: self.edition, kind_of, remarks };
        let (set, held_out) = finder.sets(&source.path, source.validation.as_ref())?;
        let mut open = |set, field: &str| {
            let mut corpus = Corpus::open(set, field, encoding, self.edition)?;
            corpus.find_conversations(self.loss_on.is_some(), &mut remarks.notes)?;
            Ok::<_, Error>(corpus)
        };
        let train = open(set, field)?;
        let held_field = if has_common_validation { &self.field } else { field };
        Ok(match held_out {
            HeldOut::Set(set) => {
                Split { train, validation: Some(open(set, held_field)?), fraction: 0.0 }
            }
            HeldOut::Fraction(fraction) => Split { train, validation: None, fraction },
        })
    }

    /// What is kept of a corpus, and the `fraction` that is held out.
    fn read(
        &self,
        corpus: &Corpus,
        fraction: f64,
        recipe: Recipe,
        remarks: &mut Remarks,
    ) -> Result<(Content, Option<Content>)> {
        let naming = Naming::new(self.edition, self.exact_names);
        let clients = self
            .client
            .as_ref()
            .map(|field| clients_of(corpus, field, naming, remarks))
            .transpose()?;
        let cached = match (&corpus.messages, &clients) {
            (Some(field), _) => {
                require_context(recipe.context)?;
                answers::tokenize(corpus, field, recipe, remarks)?
            }
            (None, Some(_)) => tokenize(corpus, recipe, Kept::TokensAndRecordEnds, remarks)?,
            (None, None) => {
                let cached = tokenize(corpus, recipe, Kept::Tokens, remarks)?;
                let (kept, held) = Tokens::mapped(vec![cached.tokens]).hold_out(fraction)?;
                return Ok((Content::Run(kept), held.map(Content::Run)));
            }
        };
        let mut kept = Records::new(corpus, cached, clients)?;
        let held = kept.hold_out(fraction, remarks)?;
        let content = |records: Records| match corpus.messages {
            Some(_) => Content::Packed(records.into_packed(self.client.is_some(), recipe.context)),
            None => Content::Clients(records.into_texts()),
        };
        Ok((content(kept), held.map(content)))
    }

    fn choose_tokenizer(&self, corpora: &[&Corpus], remarks: &mut Remarks) -> Result<Tokenizer> {
        let texts = Vec::from_iter(corpora.iter().filter(|corpus| corpus.messages.is_none()));
        if self.loss_on == Some(LossOn::Answers) && texts.len() == corpora.len() {
            let problem = "can be \"answers\" only for conversations: records with `messages`, or with `prompt` and `completion`";
            return Err(Error::setting("data.loss_on", problem));
        }
        let marks = Marks { start: self.start_of_text, end: self.end_of_text };
        let tokenizer = match (self.tokenizer.as_str(), &self.characters) {
            (CHARACTERS, Some(alphabet)) => fixed_alphabet(alphabet)?,
            (CHARACTERS, None) => {
                let mut alphabet = BTreeSet::new();
                for corpus in &texts {
                    alphabet.extend(characters_of(corpus, remarks)?);
                }
                Tokenizer::characters(Vec::from_iter(alphabet))
            }
            (name, None) => named_tokenizer(name, marks, self.edition)?,
            (_, Some(_)) => {
                let problem = "can be set only with `data.tokenizer = \"characters\"`";
                return Err(Error::setting("data.characters", problem));
            }
        };
        if matches!(marks.start, Some(StartOfText::Token(_))) && !tokenizer.has_subwords() {
            let problem =
                "needs a `data.tokenizer` with special tokens; characters and bytes have none";
            return Err(Error::setting("data.start_of_text", problem));
        }
        if marks.end.is_some() && !tokenizer.has_subwords() {
            let note = "`data.end_of_text` is not used: characters and bytes end a record with a line break";
            remarks.notes.push(note.into());
        }
        if texts.len() < corpora.len() {
            tokenizer.chat_template()?;
        }
        let has_records = texts.iter().any(|corpus| corpus.has_records());
        if has_records && tokenizer.has_subwords() && tokenizer.end_of_text().is_none() {
            let problem = "is needed, since the tokenizer names no such token: the number of the token that follows each document";
            return Err(Error::setting("data.end_of_text", problem));
        }
        Ok(tokenizer)
    }
}

/// The tokenizer for any value of `data.tokenizer` but `characters`.
pub(super) fn named_tokenizer(name: &str, marks: Marks, edition: Edition) -> Result<Tokenizer> {
    if name == "bytes" {
        return Ok(Tokenizer::bytes());
    }
    Tokenizer::read_with(Path::new(name), marks, edition)
}

/// The schema of a model that has `vocab` embeddings, or else one for each token. A tokenizer from a file
/// may have tokens that its model lacks, such as one for padding, as long as no text has them.
pub(super) fn schema_with_vocab(tokenizer: &Tokenizer, vocab: Option<usize>) -> Result<Schema> {
    let size = tokenizer.size();
    let outputs = vocab.unwrap_or(size);
    let (least, allowed) = if tokenizer.has_subwords() {
        (1, format!("from 1 to {LARGEST_VOCAB}"))
    } else {
        (size, format!("from the tokenizer's {size} tokens to {LARGEST_VOCAB}"))
    };
    require((least..=LARGEST_VOCAB).contains(&outputs), "data.vocab", allowed, outputs)?;
    Ok(Schema { outputs, ..tokenizer.schema() })
}

fn fixed_alphabet(alphabet: &str) -> Result<Tokenizer> {
    let mut seen = BTreeSet::new();
    match alphabet.chars().find(|&character| !seen.insert(character)) {
        Some(twice) => Err(Error::setting("data.characters", format!("has {twice:?} twice"))),
        None => Ok(Tokenizer::characters(alphabet.chars().collect())),
    }
}
