//! Order, augmentation and threads.

use std::collections::BTreeSet;

use shardwise_data::images::{Augmentation, Batch, Dataset, Loader, Size, Synthetic};
use shardwise_data::{LoaderOptions, Position, Share, Split};

use crate::support::*;

const SIZE: Size = Size::new(9, 12);

/// Three epochs of 23 samples in batches of 5.
fn run(augmentation: Augmentation, change: impl FnOnce(&mut LoaderOptions)) -> Vec<Batch> {
    let mut shape = Synthetic::new(SIZE, 3, 4);
    shape.train = 23;
    let mut options = LoaderOptions::train(5, 11);
    options.epochs = Some(3);
    change(&mut options);
    batches(&Dataset::synthetic(&shape).unwrap(), &plain(SIZE, 3), augmentation, &options)
}

fn order(batches: &[Batch]) -> Vec<usize> {
    batches.iter().flat_map(|batch| batch.indices.clone()).collect()
}

#[test]
fn an_epoch_has_every_sample_once_and_a_short_last_batch() {
    let all = run(Augmentation::None, |_| {});
    assert_eq!(all.len(), 15);
    for (epoch, batches) in (0..).zip(all.chunks(5)) {
        for (k, batch) in batches.iter().enumerate() {
            assert_eq!(batch.position, Position { epoch, batch: k });
            assert_eq!((batch.len(), batch.ends_epoch), if k < 4 { (5, false) } else { (3, true) });
            assert!(batch.indices.iter().zip(&batch.labels).all(|(&i, &y)| i % 4 == y as usize));
        }
        assert!(BTreeSet::from_iter(order(batches)).into_iter().eq(0..23));
    }
    assert_ne!(order(&all[..5]), order(&all[5..10]));
    assert_ne!(order(&all), order(&run(Augmentation::None, |o| o.seed = 12)));
    assert_eq!(
        order(&run(Augmentation::None, |o| o.shuffle = false)),
        Vec::from_iter(0..23).repeat(3)
    );
}

#[test]
fn threads_starts_and_shares_do_not_change_the_bytes() {
    for &augmentation in Augmentation::ALL {
        let all = run(augmentation, |o| o.threads = 0);
        for threads in [1, 2, 7, 20] {
            assert!(run(augmentation, |o| o.threads = threads) == all);
        }
        for first in 0..=15 {
            let start = Position { epoch: first as u64 / 5, batch: first % 5 };
            assert!(run(augmentation, |o| (o.start, o.threads) = (start, 2)) == all[first..]);
        }
        let shares =
            [0, 1, 2, 3].map(|rank| run(augmentation, |o| o.share = Share { rank, workers: 4 }));
        for (k, batch) in all.iter().enumerate() {
            assert!(shares.iter().flat_map(|share| &share[k].images).eq(&batch.images));
            assert!(shares.iter().all(|share| share[k].global_len == batch.len()));
        }
    }
}

/// A run that an older release began must go on with the same samples and the same shifts.
#[test]
fn order_and_augmentation_are_the_same_in_every_release() {
    let all = run(Augmentation::ShiftFlip, |_| {});
    let bytes: Vec<_> = all.iter().flat_map(|b| &b.images).map(|v| v.round() as u8).collect();
    assert_eq!(
        (&all[5].indices[..], crc32fast::hash(&bytes)),
        (&[20, 18, 10, 12, 19][..], 102458515)
    );
}

#[test]
fn shifts_and_flips_give_exactly_the_expected_images() {
    let (height, width, channels) = (12, 24, 2);
    let values: Vec<_> = (1..=height * width * channels).map(|v| v as f32).collect();
    let (_folder, data) = dataset_of(&floats(&[1, height, width, channels], &values), 1);
    let moved = |(flip, down, right): (bool, isize, isize)| -> Vec<f32> {
        let pixel = |i: usize| {
            let y = (i / channels / width).checked_add_signed(-down).filter(|&y| y < height)?;
            let x = (i / channels % width).checked_add_signed(-right).filter(|&x| x < width)?;
            let x = if flip { width - 1 - x } else { x };
            Some(values[(y * width + x) * channels + i % channels])
        };
        (0..values.len()).map(|i| pixel(i).unwrap_or(0.0)).collect()
    };
    let mut options = LoaderOptions::train(1, 0);
    options.epochs = Some(400);
    for (augmentation, flips, most) in [
        (Augmentation::None, &[false][..], 0),
        (Augmentation::Flip, &[false, true], 0),
        (Augmentation::Shift, &[false], 1),
        (Augmentation::ShiftFlip, &[false, true], 1),
    ] {
        let shifts = || (-most..=most).flat_map(|y| (-2 * most..=2 * most).map(move |x| (y, x)));
        let moves = flips.iter().flat_map(|&flip| shifts().map(move |(y, x)| (flip, y, x)));
        let bits = |image: Vec<f32>| Vec::from_iter(image.into_iter().map(f32::to_bits));
        let all =
            batches(&data, &plain(Size::new(height, width), channels), augmentation, &options);
        let seen = BTreeSet::from_iter(all.into_iter().map(|batch| bits(batch.images)));
        assert!(seen == moves.map(moved).map(bits).collect(), "{augmentation}");
    }
}

