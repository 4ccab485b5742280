use manynode_base::Result;
use manynode_experiment::{Averaged, average};

use crate::cli::args::AverageArgs;
use crate::cli::caller::Caller;

pub(in crate::cli) fn run(args: &AverageArgs, caller: &Caller) -> Result<()> {
    let averaged = average(&args.files, &args.out, args.overwrite)?;
    caller.result(&averaged, |Averaged { files, tensors, out, .. }| {
        format!("wrote the mean of {files} files, {tensors} tensors, to {out}")
    })
}
