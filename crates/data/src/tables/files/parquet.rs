//! The rows of a Parquet file, which stores them by column.

use std::fs::File;
use std::path::Path;

use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{DataType, Int96};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;
use serde_json::Value;

use super::{damaged, guarded};
use crate::error::{Cause, excerpt, fail};
use crate::tables::dates::{duration_text, moment_text};
use crate::tables::limits::{check_bytes, check_shape};
use crate::tables::record::{Record, Visit};

const CELLS_AT_ONCE: usize = 1 << 14;
/// What pandas calls an index that has no name.
const UNNAMED_INDEX: &str = "__index_level_";

pub(crate) struct Parquet {
    file: SerializedFileReader<File>,
    /// The columns that are read, by their places in the file.
    leaves: Vec<usize>,
    /// For each, what its integers stand for.
    meanings: Vec<Meaning>,
    pub names: Vec<String>,
    /// Which columns are left out.
    pub note: Option<String>,
}

impl Parquet {
    pub fn open(path: &Path) -> Result<Self, Cause> {
        let file = guarded(|| SerializedFileReader::new(File::open(path)?).map_err(damaged))?;
        let (metadata, groups) = (file.metadata(), file.metadata().row_groups());
        let columns = metadata.file_metadata().schema_descr().columns();
        let total = |sizes: &mut dyn Iterator<Item = i64>| {
            sizes.fold(0, |sum: u64, it| sum.saturating_add(it as u64))
        };
        check_shape(total(&mut groups.iter().map(|it| it.num_rows())), columns.len())?;
        let mut sizes = groups.iter().flat_map(|it| it.columns()).map(|it| it.uncompressed_size());
        check_bytes(total(&mut sizes), path.metadata()?.len())?;

        let is_plain =
            |&at: &usize| columns[at].path().parts().len() == 1 && columns[at].max_rep_level() == 0;
        let (mut leaves, nested): (Vec<_>, Vec<_>) = (0..columns.len()).partition(is_plain);
        leaves.retain(|&at| !columns[at].name().starts_with(UNNAMED_INDEX));
        // pandas puts its index last here and first in other files, and the last column is the usual target.
        let pandas = notes_of_pandas(metadata);
        let index = pandas["index_columns"].as_array().map_or(&[][..], |it| it);
        leaves.sort_by_key(|&at| !index.iter().any(|it| it == columns[at].name()));
        let meanings =
            leaves.iter().map(|&at| Meaning::of(&columns[at], &pandas["columns"][at])).collect();
        let names = leaves.iter().map(|&at| columns[at].name().into()).collect();
        let mut nested =
            Vec::from_iter(nested.iter().flat_map(|&at| columns[at].path().parts().first()));
        nested.dedup();
        let note = (!nested.is_empty())
            .then(|| format!("left out for holding lists or records: {}", excerpt(&nested)));
        if leaves.is_empty() {
            fail!("it has no column of plain values");
        }
        Ok(Self { file, leaves, meanings, names, note })
    }

    pub fn each(&self, visit: Visit) -> Result<(), Cause> {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let mut records =
            vec![Record::default(); CELLS_AT_ONCE.div_ceil(self.leaves.len()).min(256)];
        let mut line = 0;
        for group in 0..self.file.num_row_groups() {
            let group = guarded(|| self.file.get_row_group(group).map_err(damaged))?;
            let readers =
                self.leaves.iter().map(|&at| group.get_column_reader(at).map_err(damaged));
            let mut readers: Vec<_> = guarded(|| readers.collect())?;
            let mut left = group.metadata().num_rows() as usize;
            while left > 0 {
                let count = left.min(records.len());
                let chunk = &mut records[..count];
                chunk.iter_mut().zip(line + 1..).for_each(|(record, line)| record.start(line));
                for ((reader, &at), &meaning) in
                    readers.iter_mut().zip(&self.leaves).zip(&self.meanings)
                {
                    let column = &schema.columns()[at];
                    guarded(|| append(reader, column, meaning, chunk))
                        .map_err(|cause| Cause(format!("column `{}`: {cause}", column.name())))?;
                }
                for record in &*chunk {
                    if !visit(record)? {
                        return Ok(());
                    }
                }
                (left, line) = (left - count, line + count as u64);
            }
        }
        Ok(())
    }
}

fn notes_of_pandas(metadata: &ParquetMetaData) -> Value {
    let mut pairs = metadata.file_metadata().key_value_metadata().into_iter().flatten();
    let json = pairs.find(|it| it.key == "pandas").and_then(|it| it.value.as_deref());
    serde_json::from_str(json.unwrap_or("")).unwrap_or_default()
}

/// What a column's integers stand for.
#[derive(Clone, Copy)]
enum Meaning {
    Signed,
    Unsigned,
    /// With so many decimals.
    Decimal(i32),
    Day,
    /// Since 1970 or since midnight, with so many in a second.
    Moment(i64),
    Time(i64),
}

