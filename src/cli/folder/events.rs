//! TensorBoard's event file: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use crc::{CRC_32_ISCSI, Crc};
use manynode::{Error, Observer, Record, Result};
use prost::Message;

use super::Folder;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".manynode";

pub(in crate::cli) struct EventLog {
    path: PathBuf,
    file: File,
}

impl EventLog {
    /// Replaces the folder's event file by one that holds `history`.
    pub(in crate::cli) fn create(folder: &Folder, history: &[Record]) -> Result<Self> {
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
        history.iter().try_for_each(|record| log.observe(record).map(drop))?;
        Ok(log)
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

impl Observer for EventLog {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        let scalars =
            Record::COLUMNS.iter().zip(record.values()).filter(|(name, _)| **name != "step");
        let values = scalars.filter_map(|(name, value)| {
            Some(Value { tag: name.to_string(), simple_value: Some(value? as f32) })
        });
        let summary = Some(Summary { values: values.collect() });
        self.append(&Event {
            wall_time: now(),
            step: record.step as i64,
            file_version: None,
            summary,
        })
        .map(ControlFlow::Continue)
    }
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
}
