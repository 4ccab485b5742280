//! What the name of a file in a corpus says about it.

use std::path::{Path, PathBuf};

const PACKED: [&str; 3] = [".gz", ".zst", ".zstd"];

/// Files about the data, by their name up to the first dot.
const PAPERS: [&str; 20] = [
    "authors",
    "changelog",
    "checksums",
    "citation",
    "contributing",
    "copying",
    "copyright",
    "dataset_dict",
    "dataset_info",
    "dataset_infos",
    "licence",
    "license",
    "licenses",
    "manifest",
    "md5sums",
    "metadata",
    "notice",
    "readme",
    "requirements",
    "sha256sums",
];

/// What follows a dot in the name of a file that is still being written, or only points to data.
const UNFINISHED: [&str; 9] =
    ["bak", "crc", "crdownload", "dvc", "incomplete", "inprogress", "lock", "partial", "tmp"];

/// How the orders and offsets that Megatron and its kin keep beside their tokens end.
const INDICES: [&str; 4] = ["_idx.npy", "_index.npy", ".idx.npy", "index.json"];

/// The part of a data set that a file belongs to. The later ones are kept further from training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Split {
    Unnamed,
    Train,
    Validation,
    Test,
}

impl Split {
    /// By the words of a path within the corpus: those that `datasets` knows, and a few more.
    pub(super) fn of(relative: &Path) -> Self {
        let mut split = Self::Unnamed;
        for (depth, part) in relative.iter().rev().enumerate() {
            let name = part.to_string_lossy();
            if depth > 0 && is_partition_by_other_column(&name) {
                continue;
            }
            let named = Vec::from_iter(words(&name).iter().map(|word| Self::of_word(word)));
            let furthest = named.iter().copied().fold(Self::Unnamed, Self::max);
            if !named.contains(&Self::Train) || furthest == Self::Train {
                split = split.max(furthest);
            } else if split == Self::Unnamed {
                // It may hold either, and nothing inside says which, so it serves as neither.
                split = Self::Test;
            }
        }
        split
    }

    fn of_word(word: &str) -> Self {
        match word.strip_suffix("set").or(word.strip_suffix("data")).unwrap_or(word) {
            "train" | "training" => Self::Train,
            "validation" | "valid" | "val" | "dev" => Self::Validation,
            "test" | "testing" | "eval" | "evaluation" | "heldout" | "holdout" => Self::Test,
            "evals" | "devtest" | "testa" | "testb" => Self::Test,
            _ => Self::Unnamed,
        }
    }
}

/// A folder such as `user=dev` names a client.
fn is_partition_by_other_column(folder: &str) -> bool {
    folder.to_lowercase().split_once('=').is_some_and(|(column, _)| {
        !["split", "set", "subset", "partition", "fold"].iter().any(|it| column.ends_with(it))
    })
}

/// In lower case. A capital after a small letter starts one too, as in `wikiTest`.
fn words(name: &str) -> Vec<String> {
    let letters = Vec::from_iter(name.chars());
    let words = letters.chunk_by(|before, letter| {
        let is_hump = before.is_lowercase() && letter.is_uppercase();
        before.is_alphabetic() && letter.is_alphabetic() && !is_hump
    });
    words.map(|word| String::from_iter(word).to_lowercase()).collect()
}

/// Whether a file is named as the whole from which splits are cut.
pub(super) fn is_whole(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let stem = name.split('.').next().unwrap_or_default();
    let last_word = stem.rsplit(['-', '_', ' ']).next().unwrap_or_default();
    ["all", "full", "whole", "combined", "merged"].contains(&last_word)
}

