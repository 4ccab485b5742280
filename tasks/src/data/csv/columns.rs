//! Decides which columns are inputs and which are targets.

use super::sheet::{Sheet, plain};
use super::{CsvConfig, Problem};
use crate::data::Schema;

pub(super) struct Columns {
    pub(super) inputs: Vec<usize>,
    pub(super) targets: Vec<usize>,
}

impl Columns {
    /// The columns of a training file.
    pub(super) fn choose(
        sheet: &Sheet,
        config: &CsvConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, Problem> {
        let header = &sheet.header;
        let mut left_out = positions(header, &config.ignore)?;
        // pandas and R write row numbers under an empty name, and pandas reads that back as this one.
        for column in
            (0..header.len()).filter(|&at| matches!(header[at].as_str(), "" | "Unnamed: 0"))
        {
            notes.push(format!("column {} has no name, and was left out", column + 1));
            left_out.push(column);
        }
        let mut inputs: Vec<_> =
            (0..header.len()).filter(|column| !left_out.contains(column)).collect();
        let targets = if config.target.is_empty() {
            inputs.last().copied().into_iter().collect()
        } else {
            positions(header, &config.target)?
        };
        inputs.retain(|column| !targets.contains(column));
        if inputs.is_empty() {
            Err("has no columns left to use as inputs".into())
        } else {
            Ok(Self { inputs, targets })
        }
    }

    /// The training file's columns in another file, in whatever order it has them.
    pub(super) fn find(sheet: &Sheet, schema: &Schema) -> Result<Self, Problem> {
        let header = &sheet.header;
        Ok(Self {
            inputs: positions(header, &schema.features)?,
            targets: positions(header, &schema.targets)?,
        })
    }
}

fn positions(header: &[String], names: &[String]) -> Result<Vec<usize>, Problem> {
    let plain_header: Vec<_> = header.iter().map(|name| plain(name)).collect();
    let position = |name: &String| {
        let matches = |names: &[String], name| {
            (0..names.len()).filter(|&at| names[at] == name).collect::<Vec<_>>()
        };
        let exact = matches(header, name.clone());
        match if exact.is_empty() { matches(&plain_header, plain(name)) } else { exact }[..] {
            [column] => Ok(column),
            [first, second, ..] => {
                Err(format!("columns {} and {} are both named `{name}`", first + 1, second + 1))
            }
            [] => {
                let nearest = header
                    .iter()
                    .min_by_key(|it| strsim::damerau_levenshtein(&plain(it), &plain(name)));
                Err(format!(
                    "has no column named `{name}`; the nearest is `{}`",
                    nearest.map_or("", |it| it)
                ))
            }
        }
    };
    names.iter().map(position).collect()
}
