use std::path::{Path, PathBuf};

use manynode_base::{Result, listener};
use manynode_report::tailor;
use manynode_search::{report, report_for_params, report_for_plan};

use crate::cli::args::ReportArgs;
use crate::cli::caller::Caller;

pub(in crate::cli) fn run(args: &ReportArgs, caller: &Caller) -> Result<()> {
    let mut report = match (&args.plan, args.params) {
        (Some(plan), _) => report_for_plan(&args.dirs, plan, &args.set, caller.registry)?,
        (None, Some(params)) => report_for_params(&args.dirs, params, &args.set, caller.registry)?,
        (None, None) => report(&args.dirs, &args.set, caller.registry)?,
    };
    if let Some(loss) = args.target.target_loss {
        report = report.target_loss(loss);
    }
    let page = page(args);
    report.write(&page)?;
    caller.wrote(&page);
    report.notes().iter().for_each(listener::note);
    if caller.json {
        report.caveats().iter().for_each(listener::note);
    }
    listener::status(format!("wrote {}", page.display()));
    caller.result(&tailor::rows(&report), |_| report.to_string())
}

fn page(args: &ReportArgs) -> PathBuf {
    let is_as_trained = args.set.is_empty() && args.params.is_none() && args.plan.is_none();
    let name = if is_as_trained { "report.html" } else { "retimed.html" };
    let is_page = |path: &Path| {
        path.extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("html") || it.eq_ignore_ascii_case("htm"))
    };
    match (&args.out, &args.dirs[..]) {
        (Some(out), _) if is_page(out) => out.clone(),
        (Some(folder), _) | (None, [folder]) => folder.join(name),
        (None, _) => name.into(),
    }
}
