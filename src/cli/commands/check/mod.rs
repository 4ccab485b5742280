//! `check`: whether a device computes what the CPU does.

mod cases;

use burn::tensor::Device;
use manynode::{Error, Precision, Result};
use manynode_base::{listener, require};
use manynode_kernels::KernelFamily;
use serde::Serialize;

use self::cases::{Case, Results};
use super::devices::Description;
use crate::cli::args::CheckArgs;
use crate::cli::caller::Caller;
use crate::cli::job::open_device;
use crate::cli::output::{self, row};

#[derive(Serialize)]
struct Report {
    version: &'static str,
    device: Description,
    products: Vec<ProductChoice>,
    checks: Vec<Check>,
    passed: bool,
}

/// The kernel that multiplies large matrices at one precision.
#[derive(Serialize)]
struct ProductChoice {
    precision: &'static str,
    kernel: &'static str,
}

#[derive(Serialize)]
struct Check {
    name: String,
    passed: bool,
    /// The largest difference from the CPU's `f32`, as a share of the largest value.
    error: Option<f64>,
    tolerance: f64,
    /// Why the device gave no result.
    failure: Option<String>,
}

pub(in crate::cli) fn run(args: &CheckArgs, caller: &Caller) -> Result<()> {
    let (info, device) = open_device(&args.device)?;
    let precisions: Vec<_> =
        Precision::ALL.iter().copied().filter(|it| it.is_on(&device)).collect();
    let mut trials = trials(&device, &precisions);
    for word in &args.only {
        let is_known = trials.iter().any(|trial| trial.title().contains(word));
        require(is_known, "--only", "parts of the checks' names, such as attention or f32", word)?;
    }
    let is_wanted =
        |title: String| args.only.is_empty() || args.only.iter().any(|it| title.contains(it));
    trials.retain(|trial| is_wanted(trial.title()));

    let checks: Vec<_> = trials.iter().map(|trial| trial.check(&device)).collect::<Result<_>>()?;
    let misses = checks.iter().filter(|check| !check.passed).count();
    let choice = |precision: Precision| ProductChoice {
        precision: precision.name(),
        kernel: KernelFamily::for_products(&device, precision)
            .map_or("vectorised, on the CPU", KernelFamily::description),
    };
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        device: info.into(),
        products: precisions.into_iter().map(choice).collect(),
        passed: misses == 0,
        checks,
    };
    caller.result(&report, describe)?;
    if misses > 0 {
        return Err(Error::device(format!("{misses} of {} checks missed", report.checks.len())));
    }
    Ok(())
}

/// One case at one precision.
struct Trial<'a> {
    case: &'a Case,
    precision: Precision,
    /// The kernels that it is made to use. Otherwise it uses those that a run would.
    family: Option<KernelFamily>,
}

/// A case that multiplies is tried with each family that the device has, unless one is forced.
fn trials(device: &Device, precisions: &[Precision]) -> Vec<Trial<'static>> {
    let mut trials = Vec::new();
    for (case, precision) in cases::all(precisions) {
        let families = KernelFamily::on(device, precision);
        if case.has_families() && !families.is_empty() && KernelFamily::forced().is_none() {
            trials.extend(families.into_iter().map(|it| Trial {
                case,
                precision,
                family: Some(it),
            }));
        } else {
            trials.push(Trial { case, precision, family: None });
        }
    }
    trials
}

impl Trial<'_> {
    fn title(&self) -> String {
        let family = self.family.map(|family| format!(" with {}", family.name()));
        format!("{} in {}{}", self.case.name, self.precision.name(), family.unwrap_or_default())
    }

    fn check(&self, device: &Device) -> Result<Check> {
        let Self { case, precision, family } = *self;
        let name = self.title();
        listener::status(format!("checking {name}"));
        let expected = (case.compute)(&Device::flex(), Precision::F32)?;
        let before = KernelFamily::force(family.or(KernelFamily::forced()));
        let actual = (case.compute)(device, precision);
        KernelFamily::force(before);
        let error = actual.as_ref().ok().map(|actual| largest_error(actual, &expected));
        let tolerance = precision.tolerance();
        let passed = error.is_some_and(|error| error <= tolerance);
        Ok(Check { name, passed, error, tolerance, failure: actual.err().map(|it| it.to_string()) })
    }
}

/// Infinite if the shapes differ, or a value is not a number.
fn largest_error(actual: &Results, expected: &Results) -> f64 {
    if !actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)) {
        return f64::INFINITY;
    }
    let mut largest = 0.0f32;
    for (actual, expected) in actual.iter().zip(expected) {
        let scale = expected.iter().fold(f32::MIN_POSITIVE, |scale, it| scale.max(it.abs()));
        for (actual, expected) in actual.iter().zip(expected) {
            let error = (actual - expected).abs() / scale;
            largest = if error.is_nan() { f32::INFINITY } else { largest.max(error) };
        }
    }
    largest.into()
}

fn describe(report: &Report) -> String {
    let Description { name, model, driver, .. } = &report.device;
    let mut lines = vec![format!("manynode {} on {name}: {model}; {driver}", report.version)];
    for ProductChoice { precision, kernel } in &report.products {
        lines.push(format!("Products in {precision}: {kernel}"));
    }
    let line = |check: &Check| {
        let verdict =
            if check.passed { "ok" } else { check.failure.as_deref().unwrap_or("MISSED") };
        let error = check.error.map_or_else(|| "-".into(), |error| format!("{error:.1e}"));
        row![check.name, error, format!("{:.0e}", check.tolerance), verdict]
    };
    let rows =
        [row!["check", "error", "allowed", ""]].into_iter().chain(report.checks.iter().map(line));
    let passed = report.checks.iter().filter(|check| check.passed).count();
    let total = format!(
        "{passed} of {} checks passed. An error is the largest difference from the CPU's f32, as a share of the largest value.",
        report.checks.len()
    );
    [lines.join("\n"), output::table(rows, 1), total].join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_value_a_missing_one_and_a_failure_are_misses() {
        let check = |compute| {
            let case = &Case { name: "case", compute };
            Trial { case, precision: Precision::F16, family: None }.check(&Device::flex()).unwrap()
        };
        assert!(check(|_, _| Ok(vec![vec![1.0]])).passed);
        let wrong =
            check(|_, at| Ok(vec![vec![1e6], vec![if at == Precision::F32 { 1.0 } else { 1.5 }]]));
        assert!(!wrong.passed && wrong.error == Some(0.5));
        assert!(
            !check(|_, at| Ok(vec![vec![if at == Precision::F32 { 1.0 } else { f32::NAN }, 1.0]]))
                .passed
        );
        assert!(!check(|_, at| Ok(vec![vec![1.0; at.dtype().size()]])).passed);
        assert!(
            !check(|_, at| if at == Precision::F32 {
                Ok(Vec::new())
            } else {
                Err(Error::device("lost"))
            })
            .passed
        );
    }
}
