use manynode::{DeviceInfo, Result};
use serde::Serialize;

use crate::cli::caller::Caller;
use crate::cli::output::{self, row};

/// A device as JSON output shows it.
#[derive(Serialize)]
pub(super) struct Description {
    pub(super) name: String,
    pub(super) model: String,
    pub(super) driver: String,
    pub(super) software: bool,
    /// Why it cannot be used.
    problem: Option<String>,
}

impl From<DeviceInfo> for Description {
    fn from(DeviceInfo { name, model, driver, is_software, problem, .. }: DeviceInfo) -> Self {
        Self { name, model, driver, software: is_software, problem }
    }
}

pub(in crate::cli) fn run(caller: &Caller) -> Result<()> {
    let automatic = DeviceInfo::find("auto")?.name;
    let devices: Vec<_> = DeviceInfo::all().into_iter().map(Description::from).collect();
    caller.result(&devices, |devices| {
        let line = |device: &Description| {
            let remark = if device.name == automatic {
                "chosen by auto"
            } else if device.problem.is_some() {
                "cannot be used"
            } else if device.software {
                "software adapter"
            } else {
                ""
            };
            row![device.name, device.model, device.driver, remark]
        };
        let rows = [row!["device", "model", "driver", ""]].into_iter();
        let mut parts = vec![output::table(rows.chain(devices.iter().map(line)), 4)];
        for Description { name, problem, .. } in devices {
            parts.extend(problem.as_ref().map(|problem| format!("{name}: {problem}")));
        }
        parts.extend(DeviceInfo::why_no_cuda().map(|why| format!("No CUDA: {why}.")));
        parts.join("\n\n")
    })
}
