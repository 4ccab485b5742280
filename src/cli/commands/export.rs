use manynode_base::Result;
use manynode_experiment::{Export, Exported, SavedRun};
use manynode_train::Precision;

use crate::cli::args::ExportArgs;
use crate::cli::caller::Caller;

pub(in crate::cli) fn run(args: &ExportArgs, caller: &Caller) -> Result<()> {
    let dtype = if args.dtype == "bf16" { Precision::Bf16 } else { Precision::F32 };
    let export = Export::default()
        .adapter(args.adapter)
        .overwrite(args.overwrite)
        .dtype(dtype)
        .shard_bytes(args.shard_size as usize);
    let exported = SavedRun::open(&args.dir, caller.registry)?.export(&args.out, export)?;
    caller.result(&exported, |Exported { out, files, params, .. }| {
        format!("wrote {params} parameters to {out}: {}", files.join(", "))
    })
}
