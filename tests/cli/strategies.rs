//! Strategy files, the search, and what `plan` says.

use std::fs;

use crate::running::Running;
use crate::support::{Place, assert_mentions, number};
use crate::tables::write_table;
use crate::text::place_with_text;
use crate::workers::{IMAGES, ROUNDING, TEXT, assert_trains_alike};

const EVERY_AXIS: &str = r#"
conv1 = { split = { h = 3 } }
conv2 = { split = { w = 2 }, workers = [2, 0] }
bn2 = { split = { c = 3 } }
pool1 = { split = { h = 2 }, workers = [1, 2] }
conv3 = { split = { k = 3 } }
conv4 = { workers = [1] }
"f*" = { split = { c = 2 } }
"#;

const BY_HEAD: &str = r#"
"*.wte" = { split = { c = 3 } }
"*.c_attn" = { split = { c = 3 } }
"*.c_fc" = { split = { c = 3 } }
"*.c_proj" = { split = { k = 3 } }
lm_head = { split = { c = 3 } }
"#;

fn write(place: &Place, name: &str, layers: &str) {
    fs::write(place.path(name), format!("version = 1\n[layers]\n{}", layers.trim_start())).unwrap();
}

#[test]
fn a_strategy_changes_no_result() {
    let place = place_with_text();
    write(&place, "images.toml", EVERY_AXIS);
    write(&place, "text.toml", BY_HEAD);
    let teams = ["--workers 3 -s images.toml", "--workers 4 -s images.toml --compress topk:1"];
    assert_trains_alike(&place, IMAGES, &teams);
    assert_trains_alike(&place, &format!("{IMAGES} --accumulate 2 --clip 0.5"), &teams[..1]);
    assert_trains_alike(&place, TEXT, &["--workers 3 -s text.toml"]);
    assert_trains_alike(&place, &format!("{TEXT} --accumulate 2"), &["--workers 3 -s text.toml"]);

    let rows: Vec<_> =
        (0..50).map(|it| [f64::from(it), f64::from(it % 7), f64::from(it % 5)]).collect();
    write_table(&place, "data.tsv", "a\tb\ty", &rows);
    write(&place, "line.toml", r#""*" = { split = { k = 2 } }"#);
    let slope = |flags| {
        number(
            &place
                .run(&format!("train -m linear -d data.tsv --task regress --inputs a,b {flags}"))
                .0["coefficients"][1],
        )
    };
    assert!((slope("") - slope("--workers 2 -s line.toml")).abs() < 1e-4);
}

#[test]
fn a_checkpoint_resumes_under_any_strategy() {
    let place = Place::new();
    write(&place, "first.toml", EVERY_AXIS);
    write(&place, "second.toml", r#""*" = { split = { c = 2 } }"#);
    let line = "train -d data -b 9 --steps 60 -p 1 --momentum 0.5 --lr 1e-5 --threads 1";
    place.run(&format!("{line} -o plain"));
    let split = format!("{line} --workers 3 -s first.toml");
    place.run(&format!("{split} -o unbroken"));
    Running::until(&place, &format!("{split} -o same"), "step 3/").end("TERM");
    place.run("train --resume same");
    place.assert_same_runs("unbroken", "same");

    Running::until(&place, &format!("{split} -o run"), "step 3/").end("TERM");
    assert_mentions(
        &place.text("run/strategy.toml"),
        &[r#""conv2" = { split = { w = 2 }, workers = [2, 0] }"#],
    );
    Running::until(&place, "train --resume run --workers 2 -s second.toml", "step ").end("TERM");
    let (_, said) = place.run("train --resume run --workers 1");
    assert_mentions(&said, &["its strategy needs more workers"]);
    assert!(place.distance("plain", "run") < ROUNDING);
}

/// A length-delimited field of protobuf.
fn field(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag << 3 | 2, bytes.len() as u8], bytes].concat()
}

#[test]
fn both_of_flexflows_layouts_are_read() {
    let place = Place::new();
    let ops: [(&str, &[u8], &[u8]); 4] = [
        ("conv2", &[2, 1, 1, 1], &[1, 0]),
        ("pool2", &[1, 2, 1, 1], &[0, 1]),
        ("linear1", &[2, 1], &[0, 1]),
        ("softmax", &[1, 2], &[0, 1]),
    ];
    let each =
        |tag: u8, numbers: &[u8]| numbers.iter().flat_map(|&it| [tag << 3, it]).collect::<Vec<_>>();
    let older = ops.map(|(name, dims, devices)| {
        [field(1, name.as_bytes()), each(2, dims), each(3, devices)].concat()
    });
    let newer = ops.map(|(name, dims, devices)| {
        [field(1, name.as_bytes()), each(2, &[0]), field(3, dims), each(4, devices)].concat()
    });
    for ops in [older, newer] {
        let file = ops.map(|op| field(1, &op)).concat();
        fs::write(place.path("theirs"), &file).unwrap();
        let (_, said) = place.run("train -d data --steps 1 --workers 2 -s theirs -o run");
        assert_mentions(&said, &["3 layers split"]);
        let expected = r#""conv2" = { split = { w = 2 }, workers = [1, 0] }
"fc" = { split = { c = 2 } }
"pool2" = { split = { h = 2 } }"#;
        assert_mentions(&place.text("run/strategy.toml"), &[expected]);
        fs::remove_dir_all(place.path("run")).unwrap();
        place.refuses(
            "bench -m mlp --workers 2 -s theirs",
            1,
            &["theirs: op 1 (`conv2`)", "only linear1 to"],
        );
        fs::write(place.path("theirs"), &file[..file.len() - 3]).unwrap();
        place.refuses("bench --workers 2 -s theirs", 1, &["theirs", "damaged"]);
    }
}

#[test]
fn a_mistake_in_a_file_is_named_with_its_place_and_the_choices() {
    let place = Place::new();
    for (entry, parts) in [
        ("conv9 = {}", &["line 4", "`conv9`", "conv1, conv2"][..]),
        ("fc = { split = { h = 2 } }", &["line 4", "no axis `h`, only n, c, k"]),
        ("fc = { split = { x = 2 } }", &["`x` is no axis; the axes are n, c, h, w, k"]),
        ("fc = { split = { C = 2, c = 1 } }", &["the axis `c` is named twice"]),
        ("fc = { split = { c = 0 } }", &["1 part or more"]),
        ("fc = { split = { c = 3 } }", &["3 parts need as many workers, and there are 2"]),
        ("fc = { workers = [2] }", &["no worker 2; the workers are 0 to 1"]),
        ("fc = { split = { c = 2 }, workers = [1] }", &["needs 2 workers, not 1"]),
        ("fc = { split = { c = 2 }, workers = [1, 1] }", &["worker 1 is named twice"]),
        ("layer1.0 = {}", &["line 4", "needs quotes"]),
        ("fc = { split = ", &["line 4"]),
    ] {
        write(&place, "bad.toml", &format!("conv1 = {{}}\n{entry}"));
        let said = place.refuses("bench --workers 2 -s bad.toml", 1, parts);
        assert!(said.starts_with("error: bad.toml: "), "{said}");
    }
    fs::write(place.path("new.toml"), "version = 2\nmicro_batches = 0").unwrap();
    place.refuses("bench -s new.toml", 1, &["line 2: `micro_batches` is from 1 to 256, not 0"]);
    fs::write(place.path("new.toml"), "version = 2\nshard = \"all\"").unwrap();
    place.refuses("bench -s new.toml", 1, &["line 2", "`optimizer`", "`weights`"]);
    fs::write(place.path("new.toml"), "version = 1\nmicro_batches = 2").unwrap();
    place.refuses("bench -s new.toml", 1, &["need `version = 2`"]);
    fs::write(place.path("new.toml"), "version = 3\nstages = 3").unwrap();
    place.refuses("bench -s new.toml", 1, &["version 3"]);
    place.refuses("bench -s atuo", 1, &["atuo", "data, auto or a file"]);
    place.refuses("bench -s new.toml --sync-every 2", 2, &["take no strategy file"]);
    fs::write(
        place.path("saved.toml"),
        "\u{feff}version = 1\r\n\r\n[layers.fc]\r\nsplit = { C = 2 }\r\n",
    )
    .unwrap();
    assert_mentions(&place.run("bench --steps 1 --workers 2 -s saved.toml").1, &["1 layers split"]);
}

#[test]
fn plan_splits_large_layers_on_a_slow_link_and_its_file_trains() {
    let place = Place::new();
    let model = "-m alexnet --image-size 63 -b 4 --threads 1";
    let (plan, _) = place.run(&format!("plan {model} --nodes 2 --bandwidth 0.1 -o found.toml"));
    assert!(
        number(&plan["step_seconds"]) * 5.0 < number(&plan["data_parallel_step_seconds"]),
        "{plan}"
    );
    assert_mentions(
        &place.text("found.timeline.html"),
        &["worker 1", "classifier.4", "Data parallelism"],
    );
    let sent = |flags| {
        number(&place.run(&format!("bench {model} --workers 2 --steps 1 {flags}")).0["bytes_sent"])
    };
    for (side, flags) in ["-s found.toml", ""].into_iter().enumerate() {
        let predicted: f64 = plan["layers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| number(&it["bytes_sent"][side]))
            .sum();
        // A layer's figure is that of the worker that sends most for it.
        assert!((0.45..1.01).contains(&(sent(flags) / predicted)), "{flags}: {predicted}");
    }
    place.refuses("plan --workers 5 --nodes 2 --workers-per-node 4 --memory -1", 2, &["--memory"]);
    place.refuses("plan --workers 9 --nodes 2 --workers-per-node 4", 2, &["do not make 2 nodes"]);
}

#[test]
fn auto_trains_alike_and_its_run_keeps_the_plan() {
    let place = Place::new();
    assert_trains_alike(&place, IMAGES, &["--workers 2 -s auto"]);
    let (_, said) = place.run(&format!("{IMAGES} --workers 2 -s auto -o run"));
    assert_mentions(&said, &["predicted"]);
    place.run(&format!("{IMAGES} --workers 2 -s run/strategy.toml -o again"));
    place.assert_same_runs("run", "again");
}
