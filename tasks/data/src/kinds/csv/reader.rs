//! Turns the rows of a file into a table of numbers.

use std::path::Path;

use manynode_base::{Error, Result, host_memory};

use super::columns::Columns;
use super::inputs::{Input, Kind, is_missing};
use super::labels::{self, Labels};
use super::sheet::{self, Sheet};
use super::{CsvConfig, Decimal, DecimalMark, Problem, Task, encoding};
use crate::rules::Remarks;
use crate::rules::clients::ClientNumbers;
use crate::schema::Schema;
use crate::sets::table::RawTable;

/// The most bytes in the header or a row.
const LONGEST_LINE: usize = 16 << 20;

/// Reads the training file, and then perhaps a validation file with the same columns and labels.
pub(super) struct Reader<'a> {
    config: &'a CsvConfig,
    pub(super) schema: Schema,
    pub(super) inputs: Vec<Input>,
    pub(super) labels: Labels,
    /// What is subtracted from each feature: 0, or else its first value once that has come. An `f32`
    /// would lose the small differences between large numbers, such as times.
    pub(super) origin: Vec<Option<f64>>,
    shifts: bool,
    pub(super) remarks: Remarks,
}

impl<'a> Reader<'a> {
    /// If it `shifts`, features are stored less their first value.
    pub(super) fn new(config: &'a CsvConfig, shifts: bool) -> Self {
        Self {
            config,
            schema: Schema::default(),
            inputs: Vec::new(),
            labels: Labels::new(config.naming()),
            origin: Vec::new(),
            shifts,
            remarks: Remarks::default(),
        }
    }

    /// Missing inputs are NaN in the table.
    pub(super) fn read(&mut self, path: &Path, bytes: &[u8]) -> Result<RawTable> {
        let refuse = |problem: Problem| Error::input(path, problem);
        let text = encoding::decode(bytes, path, self.config.encoding, &mut self.remarks.notes)?;
        if let Some(index) = text.lines().position(|line| line.len() > LONGEST_LINE) {
            let limit = LONGEST_LINE >> 20;
            return Err(refuse(format!(
                "line {} is longer than {limit} MiB, the most for a row",
                index + 1
            )));
        }
        host_memory::require_for_file(path, sheet::memory_for_columns(&text))?;
        let is_training = self.inputs.is_empty();
        let targets = if is_training { &self.config.target } else { &self.schema.targets };
        let sheet = Sheet::find(&text, targets, self.config.header).map_err(refuse)?;
        let columns = if is_training {
            self.choose_columns(&sheet)
        } else {
            let names = Vec::from_iter(self.inputs.iter().map(|input| input.name.clone()));
            Columns::find(&sheet, &names, &self.schema.targets, &self.config.client)
        };
        let columns = columns.map_err(refuse)?;
        if let Some(name) = self.config.client.as_ref().filter(|_| columns.client.is_none()) {
            let note =
                format!("has no one column `{name}`, so its accuracy is not given by client");
            self.remarks.notes.push(format!("{} {note}", path.display()));
        }

        // Each value becomes a float, in a list that grows by doubling. Held-out rows are then copied.
        let rows = text.lines().filter(|line| !line.is_empty()).count() as u64;
        host_memory::require_for_file(
            path,
            10 * rows * (self.schema.inputs + columns.targets.len()) as u64,
        )?;
        self.read_rows(&sheet, &columns, is_training).map_err(refuse)
    }

    fn choose_columns(&mut self, sheet: &Sheet) -> std::result::Result<Columns, Problem> {
        let columns = Columns::choose(sheet, self.config, &mut self.remarks.notes)?;
        self.inputs =
            Input::survey(sheet, &columns.inputs, &columns.categorical, self.config.naming())?;
        self.labels.are_classes = columns.targets.iter().any(|it| columns.categorical.contains(it));
        self.schema.features = self.inputs.iter().flat_map(Input::features).collect();
        self.schema.targets = columns.targets.iter().map(|&at| sheet.header[at].clone()).collect();
        self.schema.inputs = self.schema.features.len();
        self.origin = vec![(!self.shifts).then_some(0.0); self.schema.inputs];
        Ok(columns)
    }

