//! Regressions and classifiers of tables, against least squares.

use std::fs;

use serde_json::{Value, json};
use shardwise::nn::Generator;

use crate::support::{Place, assert_mentions, number};

const LINEAR: &str = "train --model linear --optimizer adam --threads 1";

/// Rows of `x` and `y`, with x from `offset` to 10 above it.
fn noisy_line(rows: usize, offset: f64) -> Vec<[f64; 2]> {
    let mut random = Generator::new(rows as u64);
    let draws = random.uniform(rows, 0.0, 10.0).into_iter().zip(random.normal(rows, 0.0, 2.0));
    let point = |x: f64, noise: f32| [x, 0.7 * x - 3.0 + f64::from(noise)];
    draws.map(|(x, noise)| point(offset + f64::from(x), noise)).collect()
}

pub fn write_table<const N: usize>(place: &Place, name: &str, header: &str, rows: &[[f64; N]]) {
    let lines = rows.iter().map(|row| row.map(|value| value.to_string()).join("\t") + "\n");
    fs::write(place.path(name), format!("{header}\n{}", lines.collect::<String>())).unwrap();
}

/// The rows that `run` held out, and those that it trained on.
fn parts(place: &Place, run: &str, rows: &[[f64; 2]]) -> [Vec<[f64; 2]>; 2] {
    let held = place.text(&format!("{run}/held_out_lines.txt"));
    let held: Vec<usize> = held.lines().map(|line| line.parse().unwrap()).collect();
    [true, false].map(|wanted| {
        let numbered =
            (2..).zip(rows).filter(|(line, _)| held.binary_search(line).is_ok() == wanted);
        numbered.map(|(_, row)| *row).collect()
    })
}

fn mean(rows: &[[f64; 2]], of: impl Fn([f64; 2]) -> f64) -> f64 {
    rows.iter().map(|&row| of(row)).sum::<f64>() / rows.len() as f64
}

fn predictions(place: &Place, line: &str) -> Vec<Value> {
    place.run(line).0["predictions"].as_array().unwrap().clone()
}

#[test]
#[cfg(target_os = "linux")]
fn workers_that_average_once_an_epoch_find_the_line_too() {
    let (place, rows) = (Place::new(), noisy_line(1000, 1000.0));
    write_table(&place, "data.tsv", "x\ty", &rows);
    let (summary, _) =
        place.run(&format!("{LINEAR} -d data.tsv -o run --workers 4 --sync-every epoch"));
    let [_, trained] = parts(&place, "run", &rows);
    let [x, y] = [0, 1].map(|column| mean(&trained, |row| row[column]));
    let slope =
        mean(&trained, |it| (it[0] - x) * (it[1] - y)) / mean(&trained, |it| (it[0] - x).powi(2));
    assert!((number(&summary["coefficients"][0]) / slope - 1.0).abs() < 0.01, "{summary} {slope}");
}

#[test]
fn linear_finds_the_line_of_least_squares() {
    let place = Place::new();
    for (count, offset) in [(20, 0.0), (20, 1000.0), (1000, 1.7e9), (20_000, 1000.0)] {
        let (rows, run) = (noisy_line(count, offset), format!("run-{count}-{offset}"));
        write_table(&place, "data.tsv", "x\ty", &rows);
        let (summary, _) = place.run(&format!("{LINEAR} -d data.tsv -o {run}"));
        let [held, trained] = parts(&place, &run, &rows);
        assert_eq!(summary["train_samples"], trained.len());
        let [mean_x, mean_y] = [0, 1].map(|column| mean(&trained, |row| row[column]));
        let slope = mean(&trained, |[x, y]| (x - mean_x) * (y - mean_y))
            / mean(&trained, |[x, _]| (x - mean_x).powi(2));
        let line = |x: f64| mean_y + slope * (x - mean_x);
        let spread = mean(&trained, |[_, y]| (y - mean_y).powi(2)).sqrt();

        let found = number(&summary["coefficients"][0]);
        assert!((found / slope - 1.0).abs() < 1e-3, "{run}: {found} against {slope}");
        let predicted = predictions(&place, &format!("predict {run} data.tsv"));
        assert_eq!(predicted.len(), count);
        for (&[x, _], prediction) in rows.iter().zip(&predicted) {
            for value in [number(&prediction["value"]), found * x + number(&summary["intercept"])] {
                assert!((value - line(x)).abs() < 1e-3 * spread, "{run}: {value} at {x}");
            }
        }
        let rmse = mean(&held, |[x, y]| (y - line(x)).powi(2)).sqrt();
        assert!((number(&summary["val_rmse"]) - rmse).abs() < 1e-3 * spread);
        assert_eq!(place.run(&format!("eval {run}")).0["rmse"], summary["val_rmse"]);
        assert_eq!(place.run(&format!("train --resume {run}")).0, summary);
    }
}

