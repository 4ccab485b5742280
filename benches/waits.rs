//! Does one job of `waits.py` through the library: `waits JOB OUT INPUTS...`.

use std::path::PathBuf;

use manynode::experiment::{Export, report};
use manynode::{Experiment, LanguageModel, Registry, Result, SavedRun};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [job, out, inputs @ ..] = arguments.as_slice() else {
        println!("benches/waits.py runs this program; name it in --library");
        return Ok(());
    };
    let inputs = Vec::from_iter(inputs.iter().map(PathBuf::from));
    let registry = &Registry::default();
    match job.as_str() {
        "sample" => {
            let model = LanguageModel::open(&inputs[0], &["device=cpu"], registry)?;
            model.sample(None, 1, &model.sampling()?).map(drop)
        }
        "export" => SavedRun::open(&inputs[0], registry)?.export(out, Export::default()).map(drop),
        "report" => report(&inputs, &[], registry)?.write(out),
        _ => Experiment::from_file(&inputs[0], registry)?.run_in(out).map(drop),
    }
}
