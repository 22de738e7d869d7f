//! What is validated on, and that the weights were never trained on it.

use std::fs;

use serde_json::Value;

use crate::keeping::place_with_noise;
use crate::running::Running;
use crate::support::{CLASSES, Place, assert_mentions, number};

const TEXT: &str = "--seq-len 8 -b 2 --steps 1";

fn sizes(summary: &Value) -> [u64; 2] {
    ["train_samples", "val_samples"].map(|key| summary[key].as_u64().unwrap())
}

fn write(place: &Place, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(place.path(name).parent().unwrap()).unwrap();
    fs::write(place.path(name), content).unwrap();
}

/// So many lines of 40 bytes, none of which is in the text of another `seed`.
fn prose(seed: u64, lines: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (1..=40 * lines).map(|at| if at % 40 == 0 { '\n' } else { random.lowercase() }).collect()
}

#[test]
fn random_labels_stay_unlearnt_in_a_continued_run() {
    let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(5));
    let row = |label| Vec::from_iter((0..12).map(|_| random.f64().to_string())).join(",") + label;
    let mut rows: Vec<_> = [",a\n", ",b\n"].repeat(150).into_iter().map(row).collect();
    write(&place, "rows.csv", rows.concat());
    let flags = "-e 60 --lr 0.01 --keep last --val-fraction 0.3 --threads 1";
    let (first, _) = place.run(&format!("train -d rows.csv {flags} --seed 1 -o first"));
    assert!(number(&first["train_loss"]) < 0.1, "it has not learnt them by heart: {first}");
    random.shuffle(&mut rows);
    write(&place, "shuffled.csv", rows.concat());
    for (run, start) in [("a", "-m first"), ("b", "--init first/model.safetensors")] {
        let line = format!("train {start} -d shuffled.csv --steps 1 --val-fraction 0.3 -o {run}");
        let (summary, _) = place.run(&line);
        assert_eq!(sizes(&summary), [210, 90]);
        assert!(number(&summary["val_accuracy"]) < 0.68, "{summary}");
    }
    let (scored, said) = place.run("eval first -d shuffled.csv");
    assert_eq!([&scored["samples"], &scored["accuracy"]], [&90.into(), &first["val_accuracy"]]);
    assert_mentions(&said, &["210 of the 300 rows", "not scored"]);
    assert_eq!(place.run("eval first --all").0["samples"], 300);
}

#[test]
fn the_seed_does_not_decide_the_split_and_a_continued_run_keeps_it() {
    let place = place_with_noise();
    let held = |run: &str, flags: &str| {
        place.run(&format!("train --steps 1 {flags} -o {run}"));
        place.text(&format!("{run}/held_out_lines.txt"))
    };
    let first = held("a", "-d noise.tsv --val-fraction 0.25");
    assert_eq!(first.lines().count(), 50);
    assert_eq!(held("b", "-d noise.tsv --val-fraction 0.25 --seed 9"), first);
    assert_eq!(held("c", "-m a --seed 3"), first);
    let (summary, said) = place.run("train --steps 1 -m a --val-fraction 0.5 -o d");
    assert_eq!(sizes(&summary), [150, 50]);
    assert_mentions(&said, &["50 rows are held out and not 100"]);
}

#[test]
fn equal_rows_are_different_samples_where_chance_explains_them() {
    let place = Place::new();
    let row =
        |it: u32| format!("{},{},{}\n", it & 1, it >> 1 & 1, ["no", "yes"][(it % 4 == 3) as usize]);
    write(&place, "votes.csv", format!("a,b,both\n{}", String::from_iter((0..200).map(row))));
    write(&place, "more.csv", format!("a,b,both\n{}", String::from_iter((0..12).map(row))));
    assert_eq!(sizes(&place.run("train -d votes.csv --steps 1 -o run").0), [180, 20]);
    assert_eq!(sizes(&place.run("train -m run --steps 1 -o next").0), [180, 20]);
    assert_eq!(place.run("eval run -d more.csv").0["samples"], 12);
}

