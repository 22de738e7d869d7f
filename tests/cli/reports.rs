//! The figures at the top of a report, against its charts and against the run's other files.

use std::collections::HashMap;

use serde_json::Value;

use crate::keeping::place_with_noise;
use crate::running::Running;
use crate::support::{Place, assert_mentions, number};
use crate::text::place_with_text;

const TABLE: &str = "train -d noise.tsv -m mlp -b 18 --threads 1";

/// Each piece of `text` from a `start` to the next `end`.
fn pieces<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).map(move |rest| rest.split(end).next().unwrap())
}

fn piece<'a>(text: &'a str, start: &'a str, end: &'a str) -> &'a str {
    pieces(text, start, end).next().unwrap_or_else(|| panic!("{start:?} is not in {text}"))
}

fn value(text: &str) -> f64 {
    let digits = text.replace([',', '%'], "").replace('k', "e3").replace('M', "e6");
    digits.parse::<f64>().unwrap() / if text.ends_with('%') { 100.0 } else { 1.0 }
}

/// What a reader takes a place along an axis to be, going by the labels on either side of it.
fn read_axis(chart: &str, axis: &str, at: f64) -> f64 {
    let start = format!("<span class=\"{axis}\" style=\"");
    let tick = |it: &str| (value(piece(it, ": ", "%")), value(piece(it, "\">", "<")));
    let ticks: Vec<_> = pieces(chart, &start, "/span>").map(tick).collect();
    let next = ticks.partition_point(|it| it.0 < at).clamp(1, ticks.len() - 1);
    let ((from, low), (to, high)) = (ticks[next - 1], ticks[next]);
    let (share, is_logarithmic) = ((at - from) / (to - from), ticks[0].1 > 0.0 && high > 9.0 * low);
    if is_logarithmic { low * (high / low).powf(share) } else { low + (high - low) * share }
}

/// The figures of a run's report, each of which its chart must draw at that height, at `step`.
#[track_caller]
fn figures_at(place: &Place, run: &str, step: f64) -> HashMap<String, f64> {
    let page = place.text(&format!("{run}/report.html"));
    let mut figures = HashMap::new();
    for card in pieces(&page, "card figure\">", "</div>") {
        let (label, figure) = (piece(card, "<span>", "<"), piece(card, "<b>", "<"));
        let (title, line) = match label {
            "Training loss" => ("Loss", 0),
            "Validation loss" => ("Loss", 1),
            "Validation accuracy" => ("Accuracy", 1),
            "Validation RMSE" => ("RMSE", 1),
            "Validation perplexity" => ("Perplexity", 1),
            _ if label.ends_with("per second") => {
                let median = format!("median <b>{figure}</b>");
                assert_mentions(piece(&page, "<h2>Throughput", "</section>"), &[&median]);
                continue;
            }
            _ => continue,
        };
        let (heading, dot) = (format!("<h2>{title}"), format!("line{line} marked\""));
        let chart = piece(&page, &heading, "</section>");
        let [x, y] =
            ["left: ", "bottom: "].map(|it| value(piece(piece(chart, &dot, ">"), it, "%")));
        assert!((read_axis(chart, "x", x) - step).abs() < 0.5, "{label}: {chart}");
        assert!((read_axis(chart, "y", y) / value(figure) - 1.0).abs() < 5e-3, "{label}: {chart}");
        assert_mentions(chart, &[&format!("<b>{figure}</b>")]);
        figures.insert(label.to_owned(), value(figure));
        if line == 1 {
            let baseline = piece(card, "baseline ", "<");
            assert_mentions(piece(chart, "<i class=\"baseline\">", "</span>"), &[baseline]);
            figures.insert(format!("{label} baseline"), value(baseline));
        }
    }
    figures
}