impl Meaning {
    /// Parquet has no type for a duration, so only the `notes` of pandas on the column tell one.
    fn of(column: &ColumnDescriptor, notes: &Value) -> Self {
        use ConvertedType as Old;
        let is_in = |unit: &&str| {
            notes["name"] == column.name() && notes["numpy_type"] == format!("timedelta64[{unit}]")
        };
        if let Some(thousands) = ["s", "ms", "us", "ns"].iter().position(is_in) {
            return Self::Time(1000i64.pow(thousands as u32));
        }
        let per_second = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1_000,
            TimeUnit::MICROS => 1_000_000,
            TimeUnit::NANOS => 1_000_000_000,
        };
        match (column.logical_type_ref(), column.converted_type()) {
            (Some(LogicalType::Timestamp(it)), _) => Self::Moment(per_second(&it.unit)),
            (Some(LogicalType::Time(it)), _) => Self::Time(per_second(&it.unit)),
            (_, Old::TIMESTAMP_MILLIS) => Self::Moment(1_000),
            (_, Old::TIMESTAMP_MICROS) => Self::Moment(1_000_000),
            (_, Old::TIME_MILLIS) => Self::Time(1_000),
            (_, Old::TIME_MICROS) => Self::Time(1_000_000),
            (_, Old::DATE) => Self::Day,
            (_, Old::DECIMAL) => Self::Decimal(column.type_scale()),
            (_, Old::UINT_8 | Old::UINT_16 | Old::UINT_32 | Old::UINT_64) => Self::Unsigned,
            _ => Self::Signed,
        }
    }

    fn push(self, record: &mut Record, signed: i128, unsigned: u64) {
        match self {
            Self::Signed => push_integer(record, signed),
            Self::Unsigned => push_integer(record, unsigned.into()),
            Self::Decimal(places) => {
                push_digits(record, &format!("{signed}e{}", -i64::from(places)))
            }
            Self::Day => record.push(&moment_text(signed as f64 * 86_400.0)),
            Self::Moment(per_second) => {
                record.push(&moment_text(signed as f64 / per_second as f64))
            }
            Self::Time(per_second) => {
                record
                    .push(&duration_text((signed as f64 * 1e3 / per_second as f64).round() as i64));
            }
        }
    }
}

/// A long one is an id, whose every digit counts.
fn push_integer(record: &mut Record, integer: i128) {
    match integer.unsigned_abs() < 1 << f64::MANTISSA_DIGITS {
        true => record.push_number(integer as f64),
        false => record.push(&integer.to_string()),
    }
}

/// A number goes by its shortest digits, which are what a text file would hold of it.
fn push_digits(record: &mut Record, digits: &str) {
    record.push_number(digits.parse().unwrap_or(f64::NAN));
}

/// Adds the next cell of a column to each of `records`.
fn append(
    reader: &mut ColumnReader,
    column: &ColumnDescriptor,
    meaning: Meaning,
    records: &mut [Record],
) -> Result<(), Cause> {
    let level = column.max_def_level();
    let push_bytes =
        |record: &mut Record, bytes: &[u8]| match (meaning, column.logical_type_ref(), bytes) {
            (Meaning::Decimal(_), _, [first, rest @ ..]) if rest.len() < size_of::<i128>() => {
                let big_endian = rest
                    .iter()
                    .fold(i128::from(*first as i8), |sum, &it| sum << 8 | i128::from(it));
                meaning.push(record, big_endian, 0);
            }
            (_, Some(LogicalType::Float16), &[low, high]) => {
                record.push_number(half::f16::from_le_bytes([low, high]).into());
            }
            _ => match str::from_utf8(bytes) {
                Ok(text) => record.push(text),
                Err(_) => {
                    record.push(&String::from_iter(bytes.iter().map(|it| format!("{it:02x}"))))
                }
            },
        };
    match reader {
        ColumnReader::BoolColumnReader(it) => decode(it, level, records, |record, &truth| {
            record.push(if truth { "True" } else { "False" });
        }),
        ColumnReader::Int32ColumnReader(it) => decode(it, level, records, |record, &value| {
            meaning.push(record, value.into(), (value as u32).into());
        }),
        ColumnReader::Int64ColumnReader(it) => decode(it, level, records, |record, &value| {
            meaning.push(record, value.into(), value as u64);
        }),
        ColumnReader::Int96ColumnReader(it) => {
            decode(it, level, records, |record, value: &Int96| {
                Meaning::Moment(1_000_000).push(record, value.to_micros().into(), 0);
            })
        }
        ColumnReader::FloatColumnReader(it) => {
            decode(it, level, records, |record, value| push_digits(record, &value.to_string()))
        }
        ColumnReader::DoubleColumnReader(it) => {
            decode(it, level, records, |record, &value| record.push_number(value))
        }
        ColumnReader::ByteArrayColumnReader(it) => {
            decode(it, level, records, |record, value| push_bytes(record, value.data()))
        }
        ColumnReader::FixedLenByteArrayColumnReader(it) => {
            decode(it, level, records, |record, value| push_bytes(record, value.data()))
        }
    }
}

/// Gaps are not among the values. A cell has one if its definition level is the column's `level`.
fn decode<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    level: i16,
    records: &mut [Record],
    push: impl Fn(&mut Record, &T::T),
) -> Result<(), Cause> {
    let (mut levels, mut values) = (Vec::new(), Vec::new());
    let read = reader.read_records(records.len(), Some(&mut levels), None, &mut values);
    if read.map_err(damaged)?.0 < records.len() {
        return Err(damaged("it has too few cells"));
    }
    let mut values = values.iter();
    for (at, record) in records.iter_mut().enumerate() {
        match levels.get(at).is_none_or(|&it| it == level).then(|| values.next()).flatten() {
            Some(value) => push(record, value),
            None => record.push(""),
        }
    }
    Ok(())
}
