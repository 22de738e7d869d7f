//! The memory that a job says it will take, against what the kernel counts.

use std::io::Write;
use std::time::Duration;
use std::{fs, thread};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::support::{Place, assert_mentions, messages};
use crate::text::place_with_text;

/// The highest resident size of a process or of any of its children, so far.
fn peak_bytes(process: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let own =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let own = own.map_or(0.0, |kibibytes| kibibytes.parse::<f64>().unwrap() * 1024.0);
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    children.split_whitespace().map(peak_bytes).fold(own, f64::max)
}

/// The bytes that a job has `said` it takes.
pub fn estimate(said: &str) -> f64 {
    let mut words = said.split_once("memory    about ").unwrap().1.split(' ');
    let number: f64 = words.next().unwrap().parse().unwrap();
    number * if words.next().unwrap().starts_with("GB") { 1e9 } else { 1e6 }
}

/// An estimate that is too high refuses jobs that would fit.
#[track_caller]
pub fn assert_estimate_holds(place: &Place, line: &str) -> String {
    let (mut child, mut peak) = (place.command(line).spawn().unwrap(), 0.0);
    while child.try_wait().unwrap().is_none() {
        peak = peak_bytes(&child.id().to_string()).max(peak);
        thread::sleep(Duration::from_millis(10));
    }
    let output = child.wait_with_output().unwrap();
    let said = messages(&output);
    assert!(output.status.success(), "{said}");
    let estimate = estimate(&said);
    assert!(peak <= estimate && estimate < 1.5 * peak + 60e6, "`{line}` took {peak}: {said}");
    said
}

#[test]
fn the_estimate_counts_the_images_that_loaders_decode_in_training_and_validation() {
    let place = Place::new();
    for (shade, folder) in
        [0, 60, 120, 180].into_iter().zip(["train/a", "train/b", "val/a", "val/b"])
    {
        let folder = place.path("photos").join(folder);
        fs::create_dir_all(&folder).unwrap();
        for number in 0..3 {
            let pixels = vec![shade + 20 * number; 1600 * 1500 * 3];
            let image = [&b"P6 1600 1500 255\n"[..], &pixels].concat();
            fs::write(folder.join(format!("{number}.ppm")), image).unwrap();
        }
    }
    let said =
        assert_estimate_holds(&place, "train -d photos -b 2 -e 2 --loaders 3 --image-size 16");
    assert_mentions(&said, &["6 training and 6 validation images"]);
}

#[test]
fn the_estimate_counts_what_workers_keep_for_compression_and_accumulation() {
    let place = Place::new();
    let line = "train -m resnet18 -d data -b 16 --steps 2 --momentum 0 --lr 0.001 --workers 2";
    assert_estimate_holds(&place, &format!("{line} --compress f16 --accumulate 2 -o first"));
    // Reading weights must not leave their file in memory.
    let line = line.replace("resnet18", "first");
    assert_estimate_holds(&place, &format!("{line} --compress topk:0.1 --sync-every 1"));
}

#[test]
fn the_estimate_counts_the_data_that_is_held() {
    let place = place_with_text();
    assert_estimate_holds(&place, "train -d verse.txt --seq-len 64 -b 16 --steps 2");

    // These 60 MB of nearly black images take little room on disk, and are inflated into memory.
    let (images, side) = (960u32, 250u32);
    fs::create_dir(place.path("idx")).unwrap();
    let mut pixels = vec![0; (images * side * side) as usize];
    for (image, number) in pixels.chunks_mut((side * side) as usize).zip(0..images) {
        image[..4].copy_from_slice(&number.to_le_bytes());
    }
    let labels = (0..images).map(|image| (image % 2) as u8).collect();
    for (name, header, values) in [
        ("images-idx3", vec![0x803, images, side, side], pixels),
        ("labels-idx1", vec![0x801, images], labels),
    ] {
        let file = fs::File::create(place.path(&format!("idx/train-{name}-ubyte.gz"))).unwrap();
        let mut packer = GzEncoder::new(file, Compression::fast());
        let header: Vec<_> = header.into_iter().flat_map(u32::to_be_bytes).collect();
        packer.write_all(&header).and_then(|()| packer.write_all(&values)).unwrap();
        packer.finish().unwrap();
    }
    assert_estimate_holds(&place, "train -d idx --image-size 8 --steps 1");
}
