//! Tables in their many spellings, and the faults that must be named.

use shardwise_data::tables::{Batch, Dataset, Loader, Scaling, Table};
use shardwise_data::{LoaderOptions, Position, Result, Share, Split};

use crate::support::{assert_names, write};

const PLAIN: &str = "a\tb\ty\n1.5\t-2\t1000.25\n0.125\t4\t7\n3\t6.5\t-0.001\n";
const ROWS: [[f64; 3]; 3] = [[1.5, -2.0, 1000.25], [0.125, 4.0, 7.0], [3.0, 6.5, -0.001]];

fn with_file<T>(content: impl AsRef<[u8]>, open: impl FnOnce(&std::path::Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("table"), content);
    open(&folder.path().join("table"))
}

fn open(content: impl AsRef<[u8]>) -> Result<Table> {
    with_file(content, |path| Table::open(path, None))
}

fn inputs_of(table: &Table) -> Vec<Vec<f64>> {
    table.rows(Split::Validation).iter().map(|&row| table.inputs(row)).collect()
}

#[test]
fn every_spelling_gives_the_same_values() {
    let commas = PLAIN.replace('\t', ",");
    let semicolons = PLAIN.replace('\t', ";").replace('.', ",");
    let quoted = |text: &str| text.lines().map(|it| format!("\"{it}\"\n")).collect::<String>();
    let forms = [
        PLAIN.into(),
        PLAIN.replace('.', ","),
        PLAIN.replace('\t', "  "),
        PLAIN.replace('\t', ";"),
        PLAIN.replace("1000.25", "1,000.25").replace("-2", "−2"),
        commas.replace(',', ", "),
        commas.replace("7\n", "7  # odd, see 2\n"),
        commas.replace('\n', ",,\n"),
        quoted(&PLAIN.replace('.', ",").replace('\t', "\",\"")),
        semicolons.replace("1000", "1.000"),
        semicolons,
        commas,
    ];
    let fingerprint = open(PLAIN).unwrap().fingerprint();
    for form in forms {
        let headless = form.split_once('\n').unwrap().1;
        for text in [&form[..], headless] {
            let utf16 = format!("\u{feff}{text}");
            let spellings: [Vec<u8>; 7] = [
                text.into(),
                text.trim_end_matches('\n').into(),
                format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
                text.replace('\n', "\n\n  \n").into(),
                format!("# a \"remark, 1; 2\n{}", text.replace('\n', "\n #\t5\n")).into(),
                format!("Measurements\n\n{text}").into(),
                utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ];
            for bytes in spellings {
                let shown = String::from_utf8_lossy(&bytes);
                let table = open(&bytes).unwrap_or_else(|error| panic!("{shown}\n{error}"));
                assert_eq!(inputs_of(&table), ROWS.each_ref().map(|row| &row[..2]), "{shown}");
                assert_eq!(table.targets(), ROWS.map(|row| row[2]), "{shown}");
                assert_eq!(table.fingerprint(), fingerprint);
                assert_eq!(table.schema().target, if text == headless { "3" } else { "y" });
            }
        }
    }
}

#[test]
fn titles_and_indices_are_left_out_with_a_note() {
    for (text, note) in [
        ("Trial 7, 2024\nx,y\n1,2\n3,4\n", "line 1 is taken for a title"),
        ("Trial;;\nof May, June\n;;\nx;y;\n1;2;\n3;4;\n", "lines 1, 2 are taken for a title"),
        (",x,y\n0,1,2\n1,3,4\n", "column 1 has no name, so it is taken for an index"),
    ] {
        let table = open(text).unwrap();
        assert_eq!(
            (inputs_of(&table), table.targets()),
            (vec![vec![1.0], vec![3.0]], &[2.0, 4.0][..])
        );
        assert_eq!(table.notes(), [note]);
    }
    assert_eq!(open("0,1,2\n0.5,1.5,3\n1.5,2.5,4\n").unwrap().targets(), [3.0, 4.0]);
    assert_eq!(open("0,1,2\n1,2,3\n2,3,4\n").unwrap().targets(), [2.0, 3.0, 4.0]);
}

#[test]
fn a_comment_that_names_the_columns_is_their_header() {
    for text in ["# a,b,y\n1,2,3\n", "# by NumPy\n# a b y\n\n1 2 3\n", "#a\tb\ty\n1\t2\t3\n"] {
        let trained = open(text).unwrap();
        assert_eq!(trained.schema().inputs, ["a", "b"], "{text}");
        assert!(trained.notes()[0].ends_with("is taken for the header"));
        for other in ["b,a\n6,5", "# b a\n6 5", "# new rows\n5 6"] {
            let table = with_file(other, |path| Table::open_inputs(path, trained.schema()));
            assert_eq!(inputs_of(&table.unwrap()), [[5.0, 6.0]], "{other}");
        }
    }
    for text in ["# Paris, 2021\n1,2\n", "# a,b,c\n1,2\n", "# a,a\n1,2\n", "1,2\n# a,b\n3,4\n"] {
        assert_eq!(open(text).unwrap().schema().target, "2", "{text}");
    }
    assert_eq!(open("# a,b\nx,y\n1,2\n").unwrap().schema().target, "y");
    let headless = open("1,2,3\n").unwrap();
    let table = with_file("b,a\n6,5", |path| Table::open_inputs(path, headless.schema()));
    assert!(table.unwrap().notes()[0].ends_with("go by order"));
}

