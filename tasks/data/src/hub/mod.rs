//! Finds what `hf:NAME` names in Hugging Face's cache, and with the feature `hub` downloads it.

#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod environment;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};
use manynode_train::weights;

/// What a path starts with when it is a name on the hub.
pub const PREFIX: &str = "hf:";
/// The files that may lie beside a `tokenizer.json`.
pub const TOKENIZER_COMPANIONS: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];

/// The part of a repository that is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// `config.json`
    Config,
    /// That and the weights.
    Model,
    /// `tokenizer.json`
    Tokenizer,
}

impl Part {
    fn first_file(self) -> &'static str {
        if self == Self::Tokenizer { "tokenizer.json" } else { "config.json" }
    }

    fn is_in(self, folder: &Path) -> bool {
        let has = |name: &String| folder.join(name).is_file();
        let has_weights = || {
            let first = weights::file_names(folder).ok()?.into_iter().find(has)?;
            Some(shards(&folder.join(first)).ok()?.iter().all(has))
        };
        folder.join(self.first_file()).is_file()
            && (self != Self::Model || has_weights() == Some(true))
    }
}

/// The files that a file of weights lists, if it is an index.
fn shards(file: &Path) -> Result<BTreeSet<String>> {
    let is_index = file.extension().is_some_and(|extension| extension == "json");
    if is_index { weights::shard_names(file) } else { Ok(BTreeSet::new()) }
}

/// A repository's place in the cache.
struct Repository<'a> {
    name: &'a str,
    folder: PathBuf,
}

impl Repository<'_> {
    /// The file that names the commit of the main branch, as it was when it was last downloaded.
    fn reference(&self) -> PathBuf {
        self.folder.join("refs/main")
    }

    fn commit(&self) -> Option<String> {
        Some(fs::read_to_string(self.reference()).ok()?.trim().into())
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The folder that has all of `part`.
    fn cached(&self, part: Part) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit()?)).filter(|folder| part.is_in(folder))
    }

    /// Asks the hub once in a process. If that fails, a part that is in the cache serves as it is.
    #[cfg(feature = "hub")]
    fn complete(&self, part: Part) -> Result<()> {
        use std::sync::{Mutex, PoisonError};
        static ASKED: Mutex<Vec<(PathBuf, Part)>> = Mutex::new(Vec::new());

        let mut asked = ASKED.lock().unwrap_or_else(PoisonError::into_inner);
        let request = (self.folder.clone(), part);
        if asked.contains(&request) && self.cached(part).is_some() {
            return Ok(());
        }
        asked.push(request);
        download::fetch(self, part).or_else(|error| self.cached(part).map(drop).ok_or(error))
    }

    fn how_to_fetch(&self, part: Part) -> String {
        let name = self.name;
        let files = match part {
            Part::Config | Part::Model => "config.json, tokenizer.json and the weights",
            Part::Tokenizer => "tokenizer.json",
        };
        let reason = match environment::offline_switch() {
            Some(switch) if cfg!(feature = "hub") => format!("{switch} is set"),
            None if cfg!(feature = "hub") => "the hub has not completed it".into(),
            _ => "this build cannot download (that needs `--features hub`)".into(),
        };
        format!(
            "is not in {}, or not all of it, and {reason}. Run `hf download {name}`, or put {files} from https://huggingface.co/{name} into a folder and give that",
            self.folder.parent().unwrap_or(&self.folder).display()
        )
    }
}

/// The folder of `hf:NAME`. Any other path is returned as it is.
pub fn locate(path: &Path, part: Part) -> Result<PathBuf> {
    let Some(name) = path.to_str().and_then(|text| text.strip_prefix(PREFIX)) else {
        return Ok(path.into());
    };
    if !is_name(name) {
        return Err(Error::input(path, "is no name on the hub, such as hf:distilbert/distilgpt2"));
    }
    let cache = environment::cache();
    let cache = cache.ok_or_else(|| Error::input(path, "has no cache to be in; set HF_HOME"))?;
    let folder = cache.join(format!("models--{}", name.replace('/', "--")));
    let repository = Repository { name, folder };
    #[cfg(feature = "hub")]
    if environment::offline_switch().is_none() {
        repository.complete(part)?;
    }
    repository.cached(part).ok_or_else(|| Error::input(path, repository.how_to_fetch(part)))
}

/// One or two words with a slash between them, none of which could leave the cache's folder.
fn is_name(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let is_word = |word: &str| !word.is_empty() && word.chars().all(is_allowed);
    name.splitn(2, '/').all(is_word) && !name.contains("..")
}
