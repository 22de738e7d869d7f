//! The marks by which an image is recognised.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::num::NonZero;
use std::path::Path;

use super::dataset::Part;
use super::picture::{Canvas, Picture, Pixels, Size};
use super::source::{Medium, Source};
use crate::unseen::{Ledger, Mark, mark};
use crate::{Error, Result};

/// Files are decoded up to this many pixels in all, which takes about a second.
const MOST_PIXELS_DECODED: usize = 1 << 27;
/// The end of a JPEG or a PNG depends on all the pixels before it, so it stands for the file.
const END_BYTES: u64 = 4096;
const COMPRESSED: [&[u8; 3]; 2] = [b"\xff\xd8\xff", b"\x89PN"];

#[derive(Clone, Copy, Default)]
pub(super) struct Identity {
    /// The same however it is saved without loss.
    pixels: Option<NonZero<u64>>,
    bytes: Option<NonZero<u64>>,
    /// Its path in the data set without the extension, which outlives a lossy conversion. Other
    /// data may have the same names, so this is only a likeness.
    name: Option<NonZero<u64>>,
}

impl Identity {
    /// What it shares with its copies.
    pub fn group(&self) -> u64 {
        self.marks().next().unwrap_or_default()
    }

    pub fn marks(&self) -> impl Iterator<Item = u64> + use<> {
        [self.pixels, self.bytes, self.name].into_iter().flatten().map(NonZero::get)
    }

    pub fn is_in(&self, ledger: &Ledger, by_name_too: bool) -> bool {
        Self { name: self.name.filter(|_| by_name_too), ..*self }.marks().any(|it| ledger.has(it))
    }
}

/// Those of all samples of `part`, which are about `size`.
pub(super) fn identify(part: &Part, size: Size) -> Result<Vec<Identity>> {
    let Part { source, samples } = part;
    let decodes = samples.len().saturating_mul(size.area()) <= MOST_PIXELS_DECODED;
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
    let share = samples.len().div_ceil(threads).max(256);
    let mut all = vec![Identity::default(); samples.len()];
    std::thread::scope(|scope| {
        let work = samples.chunks(share).zip(all.chunks_mut(share)).map(|(samples, found)| {
            scope.spawn(move || -> Result<()> {
                let canvas = &mut Canvas::default();
                for (sample, found) in samples.iter().zip(found) {
                    *found = identity(&**source, sample.image, decodes, canvas)?;
                }
                Ok(())
            })
        });
        Vec::from_iter(work).into_iter().try_for_each(|it| it.join().expect("it only reads"))
    })?;
    // `1.png` and `1.jpg` side by side are two images.
    let mut names: Vec<_> = all.iter().filter_map(|it| it.name).collect();
    names.sort_unstable();
    let shared: Vec<_> = names.windows(2).filter(|it| it[0] == it[1]).map(|it| it[0]).collect();
    all.iter_mut().for_each(|it| it.name = it.name.filter(|it| shared.binary_search(it).is_err()));
    Ok(all)
}

fn identity(
    source: &dyn Source,
    image: usize,
    decodes: bool,
    canvas: &mut Canvas,
) -> Result<Identity> {
    let medium = source.medium();
    if medium == Medium::Generated {
        let pixels = NonZero::new(Mark::Generated.of([source.digest(), image as u64]));
        return Ok(Identity { pixels, ..Identity::default() });
    }
    let mut identity = Identity::default();
    if medium == Medium::Files {
        let (path, name) = (source.path(image), source.name(image));
        identity.bytes = NonZero::new(of_file(&path).map_err(|cause| Error::file(&path, cause))?);
        let stem = name.rsplit_once('.').map_or(&name[..], |it| it.0);
        identity.name = NonZero::new(mark(Mark::FileName, stem.as_bytes()));
    }
    if medium == Medium::Array || decodes {
        identity.pixels = source.read(image, canvas).ok().map(of_picture).and_then(NonZero::new);
        // A damaged file is a copy of no image. The loader tells of it.
        identity.bytes = identity.pixels.and(identity.bytes);
    }
    Ok(identity)
}

fn of_file(path: &Path) -> io::Result<u64> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let len = file.metadata()?.len();
    file.by_ref().take(3).read_to_end(&mut bytes)?;
    if COMPRESSED.iter().any(|it| bytes == *it) {
        file.seek(SeekFrom::Start(len.saturating_sub(END_BYTES)))?;
    }
    file.read_to_end(&mut bytes)?;
    Ok(Mark::FileBytes.of([len, mark(Mark::FileBytes, &bytes)]))
}

/// Grey gives the same mark in one channel or three, and bytes the same as floats from 0 to 1 or 255.
fn of_picture(Picture { channels, pixels, .. }: Picture) -> u64 {
    let of_bytes = |bytes: &[u8]| match bytes.as_chunks::<3>().0 {
        colours if channels == 3 && colours.iter().all(|[r, g, b]| r == g && g == b) => {
            mark(Mark::Pixels, &Vec::from_iter(colours.iter().map(|it| it[0])))
        }
        _ => mark(Mark::Pixels, bytes),
    };
    let values = match pixels {
        Pixels::Bytes(bytes) => return of_bytes(bytes),
        Pixels::Floats(values) | Pixels::Deep(values) => values,
    };
    let as_bytes = |scale: f32| -> Option<Vec<u8>> {
        let byte = |value: f32| {
            Some(value.round() as u8).filter(|&it| (value - f32::from(it)).abs() < 1e-3)
        };
        values.iter().map(|value| byte(value * scale)).collect()
    };
    match as_bytes(255.0).or_else(|| as_bytes(1.0)) {
        Some(bytes) => of_bytes(&bytes),
        None => mark(
            Mark::Pixels,
            Vec::from_iter(values.iter().map(|it| it.to_le_bytes())).as_flattened(),
        ),
    }
}
