//! TensorBoard's event file: protocol buffers in TFRecord frames.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use crc::{CRC_32_ISCSI, Crc};
use manynode_base::settings::table::{flatten, plain};
use manynode_base::{Error, Result};
use manynode_store::Folder;
use manynode_train::History;
use prost::Message;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".manynode";
/// TensorFlow's numbers for the types of a tensor.
const FLOAT: i32 = 1;
const STRING: i32 = 7;

pub(crate) struct EventLog {
    path: PathBuf,
    file: File,
}

impl EventLog {
    /// Replaces the folder's event file by one that holds the settings, and a summary of the model.
    pub(crate) fn create(folder: &Folder, settings: &toml::Table, model: &str) -> Result<Self> {
        for entry in fs::read_dir(folder.path()).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
            {
                fs::remove_file(entry.path())
                    .map_err(|error| Error::output(entry.path(), error))?;
            }
        }
        let path = folder.path().join(format!("{PREFIX}{:.0}{SUFFIX}", now()));
        let mut log =
            Self { file: File::create(&path).map_err(|error| Error::output(&path, error))?, path };
        log.append(&Event {
            wall_time: now(),
            file_version: Some("brain.Event:2".into()),
            ..Event::default()
        })?;
        let listed: Vec<_> =
            flatten(settings).iter().map(|(key, value)| format!("{key} = {value}")).collect();
        log.append_values(
            0,
            vec![
                text("settings", &listed.join("\n")),
                text("model", model),
                hyperparameters(settings),
            ],
        )?;
        Ok(log)
    }

    /// Appends the rows from `first` on. The first column is the step.
    pub(crate) fn catch_up(&mut self, history: &History, first: usize) -> Result<()> {
        for row in first..history.len() {
            let scalar = |(name, value): (&str, Option<f64>)| {
                Some(Value {
                    tag: name.into(),
                    simple_value: Some(value? as f32),
                    ..Value::default()
                })
            };
            let mut figures = history.row(row);
            let step = figures.next().and_then(|step| step.1).unwrap_or_default();
            self.append_values(step as i64, figures.filter_map(scalar).collect())?;
        }
        Ok(())
    }

    fn append_values(&mut self, step: i64, values: Vec<Value>) -> Result<()> {
        self.append(&Event {
            wall_time: now(),
            step,
            file_version: None,
            summary: Some(Summary { values }),
        })
    }

    fn append(&mut self, event: &Event) -> Result<()> {
        const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
        let masked_crc = |bytes: &[u8]| {
            CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let payload = event.encode_to_vec();
        let length = (payload.len() as u64).to_le_bytes();
        let frame = [&length[..], &masked_crc(&length), &payload, &masked_crc(&payload)].concat();
        self.file.write_all(&frame).map_err(|error| Error::output(&self.path, error))
    }
}

fn for_plugin(tag: &str, name: &str, content: Vec<u8>, tensor: Tensor) -> Value {
    let metadata = Metadata { plugin: Some(Plugin { name: name.into(), content }) };
    Value { tag: tag.into(), simple_value: None, tensor: Some(tensor), metadata: Some(metadata) }
}

/// TensorBoard reads Markdown, in which indented lines stay as they are.
fn text(tag: &str, lines: &str) -> Value {
    let block = lines.lines().map(|line| format!("    {line}\n")).collect();
    for_plugin(
        tag,
        "text",
        Vec::new(),
        Tensor { dtype: STRING, floats: Vec::new(), strings: vec![block] },
    )
}

fn hyperparameters(settings: &toml::Table) -> Value {
    let typed = |(key, value): (String, &toml::Value)| {
        let number = value.as_float().or(value.as_integer().map(|it| it as f64));
        let flag = value.as_bool();
        (
            key,
            Setting {
                number,
                flag,
                text: (number.is_none() && flag.is_none()).then(|| plain(value)),
            },
        )
    };
    let session = Session { settings: flatten(settings).into_iter().map(typed).collect() };
    let content = Hyperparameters { session: Some(session) }.encode_to_vec();
    for_plugin(
        "_hparams_/session_start_info",
        "hparams",
        content,
        Tensor { dtype: FLOAT, floats: vec![0.0], strings: Vec::new() },
    )
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_secs_f64())
}

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(string, repeated, tag = "8")]
    strings: Vec<String>,
}

#[derive(Message)]
struct Metadata {
    #[prost(message, optional, tag = "1")]
    plugin: Option<Plugin>,
}

#[derive(Message)]
struct Plugin {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes, tag = "2")]
    content: Vec<u8>,
}

#[derive(Message)]
struct Hyperparameters {
    #[prost(message, optional, tag = "3")]
    session: Option<Session>,
}

#[derive(Message)]
struct Session {
    #[prost(btree_map = "string, message", tag = "1")]
    settings: BTreeMap<String, Setting>,
}

#[derive(PartialEq, Message)]
struct Setting {
    #[prost(double, optional, tag = "2")]
    number: Option<f64>,
    #[prost(string, optional, tag = "3")]
    text: Option<String>,
    #[prost(bool, optional, tag = "4")]
    flag: Option<bool>,
}
