use manynode_base::Result;
use manynode_experiment::{Averaged, average};

use crate::cli::args::AverageArgs;
use crate::cli::output;

pub(in crate::cli) fn run(args: &AverageArgs, json: bool) -> Result<()> {
    let averaged = average(&args.files, &args.out, args.overwrite)?;
    output::result(&averaged, json, |Averaged { files, tensors, out, .. }| {
        format!("wrote the mean of {files} files, {tensors} tensors, to {out}")
    })
}
