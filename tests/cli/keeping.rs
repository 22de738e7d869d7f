//! A run holds its best weights, and shows each score beside its baseline.

use std::fs;

use serde_json::{Value, json};

use crate::running::Running;
use crate::support::{Place, assert_mentions, number};
use crate::tables::write_table;

/// Ten steps in an epoch.
const RUN: &str = "train -d noise.tsv -m mlp -e 30 -b 18 -p 1 --threads 1";

/// `noise.tsv` has 200 rows whose target is noise, so a net soon overfits them.
pub fn place_with_noise() -> Place {
    let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(3));
    let rows: Vec<_> = (0..200).map(|_| [(); 9].map(|()| random.f64())).collect();
    write_table(&place, "noise.tsv", "a\tb\tc\td\te\tf\tg\th\ty", &rows);
    place
}

/// The step and the loss of each validation.
fn validations(place: &Place, run: &str) -> Vec<(u64, f64)> {
    let text = place.text(&format!("{run}/metrics.jsonl"));
    let rows = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    rows.filter_map(|row| Some((row["step"].as_u64()?, row["val_loss"].as_f64()?))).collect()
}

fn lowest(validations: &[(u64, f64)]) -> (u64, f64) {
    *validations.iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

#[test]
fn the_summary_the_report_and_eval_describe_the_weights_that_were_kept() {
    for flags in ["", "--workers 2 --sync-every 4 --eval-every 7"] {
        let place = place_with_noise();
        let (summary, _) = place.run(&format!("{RUN} {flags} -o best"));
        let (step, loss) = lowest(&validations(&place, "best"));
        assert!(step < 300);
        assert_eq!([&summary["best_step"], &summary["steps"]], [step, 300]);
        assert_eq!(summary["val_loss"], loss);
        let (scored, _) = place.run("eval best");
        assert_eq!(
            [&scored["loss"], &scored["rmse"]],
            [&summary["val_loss"], &summary["val_rmse"]]
        );
        assert_mentions(&place.text("best/report.html"), &[&format!("{loss:.4}")]);

        let (summary, _) = place.run(&format!("{RUN} {flags} --keep last -o last"));
        assert_eq!(place.text("last/metrics.jsonl"), place.text("best/metrics.jsonl"));
        assert_eq!(summary["best_step"], 300);
        assert_eq!(summary["val_loss"], validations(&place, "last").pop().unwrap().1);
        assert_eq!(place.run("eval last").0["loss"], summary["val_loss"]);
    }
}

#[test]
fn the_best_weights_are_gathered_from_workers_that_each_hold_a_part() {
    let place = place_with_noise();
    fs::write(place.path("split.toml"), "version = 1\n[layers]\nfc = { split = { k = 2 } }\n")
        .unwrap();
    let (summary, said) = place.run(&format!("{RUN} --workers 2 -s split.toml -o run"));
    assert_mentions(&said, &["split in their own way"]);
    assert!(summary["best_step"].as_u64() < Some(300));
    let loss = number(&place.run("eval run").0["loss"]);
    assert!((loss - number(&summary["val_loss"])).abs() < 1e-5, "{loss} {summary}");
}

#[test]
fn validating_within_epochs_changes_no_step() {
    let place = place_with_noise();
    place.run(&format!("{RUN} --steps 25 --keep last -o plain"));
    let (_, said) = place.run(&format!("{RUN} --steps 25 --keep last --eval-every 4 -o often"));
    let steps: Vec<_> = validations(&place, "often").iter().map(|it| it.0).collect();
    assert_eq!(steps, [4, 8, 10, 12, 16, 20, 24, 25]);
    assert_mentions(&said, &["step 12/25  training"]);
    assert_eq!(place.distance("plain", "often"), 0.0);
}

#[test]
fn patience_ends_a_run_at_the_same_step_however_it_was_interrupted() {
    let (place, line) = (place_with_noise(), format!("{RUN} --patience 9 --checkpoint-every 7"));
    let (summary, said) = place.run(&format!("{line} -o unbroken"));
    let (step, _) = lowest(&validations(&place, "unbroken"));
    assert_eq!([&summary["best_step"], &summary["steps"]], [step, step + 90]);
    assert_mentions(&said, &["stops early"]);
    drop(Running::until(&place, &format!("{line} -o broken"), &format!("step {}/", step + 25)));
    assert_eq!(place.run("train --resume broken").0["steps"], step + 90);
    place.assert_same_runs("unbroken", "broken");
    place.refuses(&format!("{RUN} --patience 0"), 2, &["--patience"]);
}

#[test]
fn each_class_and_the_baselines_are_as_worked_out_by_hand() {
    let place = Place::new();
    let rows =
        (0..90).map(|row| format!("{},{}\n", row % 3 * 100 + row / 3, ["a", "b", "c"][row % 3]));
    fs::write(place.path("train.csv"), format!("x,kind\n{}", rows.collect::<String>())).unwrap();
    place.run("train -d train.csv -m linear -o run");
    // The model says a, a, a, b, b and c.
    let rows = "x,kind\n1.5,a\n2.5,a\n3.5,b\n114.5,b\n115.5,b\n220.5,b\n";
    fs::write(place.path("test.csv"), rows).unwrap();
    let (scored, _) = place.run("eval run -d test.csv");
    let expected = json!([
        { "label": "a", "samples": 2, "precision": 2.0 / 3.0, "recall": 1.0, "f1": 0.8 },
        { "label": "b", "samples": 4, "precision": 1.0, "recall": 0.5, "f1": 2.0 / 3.0 },
        { "label": "c", "samples": 0, "precision": 0.0, "recall": 0.0, "f1": 0.0 },
    ]);
    assert_eq!(scored["per_class"], expected);
    assert_eq!([&scored["accuracy"], &scored["balanced_accuracy"]], [4.0 / 6.0, 0.75]);
    let baseline = &scored["baseline"];
    assert_eq!([&baseline["accuracy"], &baseline["balanced_accuracy"]], [4.0 / 6.0, 0.5]);
    assert!((number(&baseline["loss"]) - 0.636_514_168).abs() < 1e-8);

    fs::write(place.path("line.csv"), "x,y\n1.1,2.5\n2.7,4.5\n3.2,6.7\n4.9,8.5\n").unwrap();
    fs::write(place.path("other.csv"), "x,y\n0.5,1.5\n9.5,7.5\n").unwrap();
    place.run("train -d line.csv -m linear -o line");
    let rmse = number(&place.run("eval line -d other.csv").0["baseline"]["rmse"]);
    assert!((rmse - 3.0).abs() < 1e-5, "{rmse}");
}

#[test]
fn a_run_from_a_trained_model_tells_the_loss_that_it_began_with() {
    let place = Place::new();
    let (first, said) = place.run("train -d data --steps 3 -o first");
    assert!(first.get("start_val_loss").is_none() && said.contains("from scratch"));
    let (second, said) = place.run("train -m first -d data --steps 3 -o second");
    assert!(!said.contains("from scratch"));
    let [before, start, after] =
        [&first["val_loss"], &second["start_val_loss"], &second["val_loss"]].map(number);
    assert!((before - start).abs() < 1e-6 && start != after, "{second}");
}
