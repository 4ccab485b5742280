use manynode::{DeviceInfo, Result};
use serde::Serialize;

use crate::cli::output::{self, row};

/// A device as JSON output shows it.
#[derive(Serialize)]
pub(super) struct Description {
    pub(super) name: String,
    pub(super) model: String,
    pub(super) driver: String,
    pub(super) software: bool,
}

impl From<DeviceInfo> for Description {
    fn from(DeviceInfo { name, model, driver, is_software, .. }: DeviceInfo) -> Self {
        Self { name, model, driver, software: is_software }
    }
}

pub(in crate::cli) fn run(json: bool) -> Result<()> {
    let automatic = DeviceInfo::find("auto")?.name;
    let devices: Vec<_> = DeviceInfo::all().into_iter().map(Description::from).collect();
    output::result(&devices, json, |devices| {
        let line = |device: &Description| {
            let remark = if device.name == automatic {
                "chosen by auto"
            } else if device.software {
                "software adapter"
            } else {
                ""
            };
            row![device.name, device.model, device.driver, remark]
        };
        output::table(
            [row!["device", "model", "driver", ""]].into_iter().chain(devices.iter().map(line)),
            4,
        )
    })
}