#[track_caller]
fn assert_report_gives(place: &Place, run: &str, summary: &Value, count: usize) {
    let figures = figures_at(place, run, number(&summary["best_step"]));
    assert_eq!(figures.len(), count, "{figures:?}");
    for (label, shown) in figures {
        let figure = label.split(' ').nth(1).unwrap().to_lowercase();
        let exact = match (label.ends_with("baseline"), &figure[..]) {
            _ if label == "Training loss" => number(&summary["train_loss"]),
            (true, _) => number(&summary["baseline"][figure]),
            (false, "perplexity") => number(&summary["val_loss"]).exp(),
            (false, _) => number(&summary[format!("val_{figure}")]),
        };
        assert!((shown - exact).abs() < 1e-3 * exact.max(1.0), "{label} is {shown}: {summary}");
    }
}

#[test]
fn a_finished_run_shows_its_kept_weights() {
    let place = place_with_noise();
    // So many points that the lines are thinned.
    let (summary, _) = place.run(&format!("{TABLE} -e 45 -p 1 --eval-every 1 -o long"));
    assert!(number(&summary["best_step"]) < 400.0);
    assert_report_gives(&place, "long", &summary, 5);

    let (summary, _) = place.run(&format!("{TABLE} -e 50 -p 7 --patience 3 -o early"));
    assert_report_gives(&place, "early", &summary, 5);
    let kept = format!("best weights, of step {}", summary["best_step"]);
    assert_mentions(&place.text("early/report.html"), &["stopped early", &kept]);

    let place = place_with_text();
    let (summary, _) = place.run("train -d verse.txt --seq-len 16 -b 4 -e 1 -o text");
    assert_report_gives(&place, "text", &summary, 5);
}

#[test]
fn a_classifier_shows_how_each_class_did() {
    let place = Place::new();
    let (summary, _) = place.run("train -d data --steps 3 -o run");
    assert_report_gives(&place, "run", &summary, 5);
    let page = place.text("run/report.html");
    let percent = |share: &Value| format!("{:.1}%", 100.0 * number(share));
    assert_eq!(
        piece(&page, "Balanced accuracy</span><b>", "<"),
        percent(&summary["balanced_accuracy"])
    );
    let rows = pieces(piece(&page, "<h2>Classes", "</table>"), "<tr>", "</tr>").skip(1);
    let shown: Vec<Vec<_>> = rows.map(|row| pieces(row, "<td>", "<").collect()).collect();
    let expected = summary["per_class"].as_array().unwrap().iter().map(|class| {
        let [precision, recall, f1] = ["precision", "recall", "f1"].map(|it| percent(&class[it]));
        vec![class["label"].as_str().unwrap().into(), "5".into(), precision, recall, f1]
    });
    assert_eq!(shown, expected.collect::<Vec<Vec<String>>>());
    assert_eq!(shown.len(), 3);
}

#[test]
fn an_interrupted_run_shows_its_latest_figures_and_a_resumed_one_its_kept_weights() {
    let place = place_with_noise();
    // With no validation yet, and between two.
    for (run, flags, count) in [("first", "-b 1 -e 2", 1), ("later", "-b 6 -e 20", 5)] {
        let line = format!("train -d noise.tsv -m mlp {flags} -p 1 --threads 1 -o {run}");
        let cue = if count == 1 { "step 5/" } else { "step 65/" };
        assert_eq!(Running::until(&place, &line, cue).end("INT").0, Some(1));
        let metrics = place.text(&format!("{run}/metrics.jsonl"));
        let last = metrics.lines().rfind(|row| row.contains("val_loss") || count == 1).unwrap();
        let last: Value = serde_json::from_str(last).unwrap();
        let figures = figures_at(&place, run, number(&last["step"]));
        assert_eq!(figures.len(), count);
        assert!((figures["Training loss"] / number(&last["train_loss"]) - 1.0).abs() < 0.05);

        let (summary, _) = place.run(&format!("train --resume {run}"));
        assert_report_gives(&place, run, &summary, 5);
    }
}