#[test]
fn a_bad_cell_is_named_by_line_and_column() {
    for (row, place, cause) in [
        ("abc,1", "column 1 (`x`)", "`abc` is not a number"),
        ("1,oops", "column 2 (`y`)", "`oops` is not a number"),
        ("1,12%", "column 2 (`y`)", "unit"),
        ("1e200,1", "column 1 (`x`)", "limit"),
        ("\"1,5\",1", "column 1 (`x`)", "`.` before their decimals"),
        ("1,2,3", "column 3", "a cell too many"),
        ("1", "column 2", "ends before"),
        ("1,\"2", "column 2", "quote"),
    ] {
        let sound = "1.5,2\n2.5,3\n3.5,4\n";
        let later = format!("# note\r\nx,y\n{sound}\n\n{row}\n{sound}");
        assert_names(open(later), &[&format!("line 8, {place}"), cause]);
        assert_names(open(format!("x,y\n{row}\n{sound}")), &[&format!("line 2, {place}"), cause]);
    }
    for row in ["abc,cat", "(cm),(name)"] {
        assert_names(open(format!("x,y\n{row}\n1.5,cat\n2,dog\n")), &["line 2, column 1"]);
    }
    let swallowing = "x,y\n1,\"ant\n2,bee\n3,\"fly\n4,ant\n";
    assert_names(open(swallowing), &["line 2, column 2", "quote"]);
    assert_names(open("1,abc\n1,2\n2,3\n"), &["line 1, column 2", "header"]);
}

#[test]
fn what_is_ambiguous_or_no_table_is_refused_with_its_cause() {
    let names: String = (0..30).map(|row| format!("{row},name{row}\n")).collect();
    for (text, cause) in [
        ("x\ty\n1,234\t5\n2\t6\n", "`1,234` could be 1234 or 1.234"),
        ("x;y\n1.234;5\n2;6\n", "`1.234` could be 1234 or 1.234"),
        ("x;y\n1.234;5\n2,5;6\n", "`1.234` could be 1234 or 1.234"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "line 1 names 2 columns, but the rows have 4"),
        ("x,x,y\n1,2,3\n", "two columns are named `x`"),
        ("x,y\n", "no rows"),
        ("# nothing\n", "no rows"),
        ("y\n1\n2\n", "one column"),
        ("1,a\n2,a\n", "only one class"),
        ("x,y\n1,\0\n", "line 2 holds a zero byte"),
        (&names, "30 different texts in 30 rows"),
        (&"1,".repeat(100_001), "limit is 100000"),
    ] {
        assert_names(open(text), &["table: ", cause]);
    }
}

#[test]
fn the_target_is_found_by_name_or_number_and_text_gives_classes() {
    let text = "kind,a,b\ndog,1,2\n\"cat, wild\",3,4\ndog,5,6\n";
    for target in ["kind", "Kind", "1"] {
        let table = with_file(text, |path| Table::open(path, Some(target))).unwrap();
        assert_eq!(table.schema().classes, ["cat, wild", "dog"]);
        assert_eq!((table.targets(), table.inputs(1)), (&[1.0, 0.0, 1.0][..], vec![3.0, 4.0]));
    }
    assert_names(with_file(text, |path| Table::open(path, Some("4"))), &["`4`", "`kind`, `a`"]);
    assert_eq!(open("1,no\n2,yes\n3,no\n").unwrap().targets(), [0.0, 1.0, 0.0]);
    let alike = open("1,café noir\n2,cafe\u{301}\u{a0}noir\u{200b}\n3,tea\n").unwrap();
    assert_eq!(alike.schema().classes, ["café noir", "tea"]);
}

#[test]
fn classes_that_look_alike_stay_apart_with_a_note() {
    let with_class = |class: &str| open(format!("x,kind\n1,iris\n2,C\n3,iris\n4,{class}")).unwrap();
    for class in ["Iris", "iris.", "ir is", "ｉｒｉｓ"] {
        let table = with_class(class);
        assert_eq!(table.schema().classes.len(), 3);
        assert!(table.notes()[0].contains(&format!("`{class}`")), "{:?}", table.notes());
    }
    assert!(with_class("C++").notes().is_empty());
}

