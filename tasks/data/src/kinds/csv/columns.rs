//! Decides which columns are inputs and which are targets.

use std::collections::{HashMap, HashSet};

use super::sheet::{Sheet, plain};
use super::{CsvConfig, Problem, row_numbers};
use crate::rules::Edition;

pub(super) struct Columns {
    pub(super) inputs: Vec<usize>,
    pub(super) targets: Vec<usize>,
    /// Those that the user has said to hold categories.
    pub(super) categorical: Vec<usize>,
    pub(super) client: Option<usize>,
}

impl Columns {
    /// The columns of a training file.
    pub(super) fn choose(
        sheet: &Sheet,
        config: &CsvConfig,
        notes: &mut Vec<String>,
    ) -> Result<Self, Problem> {
        let header = &sheet.header;
        let mut left_out = HashSet::<_>::from_iter(positions(header, &config.ignore)?);
        let client = positions(header, config.client.as_slice())?.pop();
        left_out.extend(client);
        // pandas and R write row numbers under an empty name, and pandas reads that back as this one.
        let is_unnamed = |&column: &usize| matches!(header[column].as_str(), "" | "Unnamed: 0");
        let unnamed = Vec::from_iter((0..header.len()).filter(is_unnamed));
        if let Some(first) = unnamed.first() {
            notes.push(match unnamed.len() - 1 {
                0 => format!("column {} has no name, and was left out", first + 1),
                more => {
                    format!("column {} and {more} more have no name, and were left out", first + 1)
                }
            });
        }
        left_out.extend(unnamed);
        let mut inputs: Vec<_> =
            (0..header.len()).filter(|column| !left_out.contains(column)).collect();
        let targets = if config.target.is_empty() {
            inputs.last().copied().into_iter().collect()
        } else {
            positions(header, &config.target)?
        };
        if let Some(column) = client.filter(|column| targets.contains(column)) {
            return Err(format!("`{}` cannot be both `data.client` and a target", header[column]));
        }
        inputs.retain(|column| !targets.contains(column));
        if inputs.is_empty() {
            return Err("has no columns left to use as inputs".into());
        }
        let categorical = positions(header, config.categorical.as_deref().unwrap_or_default())?;
        let mut columns = Self { inputs, targets, categorical, client };
        if config.edition != Edition::First {
            columns.leave_out_row_numbers(sheet, config, notes)?;
        }
        Ok(columns)
    }

    fn leave_out_row_numbers(
        &mut self,
        sheet: &Sheet,
        config: &CsvConfig,
        notes: &mut Vec<String>,
    ) -> Result<(), Problem> {
        let kept = positions(&sheet.header, config.keep.as_deref().unwrap_or_default())?;
        let is_asked_for =
            |column: &usize| kept.contains(column) || self.categorical.contains(column);
        let unasked = Vec::from_iter(self.inputs.iter().copied().filter(|it| !is_asked_for(it)));
        let numbering = row_numbers::find(sheet, &unasked)?;
        self.inputs.retain(|column| numbering.binary_search(column).is_err());
        for column in numbering {
            let remark = format!(
                "the column `{}` numbers the rows, and so is no input unless `data.keep` lists it",
                sheet.header[column]
            );
            if self.inputs.is_empty() {
                return Err(format!("has no columns left to use as inputs: {remark}"));
            }
            notes.push(remark);
        }
        Ok(())
    }

    /// The training file's columns in another file, in whatever order it has them. It may lack the client.
    pub(super) fn find(
        sheet: &Sheet,
        inputs: &[String],
        targets: &[String],
        client: &Option<String>,
    ) -> Result<Self, Problem> {
        let header = &sheet.header;
        Ok(Self {
            inputs: positions(header, inputs)?,
            targets: positions(header, targets)?,
            categorical: Vec::new(),
            client: positions(header, client.as_slice()).unwrap_or_default().pop(),
        })
    }
}

fn columns_by_name(names: impl Iterator<Item = String>) -> HashMap<String, Vec<usize>> {
    let mut columns: HashMap<_, Vec<_>> = HashMap::new();
    names.enumerate().for_each(|(column, name)| columns.entry(name).or_default().push(column));
    columns
}

fn positions(header: &[String], names: &[String]) -> Result<Vec<usize>, Problem> {
    let by_name = columns_by_name(header.iter().cloned());
    let by_plain_name = columns_by_name(header.iter().map(|name| plain(name)));
    let position = |name: &String| {
        let matches = by_name.get(name).or_else(|| by_plain_name.get(&plain(name)));
        match *matches.map_or(&[][..], Vec::as_slice) {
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
