//! The rows of a sheet of an `.xlsx` workbook.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx};

use super::{damaged, guarded};
use crate::error::{Cause, fail};
use crate::tables::dates;
use crate::tables::limits::{check_bytes, check_shape};
use crate::tables::record::{Record, SAMPLED_ROWS, Visit};

const BYTES_AT_ONCE: u64 = 1 << 24;

pub(crate) struct Workbook {
    path: PathBuf,
    sheet: String,
    /// Its first records, all of one length.
    pub head: Vec<Record>,
    /// Which sheet is read, if there are several.
    pub note: Option<String>,
}

impl Workbook {
    /// Takes the first visible sheet that has a table, and not just a title or remarks.
    pub fn open(path: &Path) -> Result<Self, Cause> {
        check_inflated_size(path)?;
        let mut book = open_book(path)?;
        let sheets = book.sheets_metadata().iter();
        let visible = sheets
            .filter(|it| it.typ == SheetType::WorkSheet && it.visible == SheetVisible::Visible);
        let names = Vec::from_iter(visible.map(|it| it.name.clone()));
        let is_table = |head: &[Record]| head.iter().filter(|it| it.filled() > 1).count() > 1;
        let mut filled = Vec::new();
        for name in names {
            let mut head = Vec::new();
            each_row(&mut book, &name, &mut |record| {
                head.push(record.clone());
                Ok(head.len() < SAMPLED_ROWS)
            })?;
            filled.extend((!head.is_empty()).then_some((name, head)));
        }
        if filled.is_empty() {
            fail!("its sheets are empty");
        }
        let count = filled.len();
        let (sheet, mut head) =
            filled.swap_remove(filled.iter().position(|it| is_table(&it.1)).unwrap_or(0));
        let len = head.iter().map(Record::len).max().unwrap_or(0);
        head.iter_mut().for_each(|record| record.pad(len));
        let note = (count > 1).then(|| format!("of its {count} sheets, only `{sheet}` is read"));
        Ok(Self { path: path.into(), sheet, head, note })
    }

    /// A record ends with its last filled cell.
    pub fn each(&self, visit: Visit) -> Result<(), Cause> {
        each_row(&mut open_book(&self.path)?, &self.sheet, visit)
    }
}

/// Inflates every part, as the sizes that an archive states may be untrue.
fn check_inflated_size(path: &Path) -> Result<(), Cause> {
    let (stored, mut bytes) = (path.metadata()?.len(), 0);
    let mut archive = zip::ZipArchive::new(BufReader::new(File::open(path)?)).map_err(damaged)?;
    if archive.index_for_name("[Content_Types].xml").is_none() {
        fail!(
            "it is an archive but no .xlsx workbook; unpack it, or save its sheet as .xlsx or CSV"
        );
    }
    for index in 0..archive.len() {
        let mut part = archive.by_index(index).map_err(damaged)?;
        check_bytes(part.size(), stored)?;
        let mut inflate = || io::copy(&mut part.by_ref().take(BYTES_AT_ONCE), &mut io::sink());
        while let more @ 1.. = inflate().map_err(damaged)? {
            bytes += more;
            check_bytes(bytes, stored)?;
        }
    }
    Ok(())
}

fn open_book(path: &Path) -> Result<Xlsx<BufReader<File>>, Cause> {
    guarded(|| Xlsx::new(BufReader::new(File::open(path)?)).map_err(damaged))
}

fn each_row(book: &mut Xlsx<BufReader<File>>, sheet: &str, visit: Visit) -> Result<(), Cause> {
    let is_row = |it: &Record| it.filled() > usize::from(it.cell(0).starts_with("# "));
    let mut cells = guarded(|| book.worksheet_cells_reader(sheet).map_err(damaged))?;
    let mut record = Record::default();
    while let Some(cell) = guarded(|| cells.next_cell().map_err(damaged))? {
        let ((row, place), value) = (cell.get_position(), cell.get_value());
        let (line, place) = (u64::from(row) + 1, place as usize);
        if line != record.line {
            if is_row(&record) && !visit(&record)? {
                return Ok(());
            }
            record.start(line);
        }
        if *value == DataRef::Empty {
            continue;
        } else if place < record.len() {
            return Err(damaged(format!("the cells of row {line} are out of order")));
        }
        check_shape(line, place + 1)?;
        record.pad(place);
        match value {
            &DataRef::Int(number) => record.push_both(&number.to_string(), Some(number as f64)),
            &DataRef::Float(number) if number.is_finite() => {
                record.push_both(&number.to_string(), Some(number));
            }
            DataRef::SharedString(text) => record.push(text),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
                record.push(text);
            }
            DataRef::Bool(truth) => record.push(if *truth { "True" } else { "False" }),
            DataRef::DateTime(moment) => record.push(&moment_text(moment)),
            DataRef::Float(_) | DataRef::Error(_) | DataRef::Empty => record.push("#N/A"),
        }
    }
    if is_row(&record) {
        visit(&record)?;
    }
    Ok(())
}

/// A workbook counts days from 1900 or 1904, and a time of day has none.
fn moment_text(moment: &ExcelDateTime) -> String {
    const EPOCH_OF_1900: f64 = 25_569.0;
    let days = moment.as_f64();
    if moment.is_duration() || (0.0..1.0).contains(&days) {
        return dates::duration_text((days * 86_400_000.0).round() as i64);
    } else if days < 0.0 {
        // Excel has no such dates, but other programs write them.
        return dates::moment_text((days - EPOCH_OF_1900) * 86_400.0);
    }
    let (year, month, day, hour, minute, second, milli) = moment.to_ymd_hms_milli();
    let text =
        format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{milli:03}");
    text.trim_end_matches(".000").trim_end_matches(" 00:00:00").into()
}
