//! The files that a path stands for, and the documents in them.

mod conversations;

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use manynode_base::listener::Progress;
use manynode_base::text::{Encoding, TextReader};
use manynode_base::{Error, Result, durable};
use tempfile::NamedTempFile;

pub(super) use self::conversations::Place;
use super::{json_lines, parquet};
use crate::files::folder::{self, Kind, Set, extension};
use crate::files::{read, signature};
use crate::rules::Edition;

/// The most bytes in a line of plain text. Corpora such as text8 are a single line.
const LONGEST_LINE: usize = 1 << 30;

/// A file of text, or a folder of them.
pub(super) struct Corpus {
    path: PathBuf,
    files: Vec<TextFile>,
    field: String,
    /// If its records are conversations, the field with their messages.
    pub(super) messages: Option<String>,
    encoding: Encoding,
    is_folder: bool,
    /// Whether it is the validation split of its folder.
    is_split: bool,
    /// What a pipe gave, since that cannot be read twice.
    copy_of_pipe: Option<NamedTempFile>,
}

struct TextFile {
    path: PathBuf,
    format: Format,
    bytes: u64,
}

#[derive(Clone, Copy, Hash, PartialEq)]
enum Format {
    Plain,
    JsonLines,
    Parquet,
}

/// What reading a corpus comes upon.
pub(super) enum Event<'corpus, 'text> {
    /// The next part of a document.
    Text { text: &'text str, file: &'corpus Path },
    /// The end of a record, or of a plain file in a folder. A plain file by itself has no such end.
    EndOfRecord { file: &'corpus Path },
    /// A record without text.
    NullRecord,
}

type Visitor<'corpus, 'visitor> = dyn FnMut(Event<'corpus, '_>) -> Result<()> + 'visitor;

impl Corpus {
    pub(super) fn open(
        set: Set,
        field: &str,
        encoding: Encoding,
        edition: Edition,
    ) -> Result<Self> {
        let Set { path, files, is_split } = set;
        let metadata = path.metadata().map_err(|error| Error::input(&path, error))?;
        let is_folder = metadata.is_dir();
        let is_pipe = !is_folder && !metadata.is_file();
        let copy_of_pipe = is_pipe.then(|| copy_pipe(&path)).transpose()?;
        let field = field.into();
        let mut corpus = Self {
            path,
            files: Vec::new(),
            field,
            messages: None,
            encoding,
            is_folder,
            is_split,
            copy_of_pipe,
        };
        for path in files {
            let metadata = corpus.open_file(&path)?.metadata();
            let bytes = metadata.map_err(|error| Error::input(&path, error))?.len();
            let format = corpus.format_of(&path, edition)?;
            corpus.files.push(TextFile { path, format, bytes });
        }
        Ok(corpus)
    }

    pub(super) fn is_split(&self) -> bool {
        self.is_split
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn files(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    pub(super) fn field(&self) -> &str {
        &self.field
    }

    /// The size of its files, as they are stored.
    pub(super) fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    pub(super) fn is_pipe(&self) -> bool {
        self.copy_of_pipe.is_some()
    }

    pub(super) fn has_records(&self) -> bool {
        self.is_folder || self.files.iter().any(|file| file.format != Format::Plain)
    }

    /// A checksum of the content of its files. Their times and sizes would miss some changes.
    pub(super) fn checksum(&self) -> Result<u64> {
        let mut checksum = DefaultHasher::new();
        (self.is_folder, self.encoding.0.name()).hash(&mut checksum);
        for TextFile { path, format, bytes } in &self.files {
            let content = durable::checksum(&self.open_file(path)?)
                .map_err(|error| Error::input(path, error))?;
            // The path within a folder may name the client.
            (self.relative(path), format, bytes, content).hash(&mut checksum);
        }
        Ok(checksum.finish())
    }

    /// Goes through all documents in order. The listener hears how far this `activity` has come.
    pub(super) fn read<'a>(&'a self, activity: &str, visit: &mut Visitor<'a, '_>) -> Result<()> {
        let progress = Progress::new(activity, self.bytes());
        self.files.iter().try_for_each(|file| self.read_file(file, &progress, visit))
    }

    fn read_file<'a>(
        &self,
        TextFile { path, format, .. }: &'a TextFile,
        progress: &Progress,
        visit: &mut Visitor<'a, '_>,
    ) -> Result<()> {
        let file = self.open_file(path)?;
        let text_reader = |file| open_text(progress.counting(file), path, self.encoding);
        let visit_record = &mut |record: Option<&str>| {
            let Some(text) = record else { return visit(Event::NullRecord) };
            visit(Event::Text { text, file: path })?;
            visit(Event::EndOfRecord { file: path })
        };
        match format {
            Format::Parquet => {
                parquet::for_each_record(file, path, &self.field, progress, visit_record)
            }
            Format::JsonLines => {
                json_lines::for_each_record(text_reader(file)?, path, &self.field, visit_record)
            }
            Format::Plain => {
                read_plain(text_reader(file)?, path, visit)?;
                if self.is_folder { visit(Event::EndOfRecord { file: path }) } else { Ok(()) }
            }
        }
    }