#[test]
fn a_validation_set_of_its_own_is_scored_whole_but_for_copies() {
    let place = Place::new();
    place.add_images("apart", CLASSES, 13..30);
    let line = "train -d data/train --val-dataset apart -e 60 -p 1 --threads 1";
    let (summary, said) = place.run(&format!("{line} -o run"));
    assert_eq!(sizes(&summary), [45, 45]);
    assert_mentions(&said, &["6 of the 51 images"]);
    assert_eq!(place.run("eval run").0["loss"], summary["val_loss"]);
    assert_eq!(sizes(&place.run("train -m run --steps 1 -o next").0), [45, 45]);
    place.refuses("eval run -d data/train", 1, &["trained on all", "--all"]);
    place.refuses("train -d apart --val-dataset apart", 1, &["all of its images are trained on"]);
    place.refuses("train -d data --val-dataset apart --val-fraction 0.2", 2, &["cannot go with"]);

    Running::until(&place, &format!("{line} -o broken"), "step 9/").end("INT");
    fs::rename(place.path("apart"), place.path("moved")).unwrap();
    place.refuses("train --resume broken", 1, &["apart", "is gone"]);
    place.run("train --resume broken --val-dataset moved");
    place.assert_same_runs("run", "broken");
}

#[test]
fn tables_and_texts_take_a_validation_set_too() {
    let place = place_with_noise();
    let table = place.text("noise.tsv");
    let lines: Vec<_> = table.split_inclusive('\n').collect();
    write(&place, "first.tsv", lines[..=140].concat());
    write(&place, "rest.tsv", [&lines[..1], &lines[131..]].concat().concat());
    let (summary, _) = place.run("train -d first.tsv --val-dataset rest.tsv -e 1 -o table");
    assert_eq!(sizes(&summary), [140, 60]);
    assert_eq!(place.run("eval table").0["rmse"], summary["val_rmse"]);

    write(&place, "one.txt", prose(1, 50));
    write(&place, "two.txt", prose(2, 20));
    let (summary, _) = place.run(&format!("train -d one.txt --val-dataset two.txt {TEXT} -o text"));
    assert_eq!(sizes(&summary), [1999 / 8, 799 / 8]);
    assert_eq!(place.run("eval text").0["loss"], summary["val_loss"]);
}

#[test]
fn too_few_validation_samples_are_said_plainly() {
    let place = place_with_noise();
    let said = |flags: &str| place.run(&format!("train -d noise.tsv --steps 1 {flags}")).1;
    assert_mentions(&said(""), &["too few rows", "only 20"]);
    assert!(!said("--val-fraction 0.25").contains("too few"));
    let (summary, said) = place.run("train -d noise.tsv -e 2 --val-fraction 0 -o all");
    assert_eq!((sizes(&summary), &summary["val_loss"]), ([200, 0], &Value::Null));
    assert_mentions(&said, &["nothing is validated"]);
    place.refuses("eval all", 1, &["trained on all", "--all"]);
    place.refuses("train -m all --patience 2", 2, &["--patience", "--val-dataset"]);
    place.refuses("train -d noise.tsv --val-fraction 1", 2, &["--val-fraction", "below 1"]);
}

#[test]
fn a_continued_run_keeps_how_its_parent_prepared_the_samples() {
    let place = Place::new();
    write(&place, "one.txt", prose(1, 50));
    let config =
        |run: &str| serde_json::from_str::<Value>(&place.text(&format!("{run}/config.json")));
    for (run, flags) in
        [("a", "-d data --augment shift --image-size 12"), ("b", "-d one.txt --seq-len 80")]
    {
        place.run(&format!("train {flags} --steps 1 -o {run}"));
        place.run(&format!("train -m {run} --steps 1 -o next-{run}"));
        let [parent, child] = [run, &format!("next-{run}")].map(|it| config(it).unwrap());
        assert_eq!(child["model"], parent["model"]);
        assert_eq!(child["settings"]["augment"], parent["settings"]["augment"]);
    }
    place.run("train -m a --augment none --steps 1 -o plain");
    assert_eq!(config("plain").unwrap()["settings"]["augment"], "none");
}

