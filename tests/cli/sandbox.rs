//! A temporary folder in which to run the binary.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use assert_cmd::assert::OutputAssertExt;
use serde_json::Value;

pub(crate) struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub(crate) fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    /// The cells under `name` in a CSV file without quotes.
    pub(crate) fn column(&self, file: &str, name: &str) -> Vec<String> {
        let text = self.text(file);
        let mut rows = text.lines().map(|line| line.split(',').collect::<Vec<_>>());
        let at = rows.next().unwrap().iter().position(|it| *it == name).unwrap();
        rows.map(|cells| cells[at].to_owned()).collect()
    }

    /// `line` is cut at its spaces. A word with `=` gets a `--set`, and runs default to the CPU.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_manynode"));
        for word in line.split_whitespace() {
            if word
                .split_once('=')
                .is_some_and(|(key, _)| !key.starts_with('-') && !key.contains('/'))
            {
                command.arg("--set");
            }
            command.arg(word);
        }
        if ["train", "compare", "tune", "eval", "evolve", "rl", "league"]
            .iter()
            .any(|it| line.starts_with(it))
            && !line.contains("--device")
        {
            command.args(["--device", "cpu"]);
        }
        command.current_dir(self.0.path()).env("MANYNODE_CACHE", self.path("cache"));
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// The same as the last arguments of another program, such as a shell that sets limits.
    pub(crate) fn under(&self, wrapper: &[&str], line: &str) -> Command {
        let inner = self.command(line);
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(self.0.path());
        command
    }

    /// The same under `mpirun`.
    #[cfg(feature = "mpi")]
    pub(crate) fn on_ranks(&self, ranks: usize, line: &str) -> Command {
        let alone = self.command(line);
        let mut command = manynode_testkit::mpirun(ranks, env!("CARGO_BIN_EXE_manynode"));
        command.args(alone.get_args()).current_dir(self.0.path());
        command.env("MANYNODE_CACHE", self.path("cache"));
        command
    }

    pub(crate) fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub(crate) fn output(&self, line: &str) -> String {
        String::from_utf8(self.command(line).assert().success().get_output().stdout.clone())
            .unwrap()
    }

    /// The standard error of a command that must succeed.
    #[track_caller]
    pub(crate) fn stderr(&self, line: &str) -> String {
        String::from_utf8(self.command(line).assert().success().get_output().stderr.clone())
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.output(&format!("{line} --json"))).unwrap()
    }

    /// Checks that a command ends with `status`, prints no result, and says all of `expected`.
    #[track_caller]
    pub(crate) fn assert_fails(&self, line: &str, status: i32, expected: &[&str]) {
        let output = self.run(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (output.status.code(), output.stdout.len()),
            (Some(status), 0),
            "{line}: {message}"
        );
        assert!(
            expected.iter().all(|part| message.contains(part)),
            "{line}: {expected:?} are not all in: {message}"
        );
    }

    /// Checks that two runs left the same model and metrics.
    #[track_caller]
    pub(crate) fn assert_same_run(&self, first: &str, second: &str) {
        for file in ["model.safetensors", "metrics.csv"] {
            assert!(
                self.read(&format!("{first}/{file}")) == self.read(&format!("{second}/{file}")),
                "{file} of {first} and {second} differ"
            );
        }
    }
}

pub(crate) fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

/// Settings of a GPT that trains in no time.
pub(crate) const TINY_GPT: &str =
    "model.kind=gpt model.layers=1 model.width=16 model.context=8 data.batch_size=4";
