//! Predicting whole folders, and writing the predictions as CSV.

use std::fs;

use serde_json::json;

use crate::support::{Place, assert_mentions, messages, number};
use crate::tables::write_table;

#[test]
fn a_folder_of_images_becomes_a_table_that_a_spreadsheet_takes_as_text() {
    let place = Place::new();
    let classes = ["-1", "=1+1", "café, noir"];
    place.add_images("odd", classes, 0..3);
    place.run("train -d odd --steps 1 -o run --threads 1");
    place.add_images("@new", ["b/deep", "a", ".hidden"], 0..1);
    for name in ["notes.txt", "labels.npy", "a/0.png~"] {
        fs::write(place.path("@new").join(name), "no image").unwrap();
    }
    let (printed, _) = place.run("predict run @new odd/-1/0.png --probabilities");
    let (written, _) = place.run("predict run @new odd/-1/0.png --probabilities -o out.csv");
    assert_eq!(written, json!({ "predictions": [], "count": 3, "out": "out.csv" }));

    let mut expected = "\u{feff}file,label,probability,probability_-1,probability_=1+1,\
                        \"probability_café, noir\"\n"
        .to_string();
    let files = ["'@new/a/0.png", "'@new/b/deep/0.png", "odd/-1/0.png"];
    for (file, it) in files.into_iter().zip(printed["predictions"].as_array().unwrap()) {
        let class = classes.iter().position(|class| it["label"] == *class).unwrap();
        let label = ["-1", "'=1+1", "\"café, noir\""][class];
        let all = [0, 1, 2].map(|class| it["probabilities"][class].to_string()).join(",");
        expected += &format!("{file},{label},{},{all}\n", it["probability"]);
    }
    assert_eq!(place.text("out.csv"), expected);

    fs::create_dir(place.path("empty")).unwrap();
    let output = place.command("predict run empty -o out.csv").output().unwrap();
    assert_mentions(&messages(&output), &["empty: it has no images", "1 of 1 files"]);
    assert_eq!((output.status.code(), place.text("out.csv")), (Some(1), expected));

    fs::write(place.path("@new/cut.png"), "no image").unwrap();
    let output = place.command("predict run @new -o out.csv").output().unwrap();
    assert_mentions(&messages(&output), &["cut.png", "1 of 3 files"]);
    assert_eq!(output.stdout, b"2 predictions in out.csv\n");
    assert_eq!(place.text("out.csv").lines().count(), 3);
}

#[test]
fn a_folder_of_tables_is_predicted_and_never_overwritten() {
    let place = Place::new();
    let rows = Vec::from_iter((0..40).map(|x| [f64::from(x) / 4.0, -1.5 - f64::from(x)]));
    write_table(&place, "line.tsv", "x\ty", &rows);
    place.run("train -m linear -d line.tsv -o run --threads 1");
    fs::create_dir_all(place.path("new/more")).unwrap();
    for (name, text) in [("a.CSV", "x\n1\n2\n"), ("more/b.tsv", "x\n3\n"), ("README.md", "Hello")] {
        fs::write(place.path("new").join(name), text).unwrap();
    }
    place.run("predict run new -o out.csv");
    let (text, printed) = (place.text("out.csv"), place.run("predict run new").0);
    let value = |at: usize| number(&printed["predictions"][at]["value"]);
    let [a, b, c] = [0, 1, 2].map(value);
    assert!(a < 0.0);
    let expected = format!("new/a.CSV,2,{a}\nnew/a.CSV,3,{b}\nnew/more/b.tsv,2,{c}\n");
    assert_eq!(text, format!("file,line,value\n{expected}"));

    std::os::unix::fs::symlink("new/a.CSV", place.path("link.csv")).unwrap();
    for line in ["new -o new/a.CSV", "new/a.CSV -o link.csv"] {
        place.refuses(&format!("predict run {line}"), 2, &["would be", "choose another"]);
    }
    fs::copy(place.path("line.tsv"), place.path("labels.csv")).unwrap();
    place.refuses("predict run new -o labels.csv", 2, &["other than predictions"]);
    place.run("predict run new -o out.csv");
    // The model is not even looked for.
    place.refuses("predict ./absent new -o new", 2, &["regular file"]);
    place.refuses("predict ./absent new -o out.xlsx", 2, &["must end in .csv"]);
    place.refuses("predict ./absent new -o gone/out.csv", 1, &["cannot write gone/out.csv"]);
    assert_eq!(place.text("new/a.CSV"), "x\n1\n2\n");
}
