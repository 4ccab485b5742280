//! Finds the files of a corpus that are trained on, and those that are held out.

mod copies;
mod guess;
mod names;
mod walk;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use manynode_base::{Error, Result};

pub use self::guess::kind_of_data;
use self::names::Split;
pub(crate) use self::names::{extension, partition};
use self::walk::Walk;
use crate::rules::{Edition, Remarks, Validation};

/// The share of a corpus that is held out, unless it has a validation split.
pub(crate) const USUAL_FRACTION: f64 = 0.1;

/// A file by itself, or some files of a folder.
#[derive(Clone)]
pub(crate) struct Set {
    /// The file or folder.
    pub(crate) path: PathBuf,
    pub(crate) files: Vec<PathBuf>,
    /// Whether it is the validation split of a folder that is also trained on.
    pub(crate) is_split: bool,
}

pub(crate) enum HeldOut {
    Fraction(f64),
    Set(Set),
}

/// What a reader makes of a file in a folder.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// Data of the named form. A set has one form.
    Data(&'static str),
    /// It is read together with a file of data.
    Companion,
    /// It is read only if the folder has no data of a known form.
    Other,
}

pub(crate) struct Finder<'a> {
    pub(crate) edition: Edition,
    pub(crate) kind_of: &'a dyn Fn(&Path) -> Kind,
    pub(crate) remarks: &'a mut Remarks,
}

/// A file of data in a folder.
struct Found {
    path: PathBuf,
    kind: Kind,
    split: Split,
}

impl Finder<'_> {
    /// The training set that `path` stands for, and what is held out. Where a model is only scored, `path`
    /// is empty, and the validation set stands in for both.
    pub(crate) fn sets(
        mut self,
        path: &Path,
        validation: Option<&Validation>,
    ) -> Result<(Set, HeldOut)> {
        let other = validation.and_then(Validation::path);
        if let Some(other) = other.filter(|_| path.as_os_str().is_empty()) {
            let set = self.validation_set(other, other)?;
            if set.is_split {
                self.note("the validation set", &set.files);
            }
            return Ok((set.clone(), HeldOut::Set(set)));
        }
        let mut split = Vec::new();
        let mut files = vec![path.to_owned()];
        if path.is_dir() {
            let mut found = self.data_in(path, other)?;
            if validation.is_none() {
                split = take(&mut found, Split::Validation);
            }
            let has_validation =
                !split.is_empty() || other.is_some_and(|it| it.starts_with(path) && it != path);
            files = self.training_files(path, found, has_validation)?;
        }
        let held_out = match validation {
            Some(Validation::Fraction(fraction)) => HeldOut::Fraction(*fraction),
            Some(Validation::File(other)) => {
                let set = self.validation_set(other, path)?;
                if !set.is_split {
                    self.remarks.warn_if_same(path, Some(other));
                }
                HeldOut::Set(set)
            }
            None if split.is_empty() => HeldOut::Fraction(USUAL_FRACTION),
            None => {
                let files = self.one_corpus(path, split)?;
                self.note("the validation set", &files);
                HeldOut::Set(Set { path: path.into(), files, is_split: true })
            }
        };
        Ok((Set { path: path.into(), files, is_split: false }, held_out))
    }

    fn training_files(
        &mut self,
        folder: &Path,
        mut found: Vec<Found>,
        has_validation: bool,
    ) -> Result<Vec<PathBuf>> {
        let held_out = Vec::from_iter(found.extract_if(.., |file| file.split > Split::Train));
        let held_out = Vec::from_iter(held_out.into_iter().map(|file| file.path));
        if found.is_empty() {
            let problem = "holds only held-out splits, which are never trained on";
            return Err(unclear(folder, problem, &held_out));
        }
        // Such a file is often the whole, from which the splits were cut.
        let has_split = |split| found.iter().any(|file| file.split == split);
        let has_held_out = has_validation || !held_out.is_empty();
        if has_held_out && has_split(Split::Train) && has_split(Split::Unnamed) {
            found.sort_by_key(|file| file.split);
            let problem = "holds files of no split beside its training split";
            return Err(unclear(folder, problem, found.iter().map(|file| &file.path)));
        }
        let wholes =
            found.iter().filter(|it| it.split == Split::Unnamed && names::is_whole(&it.path));
        let wholes = Vec::from_iter(wholes.map(|file| &file.path));
        if has_held_out && !wholes.is_empty() {
            let problem = "holds a held-out split beside what seems to be the whole corpus";
            return Err(unclear(folder, problem, wholes));
        }
        self.note("left out, as held-out data", &held_out);
        self.one_corpus(folder, found)
    }

    fn validation_set(&mut self, path: &Path, training: &Path) -> Result<Set> {
        let mut set = Set { path: path.into(), files: vec![path.into()], is_split: false };
        if path.is_dir() {
            let mut found = self.data_in(path, Some(training))?;
            let is_whole_data_set = found.iter().any(|file| file.split == Split::Train)
                || path.canonicalize().ok() == training.canonicalize().ok();
            let splits = found.iter().map(|file| file.split);
            let held_out = splits.filter(|&split| split > Split::Train).min();
            if let Some(split) = held_out.filter(|_| is_whole_data_set) {
                found = take(&mut found, split);
                set.is_split = true;
            }
            set.files = self.one_corpus(path, found)?;
        }
        Ok(set)
    }

    /// The files of data in a folder, without those of the `other` set.
    fn data_in(&mut self, folder: &Path, other: Option<&Path>) -> Result<Vec<Found>> {
        let is_first_edition = self.edition == Edition::First;
        let Walk { files, of_other_set } = Walk::of(folder, other)?;
        let shard_of = |path: &Path| shard_name(path, (self.kind_of)(path));
        let other_shards = HashSet::<_>::from_iter(of_other_set.iter().map(|path| shard_of(path)));

        let mut found = Vec::new();
        let mut left_out = Vec::new();
        for path in files {
            let relative = path.strip_prefix(folder).unwrap_or(&path);
            if !is_first_edition && names::is_beside_data(relative) {
                left_out.push(path);
                continue;
            }
            let kind = (self.kind_of)(&path);
            let split = match Split::of(relative) {
                _ if is_first_edition => Split::Unnamed,
                _ if other_shards.contains(&shard_name(&path, kind)) => Split::Test,
                split => split,
            };
            if kind != Kind::Companion {
                found.push(Found { path, kind, split });
            }
        }
        if found.iter().any(|file| file.kind != Kind::Other) {
            let others = Vec::from_iter(found.extract_if(.., |file| file.kind == Kind::Other));
            if !is_first_edition && outweigh(&others, &found) {
                let problem = "holds more files of other kinds than of a kind that is read";
                let listed = found.iter().take(3).chain(&others).map(|file| &file.path);
                return Err(unclear(folder, problem, listed));
            }
            left_out.extend(others.into_iter().map(|file| file.path));
        }
        if found.is_empty() {
            return Err(Error::input(folder, "holds no files of data"));
        }
        left_out.sort();
        self.note("left out, as no part of the data", &left_out);
        Ok(found)
    }

    /// The paths of files that make up one set, with each shard once.
    fn one_corpus(&mut self, folder: &Path, found: Vec<Found>) -> Result<Vec<PathBuf>> {
        let mut files = Vec::from_iter(found.iter().map(|file| file.path.clone()));
        if self.edition == Edition::First {
            return Ok(files);
        }
        let mut shards = HashMap::new();
        for file in &found {
            if file.kind != found[0].kind {
                return Err(unclear(
                    folder,
                    "holds data of two forms",
                    [&found[0].path, &file.path],
                ));
            }
            let twin = *shards.entry(shard_name(&file.path, file.kind)).or_insert(&file.path);
            if extension(twin) != extension(&file.path) {
                return Err(unclear(folder, "holds one shard in two formats", [twin, &file.path]));
            }
        }
        let copies = copies::remove(&mut files)?;
        self.note("left out, as a copy of another file", &copies);
        Ok(files)
    }

    fn note(&mut self, what: &str, files: &[PathBuf]) {
        let Some(first) = files.first().map(|file| file.display()) else { return };
        self.remarks.notes.push(match files.len() - 1 {
            0 => format!("{first} is {what}"),
            more => format!("{first} and {more} more are {what}"),
        });
    }
}

