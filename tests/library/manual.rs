//! The Rust code in the manual, in the surroundings that it needs to compile.

use std::fs;
use std::path::{Path, PathBuf};

use manynode::models::Mlp;
use manynode::prelude::*;
use manynode::{Experiment, Result};
use manynode_testkit::{Test, tests};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu: all_rust_in_the_manual_stands_in_a_file_that_is_compiled]
}

fn all_rust_in_the_manual_stands_in_a_file_that_is_compiled(_: &Device) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut compiled = bare(include_str!("manual.rs"));
    for example in files(&root.join("examples"), "rs") {
        compiled += &bare(&fs::read_to_string(example).unwrap());
    }

    let mut pages = files(&root.join("docs"), "md");
    pages.push(root.join("README.md"));
    // It shows the engine's own code, and none that a user would write.
    pages.retain(|page| !page.ends_with("architecture.md"));

    let mut paragraphs = 0;
    for page in pages {
        let text = fs::read_to_string(&page).unwrap().replace('\r', "");
        for from_block in text.split("```rust\n").skip(1) {
            let (block, _) = from_block.split_once("```").unwrap();
            for paragraph in block.split("\n\n") {
                assert!(compiled.contains(&bare(paragraph)), "{page:?} alone has:\n{paragraph}");
                paragraphs += 1;
            }
        }
    }
    assert!(paragraphs > 0);
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

/// The code without its comments and spaces.
fn bare(code: &str) -> String {
    let lines = code.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    lines.flat_map(str::split_whitespace).collect()
}

#[expect(dead_code, unused_variables, reason = "these only have to compile")]
mod snippets {
    use super::*;

    fn running_a_configuration() -> Result<()> {
        let experiment = Experiment::from_toml("nodes = 8\nsteps = 200\nstrategy.sync_every = 50")?;
        let summary = experiment.set("optimizer.lr=3e-3")?.run_in("runs/first")?;
        println!("{:.4}", summary.val_loss.unwrap());
        Ok(())
    }

    fn listening() {
        manynode::listen(|message: &manynode::Message| eprintln!("{message}"));
    }

    fn building_a_run<D>(model: Mlp, data: D, held_out: D) -> Result<()>
    where
        D: Dataset<Batch = <Mlp as Model>::Batch> + 'static,
    {
        let outcome = Trainer::new(model, data, Diloco::new(20))
            .validation(held_out)
            .nodes(8)
            .steps(600)
            .optimizer(Adam::decoupled(1e-2))
            .train()?;
        Ok(())
    }

    fn planning_a_strategy(fleet: &mut Fleet) -> Result<()> {
        if fleet.gradients.has_values() {
            fleet.gradients.map(|gradients| gradients.sign())?;
        }
        Ok(())
    }
}
