//! Which of a table's columns are inputs, and what its target is.

use std::path::Path;

use serde_json::json;
use shardwise_data::tables::{Choices, Schema, Table, TaskKind};
use shardwise_data::{Result, Split};

use crate::support::{assert_names, write};

const ROWS: usize = 60;
type Cells<'a> = &'a dyn Fn(usize) -> String;

fn with_file<T>(text: &str, open: impl FnOnce(&Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("table"), text);
    open(&folder.path().join("table"))
}

fn open(text: &str, choose: impl FnOnce(&mut Choices)) -> Result<Table> {
    let mut choices = Choices::default();
    choose(&mut choices);
    with_file(text, |path| Table::open_with(path, &choices))
}

fn list(names: &str) -> Vec<String> {
    names.split(',').map(String::from).collect()
}

/// From -1 to 1, with no pattern.
fn noise(row: usize) -> f64 {
    ((row * row) as f64 + 0.5).sin()
}

fn sorted_classes(row: usize) -> String {
    ["ant", "bee", "fly"][3 * row / ROWS].into()
}

fn mixed_classes(row: usize) -> String {
    if noise(row + 100) < 0.0 { "ant".into() } else { "bee".into() }
}

/// The rows of a column, some noise and a target.
fn rows(cells: Cells, target: Cells) -> Vec<String> {
    (0..ROWS).map(|row| format!("{},{:.4},{}\n", cells(row), noise(row), target(row))).collect()
}

/// Whether the first column is left out. That must be said, and not depend on the rows' order.
fn is_left_out(name: &str, cells: Cells, target: Cells) -> bool {
    let header = if name.is_empty() { String::new() } else { format!("{name},noise,y\n") };
    let rows = rows(cells, target);
    let shuffled: String = (0..ROWS).map(|row| &rows[row * 37 % ROWS][..]).collect();
    let [table, other] =
        [rows.concat(), shuffled].map(|rows| open(&format!("{header}{rows}"), |_| {}).unwrap());
    assert_eq!(table.schema(), other.schema(), "{name}");
    let is_said = table.notes().iter().any(|note| note.contains("id or a row counter"));
    assert_eq!(table.schema().inputs.len(), if is_said { 1 } else { 2 }, "{name}");
    is_said
}

fn from(first: usize) -> impl Fn(usize) -> String {
    move |row| (first + row).to_string()
}

#[test]
fn ids_and_row_counters_are_no_inputs() {
    let scattered = |row: usize| (1_000_025 + row * row * 31).to_string();
    for name in [
        "Id",
        "PassengerId",
        "userID",
        "customerid",
        "ID_code",
        "id_cliente",
        "index",
        "No.",
        "S.No",
        "Sample code number",
        "Unnamed: 0",
        "rownames",
        "invoice_no",
    ] {
        assert!(is_left_out(name, &scattered, &mixed_classes), "{name}");
    }
    for name in ["", "X", "n", "Nummer"] {
        assert!(is_left_out(name, &from(0), &mixed_classes), "{name}");
        assert!(is_left_out(name, &|row| format!("{}.0", row + 1), &sorted_classes), "{name}");
        assert!(is_left_out(name, &from(5001), &sorted_classes), "{name}");
        assert!(is_left_out(name, &|row| (2 + row + row / 4).to_string(), &mixed_classes));
        assert!(is_left_out(name, &from(1), &|row| noise(row + 100).to_string()), "{name}");
        assert!(is_left_out(name, &from(1), &|row| (row as f64).sqrt().to_string()), "{name}");
    }
    for name in ["patient_id", "subject"] {
        assert!(is_left_out(name, &|row| (row / 6).to_string(), &sorted_classes), "{name}");
    }
    assert!(is_left_out("ref", &|row| format!("LP{row:04}"), &sorted_classes));
    assert!(is_left_out("ref", &|row| format!("9f3c2a71-04be-{row:08x}"), &sorted_classes));
    assert!(is_left_out("Name", &|row| format!("Ann {}", "e".repeat(row + 1)), &sorted_classes));

    let tagged = rows(&|row| format!("P{row}"), &sorted_classes).concat();
    let counted = rows(&from(1), &sorted_classes).concat();
    for (rows, total) in [(&tagged, "Total"), (&counted, ""), (&counted, "1830")] {
        let table = open(&format!("n,a,y\n{rows}{total},0.5,\n"), |_| {}).unwrap();
        assert_eq!((table.inputs(0).len(), table.targets().len()), (1, ROWS), "{total}");
    }
    let joined = rows(&|row| (row % 30).to_string(), &sorted_classes).concat();
    assert_eq!(open(&format!("index,a,y\n{joined}"), |_| {}).unwrap().schema().inputs, ["a"]);
}

