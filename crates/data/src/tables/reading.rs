//! From a sheet to a table. One pass over the rows surveys the columns, and another reads them.

use std::collections::HashSet;

use super::cells::{CellReader, Conventions};
use super::choices::Roles;
use super::ids::find_ids;
use super::names::Name;
use super::number::Mark;
use super::record::Record;
use super::schema::{Format, Selection, Unfit};
use super::sheet::{Column, Sheet};
use super::survey::Survey;
use super::table::Ids;
use super::target::{Target, Targets, codes_of, note_alike};
use super::values::Values;
use super::{Choices, Schema, Table};
use crate::error::{Cause, excerpt, fail};
use crate::spelling::{INPUTS, MODEL};

/// The surveys of a selection's columns.
struct Surveys {
    inputs: Vec<Survey>,
    target: Survey,
    rows: usize,
}

impl Surveys {
    fn new(
        sheet: &Sheet,
        inputs: &[&Column],
        target: Option<&Column>,
        mut also: impl FnMut(&Record),
    ) -> Result<Self, Cause> {
        let surveys = inputs.iter().map(|_| Survey::default()).collect();
        let mut all = Self { inputs: surveys, target: Survey::default(), rows: 0 };
        sheet.each_row(|row| {
            let columns =
                all.inputs.iter_mut().zip(inputs).chain([&mut all.target].into_iter().zip(&target));
            columns.for_each(|(survey, column)| survey.observe(row, column.place));
            all.rows += 1;
            also(row);
            Ok(())
        })?;
        Ok(all)
    }

    fn conventions(
        &self,
        usual: Mark,
        formats: &[Format],
        has_numeric_target: bool,
    ) -> Conventions {
        let format = self.target.as_numbers(false);
        let target = has_numeric_target.then_some((&self.target, &format));
        Conventions::of(usual, self.inputs.iter().zip(formats).chain(target))
    }
}

/// A table to train on, whose cells settle whatever `choices` leave open.
pub(super) fn read_new(sheet: &Sheet, choices: &Choices) -> Result<Table, Cause> {
    let (mut roles, mut notes) = (choices.roles(sheet)?, Vec::new());
    let task = choices.task.or(sheet.frame().and_then(|it| it.task));
    let (columns, target_column) = (roles.input_columns(), roles.target_column());
    let mut target = Target::new(target_column, task);
    let mut surveys =
        Surveys::new(sheet, &columns, Some(target_column), |row| target.observe(row))?;
    target.settle(surveys.target.numbers());

    let are_chosen = !choices.inputs.is_empty();
    let ids = if are_chosen {
        Default::default()
    } else {
        find_ids(sheet, &columns, target_column, surveys.rows)?
    };
    let (mut formats, mut unfit) = (Vec::new(), Vec::new());
    let candidates =
        std::mem::take(&mut roles.inputs).into_iter().zip(std::mem::take(&mut surveys.inputs));
    for (at, survey) in candidates {
        let column = &sheet.columns[at];
        let format = match survey.format() {
            _ if ids.contains(&column.place) => Err(Unfit::Id),
            Err(Unfit::Empty) if are_chosen => Ok(Format::default()),
            Err(_) if are_chosen => Ok(Format::Category { has_case: false }),
            format => format,
        };
        notes.extend(note_words(sheet, column, &survey, &format));
        match format {
            Ok(format) => {
                roles.inputs.push(at);
                surveys.inputs.push(survey);
                formats.push(format);
            }
            Err(why) => unfit.push((column.name.clone(), why)),
        }
    }
    notes.extend(note_unfit(&unfit, &roles)?);

    let conventions = surveys.conventions(sheet.usual_mark(), &formats, target.is_numeric);
    let has_points_and_semicolons =
        sheet.usual_mark() == Mark::Comma && conventions.mark == Mark::Point;
    let schema = Schema {
        formats,
        unfit,
        has_points_and_semicolons,
        ..Schema::of(&roles, target.classes(conventions.mark, &mut notes)?)
    };
    let selection = Selection {
        inputs: roles.input_columns(),
        target: Some(target_column),
        ignores_names: false,
    };
    let mut table = read(sheet, schema, &selection, &surveys, conventions)?;
    table.notes.extend(notes);
    for (at, name) in table.schema.inputs.iter().enumerate() {
        if let Format::Category { has_case: false } = table.schema.format(at) {
            let kind = format!("categories of `{name}`");
            table.notes.extend(note_alike(table.inputs[at].categories(), &kind));
        }
    }
    Ok(table)
}

/// The columns of a model's `schema`.
pub(super) fn read_like(
    sheet: &Sheet,
    schema: &Schema,
    selection: &Selection,
) -> Result<Table, Cause> {
    let surveys = Surveys::new(sheet, &selection.inputs, selection.target, |_| {})?;
    let formats = Vec::from_iter((0..schema.inputs.len()).map(|at| schema.format(at).clone()));
    let usual = if schema.has_points_and_semicolons { Mark::Point } else { sheet.usual_mark() };
    let conventions = surveys.conventions(usual, &formats, codes_of(&schema.classes).is_some());
    read(sheet, Schema { formats, ..schema.clone() }, selection, &surveys, conventions)
}

