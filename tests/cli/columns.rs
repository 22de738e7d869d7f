//! What is made of a table's columns.

use std::fs;

use serde_json::json;
use shardwise::nn::Generator;

use crate::running::Running;
use crate::support::{Place, assert_mentions, number};

const CLASSES: [&str; 3] = ["ant", "bee", "fly"];
const LINEAR: &str = "train -m linear -e 30 --threads 1";

/// Writes `count` rows, each made from its number and two random values.
fn write_rows(place: &Place, header: &str, count: usize, row: impl Fn(usize, f32, f32) -> String) {
    let noise = Generator::new(1).normal(2 * count, 0.0, 1.0);
    let rows = noise.chunks(2).enumerate().map(|(at, it)| row(at, it[0], it[1]) + "\n");
    fs::write(place.path("rows.csv"), format!("{header}\n{}", rows.collect::<String>())).unwrap();
}

fn third(value: f32) -> usize {
    usize::from(value > -0.5) + usize::from(value > 0.5)
}

#[test]
fn an_id_does_not_give_away_the_class_of_sorted_rows() {
    let place = Place::new();
    write_rows(&place, "Id,a,b,kind", 1200, |at, a, b| {
        format!("{at},{a},{b},{}", CLASSES[at / 400])
    });
    let (summary, said) = place.run(&format!("{LINEAR} -d rows.csv"));
    assert_eq!(summary["columns"], json!(["a", "b"]));
    assert!((0.15..0.5).contains(&number(&summary["val_accuracy"])), "{summary}");
    assert_mentions(&said, &["column `Id` is taken for an id", "--inputs"]);

    let (summary, _) = place.run(&format!("{LINEAR} -d rows.csv --inputs b,Id"));
    assert_eq!(summary["columns"], json!(["b", "Id"]));
    assert!(number(&summary["val_accuracy"]) > 0.85, "{summary}");
}

#[test]
fn a_column_that_gives_the_target_away_is_named() {
    let place = Place::new();
    write_rows(&place, "a,copy,hint,alive,kind", 300, |at, a, b| {
        let (kind, hint) = (third(a), third(if at % 5 == 0 { b } else { a }));
        format!("{a},{a},{hint},{},{}", ["no", "ill", "yes"][kind], CLASSES[kind])
    });
    let said = |flags| place.run(&format!("{LINEAR} -d rows.csv {flags}")).1;
    assert_mentions(
        &said(""),
        &["column `alive` alone tells `kind` in every training row.", "--ignore"],
    );
    assert_mentions(&said("--target a"), &["column `copy` alone tells `a`"]);
    assert_mentions(&said("--inputs a,alive"), &["take it out of --inputs"]);
    assert!(!said("--ignore alive").contains("alone tells"));
    assert!(!said("--inputs alive").contains("alone tells"));
}

#[test]
fn a_year_keeps_its_coefficient() {
    let place = Place::new();
    let row =
        |at: usize, a: f32, _| format!("{},{},{a},{}", at + 1, 1900 + at, at as f32 / 2.0 - a);
    write_rows(&place, "row,year,a,y", 100, row);
    let (summary, _) = place.run("train -m linear -d rows.csv --threads 1");
    assert_eq!(summary["columns"], json!(["year", "a"]));
    for (column, slope) in [0.5, -1.0].into_iter().enumerate() {
        assert!((number(&summary["coefficients"][column]) - slope).abs() < 0.01, "{summary}");
    }
}

#[test]
fn codes_make_a_classifier_and_gaps_are_no_class() {
    let place = Place::new();
    let codes = ["10", "2", "9"];
    let row = |at, a, b| format!("{a},{b},{}", if at % 9 == 8 { "NA" } else { codes[third(a)] });
    write_rows(&place, "a,b,y", 360, row);
    let (summary, said) = place.run(&format!("{LINEAR} -d rows.csv -o run"));
    assert_eq!(summary["classes"], json!(["2", "9", "10"]));
    assert_eq!(number(&summary["train_samples"]) + number(&summary["val_samples"]), 320.0);
    assert!(number(&summary["val_accuracy"]) > 0.85, "{summary}");
    assert_mentions(&said, &["taken for classes", "--task regress", "40 rows are left out"]);
    assert_eq!(place.run("eval run").0["accuracy"], summary["val_accuracy"]);

    fs::write(place.path("new.csv"), "b,y,a\n0,NA,-2\n0,?,0\n0,,2\n").unwrap();
    let (predicted, _) = place.run("predict run new.csv");
    assert!(predicted["predictions"].as_array().unwrap().iter().map(|it| &it["label"]).eq(codes));

    write_rows(&place, "a,y", 90, |_, a, _| format!("{a},{}", third(a)));
    let (summary, _) = place.run(&format!("{LINEAR} -d rows.csv --task regress"));
    assert!(summary.get("classes").is_none() && number(&summary["val_rmse"]) < 0.6, "{summary}");
}