#[test]
fn random_crops_keep_to_their_area_and_aspect() {
    // Each pixel holds its own coordinates, so a crop shows where it was taken.
    let values: Vec<_> =
        (0..200 * 200).flat_map(|i| [(i / 200) as f32, (i % 200) as f32]).collect();
    let (_folder, data) = dataset_of(&floats(&[1, 200, 200, 2], &values), 1);
    let mut options = LoaderOptions::train(1, 0);
    options.epochs = Some(100);
    let (mut areas, mut mirrored) = (Vec::new(), 0);
    for batch in batches(&data, &plain(Size::square(8), 2), Augmentation::CropFlip, &options) {
        let at = |y: usize, x: usize, channel: usize| batch.images[(y * 8 + x) * 2 + channel];
        let (height, width) =
            (8.0 * (at(4, 3, 0) - at(3, 3, 0)), 8.0 * (at(3, 4, 1) - at(3, 3, 1)));
        assert!((0.74..1.35).contains(&(width.abs() / height)));
        areas.push(width.abs() * height / 40_000.0);
        mirrored += usize::from(width < 0.0);
    }
    areas.sort_by(f32::total_cmp);
    assert!((0.34..0.4).contains(&areas[0]) && (0.85..1.01).contains(&areas[99]), "{areas:?}");
    assert!((35..=65).contains(&mirrored));
}

#[test]
fn bad_options_are_refused_and_an_endless_loader_can_be_dropped() {
    let data = Dataset::synthetic(&Synthetic::new(SIZE, 3, 2)).unwrap();
    let start = |channels, options: &LoaderOptions| {
        let mut loader = Loader::new(&data, &plain(SIZE, channels), Augmentation::None, options)?;
        Ok(loader.next_batch()?.map(Batch::len))
    };
    let mut options = LoaderOptions::train(4, 0);
    options.threads = 3;
    assert_eq!(start(3, &options).unwrap(), Some(4));
    assert_names(start(2, &options), &["have 3 channels", "takes 2"]);
    assert_names(start(3, &LoaderOptions::train(0, 0)), &["batch size"]);
    options.share = Share { rank: 2, workers: 2 };
    assert_names(start(3, &options), &["rank 2"]);
}

/// The share of validation images that lie nearest to their own class's mean training image.
fn nearest_mean_accuracy(data: &Dataset) -> f32 {
    let (train, validation) = (whole(data, Split::Train), whole(data, Split::Validation));
    let (len, classes) = (train.images.len() / train.len(), data.classes().len());
    let mut means = vec![vec![0.0; len]; classes];
    for (image, &label) in train.images.chunks(len).zip(&train.labels) {
        let weight = classes as f32 / train.len() as f32;
        means[label as usize].iter_mut().zip(image).for_each(|(mean, v)| *mean += v * weight);
    }
    let right = validation.images.chunks(len).zip(&validation.labels).filter(|&(image, &label)| {
        let distance =
            |k: usize| means[k].iter().zip(image).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
        (0..classes).all(|other| distance(label as usize) <= distance(other))
    });
    right.count() as f32 / validation.len() as f32
}

#[test]
fn the_built_in_sets_can_be_learnt() {
    let synthetic = Dataset::synthetic(&Synthetic::new(Size::new(7, 11), 2, 8)).unwrap();
    assert!(nearest_mean_accuracy(&synthetic) > 0.95);

    let embedded = Dataset::embedded();
    assert_eq!((embedded.len(Split::Train), embedded.len(Split::Validation)), (6000, 1000));
    assert_eq!(embedded.classes()[9], "Ankle boot");
    assert!(nearest_mean_accuracy(&embedded) > 0.65);
}
