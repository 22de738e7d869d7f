//! Images and their labels, as people store them.

use std::fs;

use image::{ImageBuffer, Luma};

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
