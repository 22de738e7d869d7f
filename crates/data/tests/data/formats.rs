//! Image files, against what Pillow sees in them.

use std::fs;

use shardwise_data::Split;
use shardwise_data::images::{Dataset, Size};

use crate::support::*;

fn image_fixtures() -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(fixture("images")).unwrap().map(Result::unwrap);
    let files: Vec<_> = entries
        .map(|e| (e.file_name().into_string().unwrap(), fs::read(e.path()).unwrap()))
        .collect();
    assert!(files.len() > 30);
    files
}

#[test]
fn images_load_as_pillow_shows_them() {
    let mut wrong = Vec::new();
    for (name, bytes) in image_fixtures() {
        let seen = image::open(fixture(&format!("seen/{name}.png"))).unwrap().into_rgb8();
        let size = Size::new(seen.height() as usize, seen.width() as usize);
        let expected: Vec<_> = seen.iter().map(|&byte| f32::from(byte)).collect();
        // Lossy decoders differ in rounding and in how they enlarge the colour planes.
        let lossy = bytes.starts_with(b"\xff\xd8") || ["lossy.webp", "jpeg.tif"].contains(&&*name);
        match plain(size, 3).load(fixture(&format!("images/{name}"))) {
            Ok(loaded) => match largest_difference(&loaded, &expected) {
                off if off <= if lossy { 4.0 } else { 1.0 } => {}
                off => wrong.push(format!("{name} is off by {off}")),
            },
            Err(error) => wrong.push(error.to_string()),
        }

        let folder = tempfile::tempdir().unwrap();
        write(folder.path().join("class").join(&name), bytes);
        let native = Dataset::open(folder.path(), 0).map(|data| data.native_size());
        if !matches!(native, Ok(Some(native)) if native == size) {
            wrong.push(format!("{name} opens as {native:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_truncated_file_is_refused_or_loads_whole() {
    let folder = tempfile::tempdir().unwrap();
    let preprocessing = plain(Size::square(10), 3);
    for (name, bytes) in image_fixtures() {
        let expected = preprocessing.load(fixture(&format!("images/{name}"))).unwrap();
        for len in (0..bytes.len()).step_by(13) {
            let path = folder.path().join(&name);
            write(&path, &bytes[..len]);
            match preprocessing.load(&path) {
                Ok(loaded) => assert!(loaded == expected, "{name} cut to {len} bytes is misread"),
                Err(error) => assert!(error.to_string().contains(&name)),
            }
        }
    }
}

#[test]
fn opening_names_the_files_that_cannot_be_read() {
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str| fs::read(fixture(&format!("images/{name}"))).unwrap();
    let cut = |name: &str| read(name)[..read(name).len() - 30].to_vec();
    let mut huge = read("rgb.jpg");
    let frame = huge.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    huge[frame + 5..frame + 9].fill(0xfe);
    let cases = [
        ("cut.bmp", cut("rgb.bmp"), "truncated"),
        ("cut.gif", cut("transparent.gif"), "truncated"),
        ("cut.jpg", cut("rgb.jpg"), "truncated"),
        ("cut.png", cut("rgba.png"), "truncated"),
        ("cut.ppm", cut("rgb.ppm"), "truncated"),
        ("cut.tif", cut("rgba.tif"), "truncated"),
        ("cut.webp", cut("lossy.webp"), "truncated"),
        ("empty.jpg", vec![], "empty"),
        ("huge.jpg", huge, "limit"),
        ("page.jpg", b"<html>Not found</html>".to_vec(), "not a JPEG"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic".to_vec(), "not a JPEG"),
    ];
    write(folder.path().join("a/good.jpg"), read("rgb.jpg"));
    for (name, bytes, _) in &cases {
        write(folder.path().join("a").join(name), bytes);
    }
    let data = Dataset::open(folder.path(), 0).unwrap();
    assert_eq!(data.len(Split::Train), 1, "{:#?}", data.skipped());
    assert_eq!(data.skipped().len(), cases.len());
    for (skipped, (name, _, reason)) in data.skipped().iter().zip(cases) {
        assert!(skipped.path.ends_with(name) && skipped.reason.contains(reason), "{skipped}");
    }
}
