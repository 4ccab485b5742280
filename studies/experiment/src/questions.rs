//! Questions of multiple choice for a model that a configuration describes.

use std::path::Path;

use manynode_base::{Error, Result};
use manynode_data::{QuestionReader, Questions, Tokenizer};

use crate::ModelConfig;

/// The model that questions are put to.
pub(crate) struct Examinee<'a> {
    pub(crate) model: &'a ModelConfig,
    pub(crate) tokenizer: Option<&'a Tokenizer>,
    pub(crate) vocab: usize,
    /// The most tokens that it is given, if not as many as it was made for.
    pub(crate) context: Option<usize>,
}

impl Examinee<'_> {
    /// Reads the `file` that the setting `key` names.
    pub(crate) fn read(&self, key: &str, file: &Path) -> Result<Questions> {
        let (Some(family), Some(tokenizer)) = (self.model.family(), self.tokenizer) else {
            return Err(Error::setting(key, "needs a language model with a tokenizer"));
        };
        let longest = family.architecture(self.vocab)?.max_context;
        let context = self.context.map_or(longest, |context| context.min(longest));
        QuestionReader { tokenizer, vocab: self.vocab, context }.read(file)
    }
}