#[test]
fn quantities_that_count_up_are_inputs() {
    for name in ["year", "Day", "t", "x", "x1", "age", "hours_studied", "week_number", "yearID"] {
        assert!(!is_left_out(name, &from(1), &sorted_classes), "{name}");
    }
    let trend = |row: usize| (row as f64 + 9.0 * noise(row)).to_string();
    for name in ["", "Jahr"] {
        assert!(!is_left_out(name, &from(1961), &sorted_classes), "{name}");
        assert!(!is_left_out(name, &from(400), &mixed_classes), "{name}");
        assert!(!is_left_out(name, &from(1), &trend), "{name}");
        assert!(!is_left_out(name, &|row| (5 * row).to_string(), &sorted_classes), "{name}");
    }
    for name in ["paid", "humid", "heat_index", "number_of_rooms", "customers"] {
        assert!(!is_left_out(name, &|row| (7 + row * row).to_string(), &sorted_classes), "{name}");
    }
    // An inner diameter, a flag, and nitric oxide.
    assert!(!is_left_out("ID", &|row| format!("{row}.5"), &sorted_classes));
    assert!(!is_left_out("has_id", &|row| (row % 2).to_string(), &sorted_classes));
    assert!(!is_left_out("NO", &|row| (row * row % 17).to_string(), &sorted_classes));

    let line: String = (1..=ROWS).map(|row| format!("{row},{}\n", 2 * row)).collect();
    assert_eq!(open(&line, |_| {}).unwrap().schema().inputs, ["1"]);
    assert_names(open(&format!("id,y\n{line}"), |_| {}), &["`id`", "no input", "--inputs"]);
    assert_names(open(&format!("a,id\n{line}"), |_| {}), &["last column, `id`", "--target"]);
    assert!(!is_left_out("when", &|row| format!("Mar-{:02}", row + 1), &sorted_classes));
}

/// A table whose target, `name`, goes through `cells` again and again.
fn with_target(name: &str, cells: &[&str], task: Option<TaskKind>) -> Result<Table> {
    let rows = (0..ROWS).map(|row| format!("{:.4}\t{}\n", noise(row), cells[row % cells.len()]));
    open(&format!("a\t{name}\n{}", rows.collect::<String>()), |it| it.task = task)
}

#[test]
fn a_few_whole_numbers_are_classes() {
    let numbers: Vec<_> = (0..15).map(from(0)).collect();
    let many: Vec<_> = numbers.iter().map(String::as_str).collect();
    for (name, cells, classes) in [
        ("y", &["1", "0"][..], &["0", "1"][..]),
        ("count", &["1.0", "0.0", "-0.0"], &["0", "1"]),
        ("y", &["+1", "-1", "1e0"], &["-1", "1"]),
        ("y", &["10", "9", "100"], &["9", "10", "100"]),
        ("zip", &["01067", "80331"], &["01067", "80331"]),
        ("class_id", &many, &many),
        ("y", &many, &[]),
        ("y", &["0.5", "1", "2"], &[]),
        ("age", &["7", "8", "9"], &[]),
        ("class_size", &many, &[]),
    ] {
        let table = with_target(name, cells, None).unwrap();
        assert_eq!(table.schema().classes, classes, "{name} {cells:?}");
        for (row, &target) in table.targets().iter().enumerate() {
            let value = classes.get(target as usize).map_or(target, |it| it.parse().unwrap());
            assert_eq!(Ok(value), cells[row % cells.len()].parse(), "{name} {cells:?}");
        }
        let other_task = if classes.is_empty() { "--task classify" } else { "--task regress" };
        assert!(cells[0] == "0.5" || table.notes()[0].contains(other_task), "{:?}", table.notes());
    }
    assert!(open("1.5,4\n2.5,7\n3.5,9\n4.5,4\n", |_| {}).unwrap().schema().classes.is_empty());
    let commas = |cells: [&str; 2]| format!("0,5;{}\n1,5;{}\n", cells[0], cells[1]).repeat(9);
    assert_eq!(open(&commas(["1,000", "2,000"]), |_| {}).unwrap().schema().classes, ["1", "2"]);
    assert!(open(&commas(["1,500", "2,500"]), |_| {}).unwrap().schema().classes.is_empty());

    let trained = with_target("y", &["9", "10"], None).unwrap();
    let read = |text| with_file(text, |path| Table::open_like(path, trained.schema()));
    assert_eq!(read("a;y\n0,5;10,0\n1;9").unwrap().targets(), [1.0, 0.0]);
    assert_names(read("a,y\n0.5,9\n1,11"), &["line 3, column 2", "no class `11`"]);
}