#[test]
fn a_file_that_is_named_as_a_validation_part_is_never_trained_on() {
    let place = Place::new();
    let (train, other, part) = (prose(1, 50), prose(2, 10), prose(3, 20));
    for (number, name) in [
        "val.txt",
        "Dev.TXT",
        "wiki.eval.raw",
        "test/1.txt",
        "test set.txt",
        "valset.txt",
        "plays val.txt",
    ]
    .iter()
    .enumerate()
    {
        for (file, text) in [("train.txt", &train), ("The test.txt", &other), (name, &part)] {
            write(&place, &format!("text-{number}/{file}"), text);
        }
        let (summary, said) =
            place.run(&format!("train -m gpt2-tiny -d text-{number} {TEXT} -o run-{number}"));
        assert_eq!(sizes(&summary), [2399 / 8, 799 / 8], "{name}");
        assert_mentions(&said, &["set aside by name", name]);
    }
    assert_eq!(place.run("eval run-0 -d text-1/Dev.TXT").0["samples"], 799 / 8);
    place.refuses("eval run-0 -d text-1/train.txt", 1, &["trained on all"]);

    // Nor is its text, where another file has it too.
    write(&place, "text-0/whole.txt", prose(4, 10) + &part);
    let (summary, said) = place.run(&format!("train -d text-0 {TEXT}"));
    assert_eq!(sizes(&summary), [2799 / 8, 799 / 8]);
    assert_mentions(&said, &["800 tokens repeat the validation part"]);
}

#[test]
fn bare_tokens_are_trained_on_and_their_script_is_not() {
    let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(6));
    let tokens = Vec::from_iter((0..1000).map(|_| random.u64(..65)));
    let bytes = |tokens: &[u64], width: usize| {
        Vec::from_iter(tokens.iter().flat_map(|it| it.to_le_bytes().into_iter().take(width)))
    };
    let losses = [2, 4].map(|width| {
        write(&place, &format!("{width}/prepare.py"), prose(1, 100));
        write(&place, &format!("{width}/train.bin"), bytes(&tokens[..800], width));
        write(&place, &format!("{width}/val.bin"), bytes(&tokens[800..], width));
        let (summary, _) = place.run(&format!("train -d {width} {TEXT}"));
        assert_eq!(sizes(&summary), [799 / 8, 199 / 8]);
        number(&summary["val_loss"])
    });
    assert_eq!(losses[0], losses[1]);
    for (content, cause) in [
        (bytes(&tokens, 8), "64-bit"),
        (prose(1, 9).into(), "holds text"),
        (bytes(&tokens, 2)[1..].into(), "truncated"),
        ([b"\x93NUMPY", &bytes(&tokens, 2)[..]].concat(), "numpy.save"),
    ] {
        write(&place, "bad.bin", content);
        place.refuses("train -d bad.bin", 1, &["bad.bin", cause]);
    }
}

#[test]
fn a_run_without_its_record_takes_all_its_data_for_trained_on() {
    let place = place_with_noise();
    place.run("train -d noise.tsv --steps 1 -o run");
    let mut record = place.read("run/split.bin");
    record[100] ^= 1;
    write(&place, "run/split.bin", &record);
    assert_eq!(place.run("eval run").0["samples"], 20);
    *record.last_mut().unwrap() ^= 1;
    write(&place, "run/split.bin", record);
    place.refuses("train -m run", 1, &["run/split.bin", "damaged"]);
    fs::remove_file(place.path("run/split.bin")).unwrap();
    let (summary, said) = place.run("train -m run --steps 1");
    assert_eq!(sizes(&summary), [200, 0]);
    assert_mentions(&said, &["no record of its samples"]);
    place.run("predict run noise.tsv");
}

#[test]
fn a_name_with_spaces_is_a_part_beside_its_twin_and_a_tiny_part_gives_way() {
    let place = Place::new();
    write(&place, "plays/plays train.txt", prose(1, 50));
    write(&place, "plays/plays test.txt", prose(2, 20));
    assert_eq!(sizes(&place.run(&format!("train -d plays {TEXT}")).0), [1999 / 8, 799 / 8]);
    write(&place, "notes/all.md", prose(1, 50));
    write(&place, "notes/testing.md", "To do\n");
    let (summary, said) = place.run(&format!("train -d notes {TEXT}"));
    assert_eq!(sizes(&summary), [1799 / 8, 199 / 8]);
    assert_mentions(&said, &["too short to score"]);
}