#[test]
fn resumed_and_continued_runs_keep_their_columns() {
    let place = Place::new();
    write_rows(&place, "id,a,remark,b,y", 80, |at, a, b| {
        format!("{at},{a},so so,{b},{}", third(a))
    });
    let run = "train -d rows.csv --task regress --ignore remark -e 100 -p 4 --threads 1";
    place.run(&format!("{run} -o unbroken"));
    Running::until(&place, &format!("{run} -o broken"), "step 40/").end("INT");
    place.refuses("train --resume broken --ignore a", 2, &["takes no --ignore"]);
    place.run("train --resume broken");
    place.assert_same_runs("unbroken", "broken");

    let further = "train -m unbroken --steps 1 --threads 1";
    for flags in ["", "--task regress --ignore remark --target 5", "--inputs B,a --target Y"] {
        let (summary, said) = place.run(&format!("{further} {flags}"));
        assert!(summary["val_rmse"].is_number());
        assert_mentions(&said, &["(a number) from 2 more"]);
    }
    for (flags, own) in [
        ("--task classify", "--task is regress"),
        ("--inputs a", "--inputs is `a`, `b`"),
        ("--inputs a,b,id", "--inputs is `a`, `b`"),
        ("--ignore b", "--inputs is `a`, `b`"),
        ("--target a", "--target is `y`"),
    ] {
        place.refuses(&format!("{further} {flags}"), 2, &[own, "stays so"]);
    }
}

#[test]
fn flags_of_columns_are_refused_where_there_are_none() {
    let place = Place::new();
    for flag in ["--task classify", "--inputs a", "--ignore a"] {
        let name = flag.split(' ').next().unwrap();
        for rest in ["-d data", "-m gpt2-tiny -d synthetic", "-m mlp -d synthetic"] {
            place.refuses(&format!("train {rest} {flag}"), 2, &[name]);
        }
    }
}

/// Rides whose fare follows from a zone of many, a step in the distance, and the day of the week.
fn write_rides(place: &Place) {
    write_rows(place, "ride_id,zone,distance,day,remark,fare", 600, |at, a, b| {
        let (zone, day) = (at % 40, 1 + at / 3 % 28);
        let fare = zone % 2 * 4 + usize::from(a > 0.5) * 6 + usize::from(day % 7 == 0) * 5;
        let distance = if at % 50 == 0 { "NA".into() } else { a.to_string() };
        format!("R{at},Zone {zone},{distance},{day}/2/2021,said {at},{}", fare as f32 + b / 10.0)
    });
}

#[test]
fn a_raw_table_trains_as_it_is_and_its_predictions_keep_their_ids() {
    let place = Place::new();
    write_rides(&place);
    let (summary, said) = place.run("train -d rows.csv -e 25 --threads 1 -o run");
    assert!(number(&summary["val_loss"]) < 0.15, "{summary}");
    let taken =
        ["categories: zone (40)", "dates: day (day first)", "ride_id (an id), remark (free text)"];
    assert_mentions(&said, &taken);
    assert_mentions(&place.text("run/report.html"), &["Taken as", "zone 0, zone 1", "free text"]);

    let new = "day,distance,ride_id,zone\n2021-02-07,2,=A1,ZONE 1\n01/02/2021,,007,Airport\n";
    fs::write(place.path("new.csv"), new).unwrap();
    let predicted = place.run("predict run new.csv").0["predictions"].take();
    assert!((number(&predicted[0]["value"]) - 15.0).abs() < 2.5, "{predicted}");
    assert!((0.0..6.0).contains(&number(&predicted[1]["value"])), "{predicted}");
    place.run("predict run new.csv -o out.csv");
    assert_mentions(&place.text("out.csv"), &["ride_id,", "\n'=A1,", "007"]);
}

#[test]
fn a_line_names_the_coefficient_of_each_category() {
    let place = Place::new();
    write_rows(&place, "kind,a,y", 90, |at, a, _| {
        format!("{},{a},{}", CLASSES[at % 3], 2.0 * a + [5.0, 1.0, 0.0][at % 3])
    });
    let (summary, _) = place.run("train -m linear -d rows.csv --threads 1");
    assert_eq!(summary["columns"], json!(["kind=ant", "kind=bee", "kind=fly", "a"]));
    for (column, slope) in [5.0, 1.0, 0.0, 2.0].into_iter().enumerate() {
        assert!((number(&summary["coefficients"][column]) - slope).abs() < 0.01, "{summary}");
    }
}

#[test]
fn an_ensemble_with_embeddings_trains_on_workers_as_on_one() {
    let place = Place::new();
    write_rides(&place);
    for (at, target) in ["fare", "zone --class-weights balanced"].into_iter().enumerate() {
        let flags =
            format!("-d rows.csv --steps 4 -b 7 --optimizer sgd --threads 1 --target {target}");
        place.run(&format!("train {flags} -o one{at}"));
        place.run(&format!("train {flags} -o many{at} --workers 3"));
        assert!(place.distance(&format!("one{at}"), &format!("many{at}")) < 1e-6);
    }
}
