//! Files of token numbers, and folders of them.

mod llm_c;
mod megatron;
mod npy;
mod raw;

use std::fs::File;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::{Error, Result, choices, settings};
use memmap2::Mmap;

use super::sources::{Corpora, Source, Sources, read_path, read_validation};
use super::text::{CHARACTERS, named_tokenizer, schema_with_vocab};
use crate::files::folder::{Finder, HeldOut, Kind};
use crate::files::shard::{self, Integer, Shard};
use crate::files::signature;
use crate::loaded::Loaded;
use crate::rules::{Edition, Marks, Remarks, StartOfText, Validation};
use crate::schema::Schema;
use crate::sets::stream;
use crate::sets::windows::{Content, Windows};
use crate::{LARGEST_VOCAB, Problem};

/// How a file without a header stores each token, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenType {
    /// Two bytes.
    U16,
    /// Four bytes.
    U32,
    /// Four bytes, with a sign.
    I32,
    /// Eight bytes, with a sign.
    I64,
}

choices!(TokenType { "u16" => U16, "u32" => U32, "i32" => I32, "i64" => I64 });

impl TokenType {
    fn integer(self) -> Integer {
        match self {
            Self::U16 => Integer::unsigned(2),
            Self::U32 => Integer::unsigned(4),
            Self::I32 => Integer::signed(4),
            Self::I64 => Integer::signed(8),
        }
    }
}

/// What a file says of the tokens that it holds.
struct Header {
    /// The byte at which they start.
    start: usize,
    count: u64,
    integer: Integer,
}

/// Maps a token file, or a folder of them, into memory, so it may be larger than memory. It is read
/// through once, to check it. Without a `vocab`, that is the largest token plus one.
///
/// A .npy file, an llm.c shard and a Megatron index give the type themselves; `kind` is that of other files.
pub fn read_tokens(
    path: impl AsRef<Path>,
    kind: TokenType,
    vocab: Option<usize>,
    validation: &Validation,
    context: usize,
    device: &Device,
) -> Result<Loaded<Windows>> {
    let path = path.as_ref().into();
    let validation = Some(validation.clone());
    Tokens { path, token_type: kind, vocab, validation, ..Tokens::default() }.load(context, device)
}

settings! {
    #[open]
    /// `tokens`
    pub struct Tokens {
        /// Several corpora with weights, in place of `path`.
        sources: Option<Sources> = None, read Sources::read, displaces ["path"];
        /// The file or folder.
        path: PathBuf = PathBuf::new(), read |_, section, key| read_path(&sources, section, key), displaces ["sources"];
        /// How a file without a header stores a token.
        token_type: TokenType = TokenType::U16;
        /// What made the tokens: `bytes`, or where its `tokenizer.json` is.
        tokenizer: Option<String> = None;
        /// The token before each document.
        start_of_text: Option<StartOfText> = None;
        /// The token after each document.
        end_of_text: Option<usize> = None;
        /// The number of different tokens.
        vocab: Option<usize> = None;
        /// What is held out.
        validation: Option<Validation> = None, read |_, section, key| read_validation(&path, section, key);
        /// The rules by which it is read.
        edition: Edition = Edition::default();
    }
}

impl Tokens {
    pub(super) fn load(&self, context: usize, device: &Device) -> Result<Loaded<Windows>> {
        let corpora = Corpora::new(&self.path, &self.sources, &self.validation);
        if corpora.sources.iter().any(|source| source.field.is_some()) {
            return Err(Error::setting("data.sources", "can have a `field` only for text"));
        }
        let read = |vocab| {
            let reader = Reader { kind: self.token_type, vocab, edition: self.edition };
            let parts = corpora.sources.iter().map(|source| reader.load(source, context, device));
            Ok(corpora.mix(parts.collect::<Result<_>>()?, device))
        };
        // A file of tokens does not say which characters they stand for.
        let Some(name) = self.tokenizer.as_deref().filter(|&name| name != CHARACTERS) else {
            return read(self.vocab);
        };
        let marks = Marks { start: self.start_of_text, end: self.end_of_text };
        let tokenizer = named_tokenizer(name, marks, self.edition)?;
        let schema = schema_with_vocab(&tokenizer, self.vocab)?;
        let loaded = read(Some(schema.outputs))?;
        Ok(Loaded { schema, tokenizer: Some(tokenizer), ..loaded })
    }
}

struct Reader {
    kind: TokenType,
    vocab: Option<usize>,
    edition: Edition,
}

