//! Images in the IDX format of MNIST, Fashion-MNIST and EMNIST.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::{Error, Result, host_memory};

use crate::files::read::{LIMIT, open, read_up_to};
use crate::loaded::Loaded;
use crate::rules::{Remarks, Validation};
use crate::schema::Schema;
use crate::sets::table::{RawTable, Scaling, Table};

/// Reads a file of images and the file of labels beside it, whose name has `labels-idx1` for
/// `images-idx3`. Either may be gzipped. Pixels are standardised by the training images.
///
/// `path` may also be a folder with MNIST's or EMNIST's file names. Its test images are then the validation
/// set, unless `validation` says otherwise; for a file, that default is a fifth of its images.
pub fn read_idx(
    path: impl AsRef<Path>,
    validation: Option<&Validation>,
    device: &Device,
) -> Result<Loaded<Table>> {
    let path = path.as_ref();
    let images = if path.is_dir() { training_images(path)? } else { path.into() };
    let (mut train, image) = read_set(&images)?;
    let mut remarks = Remarks::default();
    remarks.warn_if_same(&images, validation.and_then(Validation::path));
    let read_other = |other: &Path| match read_set(other)? {
        (table, size) if size == image => Ok(Some(table)),
        (_, size) => Err(Error::input(
            other,
            format!("has images of {size:?}, and the training set of {image:?}"),
        )),
    };
    let validation = match validation {
        Some(Validation::File(other)) => read_other(other)?,
        Some(Validation::Fraction(fraction)) => train.hold_out(*fraction)?,
        None if path.is_dir() => read_other(&test_images(&images)?)?,
        None => train.hold_out(0.2)?,
    };
    let tables = [&train].into_iter().chain(&validation);
    let classes =
        tables.flat_map(|table| &table.classes).max().map_or(0, |&class| class as usize + 1);
    let labels = (0..classes).map(|class| class.to_string()).collect();
    let inputs = image.iter().product();
    let schema =
        Schema { inputs, outputs: classes, image: Some(image), labels, ..Schema::default() };
    train
        .load(validation, schema, Scaling::Whole, device)
        .map(|loaded| loaded.with_remarks(remarks))
}

/// The file of training images in a folder. EMNIST puts the name of its split before MNIST's name.
fn training_images(folder: &Path) -> Result<PathBuf> {
    let files = std::fs::read_dir(folder).map_err(|error| Error::input(folder, error))?;
    let names = files.flatten().filter_map(|file| file.file_name().into_string().ok());
    let prefix_of = |name: String| {
        let (prefix, rest) = name.rsplit_once("train-images")?;
        let is_idx = ["-idx3-ubyte", ".idx3-ubyte"].contains(&rest.trim_end_matches(".gz"));
        (is_idx && !prefix.starts_with('.')).then(|| prefix.to_owned())
    };
    let prefixes = Vec::from_iter(BTreeSet::from_iter(names.filter_map(prefix_of)));
    let prefix = match &prefixes[..] {
        [only] => only.as_str(),
        [first, _, ..] if !first.is_empty() => {
            let sets = prefixes.join("*, ");
            let problem = format!(
                "holds several sets of images ({sets}*); give the files of one as `data.path` and `data.validation`"
            );
            return Err(Error::input(folder, problem));
        }
        _ => "",
    };
    images_named(folder, &format!("{prefix}train"))
}

/// The test images that go with a file from [`training_images`].
fn test_images(training: &Path) -> Result<PathBuf> {
    let folder = training.parent().unwrap_or(training);
    let name = training.file_name().unwrap_or_default().to_string_lossy();
    let prefix = name.rsplit_once("train-images").map_or("", |(prefix, _)| prefix);
    let [usual, other] = if prefix.is_empty() { ["t10k", "test"] } else { ["test", "t10k"] };
    let named = |set| images_named(folder, &format!("{prefix}{set}"));
    named(usual).or_else(|missing| named(other).map_err(|_| missing))
}