#[test]
fn few_epochs_still_leave_enough_steps() {
    let place = Place::new();
    write_table(&place, "data.tsv", "x\ty", &noisy_line(1000, 1000.0));
    let slope =
        |flags| number(&place.run(&format!("{LINEAR} -d data.tsv {flags}")).0["coefficients"][0]);
    assert!((slope("-e 10") / slope("") - 1.0).abs() < 0.02);
}

#[test]
fn correlated_columns_of_any_scale_get_coefficients_in_their_own_units() {
    let place = Place::new();
    let row = |&[x, other]: &[f64; 2]| {
        let [square, tiny] = [x * x, other * 1e-9];
        [x, 5.0 + 3.0 * x - 0.25 * square + 2e9 * tiny, square, tiny, 4.0]
    };
    let rows: Vec<_> = noisy_line(200, 100.0).iter().map(row).collect();
    write_table(&place, "data.tsv", "x\ty\t<square>\ttiny\tconstant", &rows);
    let (summary, _) = place.run(&format!("{LINEAR} -d data.tsv --target y --accumulate 2 -o run"));
    assert_eq!(summary["columns"], json!(["x", "<square>", "tiny", "constant"]));
    for (column, expected) in [3.0, -0.25, 2e9, 0.0f64].into_iter().enumerate() {
        let found = number(&summary["coefficients"][column]);
        assert!((found - expected).abs() <= 1e-2 * expected.abs(), "{found} against {expected}");
    }
    assert_mentions(&place.text("run/report.html"), &["Coefficients", "&lt;square&gt;", "RMSE"]);
}

#[test]
fn spelling_changes_neither_the_model_nor_its_predictions() {
    let place = Place::new();
    let rows = noisy_line(30, 1000.0);
    write_table(&place, "plain.tsv", "x\ty", &rows);
    write_table(&place, "inputs.tsv", "x", &rows.iter().map(|row| [row[0]]).collect::<Vec<_>>());
    let saved = place.text("plain.tsv").replace('\t', ";").replace('.', ",").replace('\n', "\r\n");
    fs::write(place.path("saved.csv"), format!("\u{feff}Trial;\r\n;\r\n# raw\r\n{saved}")).unwrap();
    fs::write(place.path("bare.csv"), place.text("plain.tsv")[4..].replace('\t', ",")).unwrap();
    let values = |run: &str, file: &str| -> Vec<f64> {
        let all = predictions(&place, &format!("predict {run} {file}"));
        all.iter().map(|it| number(&it["value"])).collect()
    };
    for file in ["plain.tsv", "saved.csv", "bare.csv"] {
        place.run(&format!("{LINEAR} -d {file} -e 5 -o of-{file}"));
        place.assert_same_runs("of-plain.tsv", &format!("of-{file}"));
        assert_eq!(values(&format!("of-{file}"), "inputs.tsv"), values("of-plain.tsv", file));
    }
    assert_eq!(predictions(&place, "predict of-bare.csv saved.csv")[0]["line"], 5);
    assert_eq!(place.run("eval of-plain.tsv -d saved.csv").0["samples"], 3);
    let others: Vec<_> = rows[..20].iter().map(|[x, y]| [x + 1e4, *y]).collect();
    write_table(&place, "other.tsv", "x\ty", &others);
    assert_eq!(place.run("eval of-plain.tsv -d other.tsv").0["samples"], 20);
}

