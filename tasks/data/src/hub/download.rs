//! Downloads a repository's files into Hugging Face's cache.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use manynode_base::durable::write_atomically;
use manynode_base::listener::Progress;
use manynode_base::{Error, Result};
use manynode_train::weights;
use ureq::http::StatusCode;

use super::client::{Client, Failure};
use super::{PREFIX, Part, Repository, TOKENIZER_COMPANIONS};

const ATTEMPTS: u32 = 4;

struct Download<'a> {
    client: Client,
    repository: &'a Repository<'a>,
    /// Held so that, of several runs or ranks, one downloads while the others wait.
    lock: Option<File>,
}

/// Gets whatever the cache lacks of `part`.
pub(super) fn fetch(repository: &Repository, part: Part) -> Result<()> {
    if settled_commit(repository, part).is_some_and(|commit| is_whole(repository, &commit, part)) {
        return Ok(());
    }
    let download = Download { lock: lock(repository), client: Client::new(), repository };
    let commit = match settled_commit(repository, part) {
        Some(commit) => commit,
        None => download.move_to_main(part)?,
    };
    // These come first, so that a part whose own files are there has been downloaded in full.
    for file in companions(part) {
        download.companion(&commit, file)?;
    }
    download.required_file(&commit, part.first_file())?;
    if part == Part::Model { download.weights(&commit) } else { Ok(()) }
}

/// The commit in the cache, if that has what takes long to download. Otherwise the main branch is asked for.
fn settled_commit(repository: &Repository, part: Part) -> Option<String> {
    let commit = repository.commit()?;
    let has = |part: Part| part.is_in(&repository.snapshot(&commit));
    (has(Part::Model) || (part == Part::Tokenizer && has(part))).then_some(commit)
}

fn is_whole(repository: &Repository, commit: &str, part: Part) -> bool {
    let snapshot = repository.snapshot(commit);
    let is_known =
        |file| snapshot.join(file).is_file() || absence_mark(repository, commit, file).exists();
    part.is_in(&snapshot) && companions(part).into_iter().all(is_known)
}

/// The files that not every repository has.
fn companions(part: Part) -> Vec<&'static str> {
    match part {
        Part::Config => Vec::new(),
        Part::Tokenizer => [&TOKENIZER_COMPANIONS[..], &["config.json"]].concat(),
        Part::Model => vec!["generation_config.json", "adapter_config.json", "chat_template.jinja"],
    }
}

/// How Hugging Face's tools note that a commit has no such file.
fn absence_mark(repository: &Repository, commit: &str, file: &str) -> PathBuf {
    repository.folder.join(".no_exist").join(commit).join(file)
}

/// Waits for the repository's lock. Some file systems have none.
fn lock(repository: &Repository) -> Option<File> {
    let folder = repository.folder.with_file_name(".locks").join(repository.folder.file_name()?);
    fs::create_dir_all(&folder).ok()?;
    let file = File::create(folder.join("manynode.lock")).ok()?;
    file.lock().ok().map(|()| file)
}

fn make_room_for(file: &Path) -> Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file)).map_err(|error| Error::output(file, error))
}

impl Download<'_> {
    /// Makes the cache name the newest commit, and returns that.
    fn move_to_main(&self, part: Part) -> Result<String> {
        let file = part.first_file();
        let commit = self.retried(file, || self.client.main_commit(self.repository.name, file))?;
        let commit = commit.ok_or_else(|| self.absent(file))?;
        if self.repository.commit().as_ref() != Some(&commit) {
            make_room_for(&self.repository.reference())?;
            write_atomically(&self.repository.reference(), commit.as_bytes())?;
        }
        Ok(commit)
    }

    /// Takes the first form of the weights that the repository has.
    fn weights(&self, commit: &str) -> Result<()> {
        let snapshot = self.repository.snapshot(commit);
        let names = weights::file_names(&snapshot)?;
        // One that the cache has, or has begun, is not fetched in another form.
        let cached = names.iter().position(|name| snapshot.join(name).is_file());
        for name in &names[cached.unwrap_or(0)..] {
            if self.file(commit, name)? {
                let shards = super::shards(&snapshot.join(name))?;
                return shards.iter().try_for_each(|shard| self.required_file(commit, shard));
            }
        }
        Err(self.absent(&names.join(" or ")))
    }

    /// One that the repository lacks is noted, so that it is not asked for again.
    fn companion(&self, commit: &str, file: &str) -> Result<()> {
        let mark = absence_mark(self.repository, commit, file);
        if mark.exists() || self.file(commit, file)? {
            return Ok(());
        }
        make_room_for(&mark)?;
        fs::write(&mark, "").map_err(|error| Error::output(&mark, error))
    }

    fn required_file(&self, commit: &str, file: &str) -> Result<()> {
        if self.file(commit, file)? { Ok(()) } else { Err(self.absent(file)) }
    }

    /// Whether the repository has it. If so, it is in the cache now.
    fn file(&self, commit: &str, file: &str) -> Result<bool> {
        let path = self.repository.snapshot(commit).join(file);
        if path.is_file() {
            return Ok(true);
        }
        // Without a lock, processes must not write to one file.
        let owner = if self.lock.is_some() { 0 } else { std::process::id() };
        let partial =
            self.repository.folder.join(format!("blobs/{commit}-{file}-{owner}.incomplete"));
        make_room_for(&partial)?;
        if !self.retried(file, || self.go_on(commit, file, &partial))? {
            return Ok(false);
        }
        make_room_for(&path)?;
        fs::rename(&partial, &path).map_err(|error| Error::output(&path, error))?;
        Ok(true)
    }

    /// Adds the rest of a file to `partial`, if the repository has that file.
    fn go_on(
        &self,
        commit: &str,
        file: &str,
        partial: &Path,
    ) -> std::result::Result<bool, Failure> {
        let start = partial.metadata().map_or(0, |it| it.len());
        let Some(response) = self.client.get(self.repository.name, commit, file, start)? else {
            return Ok(false);
        };
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        let body = response.into_body();
        let progress = Progress::new(
            &file.escape_debug().to_string(),
            start + body.content_length().unwrap_or(0),
        );
        progress.advance(start);
        let append = || {
            let mut output =
                File::options().create(true).write(true).truncate(false).open(partial)?;
            output.set_len(start)?;
            output.seek(SeekFrom::End(0))?;
            io::copy(&mut progress.counting(body.into_reader()), &mut output)?;
            output.sync_all()
        };
        append().map(|()| true).map_err(|error| Failure::Passing(error.to_string()))
    }

    fn retried<T>(
        &self,
        file: &str,
        attempt: impl Fn() -> std::result::Result<T, Failure>,
    ) -> Result<T> {
        let mut attempts = 1;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Passing(_)) if attempts < ATTEMPTS => {
                    sleep(Duration::from_millis(250) * attempts * attempts);
                    attempts += 1;
                }
                Err(Failure::Passing(cause) | Failure::Lasting(cause)) => {
                    return Err(self.failed(file, &cause));
                }
            }
        }
    }

    fn absent(&self, file: &str) -> Error {
        self.failed(file, "the hub has no such file, or no model of that name")
    }

    fn failed(&self, file: &str, cause: &str) -> Error {
        let name = format!("{PREFIX}{}", self.repository.name);
        Error::input(name, format!("{file} could not be downloaded: {cause}"))
    }
}
