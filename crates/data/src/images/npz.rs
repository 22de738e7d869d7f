//! NumPy archives with the members that Keras writes.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use zip::{CompressionMethod, ZipArchive};

use super::array::{Array, ArrayPart, ImageArray, join};
use super::npy;
use super::source::Contents;
use crate::error::{Cause, excerpt, fail};
use crate::storage::{Bytes, CHECKSUM_LIMIT};

pub(super) fn open(path: &Path) -> Result<Contents, Cause> {
    let file = Bytes::open(path)?;
    if file.starts_with(npy::MAGIC) {
        fail!("it is a single array; save images and labels with numpy.savez(x_train=, y_train=)");
    } else if !file.starts_with(b"PK") {
        fail!(
            "it is not an .npz file. Images are read from an .npz file, a folder of IDX files, \
             or a folder with a subfolder for each class. For text add --model gpt2-tiny, and for \
             a table --model mlp"
        );
    }
    // Not from the map, where compressed data would stay in memory beside what it inflates to.
    let zip = match ZipArchive::new(BufReader::new(File::open(path)?)) {
        Ok(zip) => zip,
        Err(error) => fail!("the archive is truncated or damaged ({error})"),
    };
    let mut archive = Archive { file: &file, zip };
    let (train, test) = (archive.part("train")?, archive.part("test")?);
    if train.is_none() && test.is_none() {
        fail!("it has no x_train and y_train; {}", archive.describe());
    }
    join(train, test)
}

struct Archive<'a> {
    file: &'a Bytes,
    zip: ZipArchive<BufReader<File>>,
}

impl Archive<'_> {
    fn describe(&self) -> String {
        let names: Vec<_> = self.zip.file_names().flatten().collect();
        let arrays: Vec<_> = names.iter().filter_map(|name| name.strip_suffix(".npy")).collect();
        match arrays[..] {
            [] => "it holds no arrays (a zipped folder must be unpacked first)".to_owned(),
            _ => format!("it holds {}", excerpt(&arrays)),
        }
    }

    /// Finds an array in any letter case: `X_train` is as common as `x_train`.
    fn find(&self, name: &str) -> Option<usize> {
        let name = format!("{name}.npy");
        let similar = |other: &[u8]| other.eq_ignore_ascii_case(name.as_bytes());
        self.zip.index_for_name(&name).or_else(|| self.zip.file_names_raw().position(similar))
    }

    fn part(&mut self, part: &str) -> Result<Option<ArrayPart>, Cause> {
        let (x_name, y_name) = (format!("x_{part}"), format!("y_{part}"));
        let (x, y) = match (self.find(&x_name), self.find(&y_name)) {
            (Some(x), Some(y)) => (x, y),
            (None, None) => return Ok(None),
            (Some(_), None) => fail!("it has {x_name} but no {y_name}; {}", self.describe()),
            (None, Some(_)) => fail!("it has {y_name} but no {x_name}; {}", self.describe()),
        };
        let labels = self.array(y).and_then(Array::into_labels);
        let labels = labels.map_err(|cause| Cause(format!("{y_name}: {cause}")))?;
        let images = self.array(x).and_then(|array| ImageArray::new(&x_name, array));
        let images = images.map_err(|cause| Cause(format!("{x_name}: {cause}")))?;
        images.with_labels(labels, &y_name).map(Some)
    }

    fn array(&mut self, index: usize) -> Result<Array, Cause> {
        let member = self.zip.by_index(index)?;
        let len = member.size();
        let bytes = match (member.compression(), member.data_start()) {
            (CompressionMethod::Stored, Some(start)) => {
                let bytes = self.file.slice(usize::try_from(start)?, usize::try_from(len)?);
                if bytes.len() <= CHECKSUM_LIMIT && crc32fast::hash(&bytes) != member.crc32() {
                    fail!("the data is damaged (its checksum is wrong)");
                }
                bytes
            }
            _ => Bytes::inflate(member, len)?,
        };
        npy::parse(&bytes)
    }
}
