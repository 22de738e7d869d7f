//! Tables with categories, booleans, dates and gaps.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use shardwise_data::tables::{Dataset, Loader, Scaling, Schema, Table};
use shardwise_data::unseen::Divisible;
use shardwise_data::{LoaderOptions, Result};

use crate::support::{assert_names, write};

const ROWS: usize = 60;

fn read(content: impl AsRef<[u8]>, like: Option<&Schema>) -> Result<Table> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table");
    write(&path, content);
    like.map_or_else(|| Table::open(&path, None), |schema| Table::open_inputs(&path, schema))
}

/// A table whose first column has these cells, each in quotes.
fn with_column(cell: impl Fn(usize) -> String) -> Result<Table> {
    let row = |at: usize| format!("\"{}\",{:.3},{at}.5\n", cell(at), (at as f64).sin());
    read(format!("a,b,y\n{}", String::from_iter((0..ROWS).map(row))), None)
}

fn cycling(cells: &str) -> impl Fn(usize) -> String {
    let cells = Vec::from_iter(cells.split('|'));
    move |at| cells[at % cells.len()].into()
}

/// Numbers, with `other` in every `nth` row.
fn numbers_with(other: impl Fn(usize) -> String, nth: usize) -> impl Fn(usize) -> String {
    move |at| if at % nth == 1 { other(at) } else { format!("{at}.25") }
}

