//! Batches that are too small for batch norm.

use crate::support::{Place, assert_mentions, number};

/// Its later layers see one pixel of each of the 45 training images.
const RESNET: &str = "-m resnet18 -d data --momentum 0 --lr 0.001 --schedule constant --threads 1";
const SKIPPED: &str = "fewer than 4 samples, they are skipped";

#[test]
fn batch_norm_with_one_value_in_each_channel_is_refused_with_the_remedy() {
    let place = Place::new();
    let cause = "batch norm in `layer2.0.bn1` sees one value in each channel";
    for command in ["train", "bench", "plan --workers 2"] {
        place.refuses(&format!("{command} {RESNET} -b 1"), 2, &[cause, "--batch-size 8 or more"]);
    }
    let line = format!("train {RESNET} -b 3 --accumulate 3");
    place.refuses(&line, 2, &[cause, "--batch-size 24 or more", "--accumulate"]);
    assert!(!place.path("runs").exists());
    // Its last layers have one by two pixels.
    let (_, said) = place.run("bench -m resnet18 -b 1 --image-size 8x33 --steps 1 --lr 1e-9");
    assert_mentions(&said, &["only 2 values in each channel"]);
}

#[test]
fn a_last_batch_too_short_for_batch_norm_changes_neither_weights_nor_statistics() {
    let place = Place::new();
    for (run, flags) in [("whole", "-b 44"), ("parts", "-b 43 --accumulate 2")] {
        let (_, said) = place.run(&format!("train {RESNET} {flags} --steps 1 -o {run}-1"));
        assert!(!said.contains(SKIPPED), "{said}");
        let (summary, said) = place.run(&format!("train {RESNET} {flags} -e 1 -o {run}-2"));
        assert_mentions(&said, &[SKIPPED]);
        assert_eq!(summary["steps"], 2);
        assert_eq!(place.distance(&format!("{run}-1"), &format!("{run}-2")), 0.0);
    }
    place.run("eval whole-2 -b 1");
    // With more pixels to normalise, the sample is trained on.
    assert!(!place.run("train -d data -b 44 -e 1").1.contains(SKIPPED));
}

#[test]
fn samples_too_few_for_a_part_join_another() {
    let place = Place::new();
    let loss = |flags: &str| {
        let (summary, said) = place.run(&format!("train {RESNET} -b 7 --steps 1 {flags}"));
        assert!(!said.contains(SKIPPED), "{said}");
        number(&summary["train_loss"])
    };
    assert!((loss("--accumulate 2") - loss("")).abs() < 1e-5);
}

#[test]
#[cfg(target_os = "linux")]
fn workers_that_normalise_apart_each_need_enough_samples() {
    let place = Place::new();
    // With the default seed, one ReLU's input is so near 0 that rounding decides its gradient.
    let train = format!("train {RESNET} --workers 2 --seed 3");
    for (run, apart) in [("local", "--local-batch-norm"), ("averaged", "--sync-every 1")] {
        place.refuses(&format!("{train} {apart} -b 3"), 2, &["of a worker", "--batch-size 16"]);
        // The last batch has three samples for the first worker, and four for the second.
        let (summary, said) = place.run(&format!("{train} {apart} -b 38 -e 1 -o {run}"));
        assert_mentions(&said, &[SKIPPED]);
        assert!(number(&summary["val_loss"]) < 2.0, "{summary}");
    }
    // The mean of plain steps is the step along the mean gradient.
    assert!(place.distance("local", "averaged") < 1e-3);
    // Together, two each are enough.
    assert!(!place.run(&format!("{train} -b 41 -e 1")).1.contains(SKIPPED));
}
