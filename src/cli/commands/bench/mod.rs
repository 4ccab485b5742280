//! `bench`: the kernels against the device's own bandwidth, and whole workloads.

mod cases;
mod kernels;
mod memory;
mod orthogonalise;
mod timing;
mod workloads;

use std::time::Duration;

use manynode::Result;
use manynode_base::{format_bytes, require};
use serde::Serialize;

use self::kernels::KernelResult;
use self::orthogonalise::NewtonSchulzResult;
use self::timing::Spread;
use self::workloads::{Selection, WorkloadResult};
use super::devices::Description;
use crate::cli::args::BenchArgs;
use crate::cli::caller::Caller;
use crate::cli::job::open_device;
use crate::cli::output::{self, row};

#[derive(Serialize)]
struct Report {
    version: &'static str,
    device: Description,
    kernels: Vec<KernelResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    newton_schulz: Option<NewtonSchulzResult>,
    workloads: Vec<WorkloadResult>,
}

pub(in crate::cli) fn run(args: &BenchArgs, caller: &Caller) -> Result<()> {
    require(
        args.seconds > 0.0 && args.seconds <= 3600.0,
        "--seconds",
        "above 0 and at most 3600",
        args.seconds,
    )?;
    let names = [
        &["kernels", "workloads", orthogonalise::NAME][..],
        &kernels::names(),
        &workloads::names(),
    ]
    .concat();
    for name in &args.only {
        require(
            names.contains(&name.as_str()),
            "--only",
            format!("some of {}", names.join(", ")),
            name,
        )?;
    }
    let is_wanted = |name: &str| {
        args.only.is_empty() || args.only.iter().any(|it| it == "kernels" || it == name)
    };
    let (info, device) = open_device(&args.device)?;
    let budget = Duration::from_secs_f64(args.seconds);
    let workloads = Selection::new(args, &info, &device)?;
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        kernels: kernels::measure(&device, budget, is_wanted)?,
        newton_schulz: is_wanted(orthogonalise::NAME)
            .then(|| orthogonalise::measure(&device, budget))
            .transpose()?,
        workloads: workloads.measure(&device, budget)?,
        device: info.into(),
    };
    caller.result(&report, describe)
}

fn describe(report: &Report) -> String {
    let Description { name, model, driver, software, .. } = &report.device;
    let caveat =
        if *software { "\nThis is a software adapter: these are not GPU figures." } else { "" };
    let mut parts =
        vec![format!("manynode {} on {name}: {model}; {driver}{caveat}", report.version)];
    let spread = |it: &Spread| format!("±{:.0} %", 50.0 * (it.high - it.low) / it.median);
    if !report.kernels.is_empty() {
        let header = row![
            "kernel",
            "nodes",
            "width",
            "GB/s",
            "spread",
            "in-place GB/s",
            "share",
            "Burn's GB/s"
        ];
        let line = |it: &KernelResult| {
            let [ours, plain, burn] =
                [Some(it.gb_per_second), Some(it.in_place_gb_per_second), it.burn_gb_per_second]
                    .map(|it| it.map_or_else(|| "-".into(), |it| format!("{:.1}", it.median)));
            row![
                it.kernel,
                it.nodes,
                it.width,
                ours,
                spread(&it.gb_per_second),
                plain,
                format!("{:.0} %", 100.0 * it.share),
                burn
            ]
        };
        parts.push(output::table([header].into_iter().chain(report.kernels.iter().map(line)), 1));
    }
    if let Some(NewtonSchulzResult { gflop_per_second: rate, share_of_peak }) =
        &report.newton_schulz
    {
        let share = output::percent(*share_of_peak);
        parts.push(format!(
            "{}: {:.1} GFLOP/s {}, {share} of the peak",
            orthogonalise::NAME,
            rate.median,
            spread(rate)
        ));
    }
    if !report.workloads.is_empty() {
        let header = row![
            "workload",
            "strategy",
            "nodes",
            "parameters",
            "node-steps/s",
            "spread",
            "tokens/s",
            "of peak",
            "memory"
        ];
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let line = |it: &WorkloadResult| {
            let rate = &it.node_steps_per_second;
            row![
                it.workload,
                it.strategy,
                it.nodes,
                it.params,
                format!("{:.1}", rate.median),
                spread(rate),
                or_dash(it.tokens_per_second.map(|it| format!("{:.0}", it.median))),
                or_dash(it.share_of_peak.map(|it| format!("{:.0} %", 100.0 * it))),
                or_dash(it.peak_bytes.map(format_bytes))
            ]
        };
        parts.push(output::table([header].into_iter().chain(report.workloads.iter().map(line)), 2));
    }
    parts
        .push("Figures are medians; the spread is half the distance between the quartiles.".into());
    parts.join("\n\n")
}