fn read(
    sheet: &Sheet,
    mut schema: Schema,
    selection: &Selection,
    surveys: &Surveys,
    conventions: Conventions,
) -> Result<Table, Cause> {
    let reader = |(column, known)| CellReader::new(sheet, column, known, conventions);
    let columns = selection.inputs.iter().copied().zip(surveys.inputs.iter().zip(&schema.formats));
    let mut readers: Vec<_> = columns.map(reader).collect::<Result<_, _>>()?;
    let target_format = surveys.target.as_numbers(false);
    let target = selection.target.map(|column| reader((column, (&surveys.target, &target_format))));
    let mut targets = target.transpose()?.map(|it| Targets::new(it.of_target(), &schema.classes));
    let id_column = id_column(sheet, &schema, selection).filter(|_| targets.is_none());
    let mut ids = id_column.map(|it| Ids::new(&it.name));

    let mut inputs = Vec::from_iter(readers.iter().map(|_| Values::with_capacity(surveys.rows)));
    let (mut values, mut lines) = (Vec::new(), Vec::with_capacity(surveys.rows));
    let left_out = sheet.each_row(|row| {
        let target = targets.as_mut().map(|it| it.read(row)).transpose();
        if matches!(target, Ok(Some(None))) {
            return Ok(());
        }
        for (reader, values) in readers.iter_mut().zip(&mut inputs) {
            values.push(reader.read(row)?);
        }
        values.extend(target?.flatten());
        lines.push(u32::try_from(row.line)?);
        ids.iter_mut().zip(id_column).for_each(|(ids, column)| ids.push(&row.shown(column.place)));
        Ok(())
    })?;
    if lines.is_empty() {
        fail!(
            "no row has a {} in column `{}`",
            if schema.classes.is_empty() { "value" } else { "class" },
            schema.target
        );
    }

    let mut notes = [&sheet.notes[..], &left_out].concat();
    notes.extend(targets.and_then(|it| it.note()));
    if selection.ignores_names && inputs.len() > 1 {
        notes.push("the model's table had no header, so columns go by order".into());
    }
    let formats = Vec::from_iter(readers.iter().map(|it| it.format.clone()));
    schema.formats =
        if formats.iter().all(|it| *it == Format::default()) { Vec::new() } else { formats };
    schema.decimal_comma = conventions.mark == Mark::Comma;
    inputs.iter_mut().zip(readers).for_each(|(values, it)| values.name_categories(it.categories()));
    Ok(Table { ids, notes, ..Table::new(schema, inputs, values, lines) })
}

/// The column that tells the rows apart: the first that did in the model's table, or else one that is named so.
fn id_column<'a>(sheet: &'a Sheet, schema: &Schema, selection: &Selection) -> Option<&'a Column> {
    let inputs: HashSet<_> = selection.inputs.iter().map(|it| it.place).collect();
    let others = || {
        sheet.columns.iter().filter(|it| it.name != schema.target && !inputs.contains(&it.place))
    };
    let was_id = |it: &&Column| {
        schema
            .unfit
            .iter()
            .any(|(name, why)| *why == Unfit::Id && name.eq_ignore_ascii_case(&it.name))
    };
    let is_named_so = |it: &&Column| Name::new(&it.name).is_of_an_id();
    let both = others().filter(was_id).find(is_named_so);
    both.or_else(|| others().find(is_named_so)).or_else(|| others().find(was_id))
}

/// A note on a column of numbers or dates that has too many words to be refused for a slip.
fn note_words(
    sheet: &Sheet,
    column: &Column,
    survey: &Survey,
    format: &Result<Format, Unfit>,
) -> Option<String> {
    let outcome = match format {
        Ok(Format::Number { words_are_gaps: true, .. }) => "what is no number is taken for a gap",
        Ok(Format::Date { words_are_gaps: true, .. }) => "what is no date is taken for a gap",
        Ok(Format::Category { .. }) if survey.is_mostly_values() => {
            "its numbers or dates are taken for categories"
        }
        _ => return None,
    };
    let (line, cell) = survey.stranger()?;
    Some(format!(
        "column `{}` has cells such as `{cell}` in {}, so {outcome}",
        column.name,
        sheet.name_row(*line)
    ))
}

/// Says which columns are left out, and refuses a table that has no other.
fn note_unfit(unfit: &[(String, Unfit)], roles: &Roles) -> Result<Vec<String>, Cause> {
    let finding = |(why, [one, many]): (Unfit, [&str; 2])| {
        let names = Vec::from_iter(unfit.iter().filter(|it| it.1 == why).map(|it| &it.0));
        match names.len() {
            0 => None,
            1 => Some(format!("column {} is {one}", excerpt(&names))),
            _ => Some(format!("columns {} are {many}", excerpt(&names))),
        }
    };
    let findings = [
        (Unfit::Id, ["taken for an id or a row counter", "taken for ids or row counters"]),
        (Unfit::Text, ["taken for free text"; 2]),
        (Unfit::Empty, ["empty"; 2]),
    ];
    let findings = Vec::from_iter(findings.into_iter().filter_map(finding));
    if roles.inputs.is_empty() {
        let remedy = match unfit.iter().any(|it| it.1 == Unfit::Text) {
            true => format!(
                "to learn from texts, give {MODEL:#}distilbert/distilbert-base-uncased or another BERT"
            ),
            false => format!("to train on it all the same, give {INPUTS}"),
        };
        fail!("{}, which leaves no input; {remedy}", findings.join(", and "));
    }
    Ok(findings
        .iter()
        .map(|it| format!("{it}, and left out; {INPUTS} chooses the inputs"))
        .collect())
}