#[test]
fn a_name_in_its_own_case_comes_before_one_in_another() {
    let trained = open("Größe,b,y\n1,2,3").unwrap();
    let other = with_file("B,GRÖßE,b\n4,5,6", |path| Table::open_inputs(path, trained.schema()));
    assert_eq!(inputs_of(&other.unwrap()), [[5.0, 6.0]]);
}

#[test]
fn other_tables_give_a_models_inputs_with_or_without_the_target() {
    let trained = with_file("a,y,b\n1,2,3\n", |path| Table::open(path, Some("y"))).unwrap();
    let read = |text: &str| with_file(text, |path| Table::open_inputs(path, trained.schema()));
    for text in ["a,b\n5,6", "b,name,a\n6,Ann,5", "a,b,y\n5,6,", "a,y,b\n5,?,6", "5,6", "5;0;6"] {
        assert_eq!(inputs_of(&read(text).unwrap()), [[5.0, 6.0]], "{text}");
    }
    assert_names(read("a,c\n5,6"), &["takes a column `b`", "`a`, `c`"]);
    assert_names(read("1,2,3,4"), &["4 columns", "takes 2"]);
    assert_names(with_file("5,6", |it| Table::open_like(it, trained.schema())), &["lacks", "`y`"]);

    for (trained, text, value) in [
        ("x;y\n1,5;2", "2,5", 2.5),
        ("x,y\n1.5,2", "2,5", 2.0),
        ("x,y\n1.5,2", "x\n2,5", 2.5),
        ("x,y\n1.5,2", "Trial 7\nx\n2.5", 2.5),
        ("x,y\n1.5,2", "x\nx,y\n2,5", 2.0),
        ("1.5,2", "2.5", 2.5),
    ] {
        let table = with_file(text, |it| Table::open_inputs(it, open(trained).unwrap().schema()));
        assert_eq!(inputs_of(&table.unwrap()), [[value]], "{text}");
    }
}

fn batches(dataset: &Dataset, options: &LoaderOptions) -> Vec<Batch> {
    let mut loader = Loader::new(dataset, options).unwrap();
    std::iter::from_fn(|| loader.next_batch().cloned()).collect()
}

#[test]
fn decorrelated_inputs_are_orthonormal_at_any_scale() {
    let row = |at: i32| {
        let (x, wave) = (f64::from(at), f64::from(at).sin());
        format!("{},{:e},0.1,{},{},{wave}\n", 1.7e9 + x, (x + wave) * 1e-200, 3.0 * x, x * x)
    };
    let table = open((0..100).map(row).collect::<String>()).unwrap().hold_out(0);
    let mut options = LoaderOptions::train(90, 0);
    options.epochs = Some(1);
    let [all] = &batches(
        &Dataset::new(&table, &Scaling::standardising(&table).decorrelated(&table)),
        &options,
    )[..] else {
        panic!("a tenth is held out")
    };
    // The third column is constant, and the fourth follows from the first.
    for (first, variance) in [1.0, 1.0, 0.0, 0.0, 1.0].into_iter().enumerate() {
        for second in 0..5 {
            let sum: f32 = all.inputs.chunks(5).map(|row| row[first] * row[second]).sum();
            let expected = if first == second { variance } else { 0.0 };
            assert!((sum / 90.0 - expected).abs() < 1e-5, "{first}, {second}: {sum}");
        }
    }
}

#[test]
fn shares_make_up_each_batch_wherever_loading_begins() {
    let text: String = (0..50).map(|row| format!("{row},{}\n", 2 * row)).collect();
    let table = open(text).unwrap().hold_out(3);
    let dataset = Dataset::new(&table, &Scaling::standardising(&table));
    let mut options = LoaderOptions::train(11, 5);
    options.epochs = Some(2);
    let whole = batches(&dataset, &options);
    assert_eq!(whole.iter().map(|it| it.rows).collect::<Vec<_>>(), [11, 11, 11, 11, 1].repeat(2));
    assert!(whole.iter().all(|batch| batch.inputs == batch.values));
    let mut seen: Vec<_> = whole[..5].iter().flat_map(|it| it.inputs.clone()).collect();
    seen.sort_by(f32::total_cmp);
    assert!(seen.is_sorted_by(|a, b| a < b) && whole[0].inputs != whole[5].inputs);

    options.start = Position { epoch: 0, batch: 2 };
    let shares = [0, 1, 2].map(|rank| {
        (options.share, options.threads) = (Share { rank, workers: 3 }, rank);
        batches(&dataset, &options)
    });
    for (at, batch) in whole[2..].iter().enumerate() {
        let joined: Vec<_> = shares.iter().flat_map(|share| share[at].values.clone()).collect();
        assert_eq!((joined, shares[0][at].global_len), (batch.values.clone(), batch.rows));
    }
}
