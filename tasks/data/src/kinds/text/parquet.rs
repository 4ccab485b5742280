//! Reads one column from a Parquet file, a page at a time.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use manynode_base::listener::Progress;
use manynode_base::{Error, Result};
use parquet::basic::{Compression, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{
    ByteArray, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, Int32Type, Int64Type,
};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use super::LARGEST_RECORD;
use super::json_lines::choose_among;
use super::parquet_pages::GuardedFile;
use crate::Problem;
use crate::files::panics;
use crate::files::zstd::ZstdDecoder;

/// The format stores a page's size in 31 bits.
const LARGEST_PAGE: u64 = 1 << 31;

/// Calls `visit` on the `field` of each row, which is `None` where that is null.
pub(super) fn for_each_record(
    file: File,
    path: &Path,
    field: &str,
    progress: &Progress,
    visit: &mut dyn FnMut(Option<&str>) -> Result<()>,
) -> Result<()> {
    let column = Column::find(file, path, field, "data.field")?;
    let no_text = || {
        let problem =
            format!("has no text in `{field}`; `data.field` must name a column of strings");
        Error::input(path, problem)
    };
    let mut visit_null = |is_null: bool| if is_null { visit(None) } else { Err(no_text()) };
    match column.value_type() {
        Some(Type::BYTE_ARRAY) => column.for_each_value::<ByteArrayType>(progress, |row, value| {
            let text = value.as_ref().map(as_text).transpose();
            visit(text.map_err(|problem| Error::input(path, format!("row {row} {problem}")))?)
        }),
        // pyarrow and pandas give these types to a column that has only nulls.
        Some(Type::INT32) => {
            column.for_each_value::<Int32Type>(progress, |_, value| visit_null(value.is_none()))
        }
        Some(Type::DOUBLE) => {
            column.for_each_value::<DoubleType>(progress, |_, value| visit_null(value.is_none()))
        }
        _ => Err(no_text()),
    }
}

/// Calls `visit` on the client that `field` names in each row.
pub(super) fn for_each_client(
    file: File,
    path: &Path,
    field: &str,
    progress: &Progress,
    visit: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    let column = Column::find(file, path, field, "data.client")?;
    let mut visit = |row: u64, name: Option<String>| match name.filter(|name| !name.is_empty()) {
        Some(name) => visit(&name),
        None => Err(Error::input(path, format!("row {row} has no client in `{field}`"))),
    };
    match column.value_type() {
        Some(Type::INT32) => column.for_each_value::<Int32Type>(progress, |row, number| {
            visit(row, number.map(|it| it.to_string()))
        }),
        Some(Type::INT64) => column.for_each_value::<Int64Type>(progress, |row, number| {
            visit(row, number.map(|it| it.to_string()))
        }),
        Some(Type::BYTE_ARRAY) => column.for_each_value::<ByteArrayType>(progress, |row, bytes| {
            visit(row, bytes.map(|it| as_name(it.data())))
        }),
        Some(Type::FIXED_LEN_BYTE_ARRAY) => column
            .for_each_value::<FixedLenByteArrayType>(progress, |row, bytes| {
                visit(row, bytes.map(|it| as_name(it.data())))
            }),
        _ => {
            let advice = "`data.client` must name a column of strings or whole numbers";
            Err(Error::input(path, format!("has no client in `{field}`; {advice}")))
        }
    }
}

/// Text as it is, and other bytes, such as a UUID's, escaped.
fn as_name(bytes: &[u8]) -> String {
    std::str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
}

/// A file whose footer has been read.
pub(super) struct ParquetFile<'a> {
    pub(super) content: Arc<GuardedFile>,
    path: &'a Path,
    pub(super) metadata: ParquetMetaData,
}

impl<'a> ParquetFile<'a> {
    pub(super) fn open(file: File, path: &'a Path) -> Result<Self> {
        let metadata = panics::catch(|| ParquetMetaDataReader::new().parse_and_finish(&file))
            .map_err(|cause| damaged(path, cause))?;
        Ok(Self { content: Arc::new(GuardedFile::new(file, path.into())), path, metadata })
    }

    /// The error for a read that has failed.
    pub(super) fn damaged(&self, cause: String) -> Error {
        self.content.take_refusal().unwrap_or_else(|| damaged(self.path, cause))
    }
}

/// One column of an open file.
struct Column<'a> {
    file: ParquetFile<'a>,
    index: usize,
}