#[test]
fn text_is_recognised_in_other_files_with_other_spaces_and_among_new_lines() {
    let (place, text) = (Place::new(), prose(1, 100));
    for (number, line) in text.lines().enumerate() {
        write(&place, &format!("lines/{number:03}.txt"), line);
    }
    place.run(&format!("train -d lines --val-fraction 0 {TEXT} -o run"));
    write(&place, "spaced.txt", text.replace('\n', " \n\t"));
    place.refuses("eval run -d spaced.txt", 1, &["trained on all"]);
    let new = prose(2, 100);
    let mixed = new.split_inclusive('\n').zip(text.split_inclusive('\n')).enumerate();
    let mixed = mixed.map(|(at, (new, old))| if at % 5 == 0 { old } else { new });
    write(&place, "mixed.txt", String::from_iter(mixed));
    assert_eq!(place.run("eval run -d mixed.txt").0["samples"], (80 * 40 - 1) / 8);
}

#[test]
fn a_text_that_comes_back_does_not_get_the_split_of_the_one_between() {
    let (place, [a, b]) = (Place::new(), [1, 2].map(|seed| prose(seed, 50)));
    write(&place, "ab.txt", a.clone() + &b);
    write(&place, "ba.txt", b + &a);
    let losses = [("gpt2-tiny", "ab"), ("run-0", "ba"), ("run-1", "ab")].iter().zip(0..).map(
        |((model, data), run)| {
            let line = format!("train -m {model} -d {data}.txt {TEXT} --lr 0 -o run-{run}");
            number(&place.run(&line).0["val_loss"])
        },
    );
    let losses: Vec<_> = losses.collect();
    assert_eq!(losses, [losses[0]; 3], "the same weights were validated on other text");
}

#[test]
fn a_text_that_is_there_many_times_over_gives_a_tenth_of_itself() {
    let place = Place::new();
    write(&place, "copies.txt", prose(1, 200).repeat(8));
    let (summary, _) = place.run(&format!("train -d copies.txt {TEXT}"));
    assert_eq!(sizes(&summary), [(8 * 7200 - 1) / 8, 799 / 8]);
}

#[test]
fn a_narrow_table_is_recognised_when_rounded_and_a_coarse_one_is_not_taken_for_a_copy() {
    let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(7));
    let rows: Vec<_> = (0..900).map(|_| [random.f64() * 9.0, random.f64() * 9.0]).collect();
    let save = |name: &str, rows: &[[f64; 2]], digits: usize| {
        let lines = rows.iter().map(|[x, y]| format!("{x:.digits$},{:.digits$}\n", x + y));
        write(&place, name, format!("x,weight\n{}", String::from_iter(lines)));
    };
    save("fine.csv", &rows[..600], 15);
    save("rounded.csv", &rows[..600], 3);
    place.run("train -d fine.csv --steps 1 -o fine");
    place.run("train -m fine -d rounded.csv --steps 1 -o rounded");
    let [before, after] =
        ["fine", "rounded"].map(|run| place.text(&format!("{run}/held_out_lines.txt")));
    assert!(
        after.lines().count() > 55 && after.lines().all(|it| before.lines().any(|old| old == it))
    );

    // With one decimal, about one row in fourteen equals another by chance.
    save("coarse.csv", &rows[..600], 1);
    save("other.csv", &rows[600..], 1);
    save("part.csv", &rows[..300], 1);
    place.run("train -d coarse.csv --val-fraction 0 --steps 1 -o coarse");
    assert_eq!(place.run("eval coarse -d other.csv").0["samples"], 300);
    place.refuses("eval coarse -d part.csv", 1, &["trained on all"]);
}

#[test]
fn a_link_to_a_runs_weights_leads_to_its_record() {
    let place = place_with_noise();
    place.run("train -d noise.tsv --steps 1 -o run");
    std::os::unix::fs::symlink("run/model.safetensors", place.path("link")).unwrap();
    let (summary, _) = place.run("train -d noise.tsv --init link --val-fraction 0.5 --steps 1");
    assert_eq!(sizes(&summary), [180, 20]);
}
