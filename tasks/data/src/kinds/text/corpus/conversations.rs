//! Tells whether the records of a corpus are conversations, and reads them whole.

use manynode_base::listener::Progress;
use manynode_base::{Error, Result};
use minijinja::Value;

use super::{Corpus, Format, TextFile, open_text};
use crate::Problem;
use crate::kinds::text::conversation::{COMPLETION, MESSAGES, PROMPT, TOOLS};
use crate::kinds::text::parquet::ParquetFile;
use crate::kinds::text::{Holds, USUAL_FIELD, json_lines, parquet_rows};

/// Where a record is.
pub(crate) struct Place<'a> {
    file: &'a TextFile,
    /// Of its line or row, from 1.
    number: usize,
}

impl Place<'_> {
    pub(crate) fn refuse(&self, problem: Problem) -> Error {
        let unit = if self.file.format == Format::Parquet { "row" } else { "line" };
        Error::input(&self.file.path, format!("{unit} {} {problem}", self.number))
    }
}

impl Corpus {
    /// Takes it for conversations if its first record is one. A record that has `text` too is a text, unless
    /// conversations are `preferred`.
    pub(crate) fn find_conversations(
        &mut self,
        preferred: bool,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let [field, messages, prompt, completion] =
            self.first_holds([&self.field, MESSAGES, PROMPT, COMPLETION])?;
        let has_turns =
            messages != Holds::Nothing || ![prompt, completion].contains(&Holds::Nothing);
        if field == Holds::List {
            self.messages = Some(self.field.clone());
        } else if self.field == USUAL_FIELD && has_turns {
            if field == Holds::Nothing || preferred {
                self.messages = Some(MESSAGES.into());
            } else {
                let note = "has conversations too, but its `text` is trained on; set `data.loss_on` to train on them";
                notes.push(format!("{} {note}", self.path.display()));
            }
        }
        Ok(())
    }

    /// What these fields of the first record hold.
    fn first_holds<const N: usize>(&self, fields: [&str; N]) -> Result<[Holds; N]> {
        for TextFile { path, format, .. } in &self.files {
            let file = self.open_file(path)?;
            if *format == Format::Parquet {
                let file = ParquetFile::open(file, path)?;
                return Ok(fields.map(|field| parquet_rows::holds(&file, field)));
            } else if *format == Format::JsonLines
                && let Some(record) =
                    json_lines::first_record(open_text(file, path, self.encoding)?)?
            {
                return Ok(fields.map(|field| json_lines::holds(&record, field)));
            }
        }
        Ok([Holds::Nothing; N])
    }

    /// Goes through all records of a corpus of conversations.
    pub(crate) fn read_conversations<'a>(
        &'a self,
        visit: &mut dyn FnMut(Value, Place<'a>) -> Result<()>,
    ) -> Result<()> {
        let progress = Progress::new("tokenizing", self.bytes());
        self.files.iter().try_for_each(|file| {
            self.read_objects(file, &progress, &mut |record, number| {
                visit(record, Place { file, number })
            })
        })
    }

    /// Calls `visit` on each record of one file, and on the number of its line or row.
    pub(super) fn read_objects(
        &self,
        TextFile { path, format, .. }: &TextFile,
        progress: &Progress,
        visit: &mut dyn FnMut(Value, usize) -> Result<()>,
    ) -> Result<()> {
        let file = self.open_file(path)?;
        if *format == Format::Parquet {
            let outermost = self.field.split('.').next().unwrap_or_default();
            let fields = [&self.field, outermost, MESSAGES, PROMPT, COMPLETION, TOOLS];
            return parquet_rows::for_each_row(file, path, &fields, progress, visit);
        }
        json_lines::for_each_object(
            open_text(progress.counting(file), path, self.encoding)?,
            path,
            visit,
        )
    }
}
