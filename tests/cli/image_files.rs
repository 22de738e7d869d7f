//! Images and their labels, as people store them.

use std::fs;

use image::{ImageBuffer, Luma};
use shardwise::nn::{imagenet_classes, imagenet_synsets};

use crate::release::json;
use crate::support::*;

#[test]
fn dark_images_of_twelve_bits_are_told_apart_by_their_brightness() {
    let place = Place::new();
    let mut random = fastrand::Rng::with_seed(1);
    for (part, count) in [("train", 40), ("val", 5)] {
        // As bytes, the first two would both be black.
        for (class, level) in [("dark", 20), ("dim", 110), ("lit", 300)] {
            let folder = place.path("deep").join(part).join(class);
            fs::create_dir_all(&folder).unwrap();
            for number in 0..count {
                let image = ImageBuffer::from_fn(8, 8, |_, _| Luma([level + random.u16(..10)]));
                image.save(folder.join(format!("{number}.png"))).unwrap();
            }
        }
    }
    let (trained, _) = place.run("train -d deep -o run --epochs 12");
    assert_eq!(number(&trained["val_accuracy"]), 1.0);
    let (scored, _) = place.run("eval run -d deep/val");
    assert_eq!(number(&scored["accuracy"]), 1.0);
    for class in ["dark", "dim", "lit"] {
        let (predicted, _) = place.run(&format!("predict run deep/val/{class}/0.png"));
        assert_eq!(predicted["predictions"][0]["label"], class);
    }
}

#[test]
fn a_table_labels_the_training_images_and_the_test_images_are_left_out() {
    let place = Place::new();
    let mut table = "image,label\n".to_owned();
    for (from, to, numbers) in [("train", "train_images", 0..15), ("val", "test_images", 15..20)] {
        fs::create_dir_all(place.path("contest").join(to)).unwrap();
        for (number, (code, class)) in
            numbers.flat_map(|n| (0..).zip(CLASSES).map(move |it| (n, it)))
        {
            let name = format!("{:03}.png", 3 * number + code);
            let image = place.path(&format!("data/{from}/{class}/{number}.png"));
            fs::copy(image, place.path("contest").join(to).join(&name)).unwrap();
            if from == "train" {
                table += &format!("{name},{class}\n");
            }
        }
    }
    fs::write(place.path("contest/train.csv"), table).unwrap();

    let (_, said) = place.run("train -d contest -o run --epochs 12");
    assert_mentions(&said, &["column `label`", "train.csv", "test_images"]);
    let (scored, _) = place.run("eval run -d data/val");
    assert_eq!(number(&scored["accuracy"]), 1.0);
    place.run("train -m convnet -d contest/train.csv -o named --epochs 12");
    place.assert_same_runs("run", "named");
}

#[test]
fn the_binary_files_of_cifar_are_images_and_no_tokens() {
    let place = Place::new();
    fs::create_dir(place.path("cifar")).unwrap();
    fs::write(place.path("cifar/fine_label_names.txt"), "dark\nlight\n").unwrap();
    for (name, numbers) in [("train", 0..6), ("test", 6..8)] {
        let record = |it: u8| [vec![0, it % 2], vec![it + it % 2 * 200; 3072]].concat();
        let records = Vec::from_iter(numbers.flat_map(record));
        fs::write(place.path(&format!("cifar/{name}.bin")), records).unwrap();
    }
    let (summary, said) = place.run("train -d cifar --steps 1 -o run --threads 1");
    assert_mentions(&said, &["convnet", "6 training and 2 validation images"]);
    assert_eq!(summary["per_class"][1]["label"], "light");
}

#[test]
fn wordnet_folders_are_the_classes_of_an_imagenet_model() {
    let place = Place::new();
    let (ids, names) = (Vec::from_iter(imagenet_synsets()), Vec::from_iter(imagenet_classes()));
    for (number, id) in ids.iter().enumerate() {
        let folder = place.path("all").join(id);
        fs::create_dir_all(&folder).unwrap();
        let image = ImageBuffer::from_fn(8, 8, |x, _| Luma([(number >> (x % 2 * 8)) as u8]));
        image.save(folder.join("0.png")).unwrap();
    }
    let flags = "--steps 1 --threads 1 --val-dataset some";
    place.add_images("some", ["n01443537", "n02102040", "n03888257"], 0..1);
    place.run(&format!("train -d all -o base {flags}"));
    // As a checkpoint from the hub has them.
    let mut config = json(&place, "base/config.json");
    config["model"]["class_names"] = names.into();
    fs::write(place.path("base/config.json"), config.to_string()).unwrap();

    let (scores, _) = place.run("eval base -d some");
    let classes = scores["per_class"].as_array().unwrap().iter().filter(|it| it["samples"] == 1);
    assert!(classes.map(|it| &it["label"]).eq(&["goldfish", "English springer", "parachute"]));
    let (_, said) = place.run(&format!("train -m base -d all -o tuned {flags}"));
    assert!(!said.contains("new head"), "{said}");
    assert_eq!(json(&place, "tuned/config.json")["model"]["class_names"][0], "n01440764");
    place.add_images("some", ["n01443537", "n02102040", "n99999999"], 1..2);
    place.refuses("eval base -d some", 1, &["does not know: `n99999999`"]);
}
