use std::path::PathBuf;

use manynode::Partition;
use manynode::data::{CsvConfig, Decimal, Task, TokenType, Validation};

use super::ModelConfig;
use manynode_engine::settings::{Auto, Either};
use manynode_engine::settings::{Read, Section};

#[derive(Clone, Debug)]
pub(in crate::cli) enum DataConfig {
    Digits { validation: f64 },
    Csv(CsvConfig),
    Idx { path: PathBuf, validation: Option<Validation> },
    Text { path: PathBuf, validation: Validation },
    Tokens { path: PathBuf, kind: TokenType, vocab: Option<usize>, validation: Validation },
    SyntheticClasses { features: usize, classes: usize, validation: f64 },
    SyntheticTokens { vocab: usize, validation: f64 },
}

/// How examples reach the nodes.
#[derive(Clone, Copy, Debug)]
pub(in crate::cli) struct Batching {
    pub(in crate::cli) partition: Partition,
    pub(in crate::cli) shuffle: bool,
    pub(in crate::cli) batch_size: usize,
    /// `None` for as few as fit.
    pub(in crate::cli) micro_batches: Option<usize>,
}

/// Whether the data that was asked for is tokens, which decides the default model.
pub(super) fn has_tokens(top: &Section) -> bool {
    let kind =
        top.peek("data.kind").and_then(|kind| kind.as_str()).unwrap_or_default().to_lowercase();
    kind == "text" || kind == "tokens" || top.peek("data.vocab").is_some()
}

pub(super) fn read(section: &mut Section, model: &ModelConfig) -> (DataConfig, Batching) {
    let synthetic = if model.context().is_some() { synthetic_tokens } else { synthetic_classes };
    let kinds: [(_, Read<DataConfig>); 6] = [
        ("digits", digits),
        ("csv", csv),
        ("idx", idx),
        ("text", text),
        ("tokens", tokens),
        ("synthetic", synthetic),
    ];
    let data = section.choice("kind", "digits", &kinds)(section);

    let partitions = [
        ("iid", Some(Partition::Iid)),
        ("contiguous", Some(Partition::Contiguous)),
        ("dirichlet", None),
    ];
    let partition = section.choice("partition", "iid", &partitions);
    let batching = Batching {
        partition: partition.unwrap_or_else(|| Partition::Dirichlet(section.get("alpha", 0.5))),
        shuffle: section.get("shuffle", true),
        batch_size: section.get("batch_size", 32),
        micro_batches: match section.get("micro_batches", Either::First(1)) {
            Either::First(parts) => Some(parts),
            Either::Second(Auto) => None,
        },
    };
    (data, batching)
}

fn as_validation(given: Either<f64, PathBuf>) -> Validation {
    match given {
        Either::First(fraction) => Validation::Fraction(fraction),
        Either::Second(path) => Validation::File(path),
    }
}

fn validation(section: &mut Section, fraction: f64) -> Validation {
    as_validation(section.get("validation", Either::First(fraction)))
}

fn digits(section: &mut Section) -> DataConfig {
    DataConfig::Digits { validation: section.get("validation", 0.2) }
}

fn csv(section: &mut Section) -> DataConfig {
    let mut config = CsvConfig::new(section.required::<PathBuf>("path"));
    config.target = section.get("target", Vec::new());
    config.ignore = section.get("ignore", Vec::new());
    let tasks = [("classification", Task::Classification), ("regression", Task::Regression)];
    config.task = section.choice("task", "classification", &tasks);
    config.normalize = section.get("normalize", config.normalize);
    let marks = [("auto", None), (".", Some(Decimal::Point)), (",", Some(Decimal::Comma))];
    config.decimal = section.choice("decimal", "auto", &marks);
    config.validation = validation(section, 0.2);
    DataConfig::Csv(config)
}

fn idx(section: &mut Section) -> DataConfig {
    DataConfig::Idx {
        path: section.required("path"),
        validation: section.optional("validation").map(as_validation),
    }
}

fn text(section: &mut Section) -> DataConfig {
    DataConfig::Text { path: section.required("path"), validation: validation(section, 0.1) }
}

fn tokens(section: &mut Section) -> DataConfig {
    DataConfig::Tokens {
        path: section.required("path"),
        kind: section.choice(
            "token_type",
            "u16",
            &[("u16", TokenType::U16), ("u32", TokenType::U32)],
        ),
        vocab: section.optional("vocab"),
        validation: validation(section, 0.1),
    }
}

fn synthetic_classes(section: &mut Section) -> DataConfig {
    let (features, classes) = (section.get("features", 64), section.get("classes", 10));
    DataConfig::SyntheticClasses { features, classes, validation: section.get("validation", 0.02) }
}

fn synthetic_tokens(section: &mut Section) -> DataConfig {
    DataConfig::SyntheticTokens {
        vocab: section.get("vocab", 65),
        validation: section.get("validation", 0.02),
    }
}
