//! Reads whole rows from a Parquet file, with the lists and structs in them.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use manynode_base::Result;
use manynode_base::listener::Progress;
use minijinja::Value;
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::RowGroupReader;
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;

use super::Holds;
use super::parquet::{ParquetFile, open_pages};
use super::parquet_pages::GuardedFile;
use crate::files::panics;

/// The values of each column that are read ahead.
const BATCH: usize = 64;

/// What the column `field` holds.
pub(super) fn holds(file: &ParquetFile, field: &str) -> Holds {
    let columns = file.metadata.file_metadata().schema_descr().columns();
    let is_within = |name: String| {
        name.strip_prefix(field).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let is_null = |column: usize| {
        file.metadata.row_groups().iter().all(|group| {
            let nulls =
                group.columns().get(column).and_then(|it| it.statistics()?.null_count_opt());
            group.num_rows() > 0 && nulls == Some(group.num_rows() as u64)
        })
    };
    match columns.iter().position(|column| is_within(column.path().string())) {
        Some(column) if columns[column].max_rep_level() > 0 => Holds::List,
        Some(column) if !is_null(column) => Holds::Other,
        _ => Holds::Nothing,
    }
}

/// Calls `visit` on each row with those of the `fields` that it has, and on its number, from 1.
pub(super) fn for_each_row(
    file: File,
    path: &Path,
    fields: &[&str],
    progress: &Progress,
    visit: &mut dyn FnMut(Value, usize) -> Result<()>,
) -> Result<()> {
    let file = ParquetFile::open(file, path)?;
    let schema = file.metadata.file_metadata().schema();
    let wanted = schema.get_fields().iter().filter(|field| fields.contains(&field.name()));
    let projection = Type::group_type_builder(schema.name()).with_fields(wanted.cloned().collect());
    let projection = projection.build().map_err(|error| file.damaged(error.to_string()))?;
    let mut number = 0;
    for metadata in file.metadata.row_groups() {
        let group = RowGroup { file: &file.content, metadata };
        let rows = panics::catch(|| group.get_row_iter(Some(projection.clone())));
        let mut rows = rows.map_err(|cause| file.damaged(cause))?;
        while let Some(row) =
            panics::catch(|| rows.next().transpose()).map_err(|cause| file.damaged(cause))?
        {
            number += 1;
            visit(object_of(&row), number)?;
        }
        progress.advance(panics::catch(|| u64::try_from(metadata.compressed_size())).unwrap_or(0));
    }
    Ok(())
}

/// A struct has the fields that any row has, so null ones are left out.
fn object_of(row: &Row) -> Value {
    let fields = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
    Value::from_pairs(fields.map(|(name, field)| (name, value_of(field))))
}

fn value_of(field: &Field) -> Value {
    match field {
        Field::Str(text) => text.into(),
        Field::Group(row) => object_of(row),
        Field::ListInternal(list) => list.elements().iter().map(value_of).collect(),
        Field::MapInternal(map) => Value::from_pairs(
            map.entries().iter().map(|(key, value)| (value_of(key), value_of(value))),
        ),
        Field::Bytes(bytes) => str::from_utf8(bytes.data()).ok().into(),
        // The others print as JSON does, but for dates and times.
        other => {
            serde_json::from_str(&other.to_string()).unwrap_or_else(|_| other.to_string().into())
        }
    }
}

/// Gives the crate's reader of rows the pages that [`open_pages`] guards and unpacks.
struct RowGroup<'a> {
    file: &'a Arc<GuardedFile>,
    metadata: &'a RowGroupMetaData,
}

impl RowGroupReader for RowGroup<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, column: usize) -> ParquetResult<Box<dyn PageReader>> {
        open_pages(self.file, self.metadata, column)
    }

    fn get_column_bloom_filter(&self, _: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> ParquetResult<RowIter<'_>> {
        Ok(RowIter::from_row_group(projection, self)?.with_batch_size(BATCH))
    }
}