fn take(found: &mut Vec<Found>, split: Split) -> Vec<Found> {
    found.extract_if(.., |file| file.split == split).collect()
}

/// What a shard is called in any format, packed or copied.
fn shard_name(path: &Path, kind: Kind) -> PathBuf {
    let original = names::original(path);
    if kind == Kind::Other { original } else { original.with_extension("") }
}

/// Whether the files of `data` are more likely to be notes on the `others`.
fn outweigh(others: &[Found], data: &[Found]) -> bool {
    let bytes = |files: &[Found]| -> u64 {
        files.iter().filter_map(|file| file.path.metadata().ok()).map(|it| it.len()).sum()
    };
    let is_loose_text = data.iter().all(|file| extension(&file.path) == "txt");
    is_loose_text && others.len() > data.len() && bytes(others) > bytes(data)
}

fn unclear<'a>(
    folder: &Path,
    problem: &str,
    files: impl IntoIterator<Item = &'a PathBuf>,
) -> Error {
    const MOST_LISTED: usize = 12;
    let relative = |file: &PathBuf| file.strip_prefix(folder).unwrap_or(file).display().to_string();
    let mut names = Vec::from_iter(files.into_iter().map(relative));
    if names.len() > MOST_LISTED {
        let more = names.split_off(MOST_LISTED).len();
        names.push(format!("and {more} more"));
    }
    let advice = "name the file or subfolder to read, or move the rest away";
    Error::input(folder, format!("{problem}; {advice}:\n  {}", names.join("\n  ")))
}