#[test]
fn mlp_fits_a_curve_and_a_text_target_makes_a_classifier() {
    let place = Place::new();
    let points = noisy_line(400, 1000.0);
    let curve: Vec<_> = points.iter().map(|&[x, _]| [x, 1e6 * (x - 1005.0).powi(2)]).collect();
    write_table(&place, "curve.tsv", "x\ty", &curve);
    let (summary, _) = place.run("train -d curve.tsv -e 30 --threads 1 -o curve");
    assert!(number(&summary["val_loss"]) < 0.02 && summary.get("coefficients").is_none());
    let (further, _) = place.run("train -m curve -d curve.tsv --steps 1 --lr 0 --threads 1");
    assert_eq!(further["val_loss"], summary["val_loss"]);

    let class = |x: f64| ["low", "middle", "high"][((x - 1000.0) * 0.3) as usize];
    let lines = points.iter().map(|&[x, y]| format!("{},{x},{y}\n", class(x)));
    fs::write(place.path("classes.csv"), format!("size,x,y\n{}", lines.collect::<String>()))
        .unwrap();
    fs::write(place.path("new.csv"), "y,x\n698,1001\n700,1005\n703,1009\n").unwrap();
    for model in ["linear", "mlp -e 30"] {
        let (summary, _) =
            place.run(&format!("train -m {model} -d classes.csv --target size --threads 1"));
        assert!(number(&summary["val_accuracy"]) >= 0.9, "{summary}");
        let run = summary["out"].as_str().unwrap();
        let predicted = predictions(&place, &format!("predict {run} new.csv"));
        assert!(predicted.iter().map(|it| &it["label"]).eq(["low", "middle", "high"].iter()));
        assert_mentions(&place.text(&format!("{run}/report.html")), &["Confusion", "middle"]);
        if model == "linear" {
            assert_eq!(summary["classes"], json!(["high", "low", "middle"]));
            let slope = |class: usize| number(&summary["coefficients"][class][0]);
            assert!(slope(0) > slope(2) && slope(2) > slope(1));
        }
    }
    assert!(number(&place.run("bench -m mlp --steps 2").0["samples_per_second"]) > 0.0);
}

#[test]
fn unfit_tables_and_flags_are_refused_before_a_run_is_made() {
    let place = Place::new();
    for (text, cause) in [
        ("x,y\n1,2\n2,oops\n3,4\n", "line 3, column 2"),
        ("x,y\n1,2\n2,3\n", "at least 3 rows"),
        ("x,y\n1,2\n2,2\n3,2\n", "the same in every training row"),
    ] {
        fs::write(place.path("bad.csv"), text).unwrap();
        place.refuses("train -m linear -d bad.csv", 1, &["bad.csv", cause]);
    }
    place.refuses("train -m linear", 2, &["--dataset"]);
    place.refuses("train -m mlp -d bad.csv --seq-len 4", 2, &["--seq-len"]);
    place.refuses("train -m convnet -d bad.csv", 1, &["linear or mlp"]);
    place.refuses("train -m convnet -d data --target y", 2, &["--target"]);
    assert!(!place.path("runs").exists());
}

#[test]
fn hundreds_of_quick_epochs_do_not_flood_the_screen() {
    let place = Place::new();
    write_table(&place, "line.tsv", "x\ty", &noisy_line(50, 0.0));
    let (_, said) = place.run(&format!("{LINEAR} -d line.tsv -e 301"));
    assert_mentions(&said, &["epoch 1/301", "epoch 301/301", "optimiser 1 kB"]);
    assert!(said.matches("epoch ").count() < 100, "{said}");
}