fn first_format(table: &Table) -> Value {
    json!(table.schema().format(0))
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn each_spelling_of_a_column_gives_the_same_values() {
    let gaps = "NA|N/A|nan|NULL|None|?|-|#N/A|missing|.|<NA>|inf|\\N|Unknown";
    for (kind, spellings) in [
        ("boolean", "1|0|;1.0|0.0|NA;True|False|;yes|NO|?;Y|n|;t|f|;WAHR|FALSCH|"),
        ("category", "new york|rome|;New York|ROME|NA; new  york |Rome|-;New\nYork|rome|null"),
        ("category", "1|2|3+;1.0|2.0|3+"),
        ("number", "1250.5|-3|;$1,250.50|-$3.00|;1,250.5 €|-3 €|n/a;1250.5|(3.00)|"),
        ("number", "0.125|0.5;12.5%|50 %"),
        (
            "date",
            "2020-01-02|2020-03-13|;02/01/2020|13/03/2020|NaT;1/2/20|3/13/20|;2 Jan 2020|13-Mar-20|",
        ),
    ] {
        let tables =
            Vec::from_iter(spellings.split(';').map(|it| with_column(cycling(it)).unwrap()));
        for (table, spelling) in tables.iter().zip(spellings.split(';')) {
            assert_eq!(first_format(table)["kind"], kind, "{spelling}");
            assert_eq!(table.fingerprint(), tables[0].fingerprint(), "{spelling}");
        }
    }
    let plain = with_column(numbers_with(cycling(""), 2)).unwrap();
    assert!(plain.inputs(1)[0].is_nan() && plain.inputs(2)[0] == 2.25);
    for gap in [&|at| cycling(gaps)(at / 2), &cycling("unbekannt") as &dyn Fn(_) -> _] {
        assert_eq!(with_column(numbers_with(gap, 2)).unwrap().fingerprint(), plain.fingerprint());
    }
    let day = |form: fn(usize, usize) -> String| {
        with_column(|at| form(1 + at % 12, 1 + at % 28)).unwrap().fingerprint()
    };
    assert_eq!(day(|m, d| format!("2021{m:02}{d:02}")), day(|m, d| format!("2021-{m}-{d}")));
}

#[test]
fn a_column_is_taken_by_all_its_cells() {
    let category = json!({"kind": "category", "has_case": false});
    for cells in ["F|M", "T|N|F", "4WD|2WD", "1|2|3|many", "5-Sep|Oct-14|15-19", "#ff0000|#00ff00"]
    {
        assert_eq!(first_format(&with_column(cycling(cells)).unwrap()), category, "{cells}");
    }
    let notes = with_column(cycling("cash|card|cash.")).unwrap().notes().concat();
    assert!(notes.contains("`cash` and `cash.` are taken for two categories of `a`"), "{notes}");
    let genes = with_column(cycling("AA|Aa|aa")).unwrap();
    assert!(genes.inputs(0)[0] != genes.inputs(1)[0] && genes.inputs(1)[0] != genes.inputs(2)[0]);
    let weights = with_column(|at| format!("{at} kg")).unwrap();
    assert_eq!((weights.inputs(7)[0], &first_format(&weights)["unit"]), (7.0, &json!("kg")));
    assert_names(read("a,b\n7 g,1\n", Some(weights.schema())), &["line 2", "unit is `kg`"]);

    let censored = with_column(numbers_with(|at| format!("<{at}"), 5)).unwrap();
    assert!(censored.inputs(6)[0].is_nan() && censored.notes()[0].contains("`<1` in line 3"));
    assert_names(with_column(numbers_with(cycling("1O.5"), ROWS)), &["line 3, column 1", "`1O.5`"]);

    let prose = |at: usize| format!("what {at} said");
    for (cells, why) in [(&prose as &dyn Fn(_) -> _, "text"), (&cycling("|NA"), "empty")] {
        let table = with_column(cells).unwrap();
        assert_eq!((json!(table.schema().unfit), table.inputs(0).len()), (json!([["a", why]]), 1));
    }
    let reviews = String::from_iter((0..ROWS).map(|at| format!("as {at} said,{}\n", at % 2)));
    assert_names(read(format!("review,y\n{reviews}"), None), &["free text", "distilbert"]);
}

#[test]
fn a_date_that_could_be_two_is_settled_by_another_or_refused() {
    const FEBRUARY_1: f64 = 1_580_515_200.0;
    let refusal = ["line 2, column 1", "`01/02/2020` could have its day or its month first"];
    assert_names(with_column(cycling("01/02/2020|03/04/2020")), &refusal);
    assert_names(with_column(cycling("13/02/2020|02/13/2020")), &["day first", "line 3"]);
    let last_settles = with_column(|at| format!("{:02}/02/2020", 1 + 20 * (at / 59))).unwrap();
    assert_eq!(last_settles.inputs(0)[0], FEBRUARY_1);
    let by_other = read("a,b,y\n1.2.2020,13.2.2020,1.5\n3.2.2020,4.2.2020,2.5\n", None).unwrap();
    assert_eq!(by_other.inputs(0)[0], FEBRUARY_1);

    let first = |text, like: &Table| read(text, Some(like.schema())).map(|it| it.inputs(0)[0]);
    assert_eq!(first("a,b\n01/02/2020,1\n", &last_settles).unwrap(), FEBRUARY_1);
    assert_eq!(first("a,b\n02/01/2020,1\n02/13/2020,1\n", &last_settles).unwrap(), FEBRUARY_1);
    let of_iso = with_column(cycling("2020-01-02|2020-03-04")).unwrap();
    assert_names(first("a,b\n01/02/2020,1\n", &of_iso), &refusal);
}

#[test]
fn the_header_and_the_rows_are_found_among_texts_and_gaps() {
    let rows = "Ann,,red\nBob,,\nAnn,2,blue\nCy,3,red\nBob,1,blue\n";
    let plain = format!("who,n,y\n{rows}");
    let numbered =
        String::from_iter(rows.lines().zip(1..).map(|(row, at)| format!("\"{at}\",{row}\n")));
    let expected = read(&plain, None).unwrap();
    assert_eq!((expected.targets(), expected.line(1)), (&[1.0, 0.0, 1.0, 0.0][..], 4));
    for form in [
        rows.into(),
        format!("Survey of 2020,,\n,,\n{plain}"),
        format!("who,n,y\n{numbered}"),
        format!("#,who,n,y\n{numbered}"),
        format!("{plain}who,n,y\n"),
        plain.replace(',', ";").replace('\n', "\r"),
        plain.replace("Ann", "\"\nAnn\""),
    ] {
        for bytes in [form.clone().into_bytes(), gzipped(form.as_bytes())] {
            let table = read(bytes, None).unwrap_or_else(|error| panic!("{form}\n{error}"));
            assert_eq!(table.fingerprint(), expected.fingerprint(), "{form}");
        }
    }
    for (text, inputs, count) in [
        ("cap,odor,y\nflat,none,safe\nbell,foul,toxic\nflat,foul,toxic\n", &["cap", "odor"][..], 3),
        ("bell,none,safe\nbell,foul,toxic\nflat,foul,toxic\nflat,none,safe\n", &["1", "2"], 4),
        ("tags,y\na|b|c,1.5\nd|e|f,2.5\n", &["tags"], 2),
        ("land,2019,2020,2021\nPeru,1.5,2,3\nChad,2.5,3,4\n", &["land", "2019", "2020"], 2),
        ("note,y\n\"one\n# two\n\nthree\",1.5\nApt 5 # 2,2.5\n", &["note"], 2),
        ("shade,y\n#fff,1.5\n#000,2.5\n#fff,3.5\n", &["shade"], 3),
    ] {
        let table = read(text, None).unwrap_or_else(|error| panic!("{text}\n{error}"));
        assert!(table.schema().inputs == inputs && table.targets().len() == count, "{text}");
    }
    let hashed = read("tag,y\ncat,1.5\n#dog,2.5\ncat,3.5\n", None).unwrap();
    assert!(hashed.notes()[0].starts_with("line 3: left out as comments"), "{:?}", hashed.notes());
    let with_gap = read("Ann,\n", Some(expected.schema())).unwrap();
    assert!(with_gap.inputs(0)[1].is_nan());
}

#[test]
fn features_come_from_the_training_rows_and_what_is_new_takes_the_mean() {
    let mut table = read("c,n,y\nred,1,1.5\nred,,2.5\nred,3,3.5\nblue,2,4.5\n", None).unwrap();
    table.validate_on(read("c,n,y\ngreen,1000,9.5\nBlue,,8.5\n", None).unwrap()).unwrap();
    let scaling = Scaling::standardising(&table);
    assert_eq!(scaling.features().names(table.schema()), ["c=blue", "c=red", "n", "n is missing"]);
    let mut loader =
        Loader::new(&Dataset::new(&table, &scaling), &LoaderOptions::validation(2)).unwrap();
    let far = (998.0 / (2.0f64 / 3.0).sqrt()) as f32;
    assert_eq!(loader.next_batch().unwrap().inputs, [0.0, 0.0, far, -0.25, 0.75, -0.75, 0.0, 0.75]);
}

#[test]
fn a_file_that_inflates_past_the_limits_is_refused() {
    let member = gzipped("1,2\n".repeat(1 << 20).as_bytes());
    assert_names(read(member.repeat(100), None), &["100000000 rows", "limit"]);
    assert_names(read(gzipped(&[b'a'; 1 << 20]).repeat(2000), None), &["line 1", "limit"]);
    assert_names(read(&member[..member.len() / 2], None), &["truncated"]);
}

#[test]
fn the_order_of_the_rows_does_not_decide_a_columns_kind() {
    let income = |at: usize| match at {
        ..8 => ["refused", "not sure"][at % 2].into(),
        _ => (20_000 + at * at).to_string(),
    };
    let tenure = |at: usize| format!("{} year{}", at + 1, if at > 0 { "s" } else { "" });
    let views = |at: usize| if at < 9 { (900 + at).to_string() } else { format!("{at}.5K") };
    let price = |at: usize| if at < 9 { format!("$1,20{at}") } else { format!("${at}.25") };
    for (cells, first, last) in [
        (&income as &dyn Fn(_) -> _, None, 23_481.0),
        (&tenure, Some(1.0), 60.0),
        (&views, Some(900.0), 59_500.0),
        (&price, Some(1200.0), 59.25),
    ] {
        let [table, reversed] =
            [with_column(cells), with_column(|at| cells(ROWS - 1 - at))].map(Result::unwrap);
        assert_eq!(table.schema(), reversed.schema());
        assert_eq!(Some(table.inputs(0)[0]).filter(|it| !it.is_nan()), first);
        assert_eq!((table.inputs(ROWS - 1)[0], reversed.inputs(0)[0]), (last, last));
    }
    let weights = String::from_iter((0..ROWS).map(|at| format!("{at}.5,{} kg\n", 50 + at % 20)));
    assert_eq!(read(format!("x,y\n{weights}"), None).unwrap().targets()[..2], [50.0, 51.0]);
}

#[test]
fn dates_and_categories_can_be_names() {
    let months = read("Jan-20,1/22/20,08:00,y\n1,2,3,4.5\n5,6,7,8.5\n", None).unwrap();
    assert_eq!(months.schema().inputs, ["Jan-20", "1/22/20", "08:00"]);
    let rows = "male,smoker,north,yes\nfemale,never,south,no\nmale,never,north,no\nfemale,smoker,south,yes\n";
    for (first, count, note) in [
        ("male,smoker,region,churn", 4, "line 1 is taken for the header"),
        ("other,?,east,no", 5, "line 1 is taken for a row"),
    ] {
        let table = read(format!("{first}\n{rows}"), None).unwrap();
        assert!(table.targets().len() == count && table.notes()[0].starts_with(note), "{first}");
    }
    let bank = read("rate;y\n4.857;1.5\n1.2;2.5\n", None).unwrap();
    assert_eq!(read("rate;y\n4.857;\n", Some(bank.schema())).unwrap().inputs(0), [4.857]);
}
