//! A timeline in Chrome's trace format, which Perfetto opens.

use manynode_cluster::{Activity, Timeline};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MICROSECONDS: f64 = 1e6;

/// The content of `timeline.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    trace_events: Vec<Event>,
}

#[derive(Serialize, Deserialize)]
struct Event {
    name: String,
    ph: char,
    pid: u32,
    /// The node's number plus one: thread 0 is the kernel's.
    tid: usize,
    ts: f64,
    dur: f64,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    args: Value,
}

impl From<&Timeline> for Trace {
    fn from(timeline: &Timeline) -> Self {
        let event = |name: &str, ph, node: usize, ts, dur, args| Event {
            name: name.into(),
            ph,
            pid: 1,
            tid: node + 1,
            ts,
            dur,
            args,
        };
        let mut trace_events =
            vec![event("process_name", 'M', 0, 0.0, 0.0, json!({ "name": "simulated cluster" }))];
        for (node, lane) in timeline.lanes.iter().enumerate() {
            trace_events.push(event(
                "thread_name",
                'M',
                node,
                0.0,
                0.0,
                json!({ "name": format!("node {node}") }),
            ));
            // In whole microseconds, one span ends exactly where the next starts.
            let mut start = 0.0;
            for &(activity, end) in lane {
                let end = (end * MICROSECONDS).round();
                trace_events.extend(
                    (end > start).then(|| {
                        event(activity.name(), 'X', node, start, end - start, Value::Null)
                    }),
                );
                start = end;
            }
        }
        Self { trace_events }
    }
}

impl From<Trace> for Timeline {
    fn from(trace: Trace) -> Self {
        let mut lanes = std::collections::BTreeMap::<_, Vec<_>>::new();
        for Event { name, tid, ts, dur, .. } in trace.trace_events {
            if let Some(activity) =
                Activity::ALL.into_iter().find(|activity| activity.name() == name)
            {
                lanes.entry(tid).or_default().push((activity, (ts + dur) / MICROSECONDS));
            }
        }
        Self { lanes: lanes.into_values().collect() }
    }
}