    /// Shows `visit` the client that `field` names in each record, whether or not that has text, and its file.
    pub(super) fn read_clients(
        &self,
        field: &str,
        visit: &mut dyn FnMut(&str, &Path) -> Result<()>,
    ) -> Result<()> {
        let progress = Progress::new("finding clients", self.bytes());
        for text_file in &self.files {
            let path = &text_file.path;
            let visit = &mut |name: &str| visit(name, path);
            match (folder::partition(self.relative(path), field), text_file.format) {
                (Some("" | "__HIVE_DEFAULT_PARTITION__"), _) => {
                    return Err(Error::input(path, format!("has no client in `{field}`")));
                }
                (Some(name), _) if self.messages.is_some() => {
                    self.read_objects(text_file, &progress, &mut |_, _| visit(name))?;
                }
                (Some(name), _) => {
                    self.read_file(text_file, &progress, &mut |event| match event {
                        Event::Text { .. } => Ok(()),
                        Event::EndOfRecord { .. } | Event::NullRecord => visit(name),
                    })?
                }
                (None, Format::Parquet) => {
                    parquet::for_each_client(self.open_file(path)?, path, field, &progress, visit)?;
                }
                (None, Format::JsonLines) => {
                    let source = progress.counting(self.open_file(path)?);
                    let reader = open_text(source, path, self.encoding)?;
                    json_lines::for_each_client(reader, path, field, visit)?;
                }
                (None, Format::Plain) => {
                    let problem = "is plain text, and `data.client` needs JSON lines or Parquet";
                    return Err(Error::input(path, problem));
                }
            }
        }
        Ok(())
    }

    fn relative<'a>(&self, file: &'a Path) -> &'a Path {
        file.strip_prefix(&self.path).unwrap_or(file)
    }

    fn open_file(&self, path: &Path) -> Result<File> {
        let stored = self.copy_of_pipe.as_ref().map_or(path, NamedTempFile::path);
        File::open(stored).map_err(|error| Error::input(path, error))
    }

    /// By the name, and for a file that is not named as records, by how it starts.
    fn format_of(&self, path: &Path, edition: Edition) -> Result<Format> {
        let head = read::read_up_to(&mut self.open_file(path)?, 32, path)?;
        let extension = extension(path);
        if head.starts_with(signature::PARQUET)
            || (extension == "parquet" && head.starts_with(b"PAR1"))
        {
            return Ok(Format::Parquet);
        }
        if edition != Edition::First {
            signature::refuse_pointer(&head).map_err(|problem| Error::input(path, problem))?;
            if ["csv", "tsv"].contains(&extension.as_str()) {
                let problem = "is a table, whose header and other columns are no text to learn; save its column of text as JSON lines or Parquet";
                return Err(Error::input(path, problem));
            }
        }
        // This also refuses any other kind of file before the work starts.
        let start = start_of(self.open_file(path)?, path, self.encoding)?;
        match extension.as_str() {
            "parquet" => Err(Error::input(path, "does not start as a Parquet file does")),
            "jsonl" | "ndjson" | "json" => Ok(Format::JsonLines),
            "txt" if json_lines::starts_with_record(&start, Some(&self.field)) => {
                Ok(Format::JsonLines)
            }
            "txt" => Ok(Format::Plain),
            _ if json_lines::starts_with_record(&start, None) => Ok(Format::JsonLines),
            _ => Ok(Format::Plain),
        }
    }
}

/// What a file in a folder is to a corpus whose records have their text in `field`.
pub(super) fn kind_of(path: &Path, field: &str, encoding: Encoding) -> Kind {
    let has_records = || {
        let start = start_of(File::open(path).ok()?, path, encoding).ok()?;
        // A pointer may stand for records.
        signature::refuse_pointer(start.as_bytes()).ok()?;
        Some(json_lines::starts_with_record(&start, Some(field)))
    };
    match extension(path).as_str() {
        "txt" if has_records() != Some(true) => Kind::Data("plain text"),
        // One that cannot be read stays in, so that it is refused.
        "json" if has_records() == Some(false) => Kind::Other,
        "txt" | "json" | "jsonl" | "ndjson" | "parquet" => Kind::Data("records"),
        _ => Kind::Other,
    }
}

/// `source` is the content of `path`, which may be packed.
fn open_text(
    source: impl Read + 'static,
    path: &Path,
    encoding: Encoding,
) -> Result<TextReader<'_>> {
    let mut source = read::unpack(source, path)?;
    let head = read::read_up_to(&mut source, signature::HEAD, path)?;
    if let Some(kind) = signature::describe(&head) {
        return Err(Error::input(path, format!("is {kind}, and cannot be read as text")));
    }
    Ok(TextReader::of_data(Cursor::new(head).chain(source), path, encoding))
}

fn start_of(file: File, path: &Path, encoding: Encoding) -> Result<String> {
    Ok(open_text(file, path, encoding)?.next_part()?.unwrap_or_default())
}

fn copy_pipe(path: &Path) -> Result<NamedTempFile> {
    let content = read::read_all(path)?;
    let failed = |error| Error::output(std::env::temp_dir(), error);
    let mut copy = NamedTempFile::new().map_err(failed)?;
    io::Write::write_all(&mut copy, &content).map_err(failed)?;
    Ok(copy)
}

fn read_plain<'a>(
    mut reader: TextReader,
    file: &'a Path,
    visit: &mut Visitor<'a, '_>,
) -> Result<()> {
    let mut line_bytes = 0;
    while let Some(text) = reader.next_part()? {
        line_bytes = text.rfind('\n').map_or(line_bytes + text.len(), |at| text.len() - at - 1);
        if line_bytes > LONGEST_LINE {
            let problem = format!(
                "has a line of more than {} GiB, the most that is read",
                LONGEST_LINE >> 30
            );
            return Err(Error::input(file, problem));
        }
        visit(Event::Text { text: &text, file })?;
    }
    Ok(())
}