impl<'a> Column<'a> {
    /// The column `field`, which the setting `key` names.
    fn find(file: File, path: &'a Path, field: &str, key: &str) -> Result<Self> {
        let file = ParquetFile::open(file, path)?;
        let columns = file.metadata.file_metadata().schema_descr().columns();
        let names = Vec::from_iter(columns.iter().map(|column| column.path().string()));
        let Some(index) = names.iter().position(|name| name == field) else {
            let problem = format!("has no column `{field}`; {}", choose_among(key, names.iter()));
            return Err(Error::input(path, problem));
        };
        Ok(Self { file, index })
    }

    /// `None` for a column of lists.
    fn value_type(&self) -> Option<Type> {
        let column = self.file.metadata.file_metadata().schema_descr().column(self.index);
        (column.max_rep_level() == 0).then(|| column.physical_type())
    }

    /// Calls `visit` on the number of each row, from 1, and its value.
    fn for_each_value<T: DataType>(
        &self,
        progress: &Progress,
        mut visit: impl FnMut(u64, Option<T::T>) -> Result<()>,
    ) -> Result<()> {
        let damaged = |cause| self.file.damaged(cause);
        let mut row = 0;
        for group in self.file.metadata.row_groups() {
            let open = || {
                let pages = open_pages(&self.file.content, group, self.index)?;
                Ok::<_, ParquetError>(ColumnReaderImpl::<T>::new(
                    group.column(self.index).column_descr_ptr(),
                    pages,
                ))
            };
            let mut reader = panics::catch(open).map_err(damaged)?;
            let group_bytes = panics::catch(|| u64::try_from(group.compressed_size())).unwrap_or(0);
            for _ in 0..group.num_rows() {
                row += 1;
                visit(row, panics::catch(|| next_value(&mut reader)).map_err(damaged)?)?;
                progress.advance(group_bytes / group.num_rows() as u64);
            }
        }
        Ok(())
    }
}

fn damaged(path: &Path, cause: String) -> Error {
    Error::input(path, format!("is a Parquet file that is cut short or damaged ({cause})"))
}

pub(super) fn open_pages(
    file: &Arc<GuardedFile>,
    group: &RowGroupMetaData,
    column: usize,
) -> ParquetResult<Box<dyn PageReader>> {
    let chunk = group.column(column);
    let rows = usize::try_from(group.num_rows())?;
    Ok(if let Compression::ZSTD(_) = chunk.compression() {
        let as_stored = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED);
        Box::new(ZstdPages(SerializedPageReader::new(
            file.clone(),
            &as_stored.build()?,
            rows,
            None,
        )?))
    } else {
        Box::new(SerializedPageReader::new(file.clone(), chunk, rows, None)?)
    })
}

fn next_value<T: DataType>(reader: &mut ColumnReaderImpl<T>) -> ParquetResult<Option<T::T>> {
    let mut values = Vec::new();
    let (rows, ..) = reader.read_records(1, Some(&mut Vec::new()), None, &mut values)?;
    if rows == 0 {
        return Err(ParquetError::EOF("it has fewer rows than it says".into()));
    }
    Ok(values.pop())
}

fn as_text(value: &ByteArray) -> std::result::Result<&str, Problem> {
    if value.len() > LARGEST_RECORD {
        return Err(format!("is longer than {} MiB, the most for a record", LARGEST_RECORD >> 20));
    }
    std::str::from_utf8(value.data()).map_err(|_| "is not UTF-8 text".into())
}

/// Unpacks the pages of a reader that takes them for uncompressed. The codec in `parquet` needs a C compiler.
struct ZstdPages(SerializedPageReader<GuardedFile>);

impl PageReader for ZstdPages {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        let Some(mut page) = self.0.get_next_page()? else { return Ok(None) };
        match &mut page {
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => {
                *buf = unpack(buf, 0)?.into();
            }
            Page::DataPageV2 { is_compressed: false, .. } => {}
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. } => {
                let levels = *def_levels_byte_len as usize + *rep_levels_byte_len as usize;
                *buf = unpack(buf, levels)?.into();
            }
        }
        Ok(Some(page))
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.0.skip_next_page()
    }
}

impl Iterator for ZstdPages {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// The first `plain_bytes` of a page are not packed.
fn unpack(page: &[u8], plain_bytes: usize) -> ParquetResult<Vec<u8>> {
    let too_short = || ParquetError::EOF("a page is shorter than its levels".into());
    let (plain, packed) = page.split_at_checked(plain_bytes).ok_or_else(too_short)?;
    let mut unpacked = plain.to_vec();
    ZstdDecoder::new(packed).take(LARGEST_PAGE).read_to_end(&mut unpacked)?;
    Ok(unpacked)
}