#[test]
fn a_task_that_is_given_holds() {
    let (classify, regress) = (Some(TaskKind::Classify), Some(TaskKind::Regress));
    let table = with_target("y", &["0", "1"], regress).unwrap();
    assert!(table.schema().classes.is_empty() && table.notes().is_empty());
    let long = ["90071992547409921", "90071992547409922"];
    for cells in [&["0.5", "1.5"][..], &["1", "2", "3+"], &long] {
        assert_eq!(with_target("y", cells, classify).unwrap().schema().classes, cells);
    }
    assert_eq!(with_target("y", &["1", "2-9", "many"], None).unwrap().schema().classes.len(), 3);
    assert_names(with_target("y", &["ant", "bee"], regress), &["line 2", "`ant` is not a number"]);
    assert_names(with_target("y", &["3"], classify), &["only one class"]);
}

#[test]
fn gaps_are_no_class() {
    for gap in ["NA", "?", "", "n/a", "NaN", "NULL", "<NA>", "#N/A", "\\N", "-", "."] {
        for classes in [["ant", "bee"], ["0", "1"]] {
            let table = with_target("y", &[gap, classes[0], classes[1]], None).unwrap();
            assert_eq!(table.schema().classes, classes, "{gap}");
            assert_eq!(table.targets(), [0.0, 1.0].repeat(20), "{gap}");
            assert_eq!((table.line(0), table.line(2)), (3, 6), "{gap}");
            assert!((table.inputs(2)[0] - noise(4)).abs() < 1e-4, "{gap}");
            assert!(table.notes()[0].starts_with("20 rows are left out"), "{:?}", table.notes());
        }
    }
    for classes in [["+", "-"], ["K", "Na"], ["Mild", "None"], ["inf", "sup"]] {
        assert_eq!(with_target("y", &classes, None).unwrap().schema().classes, classes);
    }
    assert_eq!(with_target("y", &["0", "1", "None"], None).unwrap().targets().len(), 40);
    assert_names(with_target("y", &["yes", ""], None), &["only one class", "NA and the like"]);

    let text = "a,y\n1,ant\nNA,NA\n3,bee\n";
    let trained = open(text, |_| {}).unwrap();
    assert_eq!(trained.notes(), ["line 3 is left out, as `NA` in column `y` is no class"]);
    let again = with_file(text, |path| Table::open_like(path, trained.schema())).unwrap();
    assert_eq!(again.fingerprint(), trained.fingerprint());
    let unknown = "a,y\n1,?\n2,?\n";
    assert_names(with_file(unknown, |it| Table::open_like(it, trained.schema())), &["no row has"]);
    let inputs = with_file(unknown, |path| Table::open_inputs(path, trained.schema())).unwrap();
    assert_eq!(inputs.rows(Split::Validation), [0, 1]);
}

#[test]
fn a_stored_schema_keeps_its_inputs_and_classes() {
    let stored = |classes: &[&str]| -> Schema {
        let schema = json!({
            "inputs": ["Id", "a"], "target": "y", "classes": classes, "target_place": 2,
            "has_header": true, "decimal_comma": false,
        });
        serde_json::from_value(schema).unwrap()
    };
    for (cells, classes) in [(["NA", "ant"], &["NA", "ant"][..]), (["0", "1"], &[])] {
        let text = format!("Id,a,y\n{}", rows(&from(1), &|row| cells[row % 2].into()).concat());
        let table = with_file(&text, |path| Table::open_like(path, &stored(classes))).unwrap();
        assert_eq!((table.targets(), table.inputs(6)[0]), (&[0.0, 1.0].repeat(30)[..], 7.0));
        assert_eq!(table.schema(), &stored(classes));
    }
}

const WIDE: &str =
    "Id,a,remark,\"b, net\",y,c\n1,1.5,so so,2.5,3.5,4.5\n2,5,,6,7,8\n3,1,ok,2,3,4\n";

