//! Predictions as a CSV file, for programs and for spreadsheets.

use std::fmt::{Debug, Write as _};
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use shardwise_data::Source;
use shardwise_data::inputs::{Inputs, is_array};
use shardwise_data::spelling::OUT;

use crate::task::{Model, has_extension};
use crate::{Error, InferenceOptions, Prediction, Result, files};

/// Without it, Excel reads UTF-8 as a local code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Refuses a place that predictions cannot go to, or where they would destroy one of `inputs`.
pub(super) fn check_out(out: &Path, inputs: &[Source]) -> Result<()> {
    let refuse = |cause| Err(Error::Usage(format!("{OUT:#}{}: {cause}", out.display())));
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let own = identity(out);
    let is_same = |input: &Source| matches!(input, Source::Path(path) if identity(path) == own);
    if own.is_some() && inputs.iter().any(is_same) && out.is_file() {
        refuse("it is one of the files to predict, and would be overwritten; choose another")
    } else if out.as_os_str().as_encoded_bytes().ends_with(b"/") || own.is_some() && !out.is_file()
    {
        refuse("it must be a regular file, such as predictions.csv")
    } else if !has_extension(out, &["csv"]) {
        refuse("predictions are written as CSV, so the name must end in .csv")
    } else if holds_other_data(out) {
        refuse(
            "it holds something other than predictions, which would be lost; choose another name",
        )
    } else {
        scratch_beside(out).map(drop)
    }
}

/// Whether `out` is a table that an earlier `predict` did not write, such as the labels of some images.
fn holds_other_data(out: &Path) -> bool {
    let header = csv::Reader::from_path(out)
        .and_then(|mut it| it.byte_headers().cloned())
        .unwrap_or_default();
    let has = |name: &str| header.iter().any(|it| it == name.as_bytes());
    !header.is_empty() && !(has("file") && (has("probability") || has("value")))
}

/// A file with no name, which even a killed process does not leave behind.
fn scratch_beside(out: &Path) -> Result<File> {
    let folder = followed(out).with_file_name(".");
    tempfile::tempfile_in(folder).map_err(|cause| Error::write(out, cause.kind().into()))
}

/// Writing through a link keeps the link.
fn followed(out: &Path) -> PathBuf {
    out.is_symlink().then(|| out.canonicalize().ok()).flatten().unwrap_or(out.into())
}

/// A table that takes the place of any older one once it is whole.
pub(super) struct PredictionTable {
    out: PathBuf,
    rows: Rows,
    has_ids: bool,
    has_lines: bool,
    has_indices: bool,
}

impl PredictionTable {
    pub fn new(
        out: &Path,
        model: &Model,
        files: &[Source],
        id_column: Option<&str>,
        options: &InferenceOptions,
    ) -> Result<Self> {
        let of_images = model.inputs() == Some(Inputs::Images);
        let is_indexed = |source: &Source| match source {
            Source::Path(path) => of_images && is_array(path),
            Source::Memory(..) => true,
        };
        let has_indices = files.iter().any(is_indexed);
        let has_lines = !of_images && !files.iter().all(is_indexed);
        let classes = model.class_names();
        let results = if classes.is_empty() { &["value"][..] } else { &["label", "probability"] };
        let places = [Some("file"), has_lines.then_some("line"), has_indices.then_some("index")];
        // A reader of the table would take our column of that name for the ids.
        let is_taken = |name: &str| places.iter().flatten().chain(results).any(|&it| it == name);
        let id_name = id_column.map(|it| if is_taken(it) { format!("{it}_id") } else { it.into() });
        let names = id_name.as_deref().into_iter().chain(places.into_iter().flatten());
        let of_classes = classes.iter().filter(|_| options.all_probabilities);
        let mut names = (names.chain(results.iter().copied()).map(String::from))
            .chain(of_classes.map(|class| format!("probability_{class}")));

        let mut rows = Rows::new(scratch_beside(out)?);
        let written = names.try_for_each(|name| rows.text(&name)).and_then(|()| rows.end());
        written.map_err(|cause| Error::write(out, cause.into()))?;
        Ok(Self { out: out.into(), rows, has_ids: id_column.is_some(), has_lines, has_indices })
    }