    fn read_rows(
        &mut self,
        sheet: &Sheet,
        columns: &Columns,
        is_training: bool,
    ) -> std::result::Result<RawTable, Problem> {
        let decimal = match self.config.decimal {
            DecimalMark::Point => Decimal::Point,
            DecimalMark::Comma => Decimal::Comma,
            DecimalMark::Auto => Decimal::detect(sheet, &self.numeric_columns(columns))?,
        };
        let titles = self.title_columns(sheet, columns);
        let mut table = RawTable::default();
        let mut clients = ClientNumbers::new(self.config.naming());
        let mut features = Vec::new();
        let mut last_row_problem = None;
        sheet.for_each_row(|row| {
            features.clear();
            for (input, &column) in self.inputs.iter_mut().zip(&columns.inputs) {
                let read = input.read(row.cell(column), decimal, &mut features);
                read.map_err(|problem| row.problem(column, problem))?;
            }
            for (&value, origin) in features.iter().zip(&mut self.origin) {
                let shifted =
                    if value.is_nan() { value } else { value - *origin.get_or_insert(value) };
                table.inputs.push(shifted as f32);
            }
            for &column in &columns.targets {
                let read = self.read_target(row.cell(column), decimal, is_training, &mut table);
                read.map_err(|problem| row.problem(column, problem))?;
            }
            if let Some(column) = columns.client {
                let name = row.cell(column);
                if name.is_empty() {
                    return Err(row.problem(column, "the client is missing".into()));
                }
                table.clients.push(clients.of(name).map_err(|it| row.problem(column, it))?);
            }
            let total = titles.iter().find(|&&column| labels::is_total(row.cell(column)));
            last_row_problem =
                total.map(|&column| row.problem(column, "remove the row of totals".into()));
            table.rows += 1;
            Ok(true)
        })?;
        if table.rows == 0 {
            Err("has a header but no rows".into())
        } else {
            last_row_problem.map_or(Ok(table), Err)
        }
    }

    fn read_target(
        &mut self,
        cell: &str,
        decimal: Decimal,
        is_training: bool,
        table: &mut RawTable,
    ) -> std::result::Result<(), Problem> {
        if self.config.task == Task::Classification {
            table.classes.push(self.labels.class(cell, is_training)?);
        } else if is_missing(cell) {
            return Err("the value to predict is missing; remove the row".into());
        } else {
            table.values.push(decimal.read(cell)? as f32);
        }
        Ok(())
    }

    fn numeric_columns(&self, columns: &Columns) -> Vec<usize> {
        let inputs = self.inputs.iter().zip(&columns.inputs);
        let numeric =
            inputs.filter(|(input, _)| input.kind == Kind::Number).map(|(_, &column)| column);
        let targets =
            columns.targets.iter().copied().filter(|_| self.config.task == Task::Regression);
        numeric.chain(targets).collect()
    }

    /// The columns in which the word `Total` would name a row of sums, and not be refused or be a category.
    fn title_columns(&self, sheet: &Sheet, columns: &Columns) -> Vec<usize> {
        let mut is_title = vec![true; sheet.header.len()];
        columns.targets.iter().for_each(|&column| is_title[column] = false);
        for (input, &column) in self.inputs.iter().zip(&columns.inputs) {
            let is_lone_total =
                |(name, &rows): (&String, &usize)| rows == 1 && labels::is_total(name);
            is_title[column] =
                matches!(&input.kind, Kind::Categories(all) if all.iter().any(is_lone_total));
        }
        (0..is_title.len()).filter(|&column| is_title[column]).collect()
    }
}
