use manynode_base::Result;
use manynode_experiment::{Export, Exported, Registry, SavedRun};
use manynode_train::Precision;

use crate::cli::args::ExportArgs;
use crate::cli::output;

pub(in crate::cli) fn run(args: &ExportArgs, registry: &Registry, json: bool) -> Result<()> {
    let dtype = if args.dtype == "bf16" { Precision::Bf16 } else { Precision::F32 };
    let export = Export::default()
        .adapter(args.adapter)
        .overwrite(args.overwrite)
        .dtype(dtype)
        .shard_bytes(args.shard_size as usize);
    let exported = SavedRun::open(&args.dir, registry)?.export(&args.out, export)?;
    output::result(&exported, json, |Exported { out, files, params, .. }| {
        format!("wrote {params} parameters to {out}: {}", files.join(", "))
    })
}