    pub fn add(&mut self, prediction: &Prediction) -> Result<()> {
        self.write(prediction).map_err(|cause| Error::write(&self.out, cause.into()))
    }

    fn write(&mut self, prediction: &Prediction) -> csv::Result<()> {
        let rows = &mut self.rows;
        if self.has_ids {
            rows.text(prediction.id.as_deref().unwrap_or_default())?;
        }
        rows.text(&prediction.file.to_string_lossy())?;
        if self.has_lines {
            rows.number(prediction.line)?;
        }
        if self.has_indices {
            rows.number(prediction.index)?;
        }
        prediction.label.iter().try_for_each(|label| rows.text(label))?;
        rows.number(prediction.probability.or(prediction.value))?;
        prediction.probabilities.iter().try_for_each(|it| rows.number(Some(it)))?;
        rows.end()
    }

    /// Returns the file's name.
    pub fn commit(self) -> Result<PathBuf> {
        let Rows { writer, is_ascii, .. } = self.rows;
        files::replace(&followed(&self.out), |file| {
            let mut rows = writer.into_inner().map_err(|it| it.into_error())?;
            // Some programs take the mark for a part of the first name, so it comes only at need.
            if !is_ascii {
                file.write_all(BYTE_ORDER_MARK.as_bytes())?;
            }
            rows.rewind()?;
            io::copy(&mut rows, file).map(drop)
        })?;
        Ok(self.out)
    }
}

struct Rows {
    writer: csv::Writer<File>,
    is_ascii: bool,
    cell: String,
}

impl Rows {
    fn new(file: File) -> Self {
        let writer =
            csv::WriterBuilder::new().buffer_capacity(files::BUFFER_BYTES).from_writer(file);
        Self { writer, is_ascii: true, cell: String::new() }
    }

    fn text(&mut self, text: &str) -> csv::Result<()> {
        self.is_ascii &= text.is_ascii();
        // A spreadsheet that expects another separator starts a cell at each of these.
        let parts = text.split_inclusive([';', '\t', '\n', '\r']);
        self.cell.clear();
        self.cell.extend(parts.flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]));
        self.writer.write_field(&self.cell)
    }

    fn number(&mut self, number: Option<impl Debug>) -> csv::Result<()> {
        self.cell.clear();
        if let Some(number) = number {
            // Unlike `Display`, this gives a tiny number an exponent.
            write!(self.cell, "{number:?}").expect("a string takes any text");
        }
        self.writer.write_field(&self.cell)
    }

    fn end(&mut self) -> csv::Result<()> {
        self.writer.write_record(None::<&[u8]>)
    }
}

/// Whether a spreadsheet might compute `text`. Some trim it first, and some take full-width signs.
fn is_formula(text: &str) -> bool {
    let has_sign = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    text.starts_with(['\t', '\r']) || has_sign && !text.parse().is_ok_and(f64::is_finite)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_with_a_sign_are_no_formulas() {
        for text in ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1", "-inf", "-", "＝1"] {
            assert!(is_formula(text), "{text:?}");
        }
        for text in ["-1", "+1", "-2.5e-3", "a=b", "café", ""] {
            assert!(!is_formula(text), "{text:?}");
        }
    }

    #[test]
    fn ids_come_first_and_stay_text() {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out.csv");
        let rows = Rows::new(scratch_beside(&out).unwrap());
        let mut table =
            PredictionTable { out, rows, has_ids: true, has_lines: true, has_indices: false };
        for id in [Some("=A1"), Some("-7"), Some("a,\"b\""), Some("x;=1"), None] {
            let prediction = Prediction::of_value(Path::new("t.csv"), -1.5).unwrap();
            let id = id.map(String::from);
            table.add(&Prediction { id, line: Some(2), ..prediction }).unwrap();
        }
        let expected =
            ["'=A1", "-7", r#""a,""b""""#, "x;'=1", ""].map(|id| format!("{id},t.csv,2,-1.5\n"));
        assert_eq!(std::fs::read_to_string(table.commit().unwrap()).unwrap(), expected.concat());
    }
}