impl Reader {
    fn load(&self, source: &Source, context: usize, device: &Device) -> Result<Loaded<Windows>> {
        let validation = source.validation.as_ref().map(|validation| match validation {
            Validation::File(other) => Validation::File(megatron::tokens_file(other)),
            Validation::Fraction(_) => validation.clone(),
        });
        let mut remarks = Remarks::default();
        let finder = Finder { edition: self.edition, kind_of: &kind_of, remarks: &mut remarks };
        let (set, held_out) =
            finder.sets(&megatron::tokens_file(&source.path), validation.as_ref())?;

        let mut largest = 0;
        let tokens = self.read(&set.files, &mut largest)?;
        let (train, validation) = match held_out {
            HeldOut::Fraction(fraction) => tokens.hold_out(fraction)?,
            HeldOut::Set(other) => {
                (tokens.whole(), Some(self.read(&other.files, &mut largest)?.whole()))
            }
        };
        let schema = Schema { outputs: self.vocab.unwrap_or(largest + 1), ..Schema::default() };
        let loaded = Windows::load(
            Content::Run(train),
            validation.map(Content::Run),
            context,
            schema,
            device,
        )?;
        Ok(Loaded { files: set.files, ..loaded }.with_remarks(remarks))
    }

    /// Raises `largest` to the largest token in `files`.
    fn read(&self, files: &[PathBuf], largest: &mut usize) -> Result<stream::Tokens> {
        let shards = files.iter().map(|file| self.read_shard(file, largest));
        Ok(stream::Tokens::mapped(shards.collect::<Result<_>>()?))
    }

    fn read_shard(&self, path: &Path, largest: &mut usize) -> Result<Shard> {
        let refuse = |problem: Problem| Error::input(path, problem);
        let file = map(path)?;
        let stated = match megatron::index_beside(path)? {
            Some(header) => Some(header),
            None => read_header(&file).map_err(refuse)?,
        };
        let is_raw = stated.is_none();
        let Header { start, count, integer } = match stated {
            Some(header) => header,
            None => raw::header(&file, self.kind.integer()).map_err(refuse)?,
        };
        let content = start..file.len();
        if count.checked_mul(integer.bytes as u64) != Some(content.len() as u64) {
            return Err(refuse(format!(
                "is cut short or damaged: it should hold {count} tokens of {} bytes, and has {} bytes of them",
                integer.bytes,
                content.len()
            )));
        }
        let shard = Shard::new(file, content, integer);
        *largest = self.largest_token(&shard, is_raw).map_err(refuse)?.max(*largest);
        Ok(shard)
    }

    fn largest_token(&self, shard: &Shard, is_raw: bool) -> std::result::Result<usize, Problem> {
        let largest = shard.largest();
        let advice = if is_raw { raw::narrower_types(shard.integer()) } else { "" };
        if shard.integer().is_negative(largest) {
            return Err(format!("holds a negative number, which is no token{advice}"));
        }
        if largest >= LARGEST_VOCAB as u64 {
            return Err(format!("holds the token {largest}, which no vocabulary has{advice}"));
        }
        match self.vocab {
            Some(vocab) if largest as usize >= vocab => {
                Err(format!("holds the token {largest}, but `data.vocab` is {vocab}"))
            }
            _ => Ok(largest as usize),
        }
    }
}

fn kind_of(file: &Path) -> Kind {
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("idx") if megatron::tokens_file(file) != file => Kind::Companion,
        // An index without its tokens stays in, so that it is refused.
        Some("bin" | "idx") => Kind::Data(".bin"),
        Some("npy") => Kind::Data(".npy"),
        _ => Kind::Other,
    }
}

fn map(path: &Path) -> Result<Mmap> {
    File::open(path).and_then(|file| shard::map(&file)).map_err(|error| Error::input(path, error))
}

/// `None` for a file without one.
fn read_header(file: &[u8]) -> std::result::Result<Option<Header>, Problem> {
    if file.starts_with(signature::NPY) {
        npy::header(file).map(Some)
    } else if file.starts_with(signature::MEGATRON_INDEX) {
        Err("is a Megatron index, and has no .bin file of tokens beside it".into())
    } else {
        llm_c::header(file)
    }
}

#[cfg(test)]
mod tests {
    use manynode_train::Dataset;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_token_of_the_whole_windows_is_predicted_once(
            tokens in prop::collection::vec(4..=u16::MAX, 9..200),
            context in 1..8usize,
        ) {
            let file = tempfile::NamedTempFile::new().unwrap();
            let device = Device::flex();
            std::fs::write(&file, tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>()).unwrap();
            let loaded = read_tokens(&file, TokenType::U16, None, &Validation::Fraction(0.0), context, &device).unwrap();
            let batch = loaded.train.batch(&Vec::from_iter(0..loaded.train.examples()), &device);
            let used = (tokens.len() - 1) / context * context;
            prop_assert_eq!(batch.inputs.try_into_vec_as::<u16>().unwrap(), &tokens[..used]);
            prop_assert_eq!(batch.targets.try_into_vec_as::<u16>().unwrap(), &tokens[1..=used]);
            prop_assert_eq!(loaded.schema.outputs, usize::from(*tokens.iter().max().unwrap()) + 1);
        }
    }
}