#[test]
fn inputs_and_ignore_choose_the_columns() {
    let chosen = |inputs: &str, ignore: &str| {
        let names = |names: &str| if names.is_empty() { Vec::new() } else { list(names) };
        open(WIDE, |it| (it.inputs, it.ignore) = (names(inputs), names(ignore)))
    };
    for (inputs, ignore, values, target) in [
        ("", "remark", &[1.5, 2.5, 3.5][..], "c"),
        ("", "3,C", &[1.5, 2.5], "y"),
        ("b, net, a", "", &[2.5, 1.5], "c"),
        ("id,5", "", &[1.0, 3.5], "c"),
    ] {
        let table = chosen(inputs, ignore).unwrap();
        assert_eq!((&table.inputs(0)[..], &table.schema().target[..]), (values, target));
        let again = with_file(WIDE, |path| Table::open_like(path, table.schema())).unwrap();
        assert_eq!(again.fingerprint(), table.fingerprint());
    }
    for (inputs, ignore, cause) in [
        ("a,d", "", "no column `d`; give --inputs one of `Id`, `a`"),
        ("", "7", "no column `7`; give --ignore"),
        ("a,c", "", "`c` is the target"),
        ("a,2", "", "`a` twice"),
        ("a", "a", "both --inputs and --ignore"),
        ("", "1,2,3,4,5", "leaves no input"),
        ("", "1,2,3,4,5,6", "leaves no column"),
    ] {
        assert_names(chosen(inputs, ignore), &[cause]);
    }
}

#[test]
fn a_table_without_a_header_may_lack_what_was_left_out() {
    let trained =
        open(WIDE, |it| (it.target, it.inputs) = (Some("y".into()), list("c,a"))).unwrap();
    let read = |text, like: &Table| with_file(text, |path| Table::open_inputs(path, like.schema()));
    for text in ["9,1,x,0,0,2", "9,1,x,0,2", "2,1", "a,c\n1,2"] {
        assert_eq!(read(text, &trained).unwrap().inputs(0), [2.0, 1.0], "{text}");
    }
    assert_names(read("2,1,0", &trained), &["3 columns", "takes 2, or 6"]);

    let trained = open("id,a,y\n1,0.5,1.5\n2,1.5,2.5\n3,2.5,3.5\n", |_| {}).unwrap();
    assert_eq!(read("4,0.5\n5,1\n6,2", &trained).unwrap().inputs(0), [0.5]);
    assert_names(read("0.5,1.5\n1,2\n2,3", &trained), &["either the target or column `id`"]);
}

#[test]
fn columns_that_pandas_numbered_have_a_header() {
    let number = |row: usize| noise(row + 7).to_string();
    for (header, target) in
        [("0,1,2,3", &number as Cells), ("0,1,2,y", &number), ("0,1,2,y", &mixed_classes)]
    {
        let rows = rows(&|row| format!("{row}.5,{}.5", row % 4), target);
        let indexed = rows.iter().enumerate().map(|(at, row)| format!("{at},{row}"));
        let [plain, indexed] = [rows.concat(), indexed.collect()];
        let named = open(&format!("a,b,c,y\n{plain}"), |_| {}).unwrap();
        for text in [format!("{header}\n{plain}"), format!(",{header}\n{indexed}")] {
            let table = open(&text, |_| {}).unwrap_or_else(|error| panic!("{header}: {error}"));
            assert_eq!(table.schema().inputs, ["0", "1", "2"]);
            assert_eq!(table.fingerprint(), named.fingerprint());
        }
    }
    let rows = "0,1,2,ant\n0.5,1.5,2,bee\n1.5,1,2,ant\n";
    assert_eq!(open(rows, |_| {}).unwrap().targets().len(), 3);

    // A stored model that has the header's word as a class took that line for a row.
    let stored = json!({
        "inputs": ["1", "2", "3"], "target": "4", "classes": ["bee", "y"], "target_place": 3,
        "has_header": false, "decimal_comma": false,
    });
    let stored: Schema = serde_json::from_value(stored).unwrap();
    let table = with_file("0,1,2,y\n0.5,1.5,2,bee\n", |it| Table::open_like(it, &stored)).unwrap();
    assert_eq!(table.targets(), [1.0, 0.0]);
}

#[test]
fn names_that_differ_only_in_case_do_not_stand_in_for_each_other() {
    let trained = open("t,T,y\n1,20.5,0.5\n2,21.5,1.5\n3,19.5,2.5\n", |_| {}).unwrap();
    let lacking = with_file("t,y\n1,0.5\n", |path| Table::open_inputs(path, trained.schema()));
    assert_names(lacking, &["takes a column `T`"]);
}