fn images_named(folder: &Path, set: &str) -> Result<PathBuf> {
    let names = ["-idx3", ".idx3"].map(|infix| folder.join(format!("{set}-images{infix}-ubyte")));
    let missing =
        || Error::input(folder, format!("holds no {set}-images-idx3-ubyte, gzipped or not"));
    names.iter().find_map(|name| existing(name)).ok_or_else(missing)
}

/// The file with this name, with or without `.gz`.
fn existing(path: &Path) -> Option<PathBuf> {
    let plain = if path.extension().is_some_and(|it| it == "gz") {
        path.with_extension("")
    } else {
        path.into()
    };
    [path.into(), plain.with_added_extension("gz"), plain]
        .into_iter()
        .find(|path: &PathBuf| path.is_file())
}

fn read_set(images: &Path) -> Result<(RawTable, [usize; 3])> {
    let ([rows, height, width], pixels) = read_array(images)?;
    let name = images.file_name().unwrap_or_default().to_string_lossy();
    let labels_name = name.replace("images", "labels").replace("idx3", "idx1");
    let labels = existing(&images.with_file_name(&labels_name)).filter(|_| labels_name != name);
    let unlabelled = "has no file of labels beside it, named with `labels-idx1` for `images-idx3`";
    let labels = labels.ok_or_else(|| Error::input(images, unlabelled))?;
    let ([count], classes) = read_array(&labels)?;
    if count != rows {
        return Err(Error::input(labels, format!("has {count} labels for {rows} images")));
    }
    let inputs = pixels.into_iter().map(f32::from).collect();
    let classes = classes.into_iter().map(i32::from).collect();
    Ok((RawTable { rows, inputs, classes, ..RawTable::default() }, [1, height, width]))
}

fn read_array<const D: usize>(path: &Path) -> Result<([usize; D], Vec<u8>)> {
    let refuse = |problem: String| Err(Error::input(path, problem));
    let mut reader = open(path)?;
    let header = read_up_to(&mut reader, 4 + 4 * D as u64, path)?;
    let dims: [usize; D] = match header.as_chunks().0 {
        [[0, 0, 8, rank], dims @ ..] if usize::from(*rank) == D && dims.len() == D => {
            std::array::from_fn(|at| u32::from_be_bytes(dims[at]) as usize)
        }
        _ => return refuse(format!("does not start as an IDX file of bytes with {D} dimensions")),
    };
    let promised = dims.iter().fold(1, |size: u64, &dim| size.saturating_mul(dim as u64));
    // Each byte becomes a float.
    if !(1..=LIMIT / 4).contains(&promised) {
        return refuse(format!(
            "has a header that promises {dims:?} values; 1 to {} can be read",
            LIMIT / 4
        ));
    }
    let values = read_up_to(&mut reader, promised + 1, path)?;
    let held = values.len() as u64;
    if held < promised {
        return refuse(format!("is cut short: it promises {promised} values and holds {held}"));
    }
    if held > promised {
        return refuse(format!("holds more than the {promised} values that it promises"));
    }
    // Each byte becomes a float, and held-out rows are copied.
    host_memory::require_for_file(path, 6 * promised).map(|()| (dims, values))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_file_is_read_only_if_it_holds_just_what_its_header_promises(
            dims in prop::array::uniform3(prop_oneof![4 => 0..4u32, 1 => any::<u32>()]),
            values in prop::collection::vec(any::<u8>(), 0..9),
        ) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, [&[0, 0, 8, 3], dims.map(u32::to_be_bytes).as_flattened(), &values].concat()).unwrap();
            let is_whole = !values.is_empty() && dims.iter().map(|&dim| u128::from(dim)).product::<u128>() == values.len() as u128;
            prop_assert_eq!(read_array::<3>(file.path()).ok(), is_whole.then(|| (dims.map(|dim| dim as usize), values)));
        }
    }
}