/// Whether a path within a corpus is that of a licence, an index or an unfinished part.
pub(super) fn is_beside_data(relative: &Path) -> bool {
    let as_typed = relative.file_name().unwrap_or_default().to_string_lossy();
    let name = as_typed.to_lowercase();
    let stem = name.split('.').next().unwrap_or_default();
    // `LICENSE-MIT` is a paper, and `licence-to-kill` a book.
    let first_word = as_typed.split(['.', '-', '_', ' ']).next().unwrap_or_default();
    let is_paper =
        PAPERS.contains(&stem) || PAPERS.iter().any(|it| it.to_uppercase() == first_word);

    // Spark and pyarrow mark what is no data with an underscore.
    let mut folders = relative.parent().into_iter().flatten();
    let is_marked = folders.any(|folder| folder.as_encoded_bytes().starts_with(b"_"))
        || (name.starts_with('_') && !name.starts_with("__"));
    let is_unfinished = name.split('.').skip(1).any(|part| UNFINISHED.contains(&part))
        || name.ends_with(".part")
        || name.ends_with('~');
    let is_index = INDICES.iter().any(|ending| name.ends_with(ending))
        || name.contains("_indexmap")
        || name.contains("-gptdataset-");
    is_paper || is_marked || is_unfinished || is_index
}

/// In lower case, and without `.gz` or `.zst`.
pub(crate) fn extension(path: &Path) -> String {
    unpacked(path).extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The path that a file has once it is unpacked.
pub(super) fn unpacked(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_packed = PACKED.iter().any(|ending| name.ends_with(ending));
    if is_packed { path.with_extension("") } else { path.into() }
}

/// The path of the file that a browser or a file manager would have copied to get this one.
pub(super) fn original(path: &Path) -> PathBuf {
    let path = unpacked(path);
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let numbered = stem.strip_suffix(')').and_then(|rest| rest.rsplit_once('('));
    let stem =
        numbered.filter(|(_, number)| number.parse::<u32>().is_ok()).map_or(&*stem, |it| it.0);
    let stem = stem.trim_end().trim_end_matches(" - Copy").trim_end_matches(" copy");
    path.with_file_name(stem).with_added_extension(path.extension().unwrap_or_default())
}

/// The value of `column` in a path that is partitioned as Hive does it, such as `user=anna/0.parquet`.
pub(crate) fn partition<'a>(relative: &'a Path, column: &str) -> Option<&'a str> {
    let mut folders = relative.parent()?.iter();
    folders.find_map(|folder| folder.to_str()?.strip_prefix(column)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_is_named_by_a_whole_word_anywhere_in_the_path() {
        let cases = [
            ("data/train-00000-of-00002.parquet", Split::Train),
            ("fineweb_val_000000.bin", Split::Validation),
            ("wiki.Valid.raw", Split::Validation),
            ("dev2019/a.txt", Split::Validation),
            ("training_data/testset.jsonl", Split::Test),
            ("evaluation/0.txt", Split::Test),
            ("split=test/part-0.parquet", Split::Test),
            ("train_val.bin", Split::Test),
            ("test_seed=1.jsonl", Split::Test),
            ("wikiValid.txt", Split::Validation),
            ("flores/eng.devtest", Split::Test),
            ("train_test_split/train.txt", Split::Train),
            ("train_test_split/test.txt", Split::Test),
            ("train_test_split/a.txt", Split::Test),
            ("user=dev/part-0.parquet", Split::Unnamed),
            ("latest-contest-devices.txt", Split::Unnamed),
        ];
        for (path, split) in cases {
            assert_eq!(Split::of(Path::new(path)), split, "{path}");
        }
    }

    #[test]
    fn papers_indices_and_unfinished_parts_are_no_data() {
        let beside = [
            "LICENSE-MIT.txt",
            "docs/Readme.en.txt",
            "_temporary/0/part-0.parquet",
            "_SUCCESS",
            "shard-3.tmp.jsonl",
            "shard-3.part",
            "cache/5f-GPTDataset-train-shuffle_index.npy",
        ];
        let data = ["licence-to-kill.txt", "wiki.part.1.txt", "src/__init__.py", "index.txt"];
        assert_eq!(beside.map(|path| is_beside_data(Path::new(path))), [true; 7]);
        assert_eq!(data.map(|path| is_beside_data(Path::new(path))), [false; 4]);
    }
}
